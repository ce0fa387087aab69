"""Affine arithmetic over many boxes at once. Unlike intervals, it sees that x - x is zero.

Every operation adds a bound on its own rounding to the remainder. NaN means "no enclosure".
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from operator import add, mul, neg, sub
from typing import Any

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import Expr, apply, symbol
from rtobs.codegen.graph import fold, ordered
from rtobs.proofs.intervals import Interval, enclose, enclose_node

# Relative to the size of its terms, no sum of up to 2**13 products errs by more than this.
ROUNDING, _UNDERFLOW = 2.0**-39, 1e-290
ARGUMENT = symbol("affine argument")
_OPERATORS: dict[str, Callable[..., Affine]] = {"add": add, "sub": sub, "mul": mul, "neg": neg}
_CURVES = frozenset({"sin", "cos", "tan", "exp", "log", "tanh", "sqrt"})
_SMOOTH = _CURVES | {"const", "symbol", "div", *_OPERATORS}
_CONTINUOUS = _SMOOTH | {"abs", "min", "max", "interp"}


@dataclass(frozen=True)
class Affine:
    """centre + sum over k of terms[k] e[k], give or take `remainder`, with each |e[k]| <= 1."""

    centre: Floats
    terms: Floats
    remainder: Floats

    @classmethod
    def of_boxes(cls, low: Floats, high: Floats) -> Affine:
        """The points of the boxes, a row each; e[k] moves along axis k."""
        centre, radius = ball(Interval(low, high))
        return cls(centre, np.eye(low.shape[1])[:, None, :] * radius, np.zeros_like(centre))

    @classmethod
    def of_interval(cls, span: Interval, shape: tuple[int, ...]) -> Affine:
        centre, radius = (np.broadcast_to(part, shape) for part in ball(span))
        return cls(centre, np.zeros((0, *shape)), radius)

    @classmethod
    def stacked(cls, parts: Iterable[Affine], axis: int) -> Affine:
        """Along a new axis, which is counted from the last."""
        forms = list(parts)
        count = max(len(form.terms) for form in forms)
        return cls(
            np.stack([form.centre for form in forms], axis),
            np.stack([form._padded(count) for form in forms], axis),
            np.stack([form.remainder for form in forms], axis),
        )

    @cached_property
    def spread(self) -> Floats:
        return np.asarray((abs(self.terms).sum(axis=0) + self.remainder) * (1 + ROUNDING))

    @property
    def size(self) -> Floats:
        return abs(self.centre) + self.spread

    @property
    def range(self) -> Interval:
        reach = _covered(self.spread, self.size)
        return Interval(self.centre - reach, self.centre + reach)

    def __getitem__(self, index: tuple[Any, ...]) -> Affine:
        terms = self.terms[:, *index]
        return Affine(self.centre[index], terms, self.remainder[index])

    def __neg__(self) -> Affine:
        return Affine(-self.centre, -self.terms, self.remainder)

    def __add__(self, other: Affine) -> Affine:
        count = max(len(self.terms), len(other.terms))
        remainder = _covered(self.remainder + other.remainder, self.size + other.size)
        terms = self._padded(count) + other._padded(count)
        return Affine(self.centre + other.centre, terms, remainder)

    def __sub__(self, other: Affine) -> Affine:
        return self + -other

    def __mul__(self, other: Affine) -> Affine:
        count = max(len(self.terms), len(other.terms))
        terms = self._padded(count) * other.centre + other._padded(count) * self.centre
        rest = abs(self.centre) * other.remainder + abs(other.centre) * self.remainder
        remainder = _covered(rest + self.spread * other.spread, self.size * other.size)
        return Affine(self.centre * other.centre, terms, remainder)

    def scaled(self, factor: Any) -> Affine:
        remainder = _covered(abs(factor) * self.remainder, abs(factor) * self.size)
        return Affine(self.centre * factor, self.terms * factor, remainder)

    def mapped(self, weights: Floats, bias: Any = 0.0) -> Affine:
        """weights @ x + bias, along the last axis."""
        sizes = self.size @ abs(weights).T + abs(bias)
        terms = self.terms.reshape(-1, weights.shape[1]) @ weights.T
        return Affine(
            self.centre @ weights.T + bias,
            terms.reshape(*self.terms.shape[:-1], len(weights)),
            _covered(self.remainder @ abs(weights).T, sizes),
        )

    def named(self, first: int) -> Affine:
        """The remainders along the last axis as terms from `first` on, so that they can cancel.

        No other form may use those terms. Entries that differ in an earlier axis share them, and
        so must never be combined.
        """
        width = self.centre.shape[-1]
        units = np.eye(width).reshape(width, *[1] * (self.centre.ndim - 1), width)
        terms = np.concatenate([self._padded(first), units * self.remainder])
        return Affine(self.centre, terms, np.zeros_like(self.remainder))

    def through(self, curve: Expr) -> Affine:
        """A function of ARGUMENT, by whichever line leaves the least remainder."""
        functions, reach = _derivatives(curve), self.spread
        wide = [ball(span) for span in enclose(functions, {ARGUMENT: self.range})]
        point = Interval(self.centre, self.centre)
        at_centre = [ball(span) for span in enclose(functions[:2], {ARGUMENT: point})]
        value, doubt = at_centre[0]
        lines = []
        if len(wide) > 1:  # The mean value theorem.
            lines.append((value, wide[1][0], doubt + wide[1][1] * reach))
        if len(wide) > 2:  # Taylor's, whose last term is f'' times some number in [0, reach^2 / 2].
            bend, half = wide[2], reach**2 / 4
            up, down = np.maximum(bend[0] + bend[1], 0), np.minimum(bend[0] - bend[1], 0)
            rest = _covered((up - down) * half, abs(value) + (abs(bend[0]) + bend[1]) * half)
            rest = rest + doubt + at_centre[1][1] * reach
            lines.append((value + (up + down) * half, at_centre[1][0], rest))
        best = [np.broadcast_to(part, reach.shape) for part in (wide[0][0], 0.0, wide[0][1])]
        for line in lines:
            best = [np.where(line[2] < best[2], *pair) for pair in zip(line, best, strict=True)]
        centre, slope, rest = best
        remainder = _covered(rest + abs(slope) * self.remainder, abs(slope) * reach)
        return Affine(centre, self.terms * slope, remainder)

    def _padded(self, count: int) -> Floats:
        if count == len(self.terms):
            return self.terms
        padding = np.zeros((count - len(self.terms), *self.terms.shape[1:]))
        return np.concatenate([self.terms, padding])


def ball(span: Interval) -> tuple[Floats, Floats]:
    """A centre and a radius that cover the interval; a point has the radius 0."""
    centre = np.where(span.low == span.high, span.low, 0.5 * span.low + 0.5 * span.high)
    return centre, distance(span, centre)


def distance(span: Interval, centre: Floats) -> Floats:
    """At least the distance from the centre to the interval's far end."""
    farthest = np.maximum(span.high - centre, centre - span.low)
    return np.where(farthest == 0, 0.0, np.nextafter(farthest, np.inf))


def enclose_affine(roots: Iterable[Expr], symbols: Mapping[Expr, Affine]) -> list[Affine]:
    """Forms that hold each root. Plain intervals stand in wherever they are the better."""
    shape = next(iter(symbols.values())).centre.shape

    def visit(node: Expr, *args: tuple[Affine, Interval]) -> tuple[Affine, Interval]:
        span = enclose_node(node, *(arg[1] for arg in args))
        plain, form = Affine.of_interval(span, shape), _apply(node, *(arg[0] for arg in args))
        if form is None:
            return plain, span
        keep = np.isfinite(form.size) & (form.remainder < plain.remainder)
        centre = np.where(keep, form.centre, plain.centre)
        remainder = np.where(keep, form.remainder, plain.remainder)
        return Affine(centre, np.where(keep, form.terms, 0.0), remainder), span

    with np.errstate(all="ignore"):
        known = {node: (form, form.range) for node, form in symbols.items()}
        return [form for form, _ in fold(roots, known, visit)]


def _apply(node: Expr, *args: Affine) -> Affine | None:
    match node.op:
        case op if op in _OPERATORS:
            return _OPERATORS[op](*args)
        case "div":
            return args[0] * args[1].through(1 / ARGUMENT)
        case "min" | "max":
            gap = (args[0] - args[1]).through(abs(ARGUMENT))
            return (args[0] + args[1] + (gap if node.op == "max" else -gap)).scaled(0.5)
        case op if op in _CURVES or op in ("abs", "interp"):
            return args[0].through(apply(op, ARGUMENT, data=node.data))
    return None


@cache
def _derivatives(curve: Expr) -> list[Expr]:
    """The curve, and as many of its first two derivatives as bound it."""
    used, functions = {node.op for node in ordered([curve])}, [curve]
    for _ in range((used <= _CONTINUOUS) + (used <= _SMOOTH)):
        functions.append(jacobian(functions[-1:], [ARGUMENT])[0, 0])
    return functions


def _covered(remainder: Any, size: Any) -> Floats:
    return np.asarray(remainder + ROUNDING * (remainder + size) + _UNDERFLOW)

"""Exponential integrators: x' = A x + G t(x), with A stepped exactly and only the terms t sampled.

A and G may name parameters. Their exponential is then an expression too: a series over a short
time, doubled often enough for the parameters' whole range.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from flint import arb, arb_mat, ctx

from rtobs.base.floats import Floats
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import Expr, Exprs, Value, as_expr, as_exprs, symbol
from rtobs.codegen.graph import evaluate, ordered, substitute, symbols_in
from rtobs.codegen.matrices import nonzero, product
from rtobs.model.coefficients import steady_nodes
from rtobs.model.linear import summands
from rtobs.proofs.enclosure import value_range
from rtobs.proofs.intervals import Interval, enclose

Exponential = Literal["exponential1", "exponential2", "exponential2c", "exponential4"]
# With an eigenvalue times the short time below the first, the series is exact to 5e-16.
_SHORT, _POWERS = 0.25, 10
_ULP = 2.0**-52
_HEADROOM = 64.0  # On a coefficient whose parameters have no range, as while they are fitted.
_SMOOTH = ("const", "symbol", "add", "sub", "neg", "mul", "sin", "cos")
MOST_PRODUCTS = 150  # In one product of matrices that name parameters: five coupled states.


@dataclass(frozen=True)
class SplitRates:
    """of_state @ x + of_terms @ terms. `largest` bounds the size of each entry of `of_state`."""

    x: Exprs
    of_state: Exprs
    of_terms: Exprs
    terms: Exprs
    largest: Floats

    @classmethod
    def of(
        cls,
        rates: Exprs,
        x: Exprs,
        parameters: Collection[Expr],
        box: Mapping[Expr, Interval],
        samples: Mapping[Expr, Floats],
    ) -> "SplitRates":
        steady, states = steady_nodes(rates, parameters), set(x)
        rows = [summands(rate, steady=steady) for rate in rates]
        terms = list(dict.fromkeys(term for row in rows for term in row if term not in states))
        weights = as_exprs([[row.get(term, 0.0) for term in (*x, *terms)] for row in rows])
        own = weights[:, : len(x)]
        quick = zip(own.flat, enclose(own.flat, box), strict=True)
        closer = [span if span.is_finite else value_range(entry, box) for entry, span in quick]
        spans = zip(closer, evaluate(own.flat, samples), strict=True)
        sizes = [
            max(-span.low, span.high) if span.is_finite else _HEADROOM * np.max(np.abs(seen))
            for span, seen in spans
        ]
        largest = np.where(nonzero(own), np.reshape(sizes, own.shape), 0.0)
        return cls(x, own, weights[:, len(x) :], as_exprs(terms), largest)

    @cached_property
    def nonlinear(self) -> list[int]:
        return [k for k, t in enumerate(self.terms) if not symbols_in([t]).isdisjoint(self.x)]

    @cached_property
    def pace(self) -> float:
        """No eigenvalue is larger. Unlike a norm, this is the same in any units."""
        is_finite = np.isfinite(self.largest).all()
        return float(abs(np.linalg.eigvals(self.largest)).max()) if is_finite else math.inf

    @cached_property
    def is_affordable(self) -> bool:
        """Whether the exponential is small enough for straight code."""
        reach = self._reach
        varying = (reach @ _varying(self.of_state) @ reach).astype(int)
        return (
            self.pace < math.inf and (varying * (reach.astype(int) @ reach)).sum() <= MOST_PRODUCTS
        )

    @property
    def nonlinear_rates(self) -> Exprs:
        return self._driven(as_exprs(np.eye(len(self.x))), self.terms)

    def rest(self, h: float) -> Exprs:
        """The nonlinear terms' mean rate over a step, after the linear part has damped them."""
        return self._driven(self._integrals(h)[0], self.terms) / h

    def change(self, method: Exponential, h: float) -> Exprs:
        """Over a time `h`. With no nonlinear terms, every method is exact."""
        whole = self._integrals(h, 3 if method == "exponential4" else 1)
        if method == "exponential1" or not self.nonlinear:
            return self._held(whole[0], self.terms)
        if method != "exponential4":
            share, variance = self._moments(h)
            middle = self.to_middle(h)
            terms = self._terms_after(middle)
            if method == "exponential2c":
                terms = terms + self._curvatures(middle) * (0.5 * variance / (share * share))
            return self._held(whole[0], terms)
        # Krogstad's scheme, which keeps its order better than others where A is stiff.
        half, (first, second, third) = self._integrals(h / 2, 2), whole
        to_half, to_end = self._held(half[0], self.terms), self._held(first, self.terms)
        a = self._terms_after(to_half) - self.terms
        b = self._terms_after(to_half + self._driven(4 / h * half[1], a)) - self.terms
        c = self._terms_after(to_end + self._driven(2 / h * second, b)) - self.terms
        curve = 4 / h**2 * third
        inner = self._driven(2 / h * second - curve, a + b)
        return as_exprs(to_end + inner + self._driven(curve - second / h, c))

    def to_middle(self, h: float) -> Exprs:
        """The change up to the time at which the second-order methods sample the terms."""
        return self._held(self._integrals(h, share=self._moments(h)[0])[0], self.terms)

    def integral_error(self, majorant: Floats, h: float) -> Floats:
        """A bound on each entry's error in the series for the integral of exp(A s) up to `h`.

        It holds for every A with |A| <= `largest` and |exp(A s)| <= exp(`majorant` s). It counts
        the powers that are left out, and the rounding of the constants that are folded.
        """
        doublings, n = _doublings(self.pace * h), len(self.x)
        with ctx.workprec(160):
            short, one = arb(h) / 2**doublings, arb_mat(np.eye(n).tolist())
            sizes, slip = arb_mat(self.largest.tolist()), arb(n + 4) * _ULP
            step = sizes * short
            whole, move = step.exp(), (arb_mat(majorant.tolist()) * short).exp()
            tail = step ** (_POWERS + 1) / math.factorial(_POWERS + 2)
            # Bounds on the integral and on exp(A h) less the identity, and on the error of each.
            total, total_error = whole * short, (tail + one * (slip * _POWERS)) * whole * short
            growth_error = sizes * (total_error + total * slip)
            for _ in range(doublings):
                # |2 + G| = |1 + exp(A h)| as computed; then the terms of (2 + G) v, each alone.
                factor, terms = one + move + growth_error, 3 * one + move + growth_error
                growth = _smaller(sizes * total, one + move) + growth_error
                rounding = terms * (total + total_error) * slip
                total_error = factor * total_error + growth_error * total + rounding
                squared = move * growth_error + growth_error * (move + growth_error)
                growth_error = squared + terms * growth * slip
                total, move = (one + move) * total, move * move
            bounds = [float(entry.abs_upper()) for entry in total_error.entries()]
        return np.asarray(np.nextafter(bounds, np.inf).reshape(n, n))

    def noise(self, density: Exprs, dt: float, extra: Floats) -> Exprs:
        """The covariance after `dt` of white noise that spreads through A + `extra`.

        That of a state which the terms name, and which A does not feed back, stays with it. To
        spread it through A but not the terms would tell a filter of correlations that are false.
        """
        named = symbols_in(self.terms)
        returns = np.diag(nonzero(self.of_state) @ self._reach)
        rates = np.where(returns | [x not in named for x in self.x], self.of_state, 0.0)
        pace = float(abs(np.linalg.eigvals(self.largest + abs(extra))).max())
        doublings = _doublings(2 * pace * dt)
        h = dt / 2**doublings
        step, given, times = _arithmetic(h * as_exprs(rates + extra), h * np.diag(density) + 0.0)
        spread = given
        for k in range(_POWERS, 0, -1):
            moved = times(step, spread)
            spread = given + _mirrored(moved + moved.T) / (k + 1)
        growth = times(step, _series(step, 1, times))
        for _ in range(doublings):
            moved = spread + times(growth, spread)
            spread = _mirrored(spread + moved + times(growth, moved.T).T)
            growth = 2 * growth + times(growth, growth)
        return as_exprs(spread)

    @cached_property
    def _reach(self) -> Any:
        """Which states each one depends on through A, itself included."""
        n = len(self.x)
        return np.linalg.matrix_power(nonzero(self.of_state) | np.eye(n, dtype=bool), n)

    def _integrals(self, h: float, count: int = 1, share: Value = 1.0) -> list[Exprs]:
        return _integrals(self.of_state, share * h, _doublings(self.pace * h), count)

    def _moments(self, h: float) -> tuple[Expr, Expr]:
        """The mean and the variance of the share of a step at which a term acts.

        A state that decays forgets the early part of the step.
        """
        driven = np.flatnonzero(nonzero(self.of_terms[:, self.nonlinear]).any(axis=1))
        i = max(driven, key=lambda i: self.largest[i, i])
        own = self.of_state[i : i + 1, i : i + 1]
        integrals = _integrals(own, h, _doublings(self.largest[i, i] * h), 3)
        first, second, third = (as_expr(each[0, 0]) for each in integrals)
        mean = second / (h * first)
        return mean, 2 * third / (h * h * first) - mean * mean

    def _curvatures(self, change: Exprs) -> Exprs:
        """Each term's second derivative along the change, at its end.

        It is 0 unless the term is of sums, products and waves, whose derivatives are never steep.
        """
        along = as_exprs([symbol(f"%along{i}") for i in range(len(self.x))])
        result = as_exprs([t if _is_smooth(t) else 0.0 for t in self.terms])
        for _ in range(2):
            result = as_exprs(jacobian(result, self.x) @ along)
        ends = zip((*self.x, *along), (*(self.x + change), *change), strict=True)
        return substitute(result, dict(ends))

    def _held(self, integral: Exprs, terms: Exprs) -> Exprs:
        weights = product(integral, np.hstack([self.of_state, self.of_terms]))
        return as_exprs(weights @ np.concatenate([self.x, terms]))

    def _driven(self, integral: Exprs, terms: Exprs) -> Exprs:
        own = self.nonlinear
        return as_exprs(product(integral, self.of_terms[:, own]) @ terms[own])

    def _terms_after(self, change: Exprs) -> Exprs:
        return substitute(self.terms, dict(zip(self.x, self.x + change, strict=True)))


def _integrals(rates: Exprs, time: Value, doublings: int, count: int) -> list[Exprs]:
    """Of exp(A (time - s)) s^k / k! over the time, for each k below `count`."""
    step, short, times = _arithmetic(
        rates * (time * 0.5**doublings), as_exprs([time * 0.5**doublings])
    )
    h = short[0]
    series = [_series(step, k + 1, times) for k in range(count)]
    # exp(A h) less the identity, which keeps the digits of a slow state beside a fast one.
    growth = times(step, series[0])
    sums = [each * math.prod([h] * (k + 1)) for k, each in enumerate(series)]
    for _ in range(doublings):
        sums = [
            2 * each
            + times(growth, each)
            + sum(sums[k - j] * (math.prod([h] * j) / math.factorial(j)) for j in range(1, k + 1))
            for k, each in enumerate(sums)
        ]
        growth, h = 2 * growth + times(growth, growth), 2 * h
    return [*map(as_exprs, sums)]


def _smaller(a: Any, b: Any) -> Any:
    """Of two matrices of balls that bound the same entries."""
    pairs = zip(a.entries(), b.entries(), strict=True)
    return arb_mat(a.nrows(), a.ncols(), [min(x.abs_upper(), y.abs_upper()) for x, y in pairs])


def _series(step: Any, first: int, times: Callable[[Any, Any], Any]) -> Any:
    """The sum of step^k / (k + first)!."""
    identity = np.eye(len(step))
    total: Any = identity / math.factorial(_POWERS + first)
    for k in reversed(range(_POWERS)):
        total = times(step, total) + identity / math.factorial(k + first)
    return total


def _arithmetic(a: Any, b: Any) -> tuple[Any, Any, Callable[[Any, Any], Any]]:
    """Both arrays and their product's rule: on plain numbers where they can be, which is quick."""
    a, b = as_exprs(a), as_exprs(b)
    if _varying(a).any() or _varying(b).any():
        return a, b, lambda left, right: product(left, as_exprs(right))
    values = np.vectorize(lambda entry: entry.data, otypes=[float])
    # Unlike BLAS, this gives the same bits on every machine.
    return values(a), values(b), lambda left, right: (left[:, :, None] * right).sum(axis=1)


def _varying(matrix: Exprs) -> Any:
    return np.reshape([not entry.is_constant for entry in matrix.flat], matrix.shape)


def _is_smooth(term: Expr) -> bool:
    return all(node.op in _SMOOTH for node in ordered([term]))


def _mirrored(matrix: Any) -> Any:
    return np.where(np.tri(len(matrix), dtype=bool), matrix, matrix.T)


def _doublings(size: float) -> int:
    return math.ceil(math.log2(max(1.0, size / _SHORT)))

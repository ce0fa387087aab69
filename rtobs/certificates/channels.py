"""Nonlinear terms as channels: how far a term at the estimate can be from the term at the truth."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rtobs.base.floats import Floats
from rtobs.certificates.assumptions import widened
from rtobs.codegen import ops
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import Expr, Exprs, Value, as_exprs, symbol
from rtobs.codegen.graph import fold, ordered, rebuild, substitute, symbols_in
from rtobs.codegen.precision import Precision
from rtobs.model.linear import LinearForm
from rtobs.proofs.continuity import is_continuous
from rtobs.proofs.enclosure import may_jump, value_range
from rtobs.proofs.intervals import EVERYTHING, Interval


@dataclass(frozen=True)
class Term:
    """`shape(s, u)`, where s = directions @ x are the combinations of states that it depends on.

    For true states in the box, term(x) - `at`(estimate) is the sum over i of some slope in
    `slopes[i]` times the error in s[i]. Without slopes, it is at most `size`. That holds for any
    estimate, since `at` only evaluates the shape inside the box.
    """

    shape: Expr
    arguments: Exprs
    directions: Floats
    box: Mapping[Expr, Interval]
    values: Interval
    slopes: list[Interval] | None

    @property
    def size(self) -> float:
        return math.nextafter(self.values.high - self.values.low, math.inf)

    @property
    def extensions(self) -> list[float]:
        """The slopes with which the term continues outside the box: the flattest allowed."""
        slopes = self.slopes or [Interval(0.0, 0.0)] * len(self.arguments)
        return [min(max(0.0, slope.low), slope.high) for slope in slopes]

    def at(self, x: Exprs, others: Mapping[Expr, Value]) -> Expr:
        free = [ops.dot(direction, x) for direction in self.directions]
        inside = [
            ops.clip(s, *self.box[name]) if self.box[name].is_finite else s
            for s, name in zip(free, self.arguments, strict=True)
        ]
        values = {**others, **dict(zip(self.arguments, inside, strict=True))}
        value: Expr = substitute(as_exprs([self.shape]), values)[0]
        return value + ops.dot(self.extensions, as_exprs(free) - as_exprs(inside))


def analyse_term(
    term: Expr,
    x: Exprs,
    box: Mapping[Expr, Interval],
    precision: Precision,
    by_size: bool = False,
    kinks: bool = True,
) -> Term:
    """Bound it by its slopes where they are finite, unless `by_size` and its size is too."""
    shape, directions = _separate(term, x)
    arguments, sides = as_exprs(list(directions.values())), dict(box)
    for direction, argument in directions.items():
        span = value_range(ops.dot(direction, x), box)
        sides[argument] = widened(span, precision) if span.is_finite else EVERYTHING
    values, slopes = value_range(shape, sides), None
    defined = not np.isnan(values).any()
    smooth = defined and not may_jump([shape], arguments, sides)
    continuous = smooth or (defined and kinks and is_continuous(shape, {*arguments}, sides))
    if continuous and not (by_size and values.is_finite):
        found = [value_range(slope, sides) for slope in jacobian([shape], arguments).flat]
        if all(slope.is_finite for slope in found):
            slopes = [widened(slope, precision) for slope in found]
    return Term(shape, arguments, np.reshape(list(directions), (-1, len(x))), sides, values, slopes)


def _separate(term: Expr, x: Exprs) -> tuple[Expr, dict[tuple[float, ...], Expr]]:
    """Give each largest linear part its own symbol, so that sin(a - b) has one slope, not two."""
    states, moving, linear = set(x), set(x), set(x)
    for node in ordered([term], states):
        if not moving.isdisjoint(node.args):
            moving.add(node)
            scaled = node.op == "mul" and node.args[0].is_constant
            if (scaled or node.op in ("add", "sub", "neg")) and moving & set(node.args) <= linear:
                linear.add(node)
    directions: dict[tuple[float, ...], Expr] = {}
    replaced: dict[Expr, Expr] = {}
    for part in (arg for node in ordered([term], linear) for arg in node.args if arg in linear):
        form = LinearForm.of([part], x)
        replaced[part] = ops.dot(form.of_terms[0], form.terms)
        if leading := next((float(weight) for weight in form.of_state[0] if weight), 0.0):
            direction = tuple(float(weight) for weight in form.of_state[0] / leading)
            argument = directions.setdefault(direction, symbol(f"argument {len(directions)}"))
            replaced[part] = leading * argument + replaced[part]
    if not directions:  # The states cancel, as in sin(a - a), which leaves a slope of 0.
        directions[(0.0,) * len(x)] = symbol("argument 0")
    return fold([term], replaced, rebuild)[0], directions


def moves_with(term: Expr, x: Exprs) -> bool:
    return not symbols_in([term]).isdisjoint(x)

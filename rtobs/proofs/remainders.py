"""Expressions that bound how far a function is from its tangent, for code to compute as it runs."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from rtobs.base.errors import InputError
from rtobs.base.floats import LEAST_LOGGED
from rtobs.codegen import ops
from rtobs.codegen.derivatives import chain
from rtobs.codegen.expr import BOOL, Expr, Exprs, Value, as_expr, as_exprs, constant
from rtobs.codegen.graph import fold, ordered, rebuild, substitute, symbols_in
from rtobs.codegen.numeric import Curve
from rtobs.proofs.enclosure import JUMPS

_ZERO, _NEVER = constant(0), constant(False, BOOL)
_TANH_CURVATURE = 0.77  # Just above 4 / 27**0.5.
_KINKS = frozenset({"abs", "min", "max", "interp"})


@dataclass(frozen=True)
class _Spread:
    """A node's change is its tangent's, within `linear`, plus at most `rest`.

    For a condition, `may_flip` says whether it can change at all.
    """

    linear: Expr = _ZERO
    rest: Expr = _ZERO
    may_flip: Expr = _NEVER

    @property
    def total(self) -> Expr:
        return self.linear + self.rest


_STILL = _Spread()


def remainder_bounds(roots: Exprs, radii: Mapping[Expr, Expr], cuts_count: bool = True) -> Exprs:
    """Of |f(x + e) - f(x) - f'(x) e|, for every e within the symbols' radii.

    It is infinite or NaN where f may be undefined. Unless `cuts_count`, atan2 is modulo a turn.
    It takes values from the roots' own nodes, so a guard that replaces one acts on it too.
    """
    known = {node: _Spread(radius) for node, radius in radii.items()}

    def visit(node: Expr, *args: _Spread) -> _Spread:
        if all(arg is _STILL for arg in args):
            return _STILL
        plain = _elementary(node, *node.args)
        return _spread(cuts_count, node, *args) if plain is node else fold([plain], known, visit)[0]

    return as_exprs([spread.rest for spread in fold(roots, known, visit)])


def remainder_order(root: Expr, moving: Collection[Expr]) -> int:
    """Errors within a share t of the radii leave at most t ** order of the remainder's bound.

    Each operation's own bound has a factor of two changes, but one at a kink and none at a jump.
    """
    nodes = ordered(fold([root], {}, _elementary))
    for order, breaks in enumerate((JUMPS, _KINKS)):
        if not symbols_in(node for node in nodes if node.op in breaks).isdisjoint(moving):
            return order
    return 2


def _elementary(node: Expr, *args: Expr) -> Expr:
    """The same function, from fewer operations."""
    if node.op == "call":
        formals = dict(zip(node.data.routine.formals, args, strict=True))
        formula = as_exprs(fold([node.data.formula], {}, _elementary))
        return as_expr(substitute(formula, formals)[0])
    if node.op == "pow" and not args[1].is_constant:
        return ops.exp(args[1] * ops.log(args[0]))
    return ops.sin(*args) / ops.cos(*args) if node.op == "tan" else rebuild(node, *args)


def _spread(cuts_count: bool, node: Expr, *args: _Spread) -> _Spread:
    a, b, (x, *_), y = args[0], args[-1], node.args, node.args[-1]
    match node.op:
        case "lt" | "le" | "eq":
            return _Spread(may_flip=~(abs(x - y) > a.total + b.total))
        case "and" | "or" | "not":
            return _Spread(may_flip=a.may_flip | b.may_flip)
        case "select":
            jump = abs(node.args[1] - y) + args[1].total + b.total
            return _chosen(x, args[1], b, ops.select(a.may_flip, jump, 0.0))
        case "min" | "max":
            overlap = ops.maximum(0.0, a.total + b.total - abs(x - y))
            return _chosen(x < y if node.op == "min" else x > y, a, b, overlap)
    gains = [
        _ZERO if arg is _STILL else abs(chain(node, k, constant(1))) for k, arg in enumerate(args)
    ]
    if node.op == "abs":
        gains = [constant(1)]
    linear = ops.dot(gains, (g.linear for g in args))
    carried = ops.dot(gains, (g.rest for g in args))
    return _Spread(linear, carried + _own(node, a.total, b.total, cuts_count))


def _own(node: Expr, d: Expr, e: Expr, cuts_count: bool) -> Value:
    """Of one operation, whose first argument moves by up to d and whose last by up to e."""
    x, y = node.args[0], node.args[-1]
    match node.op:
        case "add" | "sub" | "neg":
            return 0.0
        case "mul":
            return d * e
        case "div":
            return 0.0 if e.equals(0) else (d + abs(node) * e) * e / (abs(y) * _left(abs(y), e))
        case "sin" | "cos":
            return d * d * (0.5 * abs(node) + abs(chain(node, 0, constant(1))) * (d / 6))
        case "tanh":
            return 0.5 * _TANH_CURVATURE * d * d
        case "exp":  # Its curvature is below a chord, and exp(d) <= (1 - d / 32) ** -32.
            shrunk = _left(constant(1), d / 32)
            for _ in range(5):
                shrunk = shrunk * shrunk
            return d * d * node * (1 / 3 + (1 / 6) / shrunk)
        case "log":  # Well clear of its end value, which is a kink.
            return 0.5 * d * d / (abs(x) * _left(x - 10 * LEAST_LOGGED, d))
        case "sqrt":  # Exactly d^2 / (2 sqrt(x) (sqrt(x) + sqrt(x - d))^2), at its largest.
            return d * d / (node * (2 * x + 6 * _left(x, d))) + _unless(d <= x)
        case "pow":  # The curvature is largest at one end.
            end = ops.power(x + d if y.data > 2 else _left(x, d), y.data - 2)
            return 0.5 * abs(y * (y - 1)) * end * d * d + _unless(d < x)
        case "atan2":  # It is the imaginary part of a logarithm.
            distance, squared = ops.sqrt(x * x + y * y), d * d + e * e
            curved = 0.5 * squared / (distance * _left(distance, ops.sqrt(squared)))
            return curved + _unless((y > e) | (abs(x) > d)) if cuts_count else curved
        case "abs":
            return 2 * ops.maximum(0.0, d - abs(x))
        case "sign":
            return ops.select(abs(x) > d, 0.0, 2.0)
        case "interp":
            return _kinks(node.data, x, d)
    name = {"interp2": "a map", "nearest": "wrap"}.get(node.op, node.op)
    raise InputError(f"it cannot bound the error of linearising {name} of a state")


def _kinks(curve: Curve, x: Expr, d: Expr) -> Expr:
    bends = zip(curve.x[1:-1], np.abs(np.diff(curve.slopes)).tolist(), strict=True)
    return ops.total(bend * ops.maximum(0.0, d - abs(x - knot)) for knot, bend in bends)


def _chosen(condition: Expr, a: _Spread, b: _Spread, switch: Expr) -> _Spread:
    return _Spread(
        ops.select(condition, a.linear, b.linear), ops.select(condition, a.rest, b.rest) + switch
    )


def _left(distance: Expr, reach: Expr) -> Expr:
    """Of the distance to a pole. Dividing by it gives infinity once the pole is within reach."""
    return ops.maximum(distance - reach, 0.0)


def _unless(condition: Expr) -> Expr:
    return ops.select(condition, 0.0, math.inf)

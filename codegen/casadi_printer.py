"""Expressions as CasADi's."""

import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import casadi
import numpy as np

from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.codegen.graph import evaluate
from rtobs.codegen.numeric import Curve, Rules, Surface, without_data
from rtobs.codegen.subroutine import Result


def as_casadi(roots: Exprs, symbols: Mapping[Expr, Any]) -> Any:
    """A column of SX expressions."""
    return casadi.vertcat(casadi.SX(0, 1), *evaluate(roots, symbols, _RULES))


def sx_function(name: str, inputs: Mapping[str, Exprs], outputs: Mapping[str, Exprs]) -> Any:
    """A `casadi.Function` that does exactly these operations on vectors of symbols."""
    vectors = [casadi.SX.sym(key, len(nodes)) for key, nodes in inputs.items()]
    nodes = [node for vector in inputs.values() for node in vector]
    symbols = dict(zip(nodes, (entry for v in vectors for entry in v.elements()), strict=True))
    # CasADi would take x == x for true and (a + b) - a for b, which undoes the guards.
    simplifies = casadi.GlobalOptions.getSimplificationOnTheFly()
    casadi.GlobalOptions.setSimplificationOnTheFly(False)
    try:
        results = as_casadi(np.concatenate([*outputs.values()]), symbols)
    finally:
        casadi.GlobalOptions.setSimplificationOnTheFly(simplifies)
    parts = casadi.vertsplit(results, [*accumulate(map(len, outputs.values()), initial=0)])
    return casadi.Function(name, vectors, parts, [*inputs], [*outputs])


def _by_segment(curve: Curve, x: Any, piece: Callable[[int], Any]) -> Any:
    result = piece(0)
    for k in range(1, len(curve.slopes)):
        result = casadi.if_else(x >= curve.x[k], piece(k), result)
    return result


def _interp(curve: Curve, x: Any) -> Any:
    return _by_segment(curve, x, lambda k: curve.y[k] + curve.slopes[k] * (x - curve.x[k]))


def _interp2(surface: Surface, x: Any, y: Any) -> Any:
    def segment(axis: Curve, at: Any) -> Any:
        return _by_segment(axis, at, lambda k: casadi.SX(float(k)))

    def take(values: Sequence[float], index: Any) -> Any:
        return casadi.conditional(index, [*map(casadi.SX, values[:-1])], values[-1])

    return surface.value(x, y, take=take, segment=segment)


def _call(result: Result, *arguments: Any) -> Any:
    return as_casadi(
        as_exprs([result.formula]), dict(zip(result.routine.formals, arguments, strict=True))
    )


_SAME_NAME = "sqrt sin cos tan exp log tanh atan2 sign floor"
_RULES: Rules = without_data(
    {name: getattr(casadi, name) for name in _SAME_NAME.split()}
    | {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "eq")}
    | {
        "div": operator.truediv,
        "pow": operator.pow,
        "abs": casadi.fabs,
        "min": lambda a, b: casadi.if_else(a < b, a, b),
        "max": lambda a, b: casadi.if_else(a > b, a, b),
        "and": casadi.logic_and,
        "or": casadi.logic_or,
        "not": casadi.logic_not,
        "select": casadi.if_else,
        "nearest": lambda x: x - casadi.remainder(x, 1),
    }
) | {
    "const": lambda number: casadi.SX(float(number)),
    "call": _call,
    "interp": _interp,
    "interp2": _interp2,
    "interp_slope": lambda curve, x: _by_segment(curve, x, lambda k: curve.slopes[k]),
}

"""Interval arithmetic that rounds outward, over NumPy arrays of boxes.

NaN ends mean that the value may be undefined, and they spread to everything computed from it.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rtobs.codegen.expr import Expr, symbol
from rtobs.codegen.graph import fold
from rtobs.codegen.numeric import Curve, Rules, Surface, without_data

# NumPy's elementary functions are good to a few units in the last place; this allows 64.
_LIBRARY_ERROR = 2.0**-46


class Interval(NamedTuple):
    low: Any
    high: Any

    @classmethod
    def stacked(cls, sides: Iterable[tuple[float, float]]) -> "Interval":
        return cls(*np.reshape([*sides], (-1, 2)).T)

    @property
    def magnitude(self) -> Any:
        return np.maximum(np.abs(self.low), np.abs(self.high))

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.magnitude).all())


EVERYTHING = Interval(-math.inf, math.inf)


def enclose(roots: Iterable[Expr], box: Mapping[Expr, Interval]) -> list[Interval]:
    """Intervals that hold each root wherever the symbols are in the box."""
    with np.errstate(all="ignore"):
        return fold(roots, dict(box), enclose_node)


def enclose_node(node: Expr, *args: Interval) -> Interval:
    op = node.op
    if op == "mul" and node.args[0] is node.args[1]:
        args = (_abs(args[0]),) * 2
    result: Interval = _RULES[op](node.data, *args)
    strict = args[:1] if op == "select" else args
    return _undefined_where(sum(np.isnan(a.low) | np.isnan(a.high) for a in strict) > 0, result)


def outward(low: Any, high: Any) -> Interval:
    return Interval(np.nextafter(low, -np.inf), np.nextafter(high, np.inf))


def _undefined_where(condition: Any, x: Interval) -> Interval:
    return Interval(np.where(condition, np.nan, x.low), np.where(condition, np.nan, x.high))


def _loosely(low: Any, high: Any) -> Interval:
    low, high = np.minimum(low, np.finfo(float).max), np.maximum(high, -np.finfo(float).max)
    return outward(low - np.abs(low) * _LIBRARY_ERROR, high + np.abs(high) * _LIBRARY_ERROR)


def _keeping_sign(x: Interval, not_negative: Any, not_positive: Any = False) -> Interval:
    low = np.where(not_negative, np.maximum(x.low, 0), x.low)
    return Interval(low, np.where(not_positive, np.minimum(x.high, 0), x.high))


def _add(a: Interval, b: Interval) -> Interval:
    low, high = a.low + b.low, a.high + b.high
    return _keeping_sign(outward(low, high), low >= 0, high <= 0)  # A sum never rounds to zero.


def _neg(x: Interval) -> Interval:
    return Interval(-x.high, -x.low)


def _corners(function: Callable[[Any, Any], Any], a: Interval, b: Interval) -> Interval:
    values = np.array(np.broadcast_arrays(*(function(p, q) for p in a for q in b)))
    return Interval(values.min(axis=0), values.max(axis=0))


def _mul(a: Interval, b: Interval) -> Interval:
    corners = _corners(lambda p, q: np.where((p == 0) | (q == 0), 0.0, p * q), a, b)
    same = ((a.low >= 0) & (b.low >= 0)) | ((a.high <= 0) & (b.high <= 0))
    opposite = ((a.low >= 0) & (b.high <= 0)) | ((a.high <= 0) & (b.low >= 0))
    return _keeping_sign(outward(*corners), same, opposite)


def _div(a: Interval, b: Interval) -> Interval:
    inverse = outward(np.divide(1, b.high), np.divide(1, b.low))
    product = _mul(a, _keeping_sign(inverse, b.low > 0, b.high < 0))
    return _undefined_where((b.low <= 0) & (b.high >= 0), product)


def _abs(x: Interval) -> Interval:
    return Interval(np.maximum(np.maximum(x.low, -x.high), 0), x.magnitude)


def _rising(function: Callable[[Any], Any]) -> Callable[[Interval], Interval]:
    def rule(x: Interval) -> Interval:
        low, high = function(x.low), function(x.high)
        return _keeping_sign(_loosely(low, high), low >= 0)

    return rule


def _endwise(function: Callable[..., Any]) -> Callable[..., Interval]:
    return lambda *xs: Interval(function(*(x.low for x in xs)), function(*(x.high for x in xs)))


def _may_hold(x: Interval, phase: float, period: float) -> Any:
    slack = 1e-12 * (1 + x.magnitude)
    return np.ceil((x.low - phase - slack) / period) <= np.floor((x.high - phase + slack) / period)


def _wave(function: Callable[[Any], Any], crest: float) -> Callable[[Interval], Interval]:
    def rule(x: Interval) -> Interval:
        ends = function(x.low), function(x.high)
        low, high = _loosely(np.minimum(*ends), np.maximum(*ends))
        trough, peak = _may_hold(x, crest + math.pi, math.tau), _may_hold(x, crest, math.tau)
        return Interval(np.where(trough, -1.0, low), np.where(peak, 1.0, high))

    return rule


def _atan2(y: Interval, x: Interval) -> Interval:
    low, high = _corners(lambda p, q: np.arctan2(p + 0.0, q), y, x)
    on_cut = (x.low <= 0) & (y.low <= 0) & (y.high >= 0)
    return _loosely(np.where(on_cut, -math.pi, low), np.where(on_cut, math.pi, high))


def _pow(base: Interval, exponent: Interval) -> Interval:
    result = _keeping_sign(_loosely(*_corners(np.power, base, exponent)), True)
    return _undefined_where((base.low < 0) | ((base.low == 0) & (exponent.low < 0)), result)


def _truth(certain: Any, possible: Any) -> Interval:
    return Interval(np.asarray(certain, float), np.asarray(possible, float))


def _select(condition: Interval, a: Interval, b: Interval) -> Interval:
    yes, no = condition.low > 0, condition.high <= 0
    low = np.where(yes, a.low, np.where(no, b.low, np.minimum(a.low, b.low)))
    return Interval(low, np.where(yes, a.high, np.where(no, b.high, np.maximum(a.high, b.high))))


def _over_segments(
    curve: Curve, x: Interval, rule: Callable[[int, Interval], Interval]
) -> Interval:
    (low, high), edges = Interval(np.inf, -np.inf), (-np.inf, *curve.x[1:-1], np.inf)
    for k in range(len(curve.slopes)):
        part = Interval(np.maximum(x.low, edges[k]), np.minimum(x.high, edges[k + 1]))
        value, met = rule(k, part), part.low <= part.high
        low = np.where(met, np.minimum(low, value.low), low)
        high = np.where(met, np.maximum(high, value.high), high)
    return Interval(low, high)


def _interp(curve: Curve, x: Interval) -> Interval:
    def line(k: int, part: Interval) -> Interval:
        rise = _mul(
            _loosely(curve.slopes[k], curve.slopes[k]),
            _add(part, Interval(-curve.x[k], -curve.x[k])),
        )
        return _add(rise, Interval(curve.y[k], curve.y[k]))

    return _over_segments(curve, x, line)


def _interp_slope(curve: Curve, x: Interval) -> Interval:
    return _over_segments(curve, x, lambda k, _: _loosely(curve.slopes[k], curve.slopes[k]))


def _interp2(surface: Surface, x: Interval, y: Interval) -> Interval:
    """Within a cell it is linear in x, so the ends of a finite x bound it."""
    names = [symbol(f"%cell{k}") for k in range(8)]
    formula = surface.within(names[:4], names[4:6], names[6:])

    def cell(i: int, across: Interval, j: int, along: Interval) -> Interval:
        corners = [Interval(surface.z[k], surface.z[k]) for k in surface.corners(i, j)]
        sides = (surface.axes[0], i), (surface.axes[1], j)
        starts = [Interval(-axis.x[k], -axis.x[k]) for axis, k in sides]
        scales = [_loosely(axis.slopes[k], axis.slopes[k]) for axis, k in sides]
        finite, ends = np.isfinite(across.low) & np.isfinite(across.high), []
        for end in across:
            side = Interval(*(np.where(finite, end, whole) for whole in across))
            given = *corners, _add(side, starts[0]), _add(along, starts[1]), *scales
            ends += enclose([formula], dict(zip(names, given, strict=True)))
        return Interval(
            np.minimum(ends[0].low, ends[1].low), np.maximum(ends[0].high, ends[1].high)
        )

    def row(i: int, across: Interval) -> Interval:
        return _over_segments(surface.axes[1], y, partial(cell, i, across))

    return _over_segments(surface.axes[0], x, row)


_RULES: Rules = without_data(
    {
        "add": _add,
        "sub": lambda a, b: _add(a, _neg(b)),
        "mul": _mul,
        "div": _div,
        "neg": _neg,
        "abs": _abs,
        "lt": lambda a, b: _truth(a.high < b.low, a.low < b.high),
        "le": lambda a, b: _truth(a.high <= b.low, a.low <= b.high),
        "eq": lambda a, b: _truth(
            (a.high <= b.low) & (b.high <= a.low), (a.low <= b.high) & (b.low <= a.high)
        ),
        "not": lambda x: Interval(1 - x.high, 1 - x.low),
        "and": _endwise(np.minimum),
        "or": _endwise(np.maximum),
        "select": _select,
        "min": _endwise(np.minimum),
        "max": _endwise(np.maximum),
        "sign": _endwise(np.sign),
        "floor": _endwise(np.floor),
        "nearest": _endwise(np.rint),
        "sqrt": _rising(np.sqrt),
        "exp": _rising(np.exp),
        "log": lambda x: _undefined_where(x.low <= 0, _rising(np.log)(x)),
        "tanh": _rising(np.tanh),
        "sin": _wave(np.sin, math.pi / 2),
        "cos": _wave(np.cos, 0.0),
        "tan": lambda x: _undefined_where(_may_hold(x, math.pi / 2, math.pi), _rising(np.tan)(x)),
        "atan2": _atan2,
        "pow": _pow,
    }
) | {
    "const": lambda number: Interval(np.float64(number), np.float64(number)),
    "call": lambda result, *arguments: result.routine.enclose(result.index, *arguments),
    "interp": _interp,
    "interp2": _interp2,
    "interp_slope": _interp_slope,
}

"""Reduce each operation to what the printers know: basic operations, lookups and kernel calls."""

from bisect import bisect_left
from typing import Any

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.expr import INT, Expr, as_expr, constant
from rtobs.codegen.graph import rebuild
from rtobs.codegen.kernels.polynomials import rounding_shift
from rtobs.codegen.numeric import Curve
from rtobs.codegen.precision import Precision


def expand(precision: Precision, node: Expr, *args: Expr) -> Expr:
    if not args:
        return node
    a, b = args[0], args[-1]
    match node.op:
        case "min":
            return ops.select(a < b, a, b)
        case "max":
            return ops.select(a > b, a, b)
        case "sign":
            return ops.select(a > 0, 1.0, ops.select(a < 0, -1.0, a))
        case "nearest":
            return (a + rounding_shift(precision)) - rounding_shift(precision)
        case "lt" if a.op == "sqrt" and _is_sum_of_squares(a.args[0]) and b.is_constant:
            return a.args[0] < _least_square(b.data, precision)
        case "floor":
            return _floor(a, 2.0**precision.fraction_bits)
        case "pow":
            return ops.select(ops.equal(b, 0), 1.0, ops.exp(b * ops.log(a)))
        case "interp2":
            return as_expr(node.data.value(a, b, take=ops.lookup, segment=_segment))
        case "interp_slope":
            return ops.lookup(node.data.slopes, _segment(node.data, a))
        case "interp":
            curve, segment = node.data, _segment(node.data, a)
            rise = ops.lookup(curve.slopes, segment) * (a - ops.lookup(curve.x, segment))
            return ops.lookup(curve.y, segment) + rise
    return rebuild(node, *args)


def _is_sum_of_squares(node: Expr) -> bool:
    while node.op == "add" and _is_sum_of_squares(node.args[1]):
        node = node.args[0]
    return node.op == "mul" and node.args[0] is node.args[1]


def _least_square(length: float, precision: Precision) -> float:
    """The least number whose rounded root reaches the length."""
    word, bound = f"uint{precision.bits}", precision.round(length)

    def number(bits: int) -> Any:
        return np.array(bits, word).view(precision.dtype)

    infinity = int(np.array(np.inf, precision.dtype).view(word))
    return float(number(bisect_left(range(infinity), bound, key=lambda k: np.sqrt(number(k)))))


def _floor(x: Expr, all_whole_from: float) -> Expr:
    shift = ops.select(x < 0, -all_whole_from, all_whole_from)
    near = ops.select(abs(x) < all_whole_from, (x + shift) - shift, x)
    return ops.select(near > x, near - 1, near)


def _segment(curve: Curve, x: Expr) -> Expr:
    """A binary search of fixed length."""
    first, count = constant(0, INT), len(curve.slopes)
    while count > 1:
        probe = first + count // 2
        first = ops.select(x >= ops.lookup(curve.x, probe), probe, first)
        count -= count // 2
    return first

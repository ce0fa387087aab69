"""The functions of expressions. Arithmetic and comparisons are operators of `Expr`."""

import math
from collections.abc import Iterable

from rtobs.codegen.expr import REAL, Expr, Type, Value, apply, as_expr, constant
from rtobs.codegen.numeric import Curve, Surface

LARGEST_UNROLLED_POWER = 64
_PARTS = 4


def select(condition: Expr, if_true: Value, if_false: Value) -> Expr:
    """Two Python ints give an INT; write 1.0 for a real."""
    return apply("select", condition, if_true, if_false)


def equal(a: Value, b: Value) -> Expr:
    return apply("eq", a, b)


def is_nan(x: Expr) -> Expr:
    return ~equal(x, x)


def cast(x: Expr, kind: Type) -> Expr:
    """Convert an INT or a WORD. Reals do not convert: C leaves that undefined for NaN."""
    if x.type is REAL:
        raise TypeError("A real cannot be cast; use ops.bits.")
    return x if x.type is kind else apply("cast", x, data=kind)


def bits(x: Value) -> Expr:
    return apply("bits", x)


def from_bits(word: Expr) -> Expr:
    return apply("from_bits", word)


def lookup(values: Iterable[float], index: Expr) -> Expr:
    """An entry of a constant table. The index must be valid even where the result goes unused."""
    return apply("lookup", index, data=tuple(float(value) for value in values))


def interp(curve: Curve, x: Value) -> Expr:
    return apply("interp", x, data=curve)


def interp2(surface: Surface, x: Value, y: Value) -> Expr:
    return apply("interp2", x, y, data=surface)


def minimum(a: Value, b: Value) -> Expr:
    """The smaller, or `b` if either is NaN."""
    return apply("min", a, b)


def maximum(a: Value, b: Value) -> Expr:
    """The larger, or `b` if either is NaN."""
    return apply("max", a, b)


def clip(x: Value, low: Value, high: Value) -> Expr:
    """NaN becomes `low`."""
    return minimum(maximum(x, low), high)


def sign(x: Value) -> Expr:
    return apply("sign", x)


def floor(x: Value) -> Expr:
    return apply("floor", x)


def turns(angle: Value, period: float = math.tau) -> Expr:
    """The nearest whole number of turns, for angles below four million turns."""
    return apply("nearest", as_expr(angle) / period)


def wrap(angle: Value) -> Expr:
    """The same angle within half a turn of zero."""
    return angle - math.tau * turns(angle)


def sqrt(x: Value) -> Expr:
    return apply("sqrt", x)


def sin(x: Value) -> Expr:
    return apply("sin", x)


def cos(x: Value) -> Expr:
    return apply("cos", x)


def tan(x: Value) -> Expr:
    return apply("tan", x)


def atan2(y: Value, x: Value) -> Expr:
    return apply("atan2", y, x)


def exp(x: Value) -> Expr:
    return apply("exp", x)


def log(x: Value) -> Expr:
    return apply("log", x)


def tanh(x: Value) -> Expr:
    return apply("tanh", x)


def sigmoid(x: Value) -> Expr:
    return 0.5 + 0.5 * tanh(0.5 * x)


def power(base: Value, exponent: Value) -> Expr:
    """Whole and half powers become products and roots; others need a base of at least zero."""
    base, exponent = as_expr(base), as_expr(exponent)
    simple = exponent.is_constant and abs(exponent.data) <= LARGEST_UNROLLED_POWER
    if base.is_constant or not simple or 2 * exponent.data % 1:
        return apply("pow", base, exponent)
    if exponent.data < 0:
        return 1 / power(base, -exponent)
    if exponent.data % 1:
        return sqrt(base) * power(base, exponent - 0.5)
    if exponent.data == 0:
        return constant(1)
    half = power(base, exponent.data // 2)
    return half * half * base if exponent.data % 2 else half * half


def total(terms: Iterable[Value]) -> Expr:
    """The sum, from left to right."""
    return sum(terms, start=constant(0))  # type: ignore[return-value]


def staggered_total(terms: Iterable[Value]) -> Expr:
    """A sum in interleaved parts, so that no addition has to wait for the one before."""
    listed = list(terms)
    return total(total(listed[part::_PARTS]) for part in range(_PARTS))


def dot(left: Iterable[Value], right: Iterable[Value]) -> Expr:
    return total(a * b for a, b in zip(left, right, strict=True))

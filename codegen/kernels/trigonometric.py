"""sin, cos, tan and atan2."""

import math
from fractions import Fraction
from functools import cache

from rtobs.codegen import ops
from rtobs.codegen.expr import Expr
from rtobs.codegen.kernels.polynomials import PI, economise, horner, rounding_shift, split
from rtobs.codegen.precision import Precision


@cache
def _sine_tail(precision: Precision, first_power: int) -> list[float]:
    """The series of sin (3) or cos (2) after its leading term, in r^2, for |r| <= 1.6."""
    series = (Fraction((-1) ** (k + 1), math.factorial(2 * k + first_power)) for k in range(16))
    degree = {32: 3, 64: 7}[precision.bits] + (first_power == 2)
    return economise(series, Fraction(0), Fraction("2.56"), degree)


def _reduce(x: Expr, precision: Precision) -> tuple[Expr, Expr]:
    """x less its nearest multiple of pi, and a sign bit that is set for odd multiples."""
    shifted = x / math.pi + rounding_shift(precision)
    multiple = shifted - rounding_shift(precision)
    for part in split(PI, precision, 3):
        x = x - multiple * part
    # Only an angle too large to have any phase left gets here; keep its result bounded.
    return ops.select(x * x > 3, 0.0, x), ops.bits(shifted) << (precision.bits - 1)


def _sine(r: Expr, precision: Precision) -> Expr:
    return r + r * (r * r) * horner(_sine_tail(precision, 3), r * r)


def sin(precision: Precision, x: Expr) -> Expr:
    r, sign = _reduce(x, precision)
    return ops.from_bits(ops.bits(_sine(r, precision)) ^ sign)


def cos(precision: Precision, x: Expr) -> Expr:
    r, sign = _reduce(x, precision)
    return ops.from_bits(ops.bits(1 + r * r * horner(_sine_tail(precision, 2), r * r)) ^ sign)


def tan(precision: Precision, x: Expr) -> Expr:
    r, _ = _reduce(x, precision)
    quarter = float(precision.round(math.pi / 2))
    # The sine of the complement stays accurate near the poles, where the cosine series does not.
    complement = (quarter - abs(r)) + float(PI / 2 - Fraction(quarter))
    return _sine(r, precision) / _sine(complement, precision)


@cache
def _arctangent_tail(precision: Precision) -> list[float]:
    series = (Fraction((-1) ** (k + 1), 2 * k + 3) for k in range(24))
    return economise(series, Fraction(0), Fraction("0.172"), {32: 3, 64: 10}[precision.bits])


def atan2(precision: Precision, y: Expr, x: Expr) -> Expr:
    steep = abs(y) > abs(x)
    short, long = ops.select(steep, abs(x), abs(y)), ops.select(steep, abs(y), abs(x))
    # Past pi / 8, measure from the diagonal; one division serves both reductions.
    far = short > (math.sqrt(2) - 1) * long
    floored = ops.select(ops.equal(long, 0), 1.0, long)
    z = ops.select(far, short - long, short) / ops.select(far, short + long, floored)
    angle = z + z * (z * z) * horner(_arctangent_tail(precision), z * z)
    angle = ops.select(far, angle + math.pi / 4, angle)
    angle = ops.select(steep, math.pi / 2 - angle, angle)
    angle = ops.select(x < 0, math.pi - angle, angle)
    return ops.select(y < 0, -angle, angle)

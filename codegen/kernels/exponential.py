"""exp, log and tanh."""

import math
from fractions import Fraction
from functools import cache

from rtobs.codegen import ops
from rtobs.codegen.expr import INT, REAL, Expr
from rtobs.codegen.kernels.polynomials import LN2, economise, horner, lambert, rounding_shift, split
from rtobs.codegen.precision import Precision


@cache
def _exponential_tail(precision: Precision) -> list[float]:
    series = (Fraction(1, math.factorial(k + 2)) for k in range(20))
    return economise(series, Fraction("-0.35"), Fraction("0.35"), {32: 4, 64: 10}[precision.bits])


def exp(precision: Precision, x: Expr) -> Expr:
    """Zero below the smallest normal result; infinite from the last binade on."""
    shifted = x / float(LN2) + rounding_shift(precision)
    power, r = shifted - rounding_shift(precision), x
    for part in split(LN2, precision, 2):
        r = r - power * part
    scale = ops.from_bits((ops.bits(shifted) + precision.bias) << precision.fraction_bits)
    result = (1 + (r + r * r * horner(_exponential_tail(precision), r))) * scale
    result = ops.select(power > precision.bias, math.inf, result)
    return ops.select(power <= -precision.bias, 0.0, result)


@cache
def _logarithm_tail(precision: Precision) -> list[float]:
    series = (Fraction(2, 2 * k + 3) for k in range(14))
    return economise(series, Fraction(0), Fraction("0.0295"), {32: 2, 64: 6}[precision.bits])


def log(precision: Precision, x: Expr) -> Expr:
    places = precision.fraction_bits
    subnormal = x < precision.smallest_normal
    # The offset carries into the exponent from sqrt(2) on, leaving a fraction around one.
    root = round((math.sqrt(2) - 1) * 2**places)
    word = ops.bits(ops.select(subnormal, x * 2.0**places, x)) + (2**places - root)
    fraction = ops.from_bits((word & (2**places - 1)) + (((precision.bias - 1) << places) + root))
    bias = ops.select(subnormal, precision.bias + places, precision.bias)
    power = ops.cast(ops.cast(word >> places, INT) - bias, REAL)
    s = (fraction - 1) / (fraction + 1)
    high, low = split(LN2, precision, 2)
    tail = s * (s * s) * horner(_logarithm_tail(precision), s * s)
    result = power * high + ((s + s) + (tail + power * low))
    result = ops.select(x < math.inf, result, x)
    return ops.select(x > 0, result, ops.select(ops.equal(x, 0), -math.inf, math.nan))


# (numerator, denominator, where the result becomes 1). The first is a minimax fit, scaled so that
# its last coefficient needs no product.
TANH_RATIONALS = {
    32: (
        [3833861.5, 497042.1, 11474.609, 45.581074],
        [3833861.5, 1774994.0, 91961.086, 937.8998, 1.0],
        7.6,
    ),
    64: (*lambert(28), 18.5),
}


def tanh(precision: Precision, x: Expr) -> Expr:
    """Exactly within the sector [0, 1], which certificates rely on.

    Each coefficient of the numerator is positive and at most the denominator's. Rounding is
    monotonic, so the computed ratio lies in [0, 1].
    """
    saturates = x * x > TANH_RATIONALS[precision.bits][2] ** 2
    return ops.select(saturates, ops.select(x < 0, -1.0, 1.0), unsaturated_tanh(precision, x))


def unsaturated_tanh(precision: Precision, x: Expr) -> Expr:
    numerator, denominator, _ = TANH_RATIONALS[precision.bits]
    return x * (horner(numerator, x * x) / horner(denominator, x * x))

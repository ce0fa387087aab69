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


# (numerator, denominator, reach). The last one's reach is where the result becomes 1. Those of
# float32 are minimax fits, scaled so that the last coefficient needs no product.
TANH_RATIONALS = {
    32: [
        ([109.87745, 10.317389], [109.87745, 46.942616, 1.0], 1.25),
        ([66.32542, 7.2339516, 0.062138736], [66.32542, 29.34224, 1.0], 2.35),
        ([13465.376, 1593.918, 23.839062], [13465.376, 6082.3496, 255.95976, 1.0], 3.9),
        ([6266.098, 781.315, 15.230067, 0.029531442], [6266.098, 2870.0059, 136.4335, 1.0], 5.8),
        (
            [3833861.5, 497042.1, 11474.609, 45.581074],
            [3833861.5, 1774994.0, 91961.086, 937.8998, 1.0],
            7.6,
        ),
    ],
    64: [(*lambert(28), 18.5)],
}


def tanh(precision: Precision, x: Expr) -> Expr:
    """Exactly within the sector [0, 1], which certificates rely on.

    Each coefficient of the numerator is positive and at most the denominator's. Rounding is
    monotonic, so the computed ratio lies in [0, 1].
    """
    saturation = TANH_RATIONALS[precision.bits][-1][2]
    within = tanh_within(precision, x, saturation)
    return ops.select(x * x > saturation**2, ops.select(x < 0, -1.0, 1.0), within)


def tanh_within(precision: Precision, x: Expr, reach: float) -> Expr:
    """For |x| <= reach: the least work that keeps the kernel's error and its sector."""
    for numerator, denominator, limit in TANH_RATIONALS[precision.bits]:
        if reach <= limit:
            return x * (horner(numerator, x * x) / horner(denominator, x * x))
    return ops.tanh(x)

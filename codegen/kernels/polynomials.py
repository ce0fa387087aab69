"""Near-minimax polynomials, derived in rationals so that every machine gets the same ones."""

from collections.abc import Iterable, Sequence
from fractions import Fraction

from rtobs.codegen.expr import Expr, constant
from rtobs.codegen.precision import Precision

PI = Fraction("3.14159265358979323846264338327950288419716939937510582")
LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525")


def economise(
    series: Iterable[Fraction], low: Fraction, high: Fraction, degree: int
) -> list[float]:
    """Shorten a power series on [low, high] by subtracting Chebyshev polynomials from the top."""
    terms = list(series)
    scale, shift = 2 / (high - low), -(high + low) / (high - low)
    chebyshev, zero = [[Fraction(1)], [shift, scale]], [Fraction(0)]
    while len(chebyshev) < len(terms):
        older, last = chebyshev[-2:]
        rows = zip(last + zero, zero + last, older + 2 * zero, strict=True)
        chebyshev.append([2 * (shift * a + scale * b) - c for a, b, c in rows])
    while len(terms) > degree + 1:
        top = chebyshev[len(terms) - 1]
        terms = [a - terms[-1] / top[-1] * b for a, b in zip(terms[:-1], top, strict=False)]
    return [float(term) for term in terms]


def lambert(depth: int) -> tuple[list[float], list[float]]:
    """tanh(x) / x as a ratio of polynomials in x^2: the even and odd parts of exp's Pade form."""
    terms = [Fraction(1)]
    for k in range(1, depth + 1):
        terms.append(terms[-1] * Fraction(2 * (depth - k + 1), k * (2 * depth - k + 1)))
    return [float(term) for term in terms[1::2]], [float(term) for term in terms[::2]]


def horner(coefficients: Sequence[float], x: Expr) -> Expr:
    result = constant(0)
    for coefficient in reversed(coefficients):
        result = result * x + coefficient
    return result


def split(number: Fraction, precision: Precision, pieces: int) -> list[float]:
    """Summands of `number`; all but the last are short, so their small multiples are exact."""
    kept_bits, parts = precision.fraction_bits // 2 - 1, []
    for index in range(1, pieces):
        parts.append(Fraction(round(number * 2 ** (index * kept_bits)), 2 ** (index * kept_bits)))
        number -= parts[-1]
    return [float(part) for part in (*parts, number)]


def rounding_shift(precision: Precision) -> float:
    """Adding this leaves the nearest integer in a sum's lowest bits."""
    return 1.5 * 2.0**precision.fraction_bits

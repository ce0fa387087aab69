"""Sums and products of scaled integers, each with its range and a bound on its error.

No product is wider than 32 bits. One multiply does where the grains allow it, and otherwise the
factors are cut into halves. A constant factor costs nothing until a sum needs a common unit.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from rtobs.codegen.expr import WORD, Expr, constant
from rtobs.codegen.fixed.scales import LARGEST, TURN, power_above
from rtobs.codegen.fixed.whole import FALSE, Whole, whole, wrapped

_HALF = 15
_FEWEST_BITS, _MOST_BITS = 12, 28  # Of a coefficient.
_GRAINS_PER_COEFFICIENT = 16  # Its rounding only costs that much at the far end of a range.
_PRODUCT_BITS = 5
_LONG_MEMORY = 256  # Steps, in which the bias of a last place must stay below the grain.
_ROOM = 1.002  # For rounded coefficients and shifts, when a unit is chosen.
_NEARLY = 2.0**-45


@dataclass(frozen=True, eq=False)
class Fixed:
    """`unit * whole` is within `error` of the value that exact arithmetic gives."""

    whole: Whole
    unit: float
    error: float = 0.0
    grain: float = 0.0
    wraps: bool = False
    is_product: bool = False
    """Then it is usually far smaller than its range, and keeps more bits as a factor."""
    rounds: bool = False
    """See `Scale.rounds`."""

    @property
    def low(self) -> float:
        return self.whole.low * self.unit

    @property
    def high(self) -> float:
        return self.whole.high * self.unit

    @property
    def size(self) -> float:
        return self.whole.size * self.unit

    @property
    def spare(self) -> int:
        """How many of its last bits lie below the grain."""
        bits = math.floor(math.log2(self.grain / self.unit)) if self.grain > self.unit else 0
        return min(bits, max(self.whole.bits - _FEWEST_BITS, 0))

    def shortened(self, bits: int) -> Whole:
        """Off by less than 2^bits, when it is shifted back."""
        return (self.whole >> bits - 1) + 1 >> 1 if self.rounds and bits > 1 else self.whole >> bits

    def known(self, low: float, high: float) -> Fixed:
        """Given bounds on the exact value."""
        margin = self.error + _NEARLY * self.size
        ends = math.floor((low - margin) / self.unit), math.ceil((high + margin) / self.unit)
        return replace(self, whole=self.whole.known(*ends))


@dataclass(frozen=True, eq=False)
class Sum:
    """Any real of the program: weighted terms that are not added up yet, or NaN if `missing`."""

    terms: dict[Fixed, float] = field(default_factory=dict)
    offset: float = 0.0
    missing: Expr = FALSE
    factors: tuple[Fixed, Fixed] | None = None
    """If it is just their product."""

    @classmethod
    def of(cls, value: Fixed, missing: Expr = FALSE) -> Sum:
        return cls({value: 1.0}, 0.0, missing)

    def __add__(self, other: Sum) -> Sum:
        kept = dict(self.terms)
        for value, weight in other.terms.items():
            kept[value] = kept.get(value, 0.0) + weight
            # What is left is the rounding of doubles, as of constants that the model folds.
            if abs(kept[value]) <= 2.0**-50 * abs(weight):
                del kept[value]
        return Sum(kept, self.offset + other.offset, self.missing | other.missing)

    def __sub__(self, other: Sum) -> Sum:
        return self + other * -1.0

    def __mul__(self, factor: float) -> Sum:
        terms = {value: weight * factor for value, weight in self.terms.items() if factor}
        return Sum(terms, self.offset * factor, self.missing)

    @property
    def size(self) -> float:
        """No part of it adds up to more."""
        parts = _with_increments(self)
        return abs(self.offset) + sum(abs(w) * (v.size + v.unit) for v, w in parts)

    @property
    def grain(self) -> float:
        return max((abs(w) * value.grain for value, w in self.terms.items()), default=0.0)

    @property
    def finest(self) -> float:
        """The least unit in which it surely fits."""
        return _ROOM * self.size / LARGEST or 1.0

    @cached_property
    def fixed(self) -> Fixed:
        """Added up, in the unit that takes the fewest operations."""
        if len(self.terms) == 1 and not self.offset:
            ((value, weight),) = self.terms.items()
            if weight > 0:
                unit, error, grain = (weight * x for x in (value.unit, value.error, value.grain))
                return replace(value, unit=unit, error=error, grain=grain)
        finest = self.finest
        units, owns = [power_above(finest)], [abs(w) * v.unit for v, w in self.terms.items()]
        # Any other unit than a power of two costs a product later, unless all terms share it.
        is_shared = len({math.frexp(own)[0] for own in owns}) == 1
        for own in dict.fromkeys(owns):
            unit = own * power_above(finest / own) if own < finest else own
            # A coarse term's unit would cost the others, and the offset, their last bits.
            if unit <= max(2 * finest, self.grain / 16) and (is_shared or _is_power(unit)):
                units.append(unit)
        return min((_added(self, unit) for unit in units), key=lambda pair: pair[1])[0]

    def in_unit(self, unit: float, is_kept: bool = False) -> Fixed:
        """It must fit; see `fits`. What `is_kept` from step to step must gather no bias."""
        if self._is_in(unit):
            return replace(self.fixed, unit=unit)
        return _added(self, unit, rounds=is_kept and unit * _LONG_MEMORY > self.grain)[0]

    def fits(self, unit: float) -> bool:
        return unit >= self.finest or self._is_in(unit) or not self.size

    def _is_in(self, unit: float) -> bool:
        sizes = [weight * value.unit for value, weight in self.terms.items()]
        return sizes == [unit] and not self.offset

    def in_turns(self, period: float) -> Fixed:
        """Less whole periods. Its error counts up to whole periods too."""
        return _added(self, period / TURN, wraps=True)[0]


def aligned(*sums: Sum) -> list[Fixed]:
    """In one unit."""
    settled = [Sum.of(each.fixed) if each.terms else each for each in sums]
    units = sorted(each.fixed.unit for each in settled if each.terms)
    grains = [each.grain for each in settled if each.terms]
    finest = power_above(max((each.finest for each in settled if each.size), default=1.0))
    usable = [u for u in units if all(each.fits(u) for each in settled)]
    is_fine = usable and usable[0] <= max(2 * finest, min(grains))
    return [each.in_unit(usable[0] if is_fine else finest) for each in settled]


def scaled_product(weight: float, a: Fixed, b: Fixed) -> Sum:
    """The weight goes into a factor, since the product would lose more bits to it.

    One that keeps its sign, as a parameter does, takes it without a bias; or else the shorter.
    """

    def cost(x: Fixed) -> tuple[bool, int]:
        return x.low * x.high <= 0, x.whole.bits - x.spare + _PRODUCT_BITS * x.is_product

    short, long = sorted((a, b), key=cost)
    weighted = Sum({short: abs(weight)})
    unit = power_above(weighted.finest * long.unit) / long.unit
    is_free = _is_power(abs(weight) * a.unit * b.unit) or a.whole is b.whole
    if is_free:
        return product(a, b) * weight
    return product(weighted.in_unit(unit), long) * math.copysign(1, weight)


def product(a: Fixed, b: Fixed) -> Sum:
    spares = [max(each.spare - _PRODUCT_BITS * each.is_product, 0) for each in (a, b)]
    parts, lost = _partial_products(a, b, *spares)
    unit, grain = a.unit * b.unit, max(a.grain * b.size, b.grain * a.size)
    error = lost * unit + a.error * b.size + b.error * (a.size + a.error)
    terms = [Fixed(part, unit * 2**shift, 0.0, grain, is_product=True) for part, shift in parts]
    result = Sum(dict.fromkeys([replace(terms[0], error=error), *terms[1:]], 1.0))
    if len(parts) == 1:
        return result
    # The halves' bounds do not know of each other, and so would hide a sign.
    corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
    low = max(min(corners), 0) if a.whole.code is b.whole.code else min(corners)
    total = result.fixed
    own = replace(total, error=total.error - error + lost * unit).known(low, max(corners))
    return Sum.of(replace(own, error=total.error))


def _partial_products(
    first: Fixed, second: Fixed, spare_a: int, spare_b: int
) -> tuple[list[tuple[Whole, int]], int]:
    """Products and their shifts to the left, and the most by which they miss the product."""
    a, b = first.whole, second.whole

    def dropped(from_a: int, from_b: int) -> int:
        return ((1 << from_a) - 1) * b.size + ((1 << from_b) - 1) * (a.size + (1 << from_a))

    for excess in range(max(a.bits + b.bits - 32, 0), spare_a + spare_b + 2):
        from_a = min(max((excess + spare_a - spare_b) // 2, 0), excess)
        from_b = excess - from_a if a.code is not b.code else from_a
        x, y = first.shortened(from_a), second.shortened(from_b)
        if x.size * y.size <= LARGEST:
            return [(x * y, from_a + from_b)], dropped(from_a, from_b)
    if a.bits - spare_a < b.bits - spare_b:
        return _partial_products(second, first, spare_b, spare_a)
    cut_a, cut_b = max(a.bits - _HALF, 0), max(b.bits - _HALF, 0)
    fine_a, fine_b = max(cut_a - _HALF, 0), max(cut_b - _HALF, 0)
    high_a, high_b = a >> cut_a, b >> cut_b
    parts = [(high_a * high_b, cut_a + cut_b), ((a.last(cut_a) >> fine_a) * high_b, fine_a + cut_b)]
    if cut_b <= spare_b:
        return parts, dropped(fine_a, cut_b) + 2 ** (fine_a + cut_b)
    parts.append((high_a * (b.last(cut_b) >> fine_b), cut_a + fine_b))
    return parts, dropped(fine_a, fine_b) + 2 ** (cut_a + cut_b + 1)


class _Scaled(NamedTuple):
    """Integers to shift right and add, their error, and about how many operations they take."""

    parts: list[tuple[Whole, int]]
    error: float
    cost: int


def _added(total: Sum, unit: float, wraps: bool = False, rounds: bool = False) -> tuple[Fixed, int]:
    start = round(total.offset / unit)
    error, cost = abs(total.offset / unit - start), 2 * bool(start)
    parts: list[tuple[Whole, int, bool]] = []
    for value, weight in _with_increments(total):
        ratio = abs(weight) * value.unit / unit
        scaled = _scaled(value, ratio, _GRAINS_PER_COEFFICIENT * total.grain / unit, wraps)
        parts += [(part, shift, weight < 0) for part, shift in scaled.parts]
        error += scaled.error + sum(shift > 0 for _, shift in scaled.parts)
        error += _NEARLY * ratio * value.whole.size
        cost += scaled.cost + sum(shift != 0 for _, shift in scaled.parts)
    parts = _rounded_together(parts) if rounds else parts
    parts.sort(key=lambda part: part[2])
    carried = sum(abs(weight) * value.error for value, weight in total.terms.items())
    result = _wrapping_sum(parts, start) if wraps else _plain_sum(parts, start)
    if not wraps:  # Parts of one term move together.
        ends = [sorted((weight * v.low, weight * v.high)) for v, weight in total.terms.items()]
        low, high = ((total.offset + sum(end[k] for end in ends)) / unit for k in (0, 1))
        result = result.known(math.floor(low - error), math.ceil(high + error))
    largest = max(total.terms, key=lambda v: abs(total.terms[v]) * v.size, default=None)
    is_product = bool(largest and largest.is_product)
    return Fixed(result, unit, carried + error * unit, total.grain, wraps, is_product), cost


def _with_increments(total: Sum) -> Iterable[tuple[Fixed, float]]:
    """In a weight near 1 it is the difference that matters, as in a slow decay."""
    for value, weight in total.terms.items():
        is_short = (weight * 2**_FEWEST_BITS).is_integer() and abs(weight - 1) > 2**-6
        if (
            0 < abs(weight - 1) < 0.25
            and not is_short
            and len(total.terms) + bool(total.offset) > 1
        ):
            yield from ((value, 1.0), (value, weight - 1))
        else:
            yield value, weight


def _rounded_together(parts: list[tuple[Whole, int, bool]]) -> list[tuple[Whole, int, bool]]:
    """Those that lose bits become one, rounded to the nearest. Its error is no more than theirs."""
    fine = sorted((part for part in parts if part[1] > 0), key=lambda part: part[2])
    for kept in range(min([5, *(shift for _, shift, _ in fine)]) if fine else 0, 0, -1):
        if sum((part >> shift - kept).size for part, shift, _ in fine) + 2**kept <= LARGEST:
            total = _plain_sum([(part, n - kept, sign) for part, n, sign in fine], 2 ** (kept - 1))
            return [*(part for part in parts if part[1] <= 0), (total, kept, False)]
    return parts


def _plain_sum(parts: list[tuple[Whole, int, bool]], start: int) -> Whole:
    result = whole(0)
    for part, shift, is_negative in parts:
        term = part >> shift
        result = result - term if is_negative else result + term if result.size else term
    return result + start if start else result


def _wrapping_sum(parts: list[tuple[Whole, int, bool]], start: int) -> Whole:
    word = constant(start % TURN, WORD)
    for part, shift, is_negative in parts:
        if shift > -32:
            term = part.word << -shift if shift < 0 else (part >> shift).word
            word = word - term if is_negative else word + term
    return wrapped(word)


def _scaled(value: Fixed, ratio: float, tolerance: float, wraps: bool) -> _Scaled:
    """`ratio` times the integer."""
    x, size = value.whole, max(value.whole.size, 1)
    power = round(math.log2(ratio))
    if abs(ratio / 2.0**power - 1) < _NEARLY or ratio * size < 0.5:
        return _Scaled([(x, -power)], abs(ratio - 2.0**power) * size, 0)
    if wraps and abs(round(ratio) / ratio - 1) < _NEARLY:
        return _Scaled([(wrapped(x.word * (round(ratio) % TURN)), 0)], 0.0, 2)
    wanted = min(max(tolerance / (ratio * size), 2.0**-_MOST_BITS), 2.0 ** -(_FEWEST_BITS + 1))
    most = math.floor(math.log2(LARGEST / (_ROOM * ratio * size)))
    for after in dict.fromkeys([min(0, most), most]):
        for before in range(value.spare + 1):
            exact = ratio * 2.0 ** (before + after)
            miss = abs(round(exact) / exact - 1)
            if miss <= wanted:
                # Bits to spare go half to the coefficient.
                before += (value.spare - before) // 2 if before and miss > _NEARLY else 0
                factor = round(ratio * 2.0 ** (before + after))
                held = factor / 2.0 ** (before + after)
                error = abs(ratio - held) * size + held * (2**before - 1)
                return _Scaled([(value.shortened(before) * factor, after)], error, 2 + bool(before))
    for bits in (_HALF, 2 * _HALF):
        shift = bits - math.frexp(ratio)[1]
        factor = round(ratio * 2.0**shift)
        if abs(factor / 2.0**shift / ratio - 1) <= wanted:
            break
    parts, lost = _partial_products(value, Fixed(whole(factor), 1.0), value.spare, 0)
    error = abs(ratio - factor / 2.0**shift) * size + lost / 2.0**shift
    return _Scaled([(part, shift - left) for part, left in parts], error, 4 * len(parts))


def _is_power(unit: float) -> bool:
    return math.frexp(unit)[0] == 0.5

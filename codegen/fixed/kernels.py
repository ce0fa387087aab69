"""Functions of scaled integers. Each interpolates in a table, and none divides or loops."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.expr import INT, WORD, Expr
from rtobs.codegen.fixed.arithmetic import Fixed, Sum, aligned
from rtobs.codegen.fixed.scales import LARGEST, TURN, power_above
from rtobs.codegen.fixed.whole import Whole, choose, whole, wrapped
from rtobs.codegen.program import Program

ERRORS = {
    "sin": 8e-5,
    "tanh": 1e-4,
    "atan2": 2.5e-4,
    "log": 4e-5,
    "exp": 1.2e-5,
    "sqrt": 1e-5,
    "reciprocal": 7e-5,
}
"""The last three are relative, and the last place of their result comes on top."""

_ONE = 22  # The binary places of a table's values.
_TANH_REACH = 8
_LARGEST_EXPONENT = 40


class Kernels:
    def __init__(self, program: Program, needs_errors: bool = True) -> None:
        self.program, self.needs_errors = program, needs_errors

    def entry(self, name: str, table: Sequence[int], index: Whole, step: int = 0) -> Whole:
        if not 0 <= index.low + step <= index.high + step < len(table):
            raise OverflowError("An index could leave its table.")
        values = self.program.constants(name, table, INT, "For linear interpolation.")
        return Whole(values[index.code + step], min(table), max(table))

    def sin(self, x: Sum) -> Fixed:
        angle = x.in_turns(math.tau)
        place = wrapped(angle.whole.word >> 8).known(0, 2**24 - 1)
        value = self._between("sin", np.sin(np.arange(257) * math.tau / 256), place, 16)
        return Fixed(value, 2.0**-_ONE, angle.error + ERRORS["sin"], angle.grain)

    def tanh(self, x: Sum) -> Fixed:
        reach = _TANH_REACH * 2**18
        place = _clipped(x, 2.0**-18, 1 - reach, reach - 1)
        value = self._between("tanh", np.tanh(np.arange(257) / 32), abs(place.whole), 13)
        signed = choose(place.whole.below(0), -value, value)
        return Fixed(signed, 2.0**-_ONE, place.error + ERRORS["tanh"], place.grain)

    def exp(self, x: Sum) -> Fixed:
        given = x.fixed
        if given.high + given.error > _LARGEST_EXPONENT:
            raise InputError(_unbounded(f"the argument of exp can reach {given.high:.3g}"))
        top, most = given.high, math.exp(given.high + given.error)
        # How many times the largest result is to be halved.
        halvings = _clipped(
            (Sum({}, top) - Sum.of(given)) * (1 / math.log(2)), 2.0**-24, 0, 31 << 24
        )
        part = self._between("exp2", 2.0 ** -(np.arange(129) / 128), halvings.whole.last(24), 17)
        value, unit = (part >> -8) >> (halvings.whole >> 24), math.exp(top) / 2**30
        error = most * (ERRORS["exp"] + math.expm1(math.log(2) * halvings.error)) + 2 * unit
        return Fixed(value, unit, error, max(math.exp(given.low) * given.grain, unit))

    def log(self, x: Fixed) -> Sum:
        least = self._least(x, "the argument of log")
        (mantissa,), pairs = self._normalised(x.whole)
        part = self._quarter_to_one(np.log, mantissa)
        error = x.error / least + ERRORS["log"]
        terms = {
            Fixed(part, 2.0**-_ONE, error, x.grain / x.size): 1.0,
            Fixed(pairs, math.log(4)): -1.0,
        }
        result = Sum(terms, math.log(x.unit * 2**31)).fixed
        return Sum.of(result.known(math.log(least), math.log(x.high + x.error)))

    def sqrt(self, x: Fixed) -> Fixed:
        """It is 0 below zero."""
        (mantissa,), pairs = self._normalised(x.whole.at_least(1))
        root = (self._quarter_to_one(np.sqrt, mantissa) >> -8) >> pairs
        unit, most = math.sqrt(x.unit * 2**31) / 2**30, math.sqrt(max(x.high, 0) + x.error)
        least = math.sqrt(max(x.low - x.error, 0))
        carried = min(math.sqrt(x.error), x.error / (2 * least) if least else math.inf)
        error = carried + ERRORS["sqrt"] * most + unit
        grain = x.grain / (2 * most) if most else 0.0
        return Fixed(choose(x.whole.below(1), 0, root), unit, error, grain).known(least, most)

    def reciprocal(self, x: Fixed) -> Sum:
        if x.high < 0:
            return self.reciprocal((Sum.of(x) * -1.0).fixed) * -1.0
        least = self._least(x, "a divisor")
        (mantissa,), pairs = self._normalised(x.whole)
        part = self._quarter_to_one(np.reciprocal, mantissa) >> -6
        value = part >> (whole(pairs.high) - pairs) * 2
        unit = 4.0**pairs.high / (x.unit * 2**31) / 2**28
        error = x.error / (least * x.low) + ERRORS["reciprocal"] / x.low + unit
        result = Fixed(value, unit, error, x.grain / x.high**2)
        return Sum.of(result.known(1 / (x.high + x.error), 1 / least))

    def atan2(self, y: Sum, x: Sum) -> Fixed:
        """A wrapping angle, so half a turn comes out as -pi."""
        up, across = aligned(*(with_room(each.fixed) for each in (y, x)))
        a, b = abs(up.whole), abs(across.whole)
        is_steep = self.program.named("is_steep", b.below(a))
        names, why = ["larger", "smaller"], "For atan2, divide the smaller side by the larger."
        larger, smaller = self._where(is_steep, [a.word, b.word], [b.word, a.word], names, why)
        odd = wrapped(larger | 1).known(max(a.low, b.low, 1), max(a.high, b.high) | 1)
        (large, small), _ = self._normalised(odd, wrapped(smaller).known(0, odd.high))
        inverse = self._quarter_to_one(np.reciprocal, large, places=20) >> 6
        # The smaller over the larger is at most 1, but for the reciprocal's error.
        ratio = ((small >> 16) * inverse).known(0, 2**29 + 2**22)
        octant = (
            self._between("atan", np.arctan(np.arange(66) / 64) / math.tau, ratio, 23, 26) >> -6
        )
        quadrant = choose(is_steep, whole(TURN // 4) - octant, octant).word
        half = ops.select(across.whole.below(0), TURN // 2 - quadrant, quadrant)
        angle = wrapped(ops.select(up.whole.below(0), half * (TURN - 1), half))
        for name, value in (("ratio", ratio.code), ("octant", octant.code), ("half_turn", half)):
            self.program.named(f"atan2_{name}", value)
        moved = math.hypot(up.error, across.error) + up.unit
        radius = math.hypot(a.low, b.low) * up.unit
        at_cut = across.low - moved <= 0 and up.low - moved - 1e-3 * across.size <= 0 <= (
            up.high + moved + 1e-3 * across.size
        )
        is_sure = radius > moved and not at_cut
        error = math.asin(moved / radius) + ERRORS["atan2"] if is_sure else math.tau
        if across.low >= 0:
            angle = angle.known(-TURN // 4, TURN // 4)  # It is `quadrant`, with a sign.
        return Fixed(angle, math.tau / TURN, error, ERRORS["atan2"], wraps=across.low < 0)

    def _least(self, x: Fixed, what: str) -> float:
        """A bound above zero on the exact value, or on the integer if no error is needed."""
        if x.low <= 0:
            raise InputError(_unbounded(f"{what} can be anything from {x.low:.3g} to {x.high:.3g}"))
        if x.low > x.error or not self.needs_errors:
            return x.low - x.error if x.low > x.error else x.low
        raise InputError(_unbounded(f"{what} can be {x.low:.3g}, and be off by {x.error:.3g},"))

    def _normalised(self, x: Whole, *smaller: Whole) -> tuple[list[Whole], Whole]:
        """Times 4^n, so that x is at least 2^29; and n. The others must be from 0 to x."""
        sure, most = ((31 - end.bit_length()) // 2 for end in (x.high, x.low))
        words = [(each >> -2 * sure).word for each in (x, *smaller)]
        pairs = whole(sure).word
        names = ["normalised", *["shifted_with_it"] * len(smaller), "pairs_of_places"]
        for step in (8, 4, 2, 1):
            if step <= most - sure:
                is_small = ops.equal(words[0] >> 31 - 2 * step, 0)
                shifted = [word << 2 * step for word in words]
                why = f"Shift by {2 * step} places, towards the range of the table."
                changed = [*shifted, pairs + step]
                *words, pairs = self._where(is_small, changed, [*words, pairs], names, why)
        # Each step is taken just if it leaves x below 2^31, and together they can make any n.
        first, *others = map(wrapped, words)
        results = [first.known(2**29, LARGEST), *(each.known(0, LARGEST) for each in others)]
        return results, wrapped(pairs).known(sure, most)

    def _where(
        self, condition: Expr, changed: list[Expr], others: list[Expr], names: list[str], why: str
    ) -> list[Expr]:
        """One branch for several choices."""
        program = self.program
        places = [
            program.local(name, kind=WORD, initial=w) for name, w in zip(names, others, strict=True)
        ]
        with program.when(condition):
            program.note(why)
            for place, word in zip(places, changed, strict=True):
                place.set(word)
        return [place.get() for place in places]

    def _quarter_to_one(
        self, function: Callable[[Floats], Floats], mantissa: Whole, places: int = _ONE
    ) -> Whole:
        return self._between(
            function.__name__, function(np.arange(64, 257) / 256), mantissa, 23, places, first=64
        )

    def _between(
        self, name: str, values: Floats, place: Whole, bits: int, places: int = _ONE, first: int = 0
    ) -> Whole:
        """Entry k of the table, counted from `first`, is the value at k * 2^bits."""
        table = [int(value) for value in np.rint(values * 2.0**places)]
        steepest = int(abs(np.diff(table)).max())
        left, right = (self.entry(name, table, place >> bits, step - first) for step in (0, 1))
        rise = (right - left).known(-steepest, steepest)  # They are neighbours.
        kept = min(bits, 31 - steepest.bit_length())
        value = left + (rise * (place >> bits - kept).last(kept) >> kept)
        self.program.named(f"{name}_between", value.code)
        return value.known(min(table), max(table))  # It lies between the two.


def with_room(x: Fixed) -> Sum:
    """So that it can be negated."""
    total = Sum.of(x)
    return total if x.whole.size <= LARGEST else Sum.of(total.in_unit(2 * x.unit))


def _clipped(x: Sum, unit: float, low: int, high: int) -> Fixed:
    """In this unit, and held between two integers. That is no part of its error."""
    places = 0 if x.fits(unit) else int(math.log2(power_above(x.finest / unit)))
    if (1 << places) > high - low:
        raise InputError(_unbounded(f"the argument of a function can reach {x.size:.3g}"))
    coarse = x.in_unit(unit * 2**places)
    held = coarse.whole.at_least(-(-low >> places)).at_most(high >> places)
    extra = coarse.unit if places else 0.0
    return replace(coarse, whole=held >> -places, unit=unit, error=coarse.error + extra)


def _unbounded(cause: str) -> str:
    return (
        f"estimator.precision: {cause} within the ranges, so fixed32 has no scale for the result."
        " Narrow the ranges, or limit it with max() or clip()."
    )

"""Integer expressions that carry their bounds. To build one that could overflow raises an error.

This is the proof that nothing overflows: the pass makes its arithmetic from these alone.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from rtobs.codegen import ops
from rtobs.codegen.expr import BOOL, INT, WORD, Expr, apply, constant
from rtobs.codegen.fixed.scales import LARGEST, MISSING

TRUE, FALSE = constant(True, BOOL), constant(False, BOOL)


@dataclass(frozen=True)
class Whole:
    code: Expr
    low: int = MISSING
    high: int = LARGEST
    signed: Whole | None = None
    """That of which this is the absolute value."""

    @property
    def size(self) -> int:
        return max(-self.low, self.high)

    @property
    def bits(self) -> int:
        """The least n for which no size is above 2^n."""
        return max(self.size - 1, 0).bit_length()

    @property
    def word(self) -> Expr:
        """For arithmetic that is meant to wrap."""
        if self.code.is_constant:
            return constant(self.code.data % 2**32, WORD)
        is_word = self.code.op == "cast" and self.code.args[0].type is WORD
        return self.code.args[0] if is_word else ops.cast(self.code, WORD)

    def __add__(self, other: Whole | int) -> Whole:
        b = whole(other)
        return _checked(self.code + b.code, [self.low + b.low, self.high + b.high])

    def __sub__(self, other: Whole | int) -> Whole:
        b = whole(other)
        return _checked(self.code - b.code, [self.low - b.high, self.high - b.low])

    def __mul__(self, other: Whole | int) -> Whole:
        b = whole(other)
        corners = [x * y for x in (self.low, self.high) for y in (b.low, b.high)]
        if self.code is b.code:
            corners = [max(corner, 0) for corner in corners]
        return _checked(self.code * b.code, corners)

    def __neg__(self) -> Whole:
        return _checked(-self.code, [-self.low, -self.high])

    def __abs__(self) -> Whole:
        if self.low >= 0:
            return self
        code = choose(self.below(0), -self, self).code
        return replace(_checked(code, [max(-self.high, 0), self.size]), signed=self)

    def __rshift__(self, places: Whole | int) -> Whole:
        """Rounding down. A negative number of places shifts to the left."""
        if isinstance(places, Whole):
            if not 0 <= places.low <= places.high <= 31:
                raise OverflowError(f"A shift by {places.low} to {places.high} is undefined.")
            ends = [x >> n for x in (self.low, self.high) for n in (places.low, places.high)]
            return _checked(apply("shr", self.code, places.code), ends)
        if places <= 0:
            return self * 2**-places if places and self.size else self
        return _checked(self.code >> min(places, 31), [self.low >> places, self.high >> places])

    def last(self, bits: int) -> Whole:
        """What a shift by `bits` drops."""
        return _checked(self.code & (2**bits - 1), [0, 2**bits - 1])

    def below(self, other: Whole | int) -> Expr:
        low, high = (other, other) if isinstance(other, int) else (other.low, other.high)
        if self.high < low or self.low >= high:
            return constant(self.high < low, BOOL)
        if self.signed and low > 0:  # One unsigned comparison tests both ends.
            most = (whole(other) - 1).word
            return self.signed.word + most <= most + most
        return self.code < whole(other).code

    def at_least(self, other: Whole | int) -> Whole:
        b = whole(other)
        larger = choose(self.below(b), b, self)
        return larger.known(max(self.low, b.low), larger.high)

    def at_most(self, other: Whole | int) -> Whole:
        b = whole(other)
        smaller = choose(b.below(self), b, self)
        return smaller.known(smaller.low, min(self.high, b.high))

    def known(self, low: int, high: int) -> Whole:
        """With bounds that follow from more than the bounds of its operands. Say why."""
        return Whole(self.code, max(low, self.low), min(high, self.high))


def whole(value: Whole | int) -> Whole:
    return value if isinstance(value, Whole) else Whole(constant(value, INT), value, value)


def wrapped(word: Expr) -> Whole:
    if word.is_constant:
        return whole((word.data - MISSING) % 2**32 + MISSING)
    is_int = word.op == "cast" and word.args[0].type is INT
    return Whole(word.args[0] if is_int else ops.cast(word, INT))


def choose(condition: Expr, if_true: Whole | int, if_false: Whole | int) -> Whole:
    a, b = whole(if_true), whole(if_false)
    if condition.is_constant:
        return a if condition.data else b
    return Whole(ops.select(condition, a.code, b.code), min(a.low, b.low), max(a.high, b.high))


def _checked(code: Expr, ends: Iterable[int]) -> Whole:
    low, *_, high = sorted(ends)
    if max(-low, high) > LARGEST:
        raise OverflowError(f"An integer could reach from {low} to {high}.")
    return whole(low) if low == high else Whole(code, low, high)

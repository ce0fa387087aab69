"""What an integer stands for, in a program's arguments and in its state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rtobs.base.floats import Floats

LARGEST = 2**31 - 1
MISSING = -(2**31)
"""It takes the place of NaN."""
TURN = 2**32
ABSURD = 1e18
"""As in float32, a number this large is a fault, and no reading."""


def power_above(size: float) -> float:
    """The least power of two that is larger."""
    return math.ldexp(1.0, math.frexp(size)[1])


@dataclass(frozen=True)
class Scale:
    """The value is `offset + unit * integer`."""

    unit: float
    grain: float
    """A product may ignore this much of the value, since it is lost in noise."""
    low: int = MISSING
    high: int = LARGEST
    """A store saturates at these."""
    offset: float = 0.0
    wraps: bool = False
    """The integers go once round a turn."""
    may_be_missing: bool = False
    error: float = 0.0
    """How far a stored value may be from the one that it stands for."""
    rounds: bool = False
    """Drop its last bits by rounding. To cut them off is quicker, but an integral sums the bias."""
    read_within: tuple[int, int] = (MISSING, LARGEST)
    """An argument, which may be any integer, is held to these as it is read."""

    @property
    def description(self) -> str:
        if self.wraps:
            return f"It wraps: 2^32 is {self.unit * TURN:.9g}."
        return f"2^{math.log2(self.unit):g}"

    def saturates(self, value: float) -> bool:
        return not self.wraps and (
            value < (self.low - 1) * self.unit or value > (self.high + 1) * self.unit
        )

    def clamped(self, low: float, high: float) -> "Scale":
        """To a little beyond these, so that a value outside them is still seen to be."""
        first, last = (
            math.trunc((end + side * (abs(end) or high - low) / 256) / self.unit)
            for end, side in ((low, -1), (high, 1))
        )
        # The margin of an end that is near zero can be less than a count.
        first, last = min(first, round(low / self.unit) - 1), max(last, round(high / self.unit) + 1)
        ends = max(first, -LARGEST), min(last, LARGEST)
        return self if self.wraps else replace(self, read_within=ends)

    @classmethod
    def filling(cls, size: float, grain: float) -> "Scale":
        """For a signal from outside. Every integer is a value, and the largest exceed `size`."""
        unit = power_above(size * (1 + 2.0**-20)) / 2**31
        return cls(unit, grain, may_be_missing=True, error=unit / 2)

    @classmethod
    def between(cls, low: float, high: float, grain: float, bits: int = 30) -> "Scale":
        """The bits above `bits` leave room for sums."""
        unit = power_above(max(-low, high)) / 2**bits
        return cls(unit, grain, math.floor(low / unit), math.ceil(high / unit))

    @classmethod
    def within(cls, low: float, high: float, grain: float) -> "Scale":
        """Like `between`, but no integer lies outside."""
        unit = cls.between(low, high, grain).unit
        return cls(unit, grain, math.ceil(low / unit), math.floor(high / unit))

    @classmethod
    def turning(cls, period: float, grain: float, centre: float = 0.0) -> "Scale":
        return cls(period / TURN, grain, offset=centre, wraps=True)


class Converter:
    """Between real units and integers, for arrays with a signal in each column."""

    def __init__(self, scales: Sequence[Scale]) -> None:
        self.scales = scales
        self.units = np.array([scale.unit for scale in scales])
        self.offsets = np.array([scale.offset for scale in scales])
        self.wraps = np.array([scale.wraps for scale in scales], bool)
        self.may_be_missing = np.array([scale.may_be_missing for scale in scales], bool)
        self._any_may_be_missing = bool(self.may_be_missing.any())

    def integers(self, values: ArrayLike) -> NDArray[np.int32]:
        """Rounded to the nearest, and saturated. What is not a usable number is missing."""
        given = np.asarray(values, np.float64)
        usable = abs(given) < ABSURD
        whole = np.rint((np.where(usable, given, 0.0) - self.offsets) / self.units)
        if self.wraps.any():
            whole = np.where(self.wraps, (whole - MISSING) % TURN + MISSING, whole)
        return np.where(usable, whole.clip(-LARGEST, LARGEST), MISSING).astype(np.int32)

    def saturated(self, integers: NDArray[Any]) -> NDArray[np.bool_]:
        """For each row."""
        return np.asarray(((abs(integers) == LARGEST) & ~self.wraps).any(axis=-1))

    def row(self, values: list[float]) -> tuple[list[int], bool]:
        """`integers` and `saturated` for one row, where NumPy's overhead would be all the cost."""
        result, is_saturated = [], False
        for value, scale in zip(values, self.scales, strict=True):
            if not abs(value) < ABSURD:
                result.append(MISSING)
                continue
            whole = round((value - scale.offset) / scale.unit)
            if scale.wraps:
                whole = max((whole - MISSING) % TURN + MISSING, -LARGEST)
            elif abs(whole) >= LARGEST:
                whole, is_saturated = LARGEST if whole > 0 else -LARGEST, True
            result.append(whole)
        return result, is_saturated

    def reals(self, integers: NDArray[Any]) -> Floats:
        values: Floats = self.offsets + self.units * integers
        if self._any_may_be_missing:
            values[self.may_be_missing & (integers == MISSING)] = np.nan
        return values

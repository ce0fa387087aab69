"""The formats that a program can compute in: two of IEEE's, and fixed point."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from rtobs.base.floats import Floats

PrecisionName = Literal["float32", "float64", "fixed32"]
_GAIN_BITS = 12


@dataclass(frozen=True)
class Precision:
    name: PrecisionName
    bits: int
    fraction_bits: int
    bias: int
    stored_as: str = ""

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.stored_as or self.name)

    @property
    def is_fixed(self) -> bool:
        return self.name == "fixed32"

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounded operation."""
        return 2.0 ** -(self.fraction_bits + 1)

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    def round(self, values: ArrayLike) -> Floats:
        """The values that a program of this precision would hold."""
        with np.errstate(over="ignore"):
            return np.asarray(values, dtype=np.float64).astype(self.dtype).astype(np.float64)

    def round_gains(self, values: ArrayLike) -> Floats:
        """A gain need not be exact, and in fixed point a short one makes a cheap, exact product."""
        if not self.is_fixed:
            return self.round(values)
        fraction, exponent = np.frexp(np.asarray(values, np.float64))
        return np.asarray(np.ldexp(np.rint(fraction * 2**_GAIN_BITS), exponent - _GAIN_BITS))

    def round_towards(self, values: ArrayLike, towards: ArrayLike) -> Floats:
        """Each value if the format holds it, or else its neighbour on the side of `towards`."""
        exact, nearest = np.asarray(values, np.float64), self.round(values)
        up = np.asarray(towards) > exact
        end = np.where(up, np.inf, -np.inf).astype(self.dtype)
        with np.errstate(over="ignore"):
            neighbour = np.nextafter(nearest.astype(self.dtype), end)
        return np.where(np.where(up, nearest < exact, nearest > exact), neighbour, nearest)


FLOAT32 = Precision("float32", 32, 23, 127)
FLOAT64 = Precision("float64", 64, 52, 1023)
# Such a program is recorded with exact reals, and `codegen.fixed` turns it into one of INTEGERS.
FIXED32 = Precision("fixed32", 32, 52, 1023, "float64")
INTEGERS = Precision("fixed32", 32, 0, 0, "int32")
PRECISIONS = {precision.name: precision for precision in (FLOAT32, FLOAT64, FIXED32)}

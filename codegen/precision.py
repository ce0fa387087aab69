"""The two IEEE formats a program can compute in."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from rtobs.base.floats import Floats

PrecisionName = Literal["float32", "float64"]


@dataclass(frozen=True)
class Precision:
    name: PrecisionName
    bits: int
    fraction_bits: int
    bias: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.name)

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


FLOAT32 = Precision("float32", 32, 23, 127)
FLOAT64 = Precision("float64", 64, 52, 1023)
PRECISIONS = {precision.name: precision for precision in (FLOAT32, FLOAT64)}

"""What a state or a sample is: how it is stored, corrected and compared."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.codegen.kernels.polynomials import PI
from rtobs.codegen.precision import Precision

Values = NDArray[Any]
"""Numbers, with the entries along the last axis, or a vector of expressions."""


class Space:
    """A value has `size` entries. A correction, an error or a noise has `error_size`.

    An entry with a period, such as an angle, is the same after a whole turn; the others have a
    period of 0. `scale` is the size of a typical error. A counter lies about its `centres` entry,
    and not about zero.
    """

    def __init__(
        self, periods: Iterable[float], scale: Floats, centres: Floats | float = 0.0
    ) -> None:
        self.periods, self.scale = np.array([*periods], float), scale
        self.size = self.error_size = len(self.periods)
        self.centres: list[float] = np.broadcast_to(centres, self.size).tolist()
        self.wraps = self.periods > 0
        # Beyond this, a difference is taken for one the other way round.
        self.largest_difference = np.where(self.wraps, self.periods / 2, np.inf)

    def retract(self, value: Values, correction: Values) -> Values:
        """The value, corrected. It may be some turns from the `canonical` one."""
        return np.asarray(value + correction)

    def difference(self, a: Values, b: Values) -> Values:
        """The smallest correction that takes b to a."""
        return self._about(a - b, [0.0] * self.size)

    def canonical(self, value: Values) -> Values:
        """The same value, with each entry within half a turn of its centre."""
        return self._about(value, self.centres)

    def _about(self, value: Values, centres: list[float]) -> Values:
        result = value.copy()
        for i in np.flatnonzero(self.wraps).tolist():
            result[..., i] = self.nearest(i, value[..., i][()], centres[i])
        return result

    def nearest(self, i: int, value: Any, centre: Any = 0.0) -> Any:
        """A value of entry i, or an array of them, on the turn that is nearest to `centre`."""
        if not self.wraps[i]:
            return value
        period = float(self.periods[i])
        if isinstance(value, Expr):
            return value - period * ops.turns(value - centre, period)
        return value - period * np.rint((value - centre) / period)

    def embedded(self, i: int, value: Expr) -> list[Expr]:
        """Coordinates of entry i that never jump: itself, or a direction if it wraps."""
        if not self.wraps[i]:
            return [value]
        angle = value * (math.tau / float(self.periods[i]))
        return [ops.cos(angle), ops.sin(angle)]

    def unwound(self, value: Exprs, turning: Exprs, precision: Precision) -> tuple[Exprs, Exprs]:
        """The value less the whole turns in `turning`, and the correction that rounding left."""
        rounded = precision.round(self.periods).tolist()
        turns, excess = [], []
        rows = zip(turning - self.centres, self.periods.tolist(), rounded, strict=True)
        for entry, period, stored in rows:
            turns.append(ops.turns(entry, period) if period else 0.0)
            excess.append(
                float(Fraction(stored) - (2 * PI if period == math.tau else Fraction(period)))
            )
        return value - as_exprs(turns) * rounded, as_exprs(turns) * excess

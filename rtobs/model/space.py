"""What a state or a sample is: how it is stored, corrected and compared."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.codegen.kernels.polynomials import PI
from rtobs.codegen.precision import Precision
from rtobs.model import rotations as quaternions

Values = NDArray[Any]
"""Numbers, with the entries along the last axis, or a vector of expressions."""


class Space:
    """A value has `size` entries. A correction, an error or a noise has `error_size`.

    An entry with a period, such as an angle, is the same after a whole turn; the others have a
    period of 0. `scale` is the size of a typical error. A counter lies about its `centres` entry,
    and not about zero.

    A unit quaternion begins at each index in `rotations`. Its correction is a turn about the
    world's axes, which takes the places of its last three entries: `errors` lists the entries
    that have one.
    """

    def __init__(
        self,
        periods: Iterable[float],
        scale: Floats,
        centres: Floats | float = 0.0,
        rotations: Sequence[int] = (),
    ) -> None:
        self.periods, self.scale = np.array([*periods], float), scale
        self.size, self.error_size = len(self.periods), len(self.periods) - len(rotations)
        self.errors = [i for i in range(self.size) if i not in rotations]
        self.rotations = [
            (slice(i, i + 4), slice(i - k, i - k + 3)) for k, i in enumerate(rotations)
        ]
        """Each one's entries in a value, and in a correction."""
        self.centres: list[float] = np.broadcast_to(centres, self.size).tolist()
        self.wraps = self.periods > 0
        # Beyond this, a difference is taken for one the other way round.
        self.largest_difference = np.where(self.wraps, self.periods / 2, np.inf)

    def retract(self, value: Values, correction: Values, rough: bool = False) -> Values:
        """The value, corrected. It may be some turns from the `canonical` one.

        If `rough`, a rotation's correction is right only to second order, as a filter's is anyway.
        """
        if not self.rotations:
            return np.asarray(value + correction)
        result = np.asarray(value + self.spread(correction))
        for stored, error in self.rotations:
            axes = correction[..., error]
            turn = quaternions.rational_exp(axes, 1) if rough else quaternions.exp(axes)
            result[..., stored] = quaternions.multiply(turn, value[..., stored])
        return result

    def difference(self, a: Values, b: Values) -> Values:
        """The smallest correction that takes b to a."""
        return self._between(self._about(a - b, [0.0] * self.size), a, b)

    def taken(self, before: Exprs, after: Exprs, correction: Exprs) -> Exprs:
        """How much of a correction is in `after`, its `retract`; rounding lost the rest."""
        result = as_exprs(after - before)[self.errors]
        for _, error in self.rotations:
            result[error] = correction[error]
        return result

    def overshoot(self, start: Exprs, change: Exprs, target: Exprs) -> Exprs:
        """The correction that takes `target` to the changed `start`. Whole turns count."""
        plain = self.spread(change) - (target - start)
        return self._between(plain, self.retract(start, change), target)

    def combined(self, first: Exprs, second: Exprs) -> Exprs:
        """The one correction that does what these two do in turn."""
        result = as_exprs(first + second)
        for _, error in self.rotations:
            turns = quaternions.exp(second[error]), quaternions.exp(first[error])
            result[error] = quaternions.log(quaternions.multiply(*turns))
        return result

    def normalised(self, value: Values) -> Values:
        """With quaternions of length 1."""
        result = value.copy()
        for stored, _ in self.rotations:
            result[..., stored] = quaternions.normalised(value[..., stored])
        return result

    def spread(self, correction: Values) -> Values:
        """Laid out as a value, with 0 for the first entry of each quaternion."""
        result = np.zeros((*correction.shape[:-1], self.size), correction.dtype)
        result[..., self.errors] = correction
        return result

    def by_value(self, value: Floats, slope: Floats) -> Floats:
        """A function's slope by the stored value, from its slope by a correction of it."""
        if not self.rotations:
            return slope
        result = self.spread(slope)
        for stored, _ in self.rotations:
            result[..., stored] = 2 * quaternions.multiply(result[..., stored], value[..., stored])
        return result

    def distances(self, error: Floats) -> Floats:
        """The error, with one column for each rotation: its angle."""
        if not self.rotations:
            return error
        result = error.copy()
        for _, axes in self.rotations:
            result[..., axes.start] = np.linalg.norm(error[..., axes], axis=-1)
        return result[..., np.unique(self.distance_of, return_index=True)[1]]

    @property
    def distance_of(self) -> NDArray[np.intp]:
        """The column of `distances` that each entry of an error goes into."""
        opens = np.ones(self.error_size, int)
        for _, axes in self.rotations:
            opens[axes] = 1, 0, 0
        return np.asarray(np.cumsum(opens) - 1)

    def _between(self, plain: Values, a: Values, b: Values) -> Values:
        if not self.rotations:
            return plain
        result = plain[..., self.errors]
        for stored, error in self.rotations:
            turn = quaternions.multiply(a[..., stored], quaternions.inverse(b[..., stored]))
            result[..., error] = quaternions.log(turn)
        return result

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
        """The value, renormalised and less the turns in `turning`; and what rounding left."""
        rounded = precision.round(self.periods).tolist()
        turns, excess = [], []
        rows = zip(turning - self.centres, self.periods.tolist(), rounded, strict=True)
        for entry, period, stored in rows:
            turns.append(ops.turns(entry, period) if period else 0.0)
            excess.append(
                float(Fraction(stored) - (2 * PI if period == math.tau else Fraction(period)))
            )
        unwound = value - as_exprs(turns) * rounded
        for entries, _ in self.rotations:
            unwound[entries] = quaternions.renormalised(unwound[entries])
        return unwound, (as_exprs(turns) * excess)[self.errors]

"""`Log`: inputs, sensors and ground truth on the model's steps."""

import math
from dataclasses import dataclass, replace

import numpy as np

from rtobs.base.floats import Floats
from rtobs.model.model import Model


@dataclass(frozen=True)
class Log:
    """Row k has the sensors at t[k], and the inputs that act from t[k] to t[k + 1].

    Columns are in the spec's order. NaN is a missing sample, or truth that was not recorded.
    """

    t: Floats
    u: Floats
    y: Floats
    truth: Floats
    notes: tuple[str, ...] = ()
    beyond: tuple[float, float] = (math.nan, math.nan)
    """Of a piece of a longer log, the stamps just before and after it."""
    name: str = ""
    """Of the files that it was read from."""

    def __len__(self) -> int:
        return len(self.t)

    def __getitem__(self, rows: slice) -> "Log":
        parts = {name: getattr(self, name)[rows] for name in ("t", "u", "y", "truth")}
        first, end, _ = rows.indices(len(self))
        before = float(self.t[first - 1]) if first > 0 else self.beyond[0]
        after = float(self.t[end]) if 0 <= end < len(self) else self.beyond[1]
        return replace(self, beyond=(before, after), **parts)

    def timed(self, model: Model) -> Floats:
        """The inputs and, with `varying_dt`, a last column with the seconds for which they act."""
        if not model.spec.varying_dt:
            return self.u
        gaps = np.nan_to_num(np.diff(np.r_[self.beyond[0], self.t, self.beyond[1]]), nan=model.dt)
        return np.column_stack([self.u, gaps[:-1] if model.inputs_act_before else gaps[1:]])

"""`Log`: inputs, sensors and ground truth on the model's fixed step."""

from dataclasses import dataclass, replace

from rtobs.base.floats import Floats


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

    def __len__(self) -> int:
        return len(self.t)

    def __getitem__(self, rows: slice) -> "Log":
        return replace(self, t=self.t[rows], u=self.u[rows], y=self.y[rows], truth=self.truth[rows])

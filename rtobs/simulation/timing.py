"""When a simulation's rows and samples come."""

import numpy as np
from numpy.typing import NDArray

from rtobs.base.floats import Floats
from rtobs.model.model import Model

_LENGTHS = 61  # Each has a noise covariance of its own.


def draw_stamps(
    rng: np.random.Generator, intervals: tuple[float, float] | None, rows: int, dt: float
) -> tuple[Floats, Floats]:
    """The stamps, and the lengths of the steps before each and after the last."""
    if not intervals:
        return np.asarray(np.round(np.arange(rows) * dt, 12)), np.broadcast_to(dt, rows + 1)
    lengths = rng.choice(np.linspace(*intervals, _LENGTHS), rows + 1)
    return np.asarray(np.round(np.r_[0, np.cumsum(lengths[1:-1])], 12)), lengths


def is_sampled(model: Model, sensor: int, t: Floats) -> NDArray[np.bool_]:
    """On the first row of each period, once it has something to report."""
    steps, line = np.arange(len(t)), [*model.spec.sensors.values()][sensor]
    if not model.spec.varying_dt:
        is_due = steps % model.sensor_every[sensor] == 0
        return np.asarray(is_due & (steps >= model.sensor_delay[sensor]))
    periods = np.floor(t / line.period + 1e-9) if line.period else steps
    return np.asarray((np.diff(periods, prepend=-1) > 0) & (t >= line.delay - 1e-12))

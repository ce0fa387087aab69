"""The logs as they would look to a network that had not been fitted to them.

A network fits its own rows better than any new ones. Noise levels tuned on those rows would trust
the model too much, so the process noise must also cover its errors on rows left out.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.signal import lfilter

from rtobs.base.floats import Floats
from rtobs.designs.tuning.learning.regression import Iterate, Refits
from rtobs.logs.log import Log
from rtobs.model.ages import taken_rows
from rtobs.training.loss import Mask


def as_if_unseen(logs: Sequence[Log], point: Iterate, refits: Refits, memory: float) -> list[Log]:
    """Each of the `refits` has the rows that it left out. Only the samples change."""
    problem, model = point.problem, point.problem.model
    starts, moved = np.flatnonzero(problem.rows.is_first), [log.y.copy() for log in logs]
    for j in range(len(model.sensors)):
        changes = [refit.path.errors[:, j] - point.path.errors[:, j] for _, refit in refits]
        extra = _spliced(changes, [rows for rows, _ in refits], memory)
        for log, y, own in zip(logs, moved, np.split(extra, starts[1:]), strict=True):
            taken = taken_rows(model, j, log.timed(model), np.arange(len(log)))
            y[:, j] += own[np.maximum(taken, 0)]
    return [replace(log, y=y) for log, y in zip(logs, moved, strict=True)]


def _spliced(series: Sequence[Floats], parts: Sequence[Mask], memory: float) -> Floats:
    """Each series on its own part. A jump between two would pass for noise, so it fades instead."""
    rows, whole, jumps = np.arange(len(series[0])), *np.zeros((2, len(series[0])))
    for values, part in zip(series, parts, strict=True):
        if (known := np.isfinite(values)).any():
            filled = np.interp(rows, rows[known], values[known])
            whole += filled * part
            jumps[1:] += filled[1:] * np.diff(part.astype(float))
    return np.asarray(whole - lfilter([1.0], [1.0, -np.exp(-1 / memory)], jumps))

"""The spikes in a log that a filter's gate will leave out, and that its fit should not see."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter

from rtobs.base.errors import counted
from rtobs.base.floats import Floats
from rtobs.designs.tuning.filter_replay import FilterReplay
from rtobs.designs.tuning.residuals import WILD_MEDIANS
from rtobs.designs.tuning.search import Objective, search
from rtobs.logs.log import Log
from rtobs.training.data import Dataset, Run
from rtobs.training.loss import Mask

_WINDOW = 7  # So a spike lasts for up to three samples.
_LARGEST_SHARE, _PASSES = 0.15, 3


def without_glitches(
    replay: FilterReplay, likeliest: Floats, data: Dataset
) -> tuple[Dataset, Floats]:
    """The logs, and the likeliest position on them.

    Fitted with its spikes, a sensor's noise level would rise until its gate let them in.
    """
    for _ in range(_PASSES):  # Some spikes hide behind others.
        logs = [_cleaned(replay, likeliest, data, run) for run in data.whole()]
        if not _lost(data.logs, logs).any():
            break
        data = replace(data, logs=logs)
        likeliest = search(Objective(replay, data.batch(held=False, by_run=True)), likeliest)
    return data, likeliest


def glitch_notes(given: Dataset, cleaned: Dataset) -> list[str]:
    counts = zip(given.model.sensors, _lost(given.logs, cleaned.logs).tolist(), strict=True)
    found = [f"{counted(count, 'spike')} in {name}" for name, count in counts if count]
    return [f"The fit left out {', '.join(found)}, as the gate will."] * bool(found)


def _lost(before: Sequence[Log], after: Sequence[Log]) -> NDArray[np.intp]:
    old, new = (sum(np.isnan(log.y).sum(axis=0) for log in logs) for logs in (before, after))
    return np.asarray(new - old)


def _cleaned(replay: FilterReplay, position: Floats, data: Dataset, run: Run) -> Log:
    model, log = replay.model, data.logs[run.log]
    _, innovation, variance = replay.run(replay.variables.values(position), data.batch(None, [run]))
    y = log.y.copy()
    for j, sensor in enumerate(map(model.spec.sensors.__getitem__, model.sensors)):
        if sensor.gate is not False and sensor.loss != "huber":
            rows = np.flatnonzero(np.isfinite(y[:, j]) & (variance[: len(y), j] > 0))
            y[rows[_is_spike(y[rows, j], innovation[rows, j], variance[rows, j])], j] = np.nan
    return replace(log, y=y)


def _is_spike(samples: Floats, innovation: Floats, variance: Floats) -> Mask:
    """Far from the prediction, and from its neighbours too, which a model's error is not."""
    # A coarse sensor that mostly repeats itself shows its noise only by such flickers.
    if len(samples) < 2 * _WINDOW or np.mean(np.diff(samples) == 0) > 0.5:
        return np.zeros(len(samples), bool)
    sizes = abs(innovation) / np.sqrt(variance)
    apart = abs(samples - median_filter(samples, _WINDOW, mode="nearest"))
    is_spike = (sizes > WILD_MEDIANS * np.median(sizes)) & (apart > abs(innovation) / 2)
    return np.asarray(is_spike & (is_spike.mean() <= _LARGEST_SHARE))

"""The spikes in a log that a filter's gate will leave out, and that its fit should not see."""

from dataclasses import replace

import numpy as np
from scipy.ndimage import median_filter

from rtobs.base.errors import counted
from rtobs.base.floats import Floats
from rtobs.designs.tuning.filter_replay import FilterReplay
from rtobs.designs.tuning.residuals import WILD_MEDIANS
from rtobs.training.data import Dataset
from rtobs.training.loss import Mask

_WINDOW = 7  # So a spike lasts for up to three samples.
_LARGEST_SHARE = 0.15


def without_glitches(
    replay: FilterReplay, position: Floats, data: Dataset
) -> tuple[Dataset, list[str]]:
    """Fitted with them, a sensor's noise level would rise until its gate let them in."""
    model, values = replay.model, replay.variables.values(position)
    sensors = [model.spec.sensors[name] for name in model.sensors]
    gated = [j for j, sensor in enumerate(sensors) if sensor.gate and sensor.loss != "huber"]
    logs, counts = [], np.zeros(len(sensors), int)
    for log, run in zip(data.logs, data.whole(), strict=True):
        _, innovation, variance = replay.run(values, data.batch(None, [run]))
        y = log.y.copy()
        for j in gated:
            rows = np.flatnonzero(np.isfinite(y[:, j]) & (variance[: len(y), j] > 0))
            spikes = rows[_is_spike(y[rows, j], innovation[rows, j], variance[rows, j])]
            y[spikes, j] = np.nan
            counts[j] += len(spikes)
        logs.append(replace(log, y=y))
    found = [
        f"{counted(count, 'spike')} in {name}"
        for name, count in zip(model.sensors, counts.tolist(), strict=True)
        if count
    ]
    if not found:
        return data, []
    return replace(data, logs=logs), [f"The fit left out {', '.join(found)}, as the gate will."]


def _is_spike(samples: Floats, innovation: Floats, variance: Floats) -> Mask:
    """Far from the prediction, and from its neighbours too, which a model's error is not."""
    # A coarse sensor that mostly repeats itself shows its noise only by such flickers.
    if len(samples) < 2 * _WINDOW or np.mean(np.diff(samples) == 0) > 0.5:
        return np.zeros(len(samples), bool)
    sizes = abs(innovation) / np.sqrt(variance)
    apart = abs(samples - median_filter(samples, _WINDOW, mode="nearest"))
    is_spike = (sizes > WILD_MEDIANS * np.median(sizes)) & (apart > abs(innovation) / 2)
    return np.asarray(is_spike & (is_spike.mean() <= _LARGEST_SHARE))

"""Judge a fit without truth, by how it predicts the sensors across gaps made in the logs.

One step ahead, a filter gains by following a sensor's own slow errors, such as the steps of an
encoder. Many steps ahead, it gains only by knowing the state.
"""

from dataclasses import replace

import numpy as np

from rtobs.base.floats import Floats
from rtobs.designs.tuning.filter_replay import FilterReplay
from rtobs.designs.tuning.residuals import Residuals
from rtobs.training.data import Dataset
from rtobs.training.loss import Batch, Mask

GAPS = 4, 16, 64, 256
"""In samples of the fastest sensor."""
CLEAR_GAIN, CLEAR_LOSS = 0.1, 0.02
_FEWEST_GAPS, _GAP_EVERY = 12, 4


def forecast_objection(replay: FilterReplay, position: Floats, data: Dataset) -> str:
    """Why not to prefer `position` to the spec's values, if there is a reason."""
    batch, values = data.batch(), replay.variables.values
    changes = []
    for gapped, scored in (with_gaps(batch, gap) for gap in GAPS):
        if scored.sum(axis=0).max() >= _FEWEST_GAPS:
            old, new = (abs(replay.run(values(a), gapped)[1]) for a in (0 * position, position))
            changes.append(_change(old, new, scored))
    if any(change > CLEAR_LOSS + 2 * error for change, error in changes):
        return "the fitted ones predict the sensors worse over many steps"
    _, innovation, variance = replay.run(values(position), batch)
    used = (batch.scores_sensor & batch.settled[:, None] & (variance > 0)).T
    sizes = [e[k] / np.sqrt(s[k]) for e, s, k in zip(innovation.T, variance.T, used, strict=True)]
    is_misfit = any(Residuals.of(size).is_misfit for size in sizes if len(size) > 1)
    if is_misfit and not any(change < -CLEAR_GAIN - 2 * error for change, error in changes):
        return "the innovations stay correlated, and without truth the gain is not clear"
    return ""


def with_gaps(batch: Batch, samples: int) -> tuple[Batch, Mask]:
    """The batch with stretches of samples withheld, and each sensor's first sample after each."""
    present = np.isfinite(batch.y)
    count = np.cumsum(present[:, present.sum(axis=0).argmax()])
    cycle, phase = np.divmod(count, _GAP_EVERY * samples)
    present &= (phase < (_GAP_EVERY - 1) * samples)[:, None]
    scored = np.zeros_like(present)
    for column, rows in zip(scored.T, map(np.flatnonzero, present.T), strict=True):
        column[rows[np.diff(cycle[rows], prepend=0) > 0]] = True
    return replace(batch, y=np.where(present, batch.y, np.nan)), scored & batch.settled[:, None]


def _change(old: Floats, new: Floats, scored: Mask) -> tuple[float, float]:
    """The relative change in the errors' mean size, and its standard error."""
    with np.errstate(all="ignore"):
        usual = np.sum((old + new) / 2, axis=0, where=scored) / scored.sum(axis=0)
        changes = np.nan_to_num(((new - old) / usual)[scored])
    return float(changes.mean()), float(changes.std() / len(changes) ** 0.5)

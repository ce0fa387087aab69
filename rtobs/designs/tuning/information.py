"""How well a log determines each variable, from its Fisher information."""

import numpy as np

from rtobs.base.floats import Floats
from rtobs.designs.tuning.filter_replay import FilterReplay
from rtobs.designs.tuning.variables import Variables
from rtobs.training.loss import Batch, Mask

UNDETERMINED = 0.5
"""A standard error, in natural logarithms, that leaves a value open by a factor of e either way."""
_NUDGE = 1e-4
_WIDEST = 1e3


def spreads(
    replay: FilterReplay, position: Floats, batch: Batch, pinned: Mask | bool = False
) -> Floats:
    """Each variable's standard error, in the coordinates of `position`, given the `pinned`.

    Variables that act only together, such as two factors of one product, each get a huge one.
    """
    variables, space = replay.variables, replay.model.state_space
    values = variables.values(position)
    x, innovation, variance = replay.run(values, batch)
    scored = batch.scores_sensor & (variance != 0)
    std = np.sqrt(np.where(scored, variance, 1.0))
    size = np.where(scored, innovation, 0.0) / std
    inside = abs(size) <= replay.thresholds(values)
    sensor_weight = np.sqrt(_independent_share(size, scored))
    error = batch.errors(x)
    power = (error**2).sum(axis=0) / np.maximum(batch.scores_truth.sum(axis=0), 1)
    truth_weight = np.sqrt(_independent_share(error, batch.scores_truth) / (power + 1e-300))
    active = np.flatnonzero((~variables.is_seed | (position != 0)) & np.logical_not(pinned))
    if not len(active):
        return np.full(len(variables), np.nan)
    effects = []
    for index in active:
        nudge = _NUDGE * (np.arange(len(variables)) == index)
        (x1, e1, s1), (x0, e0, s0) = (
            replay.run(variables.values(position + side * nudge), batch) for side in (1, -1)
        )
        with np.errstate(all="ignore"):
            parts = [
                ((e1 - e0) / std * inside * sensor_weight)[scored],
                (np.log(s1 / s0) / np.sqrt(2) * sensor_weight)[scored],
                (space.difference(x1, x0) * truth_weight)[batch.scores_truth],
            ]
        effects.append(np.nan_to_num(np.concatenate(parts)) / (2 * _NUDGE))
    triangle = np.linalg.qr(np.vstack([np.array(effects).T, np.eye(len(active)) / _WIDEST]), "r")
    result = np.full(len(variables), np.nan)
    result[active] = np.linalg.norm(np.linalg.inv(triangle), axis=1)
    # A threshold shapes the density rather than its centre or width: each sample past it counts.
    beyond = (scored & ~inside).sum(axis=0)[replay.is_huber]
    result[variables.is_threshold] = 1 / np.sqrt(np.maximum(beyond, 1))
    return result


def independence(replay: FilterReplay, position: Floats, batch: Batch) -> float:
    """The share of the innovations that are news, which is about 1 if the model is right."""
    with np.errstate(all="ignore"):
        _, innovation, variance = replay.run(replay.variables.values(position), batch)
        scored = batch.scores_sensor & (variance > 0)
        shares = _independent_share(innovation / np.sqrt(variance), scored)
    return float(np.nan_to_num(shares) @ scored.sum(axis=0) / scored.sum()) if scored.any() else 1.0


def is_open(variables: Variables, position: Floats, spread: Floats) -> Mask:
    """Which of them these `spreads` leave undetermined."""
    slopes = variables.slopes(position)
    # A parameter may be well known to be about zero.
    scales = np.where(variables.is_parameter, np.maximum(slopes, abs(variables.start)), slopes)
    return np.asarray(spread * slopes >= UNDETERMINED * scales)


def _independent_share(residuals: Floats, scored: np.ndarray) -> Floats:
    """Correlated samples say less than their number; a first-order model gives the share."""
    shares = []
    for column, kept in zip(residuals.T, scored.T, strict=True):
        samples = column[kept]
        correlation = max(samples[1:] @ samples[:-1] / (samples @ samples + 1e-300), 0.0)
        shares.append((1 - correlation) / (1 + correlation))
    return np.array(shares)

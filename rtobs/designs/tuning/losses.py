"""What tuning minimises, each with its derivatives. A difference of 0.01 is about 1%."""

from collections.abc import Iterator

import numpy as np
from scipy.special import erf

from rtobs.base.floats import Floats
from rtobs.codegen.numeric import wrapped
from rtobs.designs.tuning.trials import Trials
from rtobs.model.model import Model

_TINY = 1e-100


def truth_rmse(model: Model, x: Floats, trials: Trials) -> dict[str, float]:
    """The mean of the runs' RMSEs, so that one unlucky restart does not decide it."""
    scored = _scored_errors(model, x, trials)
    return {model.states[i]: mean for i, _, _, mean in scored}


def truth_loss(model: Model, x: Floats, trials: Trials) -> tuple[float, dict[int, Floats]]:
    """The mean logarithm of `truth_rmse`, so that the states' units do not matter."""
    loss, slopes, share = 0.0, {}, 1 / len(trials.truths)
    for i, error, by_run, mean in _scored_errors(model, x, trials):
        loss += share * np.log(mean)
        weights = share / (mean * trials.truths[i][2].sum() * by_run)
        slopes[i] = np.multiply(error, np.repeat(weights, trials.rows.lengths), out=error)
    return float(loss), slopes


def likelihood_loss(
    innovation: Floats, variance: Floats, thresholds: Floats, trials: Trials
) -> tuple[float, Floats, Floats, Floats]:
    """The negative log-likelihood per sample, and its derivatives by the first three arguments.

    The density is Gaussian up to each sensor's threshold, and exponential beyond it.
    """
    innovation, variance = (block[: len(trials.scores_sensor)] for block in (innovation, variance))
    scored = trials.scores_sensor & (variance != 0)
    counts = scored.sum(axis=0)
    total = max(int(counts.sum()), 1)
    variance = np.where(scored, variance, 1.0)
    std = np.sqrt(variance)
    size = np.where(scored, innovation, 0.0) / std
    pull = np.clip(size, -thresholds, thresholds)
    tails = 2 * np.exp(-0.5 * thresholds**2) / thresholds
    area = np.sqrt(2 * np.pi) * erf(thresholds / np.sqrt(2)) + tails
    loss = np.vdot(pull, size - 0.5 * pull) + np.log(std).sum() + counts @ np.log(area)
    by_threshold = abs(size - pull).sum(axis=0) - counts * tails / thresholds / area
    by_variance = 0.5 * (scored - pull * size) / variance
    return float(loss) / total, pull / std / total, by_variance / total, by_threshold / total


def _scored_errors(
    model: Model, x: Floats, trials: Trials
) -> Iterator[tuple[int, Floats, Floats, float]]:
    """Each scored state, its errors, each run's RMSE, and their mean by number of samples."""
    for i, (truth, weight, counts) in trials.truths.items():
        error = x[:, i] - truth
        if model.state_space.wraps[i]:
            error = wrapped(error)
        error *= weight
        by_run = np.sqrt(trials.by_run(error * error) / np.maximum(counts, 1)) + _TINY
        yield i, error, by_run, float(by_run @ counts / counts.sum())

"""What tuning minimises, each with its derivatives. A difference of 0.01 is about 1%."""

import numpy as np
from scipy.special import erf

from rtobs.codegen.precision import Floats
from rtobs.designs.accuracy import errors
from rtobs.model.model import Model
from rtobs.tuning.trials import Trials

_TINY = 1e-300


def truth_rmse(model: Model, x: Floats, trials: Trials) -> dict[str, float]:
    error, counts = _scored_errors(model, x, trials)
    rows = zip(model.states, np.einsum("ki,ki->i", error, error), counts, strict=True)
    return {name: float(np.sqrt(total / count)) for name, total, count in rows if count}


def truth_loss(model: Model, x: Floats, trials: Trials) -> tuple[float, Floats]:
    """The mean logarithm of the scored states' RMSE, so that their units do not matter."""
    error, counts = _scored_errors(model, x, trials)
    totals, scored = np.einsum("ki,ki->i", error, error) + _TINY, counts > 0
    loss = 0.5 * np.log(totals[scored] / counts[scored]).mean()
    return float(loss), error * (scored / totals / scored.sum())


def likelihood_loss(
    innovation: Floats, variance: Floats, thresholds: Floats, trials: Trials
) -> tuple[float, Floats, Floats, Floats]:
    """The negative log-likelihood per sample, and its derivatives by the first three arguments.

    The density is Gaussian up to each sensor's threshold, and exponential beyond it.
    """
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


def _scored_errors(model: Model, x: Floats, trials: Trials) -> tuple[Floats, Floats]:
    with np.errstate(invalid="ignore"):
        error = errors(model, x, trials.rows.truth)
    return np.where(trials.scores_truth, error, 0.0), trials.scores_truth.sum(axis=0)

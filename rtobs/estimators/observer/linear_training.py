"""Train linear observers: the plain one, and those with resonators."""

from itertools import cycle, islice

import numpy as np

from rtobs.estimators.observer.linear_gain import kalman_gain
from rtobs.estimators.observer.resonators import Resonators, peaks
from rtobs.estimators.observer.training import DECAY_SHARE, Candidate, Trained, Trainer
from rtobs.training.starts import typical_result
from rtobs.training.weights import Weights

MOST_RESONATORS = 4
WORTHWHILE_GAIN = 0.02
_EVALUATIONS, _PER_RESONATOR = 60, 25
_RESONANT_DECAY_SHARE = 0.2  # Slower ones fit exact sinusoids better, and everything else worse.


def best_linear(trainer: Trainer) -> Trained:
    """Every gain tuned; the spec's own if that does no better on the held-out rows."""
    own = trainer.untrained.network
    mixture = trainer.mixture(trainer.rows_for(own))
    boosted = (kalman_gain(trainer.plant, 10.0**exponent) for exponent in range(-4, 5))
    with np.errstate(all="ignore"):
        losses = [(mixture[0][1](gain)[0], gain) for gain in [own, *filter(None, boosted)]]
    start = min(losses, key=lambda pair: np.nan_to_num(pair[0], nan=np.inf))[1]
    sigma = trainer.innovation_std(start)
    weights = Weights(start, [np.outer(typical_result(start.output, sigma), 1 / sigma)])
    decay = DECAY_SHARE * min(trainer.decay(start), trainer.decay(own))
    fit = trainer.fit(weights, weights.origin, decay)
    point = fit.descend(fit.start(weights.origin), mixture, _EVALUATIONS)
    tuned = Candidate(trainer, fit.retreats(point, weights.vector_of(own))).certified
    return tuned if tuned and tuned.loss < trainer.untrained.loss else trainer.untrained


def resonant(trainer: Trainer, linear: Trained, count: int | None) -> list[Candidate]:
    """Observers with ever more resonators: `count`, or as many as the innovations call for."""
    plant, gain = trainer.plant, linear.network.output
    sigma, decay = trainer.innovation_std(linear.network), trainer.decay(linear.network)
    family = Resonators(
        np.eye(len(gain)) + plant.change.middle(),
        plant.sensing.middle(),
        sigma,
        np.outer(typical_result(gain, sigma), 1 / sigma),
        0.5 * np.nan_to_num(linear.rmse),
    )
    plain = np.divide(gain, family.gain_units, out=0 * gain, where=family.gain_units > 0).ravel()
    lines = peaks(trainer.residuals(linear.network) / sigma, decay)
    if count is None:
        lines = [line for line in lines[:MOST_RESONATORS] if line[2] and len(plant.cycle) == 1]
    start, found = plain, list[Candidate]()
    # Each size starts afresh: a resonator trained to cover two peaks does not let go of either.
    for size, (sensor, angle, _) in enumerate(
        islice(cycle(lines), len(lines) if count is None else count), 1
    ):
        family, start = family.extended(start, sensor, angle)
        if count in (None, size):
            fit = trainer.fit(family, start, _RESONANT_DECAY_SHARE * decay)
            rows = trainer.rows_for(family.network(start)) // 2
            mixture = trainer.mixture(rows, plain=linear.network)
            point = fit.descend(fit.start(start), mixture, _EVALUATIONS + _PER_RESONATOR * size)
            found.append(
                Candidate(trainer, fit.retreats(point, family.silenced(point.vector, plain)))
            )
        if count is None and found[-1].loss > linear.loss - WORTHWHILE_GAIN:
            break
    return found

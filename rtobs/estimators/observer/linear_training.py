"""Train linear observers: the plain one, and those with resonators."""

import numpy as np

from rtobs.estimators.observer.linear_gain import kalman_gain
from rtobs.estimators.observer.resonators import Resonators, strongest_peak
from rtobs.estimators.observer.training import DECAY_SHARE, Candidate, Trained, Trainer
from rtobs.networks.network import Network
from rtobs.networks.starts import typical_result
from rtobs.networks.weights import Weights

MOST_RESONATORS = 4
WORTHWHILE_GAIN = 0.02
_EVALUATIONS = 80
_RESONANT_DECAY_SHARE = 0.02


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
    vector, loss, found = plain, linear.loss, list[Candidate]()
    network: Network = linear.network
    for _ in range(MOST_RESONATORS if count is None else count):
        sensor, angle, is_clear = strongest_peak(trainer.residuals(network) / sigma, decay)
        if count is None and not (is_clear and len(plant.cycle) == 1):
            break
        family, vector = family.extended(vector, sensor, angle)
        fit = trainer.fit(family, vector, _RESONANT_DECAY_SHARE * decay)
        mixture = trainer.mixture(trainer.rows_for(family.network(vector)) // 2, resonant=True)
        point = fit.descend(fit.start(vector), mixture, _EVALUATIONS)
        found.append(Candidate(trainer, fit.retreats(point, family.silenced(point.vector, plain))))
        if count is None and found[-1].loss > loss - WORTHWHILE_GAIN:
            break
        vector, loss, network = point.vector, found[-1].loss, found[-1].network
    return found

"""Train networks of the default form, from many starts, and then smaller ones."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rtobs.codegen.precision import Floats
from rtobs.estimators.observer.filtered import Filtered, smaller, without_neurons
from rtobs.estimators.observer.training import DECAY_SHARE, OUTLIER_SHARE, Candidate, Trainer
from rtobs.networks.fitting import Fit, Mixture, Point
from rtobs.networks.network import Network
from rtobs.networks.starts import resisting
from rtobs.networks.weights import Weights

ROLES = 4
_TRIAL_ROWS, _TRIAL_EVALUATIONS, _MOST_STARTS = 60_000, 50, 24
_TRIAL_EFFORT, _FINAL_EFFORT, _PRUNING_EFFORT = 2.5, 3.5, 0.6
_MOST_EVALUATIONS = 600


def from_many_starts(
    trainer: Trainer,
    fit: Fit,
    starts: Iterator[Floats],
    mixture: Callable[[int], Mixture],
    effort: float,
    tick: Callable[[float], None],
) -> Point:
    """Try as many as the effort allows on a sample of the rows, then finish the best on all."""
    points = [fit.start(next(starts)), fit.start(next(starts))]
    network = fit.family.network(points[0].vector)
    rows = trainer.rows_for(network)
    sample = mixture(min(rows, _TRIAL_ROWS))
    affordable = trainer.evaluations(network, min(rows, _TRIAL_ROWS), effort * _TRIAL_EFFORT)
    more = range(min(affordable // _TRIAL_EVALUATIONS, _MOST_STARTS) - 2)
    points += [fit.start(vector) for _, vector in zip(more, starts, strict=False)]
    while len(points) > 1:
        points = [fit.descend(point, sample, _TRIAL_EVALUATIONS) for point in points]
        points = sorted(points, key=lambda point: point.value)[: max(1, len(points) // 3)]
    tick(1)
    evaluations = min(trainer.evaluations(network, rows, effort * _FINAL_EFFORT), _MOST_EVALUATIONS)
    point = fit.descend(points[0], mixture(rows), max(evaluations, 40))
    tick(1)
    return point


class FilteredTraining:
    """Around a linear observer, which may have resonators. `plain` is the one without."""

    def __init__(
        self,
        trainer: Trainer,
        linear: Network,
        plain: Network,
        hidden: Sequence[int] | None,
        activation: str,
    ) -> None:
        self.trainer, self.sensors = trainer, len(trainer.model.sensors)
        sigma, bandwidth = trainer.innovation_std(plain), min(2 * trainer.decay(plain), 0.5)
        widths = hidden or [ROLES * self.sensors]
        self.form = Filtered(linear.output, sigma, bandwidth, widths, activation, hidden is None)
        self.decay = min(DECAY_SHARE * trainer.decay(plain), 0.5 * trainer.decay(linear))

    def candidates(self, effort: float, tick: Callable[[float], None]) -> Iterator[Candidate]:
        """The whole network and then, unless its shape was asked for, ever smaller ones."""
        trainer, weights = self.trainer, self.form.weights()
        linear, fit = weights.template, trainer.fit(weights, weights.origin, self.decay)
        point = from_many_starts(trainer, fit, self._starts(weights), self._mixture, effort, tick)
        yield Candidate(trainer, fit.retreats(point, weights.origin))
        rows = trainer.rows_for(linear)
        mixture, data = self._mixture(rows), self._mixture(min(rows, _TRIAL_ROWS))
        evaluations = max(trainer.evaluations(linear, rows, effort * _PRUNING_EFFORT), 20)

        def loss(family: Weights) -> float:
            with np.errstate(all="ignore"):
                value = sum(share * part(family.network(family.origin))[0] for share, part in data)
            return float(np.nan_to_num(value, nan=np.inf))

        while self.form.separate and (options := [*smaller(weights, point.vector, self.sensors)]):
            weights = min(options, key=loss)
            fit = Fit(weights, fit.margin)
            point = fit.descend(fit.start(weights.origin), mixture, evaluations)
            yield Candidate(trainer, fit.retreats(point, weights.vector(linear.matrices)))

    def same_order(self) -> Candidate:
        """The best linear observer with the same filter states."""
        trainer, weights = self.trainer, without_neurons(self.form.weights())
        fit = trainer.fit(weights, weights.origin, self.decay)
        mixture = self._mixture(trainer.rows_for(weights.template), 0.0)
        point = fit.descend(fit.start(weights.origin), mixture, _TRIAL_EVALUATIONS)
        return Candidate(trainer, fit.retreats(point, weights.origin))

    def _mixture(self, rows: int, outliers: float = OUTLIER_SHARE) -> Mixture:
        return self.trainer.mixture(rows, outliers, self.form.linear.shape[1] > self.sensors)

    def _starts(self, weights: Weights) -> Iterator[Floats]:
        """Alternately linear, and ready to resist outliers."""
        for seed in range(_MOST_STARTS):
            varied = self.form.weights(seed)
            yield weights.vector(varied.template.matrices)
            yield resisting(varied, self.sensors)

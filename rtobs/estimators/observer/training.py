"""Train the best linear observer, and then a neural one that starts from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rtobs.certificates.lyapunov import slowest_decay
from rtobs.codegen.graph import evaluate
from rtobs.codegen.precision import Floats
from rtobs.estimators.observer.certificate import Certificate
from rtobs.estimators.observer.certify import regular_steps
from rtobs.estimators.observer.data import Data
from rtobs.estimators.observer.fitting import Fit, Runner
from rtobs.estimators.observer.linear_gain import kalman_gain
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.weights import linear_weights, neural_weights
from rtobs.logs.log import Log
from rtobs.networks.network import Network
from rtobs.progress import progress

# The least decay that training must keep, as a share of its starting point's.
LINEAR_DECAY_SHARE, NEURAL_DECAY_SHARE = 0.1, 0.1
OUTLIER_SHARE = 0.02
LINEAR_ITERATIONS, TRIAL_ITERATIONS, FINAL_ITERATIONS = 60, 40, 200
MOST_ROWS = 200_000
_ROWS_TIMES_WEIGHTS = 20_000_000
_SETTLING_TIME_CONSTANTS = 15


@dataclass(frozen=True)
class Trained:
    network: Network
    certificate: Certificate
    loss: float
    rmse: Floats
    """Both on the held-out rows."""


class Trainer:
    def __init__(
        self, plant: ObservedPlant, gain: Network, certificate: Certificate, logs: Sequence[Log]
    ) -> None:
        self.plant, self.model, self.runner = plant, plant.model, Runner(plant, gain)
        self.data = Data(self.model, logs, int(_SETTLING_TIME_CONSTANTS / self._decay(gain)))
        self.reference = self.runner.estimates(gain, self.data.held_out)
        self.untrained = self._judge(self.runner, gain, certificate)

    def linear(self) -> Trained:
        """Every gain tuned; the spec's own if that does no better on the held-out rows."""
        own = self.untrained.network
        data = self.data.training(_affordable_rows(own), self.reference)
        with progress("Tuning the linear observer", LINEAR_ITERATIONS) as tick:
            boosted = (kalman_gain(self.plant, 10.0**exponent) for exponent in range(-4, 5))
            start = min(
                [own, *filter(None, boosted)], key=lambda gain: self.runner.loss(gain, data)
            )
            weights, vector = linear_weights(start.output, self._innovation_std(start))
            decay = LINEAR_DECAY_SHARE * min(self._decay(start), self._decay(own))
            fit = Fit(self.plant, self.runner, weights, decay)
            _, point = fit.descend(fit.point(vector), [(1.0, data)], LINEAR_ITERATIONS, tick)
            found = fit.certified(point, weights.vector([own.output]))
        tuned = [self._judge(self.runner, *found)] if found else []
        return min([self.untrained, *tuned], key=lambda trained: trained.loss)

    def neural(
        self, linear: Network, hidden: Sequence[int] | None, activation: str
    ) -> Trained | None:
        with progress("Training the network", 2 * TRIAL_ITERATIONS + FINAL_ITERATIONS) as tick:
            decay, sigma = self._decay(linear), self._innovation_std(linear)
            weights, starts = neural_weights(
                linear.output, sigma, min(2 * decay, 0.5), hidden, activation
            )
            runner, rows = Runner(self.plant, weights.template), _affordable_rows(weights.template)
            fit = Fit(self.plant, runner, weights, NEURAL_DECAY_SHARE * decay)
            # A network that has never seen an outlier does worse on them than a linear gain.
            wild = self.data.training(rows // 5, self.reference, outliers=True)
            mixture = [
                (1 - OUTLIER_SHARE, self.data.training(rows, self.reference)),
                (OUTLIER_SHARE, wild),
            ]
            trials = [
                fit.descend(fit.point(start), mixture, TRIAL_ITERATIONS, tick) for start in starts
            ]
            _, point = fit.descend(
                min(trials, key=lambda t: t[0])[1], mixture, FINAL_ITERATIONS, tick
            )
            found = fit.certified(point, starts[0])
        return self._judge(runner, *found) if found else None

    def _judge(self, runner: Runner, network: Network, certificate: Certificate) -> Trained:
        held_out = self.data.held_out
        with np.errstate(all="ignore"):
            rmse = np.sqrt(held_out.mean_squares(runner.estimates(network, held_out)))
        return Trained(network, certificate, runner.loss(network, held_out), rmse)

    def _decay(self, network: Network) -> float:
        return min(slowest_decay(regular_steps(self.plant, network)), 1.0)

    def _innovation_std(self, gain: Network) -> Floats:
        """From the median residual, which outliers do not move."""
        model, rows = self.model, self.data.held_out.rows
        x = self.runner.estimates(gain, self.data.held_out)
        expected = evaluate(model.measures, model.bind(x.T, rows.u.T))
        sizes = []
        for sample, value, is_angle in zip(rows.y.T, expected, model.sensor_is_angle, strict=True):
            residual = (sample - value)[np.isfinite(sample - value)]
            residual = np.angle(np.exp(1j * residual)) if is_angle else residual
            sizes.append(1.4826 * np.median(abs(residual)) if len(residual) else 0.0)
        return np.maximum(sizes, 0.3 * model.sensor_std)


def _affordable_rows(network: Network) -> int:
    weights = sum(matrix.size for matrix in network.matrices)
    return min(MOST_ROWS, max(_ROWS_TIMES_WEIGHTS // weights, 10_000))

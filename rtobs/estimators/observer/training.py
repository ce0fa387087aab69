"""What all training of observers shares: the data, the effort, and validation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.special import expit

from rtobs.base.floats import Floats
from rtobs.codegen.graph import evaluate
from rtobs.estimators.estimator import Fits
from rtobs.estimators.observer.certificate import Certificate
from rtobs.estimators.observer.certify import certify, regular_loops, regular_steps
from rtobs.estimators.observer.data import ObserverData
from rtobs.estimators.observer.filtered import pruned
from rtobs.estimators.observer.kinds import Observer, observer_of
from rtobs.estimators.observer.linear_gain import kalman_gain
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.start_up import start_up
from rtobs.estimators.observer.steps import ObserverSteps
from rtobs.frame.frame import Frame
from rtobs.logs.log import Log
from rtobs.networks.network import Network
from rtobs.proofs.lyapunov import slowest_decay
from rtobs.training.fitting import DIVERGED, Loss, Mixture, NetworkFit
from rtobs.training.loss import Batch
from rtobs.training.margin import Margin
from rtobs.training.replay import Replay
from rtobs.training.starts import typical_result
from rtobs.training.weights import Family, Weights

DECAY_SHARE = 0.1
"""The least decay that training must keep, as a share of its starting point's."""
OUTLIER_SHARE, ENOUGH_WITH_OUTLIERS, _SOFTNESS = 0.08, 0.42, 0.1
JUMP_SHARE, ENOUGH_WITH_JUMPS, MOST_FOR_ONE_STATE = 4.0, 1.5, 2.2
MOST_ROWS, LINEAR_EVALUATIONS = 200_000, 60
_ROWS_TIMES_WEIGHTS = 12_000_000
_SETTLING_TIME_CONSTANTS = 15


@dataclass(frozen=True)
class Trained:
    network: Network
    certificate: Certificate
    loss: float
    rmse: Floats
    """Both on the held-out rows."""

    @property
    def observer(self) -> Observer:
        return observer_of(self.network, self.certificate)


class Runner:
    """Compiles once for each shape of network that it meets."""

    def __init__(self, plant: ObservedPlant) -> None:
        self.plant = plant
        self._replays: dict[object, Replay] = {}

    def estimates(self, network: Network, data: Batch) -> Floats:
        return self._replay(network).estimates(_parameters(network), data)

    def scored(self, network: Network, data: Batch) -> tuple[float, Floats, Floats]:
        """As `Batch.loss_of_squares`."""
        with np.errstate(all="ignore"):
            return data.loss_of_squares(self._replay(network).squares(_parameters(network), data))

    def loss(self, network: Network, data: Batch) -> float:
        return float(np.nan_to_num(self.scored(network, data)[0], posinf=DIVERGED))

    def loss_and_slopes(self, network: Network, data: Batch) -> tuple[float, list[Floats]]:
        loss, by_squares, _ = self.scored(network, data)
        return loss, self.slopes(network, by_squares)

    def slopes(self, network: Network, by_squares: Floats) -> list[Floats]:
        """Through the run that the network was last `scored` on."""
        return list(self._replay(network).gradient_of_squares(by_squares).values())

    def _replay(self, network: Network) -> Replay:
        def steps(frame: Frame) -> ObserverSteps:
            weights = network.as_parameters(frame.program)
            return ObserverSteps(frame, self.plant, network, weights=weights)

        shape = network.output.shape, *((a.weights.shape, a.activation) for a in network.layers)
        if shape not in self._replays:
            self._replays[shape] = Replay(self.plant.nominal, steps)
        return self._replays[shape]


class Trainer:
    def __init__(
        self, plant: ObservedPlant, gain: Network, certificate: Certificate, logs: Sequence[Log]
    ) -> None:
        self.plant, self.model, self.runner = plant, plant.nominal, Runner(plant)
        self.data = ObserverData(self.model, logs, int(_SETTLING_TIME_CONSTANTS / self.decay(gain)))
        self.reference = self.runner.estimates(gain, self.data.held_out)
        self.untrained = self.validated(gain, certificate)

    def fit(self, family: Family, vector: Floats, decay: float) -> NetworkFit:
        network = family.network(vector)
        close, push = partial(regular_loops, self.plant), -np.eye(len(network.output))
        return NetworkFit(family, Margin(close, push, network, decay, self.model.state_space.scale))

    def rows_for(self, network: Network) -> int:
        return min(MOST_ROWS, self.data.rows, affordable_rows(network))

    def evaluations(self, network: Network, rows: int, effort: float) -> int:
        """How many the effort pays for. It is about CPU seconds, but counted, so runs repeat."""
        return int(effort / (1.5e-3 + 1.4e-9 * rows * (_weights(network) + 40)))

    def mixture(
        self, rows: int, linear: Network | None = None, plain: Network | None = None
    ) -> Mixture:
        """A network that has never seen an outlier does worse on them than a linear gain. Given
        that gain, a copy of the data with outliers counts too, until the network is well ahead.

        Resonators come with the `plain` observer that they replace. They would trade all of its
        bandwidth for less noise, so jumps count too, wherever they fall far behind it on those.
        They also ring for long, so wrong starts in every segment would drown what they are for.
        """
        sampled = partial(self.data.training, reference=self.reference, wrong_starts=plain is None)
        clean = partial(self.runner.loss_and_slopes, data=sampled(rows, outliers=False))
        parts: list[tuple[float, Loss]] = [(1.0, clean)]
        if linear is not None:
            wild = sampled(rows // 5, outliers=True)
            parts.append((OUTLIER_SHARE, self._shortfall(wild, linear, ENOUGH_WITH_OUTLIERS)))
        if plain is not None:
            jumps = self.data.after_jumps(self.reference)
            behind = self._shortfall(jumps, plain, ENOUGH_WITH_JUMPS, MOST_FOR_ONE_STATE)
            parts.append((JUMP_SHARE, behind))
        return parts

    def _shortfall(self, data: Batch, baseline: Network, ratio: float, each: float = 0.0) -> Loss:
        """A loss that fades once the RMSE is below `ratio` times the baseline's.

        That is a mean over the states, in which one could be given up for the others. Given
        `each`, no state's RMSE may be more than so many times the baseline's either.
        """
        enough = self.runner.loss(baseline, data) + np.log(ratio)
        limits = each * self.runner.scored(baseline, data)[2]

        def shortfall(network: Network) -> tuple[float, list[Floats]]:
            loss, by_squares, rmse = self.runner.scored(network, data)
            excess = (loss - enough) / _SOFTNESS
            value, weights = np.logaddexp(0, excess), expit(excess)
            if each:
                own = np.where(limits > 0, np.log(rmse / limits), -np.inf) / _SOFTNESS
                value += np.logaddexp(0, own).sum() / max(np.isfinite(limits).sum(), 1)
                weights = weights + expit(own)
            return _SOFTNESS * value, self.runner.slopes(network, weights * by_squares)

        return shortfall

    def validated(self, network: Network, certificate: Certificate) -> Trained:
        held_out = self.data.held_out
        rmse = self.runner.scored(network, held_out)[2]
        return Trained(network, certificate, self.runner.loss(network, held_out), rmse)

    def decay(self, network: Network) -> float:
        return min(slowest_decay(regular_steps(self.plant, network)), 1.0)

    def residuals(self, network: Network) -> Floats:
        """Each sample less what the corrected estimate gives for it."""
        model, rows = self.model, self.data.held_out
        x = self.runner.estimates(network, self.data.held_out)
        expected = evaluate(model.measures, model.bind(x.T, rows.u.T))
        columns = [np.broadcast_to(value, len(x)) for value in expected]
        with np.errstate(all="ignore"):
            residuals = model.sensor_space.difference(rows.y, np.column_stack(columns))
        return np.where(np.isfinite(residuals), residuals, np.nan)

    def innovation_std(self, gain: Network) -> Floats:
        """From the median residual, which outliers do not move."""
        known = [abs(column[~np.isnan(column)]) for column in self.residuals(gain).T]
        sizes = [1.4826 * np.median(column) if len(column) else 0.0 for column in known]
        return np.asarray(np.maximum(sizes, 0.3 * self.model.noise.sensor_std))

    def noise_rms(self, gain: Network) -> Floats:
        """Of each sensor, with the data's outliers."""
        squares = np.ma.masked_invalid(self.residuals(gain) ** 2).mean(axis=0).filled(0.0)
        return np.asarray(np.maximum(np.sqrt(squares), self.model.noise.sensor_std))


class Candidate:
    """The result of some training. Its certificate costs time, so it is sought only on request."""

    def __init__(
        self,
        trainer: Trainer,
        retreats: Iterable[Network],
        prune: bool = False,
        linear: Network | None = None,
        stricter: Iterable["Candidate"] = (),
    ) -> None:
        """Given the `linear` observer to match, a network gets a start-up.

        The `stricter` ones have its shape, and ever more room in their certificates.
        """
        self._linear, self.stricter = linear, stricter
        self.trainer, self._retreats, self._prune = trainer, [*retreats], prune
        self.network = self._retreats[0]
        self.shipped = self._shipped(self.network)
        self.loss = trainer.runner.loss(self.network, trainer.data.held_out)

    @cached_property
    def loss_with_outliers(self) -> float:
        return self.trainer.runner.loss(self.network, self.trainer.data.held_out_with_outliers)

    @cached_property
    def certified(self) -> Trained | None:
        plant = self.trainer.plant
        for network in (each.rounded(plant.model.precision) for each in self._retreats):
            shipped, start = self._shipped(network), None
            if self._linear and shipped.layers:
                start = start_up(plant, shipped, self._linear)
            if certificate := certify(plant, shipped, start=start):
                return replace(self.trainer.validated(network, certificate), network=shipped)
        return None

    def within(self, fits: Fits) -> Trained | None:
        """None unless it has a certificate and keeps to the budget."""
        return self.certified if self.certified and fits(self.certified.observer) else None

    def _shipped(self, network: Network) -> Network:
        """Training keeps its switched-off parts, since each new shape must be compiled."""
        return pruned(network, len(self.trainer.model.sensors)) if self._prune else network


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
    point = fit.descend(fit.start(weights.origin), mixture, LINEAR_EVALUATIONS)
    tuned = Candidate(trainer, fit.retreats(point, weights.vector_of(own))).certified
    return tuned if tuned and tuned.loss < trainer.untrained.loss else trainer.untrained


def affordable_rows(network: Network) -> int:
    return max(_ROWS_TIMES_WEIGHTS // _weights(network), 10_000)


def _weights(network: Network) -> int:
    return sum(matrix.size for matrix in network.matrices)


def _parameters(network: Network) -> dict[str, Floats]:
    return {f"weights_{i}": matrix for i, matrix in enumerate(network.matrices)}

"""Minimise an observer's error on data, near the set of weights that can be certified."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import minimize

from rtobs.codegen.precision import Floats
from rtobs.estimators.frame import Frame
from rtobs.estimators.observer.certificate import Certificate
from rtobs.estimators.observer.certify import certify
from rtobs.estimators.observer.data import Scored
from rtobs.estimators.observer.margin import Margin
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.steps import ObserverSteps
from rtobs.estimators.observer.weights import Weights
from rtobs.networks.network import Network
from rtobs.training.replay import Replay

_DIVERGED = 1e3
_LARGEST_DENSE_BFGS = 300
_STEP_UNIT = 0.25  # BFGS's first step has length 1, which is far in natural units.
_RETREATS = (1.0, 0.98, 0.94, 0.85, 0.7, 0.5, 0.25, 0.0)


class Runner:
    """Replays networks of one shape."""

    def __init__(self, plant: ObservedPlant, template: Network) -> None:
        def steps(frame: Frame) -> ObserverSteps:
            return ObserverSteps(
                frame, plant, template, weights=template.as_parameters(frame.program)
            )

        self.replay = Replay(plant.model, steps)

    def estimates(self, network: Network, data: Scored) -> Floats:
        values = {f"weights_{i}": matrix for i, matrix in enumerate(network.matrices)}
        return self.replay.estimates(values, data.rows)

    def loss(self, network: Network, data: Scored) -> float:
        with np.errstate(all="ignore"):
            return float(np.nan_to_num(data.loss(self.estimates(network, data))[0], nan=_DIVERGED))

    def loss_and_slopes(self, network: Network, data: Scored) -> tuple[float, list[Floats]]:
        loss, by_estimates = data.loss(self.estimates(network, data))
        return loss, list(self.replay.gradient(by_estimates).values())


class Fit:
    """A point is the weights' vector, followed by the logarithms of the margin's scales."""

    def __init__(
        self, plant: ObservedPlant, runner: Runner, weights: Weights, decay: float
    ) -> None:
        self.plant, self.runner, self.weights = plant, runner, weights
        self.margin = Margin(plant, weights.template, decay)
        self.size = sum(map(np.count_nonzero, weights.units))

    def point(self, vector: Floats) -> Floats:
        """With the scales that suit these weights best."""
        network, scales = self.weights.network(vector), np.zeros(len(self.margin.radius))
        if len(scales):
            options = {"maxiter": 20}
            scales = minimize(
                lambda s: self.margin(network, s)[::2],
                scales,
                jac=True,
                method="L-BFGS-B",
                options=options,
            ).x
        return np.r_[vector, scales]

    def descend(
        self,
        point: Floats,
        mixture: Sequence[tuple[float, Scored]],
        iterations: int,
        tick: Callable[[float], None],
    ) -> tuple[float, Floats]:
        def objective(scaled: Floats) -> tuple[float, Floats]:
            with np.errstate(all="ignore"):
                try:
                    value, slope = self._objective(scaled * _STEP_UNIT, mixture)
                except (np.linalg.LinAlgError, ValueError):
                    return _DIVERGED, 0 * scaled
            return (
                (value, slope * _STEP_UNIT)
                if np.isfinite([value, *slope]).all()
                else (_DIVERGED, 0 * scaled)
            )

        method = "BFGS" if len(point) <= _LARGEST_DENSE_BFGS else "L-BFGS-B"
        options = {"maxiter": iterations, "gtol": 1e-4}
        result = minimize(
            objective,
            point / _STEP_UNIT,
            jac=True,
            method=method,
            options=options,
            callback=lambda _: tick(1),
        )
        tick(iterations - result.nit)
        return float(result.fun), result.x * _STEP_UNIT

    def certified(self, point: Floats, safe: Floats) -> tuple[Network, Certificate] | None:
        """The point's network or, if that has no certificate, one further back towards `safe`."""
        for share in _RETREATS:
            network = self.weights.network(safe + share * (point[: self.size] - safe))
            network = network.rounded(self.plant.model.precision)
            if certificate := certify(self.plant, network):
                return network, certificate
        return None

    def _objective(
        self, point: Floats, mixture: Sequence[tuple[float, Scored]]
    ) -> tuple[float, Floats]:
        vector = point[: self.size]
        network = self.weights.network(vector)
        value, slopes, by_scales = self.margin(network, point[self.size :])
        for share, data in mixture:
            loss, by_matrices = self.runner.loss_and_slopes(network, data)
            value += share * loss
            slopes = [total + share * part for total, part in zip(slopes, by_matrices, strict=True)]
        return value, np.r_[self.weights.pull_back(vector, slopes), by_scales]

"""The noise of a model: its levels, and the covariance of one step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.expr import Expr, Exprs, Value, as_exprs
from rtobs.model.coefficients import steady_nodes
from rtobs.model.dynamics import Dynamics, sampled
from rtobs.model.formulas import Formulas
from rtobs.model.spec import Spec, error_states

NOISE_BOUND_STDS = 4.0


@dataclass(frozen=True)
class Levels:
    """Constants in a shipped filter, and expressions in one being tuned.

    `parameters` gives the model's free ones, `model.p`. Each standard deviation is still to be
    multiplied by its factor in `model.formulas`.
    """

    process_std: Exprs
    sensor_std: Exprs
    huber_threshold: Exprs
    parameters: Exprs
    input_std: Exprs


class Noise:
    """In the spec's units and order. `process_std` and `initial_std` are of the state's error.

    Where a noise is a formula, these arrays have its typical size, and `levels` its scale.
    """

    def __init__(
        self, spec: Spec, dynamics: Dynamics, parameters: Sequence[Value], formulas: Formulas
    ) -> None:
        states, sensors = error_states(spec.states).values(), spec.sensors.values()
        self._dynamics = dynamics
        self.initial_std = np.array([state.nominal_std for state in states])
        tables = states, sensors, spec.inputs.values()
        self._scales = [np.array([line.noise_std for line in table]) for table in tables]
        factors = formulas.process_factors, formulas.sensor_factors, formulas.input_factors
        self.process_std, self.sensor_std, self.input_std = (
            scale * [*map(self._typical, factor)]
            for scale, factor in zip(self._scales, factors, strict=True)
        )
        self.varies = any(not factor.is_constant for table in factors for factor in table)
        self.huber_threshold = np.array([sensor.huber_threshold for sensor in sensors])
        self._parameters = parameters
        pairs = zip(sensors, self.sensor_std, strict=True)
        self.sensor_bound = np.array([s.noise_bound or NOISE_BOUND_STDS * std for s, std in pairs])

    def levels(self) -> Levels:
        process, sensors, inputs = self._scales
        given = process, sensors, self.huber_threshold, self._parameters, inputs
        return Levels(*map(as_exprs, given))

    def _typical(self, factor: Expr) -> float:
        if factor.is_constant:
            return abs(float(factor.data))
        sizes = abs(sampled(as_exprs([factor]), self._dynamics.samples))
        usable = sizes[np.isfinite(sizes) & (sizes > 0)]
        return float(np.median(usable)) if usable.size else 1.0

    def unit_covariances(self) -> list[Floats]:
        """What a noise of 1 on each state alone adds over one step."""
        return [self._dynamics.noise_covariance(unit) for unit in np.eye(len(self.process_std))]

    @property
    def follows_parameters(self) -> bool:
        return bool(self._dynamics.parameters) and self._dynamics.spreads_noise

    def step_covariance(self, variances: Exprs) -> Exprs:
        """Where it `follows_parameters`: what noises of these variances add over one step."""
        dynamics = self._dynamics
        steady = steady_nodes(variances, dynamics.parameters)
        total = dynamics.spread(as_exprs([v if v in steady else 0 for v in variances]))
        for unit, variance in zip(np.eye(len(variances)), variances, strict=True):
            if variance not in steady:
                total = total + dynamics.spread(as_exprs(unit)) * variance
        return total

    def process_covariance(self, linear_part: bool = False) -> Floats:
        """Of one step."""
        return self._dynamics.noise_covariance(self.process_std, linear_part)

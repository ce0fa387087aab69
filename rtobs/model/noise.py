"""The noise of a model: its levels, and the covariance of one step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.expr import Exprs, as_exprs
from rtobs.model.dynamics import Dynamics
from rtobs.model.spec import Spec

NOISE_BOUND_STDS = 4.0


@dataclass(frozen=True)
class Levels:
    """Constants in a shipped filter, and expressions in one being tuned.

    `parameters` gives the model's free ones, `model.p`.
    """

    process_std: Exprs
    sensor_std: Exprs
    huber_threshold: Exprs
    parameters: Exprs


class Noise:
    """In the spec's units and order. `process_std` and `initial_std` are of the state's error."""

    def __init__(self, spec: Spec, dynamics: Dynamics, free: Sequence[str]) -> None:
        states, sensors, self._dynamics = spec.states.values(), spec.sensors.values(), dynamics
        self.initial_std = np.array([state.nominal_std for state in states])
        self.process_std = np.array([state.noise_std for state in states])
        self.sensor_std = np.array([sensor.noise_std for sensor in sensors])
        self.huber_threshold = np.array([sensor.huber_threshold for sensor in sensors])
        self._parameters = [spec.parameters[name].value for name in free]
        self.sensor_bound = np.array(
            [s.noise_bound or NOISE_BOUND_STDS * s.noise_std for s in sensors]
        )

    def levels(self) -> Levels:
        given = self.process_std, self.sensor_std, self.huber_threshold, self._parameters
        return Levels(*map(as_exprs, given))

    def unit_covariances(self) -> list[Floats]:
        """What a noise of 1 on each state alone adds over one step."""
        return [self._dynamics.noise_covariance(unit) for unit in np.eye(len(self.process_std))]

    def process_covariance(self, linear_part: bool = False) -> Floats:
        """Of one step."""
        return self._dynamics.noise_covariance(self.process_std, linear_part)

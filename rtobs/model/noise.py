"""The noise of a model: its levels, and the covariance of one step."""

import numpy as np

from rtobs.base.floats import Floats
from rtobs.model.dynamics import Dynamics
from rtobs.model.spec import Spec

NOISE_BOUND_STDS = 4.0


class Noise:
    """In the spec's units and order. `process_std` and `initial_std` are of the state's error."""

    def __init__(self, spec: Spec, dynamics: Dynamics) -> None:
        states, sensors, self._dynamics = spec.states.values(), spec.sensors.values(), dynamics
        self.initial_std = np.array([state.initial_std for state in states])
        self.process_std = np.array([state.noise_std for state in states])
        self.sensor_std = np.array([sensor.noise_std for sensor in sensors])
        self.sensor_bound = np.array(
            [s.noise_bound or NOISE_BOUND_STDS * s.noise_std for s in sensors]
        )

    def process_covariance(self, linear_part: bool = False) -> Floats:
        """Of one step."""
        return self._dynamics.noise_covariance(self.process_std, linear_part)

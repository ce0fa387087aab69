"""Replay networks of one shape over data, with gradients."""

import numpy as np

from rtobs.base.floats import Floats
from rtobs.estimators.observer.data import Scored
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.steps import ObserverSteps
from rtobs.frame.frame import Frame
from rtobs.networks.network import Network
from rtobs.training.fitting import DIVERGED
from rtobs.training.replay import Replay


class Runner:
    """Compiles once for each shape of network that it meets."""

    def __init__(self, plant: ObservedPlant) -> None:
        self.plant = plant
        self._replays: dict[object, Replay] = {}

    def estimates(self, network: Network, data: Scored) -> Floats:
        values = {f"weights_{i}": matrix for i, matrix in enumerate(network.matrices)}
        return self._replay(network).estimates(values, data.rows)

    def loss(self, network: Network, data: Scored) -> float:
        with np.errstate(all="ignore"):
            return float(np.nan_to_num(data.loss(self.estimates(network, data))[0], nan=DIVERGED))

    def loss_and_slopes(self, network: Network, data: Scored) -> tuple[float, list[Floats]]:
        loss, by_estimates = data.loss(self.estimates(network, data))
        return loss, list(self._replay(network).gradient(by_estimates).values())

    def _replay(self, network: Network) -> Replay:
        def steps(frame: Frame) -> ObserverSteps:
            weights = network.as_parameters(frame.program)
            return ObserverSteps(frame, self.plant, network, weights=weights)

        shape = network.output.shape, *((a.weights.shape, a.activation) for a in network.layers)
        if shape not in self._replays:
            self._replays[shape] = Replay(self.plant.model, steps)
        return self._replays[shape]

"""Build and train the paper's forms."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from rtobs.base.floats import Floats
from rtobs.estimators.observer.forms import Layout, placed_gain
from rtobs.estimators.observer.neural_training import from_many_starts
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.settings import NeuralSettings
from rtobs.estimators.observer.training import DECAY_SHARE, Candidate, Trainer
from rtobs.networks.network import Network
from rtobs.training.starts import around_gain, constructive, resisting
from rtobs.training.weights import Mixed, Weights

_HIDDEN, _ACTIVATION = [3], "tanh"


@dataclass(frozen=True)
class PaperForm:
    plant: ObservedPlant
    settings: NeuralSettings
    layout: Layout

    def constructed(self, gain: Floats) -> Network:
        """Untrained, around the gain that `epsilon` gives, or else around this one."""
        weights, mixing = self._weights(self._start_gain(gain), self.plant.model.noise.sensor_std)
        return Mixed(weights, mixing).network(self._constructive(weights, mixing))

    def trained(
        self, trainer: Trainer, linear: Network, tick: Callable[[float], None]
    ) -> Candidate:
        sigma = trainer.innovation_std(linear)
        weights, mixing = self._weights(linear.output, sigma)
        fit = trainer.fit(
            Mixed(weights, mixing), weights.origin, DECAY_SHARE * trainer.decay(linear)
        )

        def starts() -> Iterator[Floats]:
            placed = self._start_gain(linear.output)
            own = weights if self.settings.form == "shared" else self._weights(placed, sigma)[0]
            yield weights.vector(own.matrices(self._constructive(own, mixing)))
            yield resisting(weights, len(sigma))
            yield weights.origin

        mixture = partial(trainer.mixture, linear=linear)
        point = from_many_starts(trainer, fit, starts(), weights.origin, mixture)
        tick(1)
        return Candidate(trainer, fit.retreats(point, weights.origin))

    def _start_gain(self, otherwise: Floats) -> Floats:
        eps = self.settings.epsilon
        return placed_gain(self.plant.model, self.layout, eps) if eps else otherwise

    def _weights(self, gain: Floats, sigma: Floats) -> tuple[Weights, Floats]:
        """A shared network's own gain is 1, and its multiples are the observer's gains."""
        shape = self.settings.hidden or _HIDDEN, self.settings.activation or _ACTIVATION
        if self.settings.form == "shared":
            return around_gain(np.ones((1, 1)), sigma, [[0]], *shape), gain
        return around_gain(gain, sigma, self.layout.groups, *shape), np.eye(len(gain))

    def _constructive(self, weights: Weights, mixing: Floats) -> Floats:
        """In steps, and in units of the initial errors."""
        scale = self.plant.model.state_space.scale
        rates = self.plant.change.middle() * scale / scale[:, None]
        sense = self.plant.sensing.middle() * scale
        return weights.vector_of(constructive(weights, rates, -mixing / scale[:, None], sense))

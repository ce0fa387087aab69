"""The network's weights in natural units, so that training works alike at any scale of model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

import numpy as np
from scipy.linalg import block_diag

from rtobs.codegen.precision import Floats
from rtobs.networks.activations import ACTIVATIONS
from rtobs.networks.network import Layer, Network

# Where each sensor's neurons start to bend, in standard deviations of its innovation: the first
# two watch the innovation itself, the others its filtered copy.
_THRESHOLDS = (2.5, 4.0, 0.5, 1.0)
NEURONS_PER_SENSOR = len(_THRESHOLDS)


@dataclass(frozen=True)
class Weights:
    """Maps a flat vector to a network of the shape of `template`.

    Its last block holds the gain for small signals in place of the shortcut, so that the neurons
    start with no effect and changing them does not disturb the linear observer.
    """

    template: Network
    units: list[Floats]
    """Of each weight; 0 for one that stays 0."""

    def network(self, vector: Floats) -> Network:
        *hidden, output = self._matrices(vector)
        if hidden:
            inputs = self.template.input_size
            output[:, :inputs] -= reduce(np.matmul, self._path(hidden, output))
        return self.template.with_matrices([*hidden, output])

    def pull_back(self, vector: Floats, by_matrices: Sequence[Floats]) -> Floats:
        """A derivative by the network's matrices, as one by the vector."""
        *hidden, output = self._matrices(vector)
        slopes, inputs = [slope.copy() for slope in by_matrices], self.template.input_size
        path = self._path(hidden, output) if hidden else []
        for k in range(len(path)):
            before = reduce(np.matmul, path[:k], np.eye(len(output)))
            after = reduce(np.matmul, path[k + 1 :], np.eye(path[k].shape[1]))
            change = before.T @ by_matrices[-1][:, :inputs] @ after.T
            if k:
                slopes[-1 - k] -= self._slopes[-k] * change
            else:
                slopes[-1][:, inputs:] -= change
        return np.concatenate(
            [(s * unit)[unit != 0] for s, unit in zip(slopes, self.units, strict=True)]
        )

    def vector(self, matrices: Sequence[Floats]) -> Floats:
        """Of matrices that hold the small-signal gain in place of the shortcut."""
        return np.concatenate(
            [m[u != 0] / u[u != 0] for m, u in zip(matrices, self.units, strict=True)]
        )

    @property
    def _slopes(self) -> list[float]:
        return [ACTIVATIONS[layer.activation].slope_at_zero for layer in self.template.layers]

    def _path(self, hidden: list[Floats], output: Floats) -> list[Floats]:
        layers = [slope * weights for slope, weights in zip(self._slopes, hidden, strict=True)]
        return [output[:, self.template.input_size :], *layers[::-1]]

    def _matrices(self, vector: Floats) -> list[Floats]:
        edges = np.cumsum([0, *map(np.count_nonzero, self.units)])
        matrices = [unit.copy() for unit in self.units]
        for matrix, (start, end) in zip(matrices, pairwise(edges), strict=True):
            matrix[matrix != 0] *= vector[start:end]
        return matrices


def linear_weights(gain: Floats, sigma: Floats) -> tuple[Weights, Floats]:
    """Around a gain, for innovations of standard deviation `sigma`."""
    weights = Weights(Network(output=gain), [np.outer(_typical_update(gain, sigma), 1 / sigma)])
    return weights, weights.vector([gain])


def neural_weights(
    gain: Floats, sigma: Floats, bandwidth: float, hidden: Sequence[int] | None, activation: str
) -> tuple[Weights, list[Floats]]:
    """One filter state per sensor, and starting points: the linear observer, and one that resists
    outliers. Without `hidden`, each sensor has a few neurons of its own.
    """
    m, rng = len(sigma), np.random.default_rng(0)
    widths = list(hidden or [NEURONS_PER_SENSOR * m])
    linear = np.block([[gain, 0 * gain], [bandwidth * np.eye(m), -bandwidth * np.eye(m)]])
    update = np.r_[_typical_update(gain, sigma), bandwidth * sigma]
    neuron = np.arange(widths[0])
    sensor, role = neuron % m, np.array([0, 2, 1, 3])[neuron // m % NEURONS_PER_SENSOR]
    spread = np.where(neuron < NEURONS_PER_SENSOR * m, 1.0, np.exp(rng.uniform(-1, 1, len(neuron))))
    watched, first = sensor + m * (role >= 2), np.zeros((widths[0], 2 * m))
    first[neuron, watched] = 1 / (np.take(_THRESHOLDS, role) * spread * sigma[sensor])
    first_unit = np.outer(np.ones(widths[0]), np.r_[1 / (4 * sigma), 1 / sigma])
    if hidden is None:
        first_unit *= sensor[:, None] == np.arange(2 * m) % m
    layers = [first]
    for before, after in pairwise(widths):
        copies = np.arange(after)[:, None] % before == np.arange(before)
        layers.append(copies + rng.normal(0, 0.1 / np.sqrt(before), (after, before)))
    output = np.hstack([linear, np.zeros((len(linear), widths[-1]))])
    share = np.sqrt(min(1.0, NEURONS_PER_SENSOR * m / widths[-1]))
    units = [first_unit, *(np.full(w.shape, w.shape[1] ** -0.5) for w in layers[1:])]
    units.append(np.outer(update, np.r_[1 / sigma, 1 / sigma, np.full(widths[-1], 2 * share)]))
    template = Network(
        layers=[Layer(weights=w, activation=activation) for w in layers], output=output
    )
    weights = Weights(template, units)
    # Past their thresholds, the neurons that watch r take back half of the gain.
    reach = reduce(np.matmul, layers[::-1]) * ACTIVATIONS[activation].slope_at_zero ** len(layers)
    resisting = np.hstack(
        [linear, 0.5 * (linear @ block_diag(np.eye(m), 0 * np.eye(m))) @ np.linalg.pinv(reach)]
    )
    return weights, [weights.vector([*layers, start]) for start in (output, resisting)]


def _typical_update(gain: Floats, sigma: Floats) -> Floats:
    return np.asarray(np.linalg.norm(gain * sigma, axis=1))

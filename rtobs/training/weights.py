"""A network's weights in natural units, so that training works alike at any scale of model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Protocol

import numpy as np

from rtobs.base.floats import Floats
from rtobs.networks.activations import ACTIVATIONS
from rtobs.networks.network import Network


class Family(Protocol):
    """Networks of one shape, by a flat vector in which a change of 1 is large but not absurd."""

    def network(self, vector: Floats) -> Network: ...

    def pull_back(self, vector: Floats, by_matrices: Sequence[Floats]) -> Floats: ...


@dataclass(frozen=True)
class Weights:
    """Maps a flat vector to a network of the shape of `template`.

    Its last block holds the gain for small signals in place of the shortcut, so that the neurons
    start with no effect and changing them does not disturb the linear observer.
    """

    template: Network
    units: list[Floats]
    """Of each weight; 0 for one that keeps the template's value."""

    def network(self, vector: Floats) -> Network:
        *hidden, output = self.matrices(vector)
        if hidden:
            inputs = self.template.input_size
            output[:, :inputs] -= reduce(np.matmul, self._path(hidden, output))
        return self.template.with_matrices([*hidden, output])

    def pull_back(self, vector: Floats, by_matrices: Sequence[Floats]) -> Floats:
        """A derivative by the network's matrices, as one by the vector."""
        *hidden, output = self.matrices(vector)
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

    def vector_of(self, network: Network) -> Floats:
        """The inverse of `network`."""
        *hidden, output = (matrix.copy() for matrix in network.matrices)
        if hidden:
            output[:, : network.input_size] += reduce(np.matmul, self._path(hidden, output))
        return self.vector([*hidden, output])

    @property
    def origin(self) -> Floats:
        """The template's own vector."""
        return self.vector(self.template.matrices)

    @property
    def _slopes(self) -> list[float]:
        return [ACTIVATIONS[layer.activation].slope_at_zero for layer in self.template.layers]

    def _path(self, hidden: list[Floats], output: Floats) -> list[Floats]:
        layers = [slope * weights for slope, weights in zip(self._slopes, hidden, strict=True)]
        return [output[:, self.template.input_size :], *layers[::-1]]

    def matrices(self, vector: Floats) -> list[Floats]:
        """The inverse of `vector`."""
        edges = np.cumsum([0, *map(np.count_nonzero, self.units)])
        matrices = [matrix.copy() for matrix in self.template.matrices]
        for matrix, unit, (start, end) in zip(matrices, self.units, pairwise(edges), strict=True):
            matrix[unit != 0] = unit[unit != 0] * vector[start:end]
        return matrices


@dataclass(frozen=True)
class Mixed:
    """Fixed multiples of another family's results."""

    inner: Family
    mixing: Floats

    def network(self, vector: Floats) -> Network:
        network = self.inner.network(vector)
        return network.changed(output=self.mixing @ network.output)

    def pull_back(self, vector: Floats, by_matrices: Sequence[Floats]) -> Floats:
        return self.inner.pull_back(vector, [*by_matrices[:-1], self.mixing.T @ by_matrices[-1]])

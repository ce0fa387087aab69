"""The default form: a linear observer, two low-pass filters on each innovation, and a few neurons.

Its network takes (r, any resonators, the fast filters, the slow filters). Neuron k belongs to
sensor k % m, and k // m is its role:

0   clips r less its fast filter, which rejects outliers. Clipping r itself would lower the loop's
    gain at every frequency, and leave no certificate.
1   raises the gain once the slow filter shows that the innovation has a lasting offset.
2   and on start idle.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag

from rtobs.base.floats import Floats
from rtobs.networks.activations import ACTIVATIONS
from rtobs.networks.network import Layer, Network
from rtobs.training.starts import deeper_layers, typical_result
from rtobs.training.weights import Weights

# By role, over (r, fast, slow), in standard deviations of the innovation.
_WATCHED = np.array([[1 / 4, -1 / 4, 0], [0, 0, 1 / 0.4], [1 / 2, 0, 0], [0, 0, 1]])
_WATCH_UNITS = np.array([[1 / 4, 1 / 4, 0], [0, 0, 1], [1 / 4, 1 / 4, 1], [1 / 4, 1 / 4, 1]])
_STRENGTHS = np.array([2, 0.5, 1, 1])
_FAST, _FAST_UNIT = 0.7, 0.3
_CLIPPED_SHARE, _BOOST = 0.8, 0.5


@dataclass(frozen=True)
class Filtered:
    linear: Floats
    sigma: Floats
    bandwidth: float
    """Of the slow filters, per step."""
    widths: Sequence[int]
    activation: str
    separate: bool
    """Whether each neuron and filter sees only its own sensor."""
    alert: bool = False
    """Whether role 1 also watches the innovation and its fast filter, which costs operations."""

    def weights(self, seed: int = 0) -> Weights:
        """Its template is the linear observer. Other seeds vary the thresholds and the filters."""
        m, rng = len(self.sigma), np.random.default_rng(seed)
        slow = self.bandwidth * 2 ** (rng.uniform(-1.5, 1, 2)[1] * bool(seed))
        paces = np.repeat([_FAST, slow], m)
        linear = block_diag(self.linear, -np.diag(paces))
        linear[-2 * m :, :m] = paces[:, None] * np.tile(np.eye(m), (2, 1))
        neuron, role = np.arange(self.widths[0]), self._roles(self.widths[0])
        own = neuron[:, None] % m == np.arange(m)
        varies = (neuron >= len(_WATCHED) * m) | bool(seed)
        varied = np.exp(rng.uniform(-0.7, 1, len(role)) * varies)
        layers = [
            self._spread(varied[:, None] * _WATCHED[role], own),
            *deeper_layers(self.widths, rng),
        ]
        watched = _WATCH_UNITS[np.where((role == 1) & self.alert | (not self.separate), -1, role)]
        first_unit = self._spread(watched, own | (not self.separate))
        inner = (np.full(weights.shape, weights.shape[1] ** -0.5) for weights in layers[1:])
        template = Network(
            layers=[Layer(weights=weights, activation=self.activation) for weights in layers],
            output=np.hstack([linear, np.zeros((len(linear), self.widths[-1]))]),
        )
        return Weights(template, [first_unit, *inner, self._output_units()])

    def active(self, weights: Weights, clipping: bool = True) -> list[Floats]:
        """Its matrices, with roles 0 and 1 already at work."""
        *layers, output = (matrix.copy() for matrix in weights.template.matrices)
        m, inputs = len(self.sigma), weights.template.input_size
        # A neuron that does not saturate has no threshold, so it starts idle.
        saturates = ACTIVATIONS[self.activation].slope_at_zero == 1
        for k, role in enumerate(self._roles(min(2 * m, *self.widths) * saturates)):
            gain = output[:, k % m] / layers[0][k].max()
            if role == 0:
                output[:, inputs + k] = _CLIPPED_SHARE * clipping * gain
            elif role == 1:
                output[: -2 * m, inputs + k] = -_BOOST * gain[: -2 * m]
        return [*layers, output]

    def _roles(self, neurons: int) -> NDArray[np.intp]:
        return np.arange(neurons) // len(self.sigma) % len(_WATCHED)

    def _output_units(self) -> Floats:
        """Resonators are too sharply tuned to be moved weight by weight, so they stay put."""
        m, size, last = len(self.sigma), self.linear.shape[1], self.widths[-1]
        paces = np.repeat([_FAST_UNIT, self.bandwidth], m)
        rows = np.r_[typical_result(self.linear[:, :m], self.sigma), paces * np.tile(self.sigma, 2)]
        strengths = np.sqrt(min(1.0, len(_WATCHED) * m / last)) * _STRENGTHS[self._roles(last)]
        units = np.outer(rows, np.r_[self._spread(np.ones((1, 3)), np.ones((1, m)))[0], strengths])
        if self.separate:
            sensor = np.r_[np.arange(m), np.full(size - m, -1), np.arange(2 * m + last) % m]
            units[-2 * m :] *= np.arange(2 * m)[:, None] % m == sensor
            # Only r and role 0 feed the fast filters.
            units[-2 * m : -m, size + m : size + 2 * m] = units[-2 * m : -m, size + 3 * m :] = 0
        return np.asarray(units)

    def _spread(self, by_signal: Floats, sensors: Floats) -> Floats:
        """Rows over (r, fast, slow) as rows over the network's inputs, for these sensors."""
        r, fast, slow = (column[:, None] * sensors / self.sigma for column in by_signal.T)
        return np.hstack([r, np.zeros((len(r), self.linear.shape[1] - r.shape[1])), fast, slow])


def with_roles(weights: Weights, roles: int, sensors: int) -> Weights:
    """The neurons of later roles stay idle."""
    first, output = (unit.copy() for unit in weights.units)
    first[roles * sensors :], output[:, weights.template.input_size + roles * sensors :] = 0, 0
    return Weights(weights.template, [first, output])


def without_alertness(weights: Weights, vector: Floats, sensors: int) -> Weights:
    """Around the vector, with role 1 watching only the slow filters."""
    (first, output), unit = weights.matrices(vector), weights.units[0].copy()
    alert = np.s_[sensors : 2 * sensors, :-sensors]
    first[alert] = unit[alert] = 0
    return Weights(weights.template.with_matrices([first, output]), [unit, weights.units[1]])


def without_neurons(weights: Weights, order: int, sensors: int) -> Weights:
    """The linear observers with that many states. The fast filters are the first to go."""
    output, inputs = weights.template.output, weights.template.input_size
    dropped = np.arange(len(output) - order) - 2 * sensors
    kept = np.ix_(np.delete(np.arange(len(output)), dropped), np.delete(np.arange(inputs), dropped))
    return Weights(Network(output=output[kept]), [weights.units[-1][kept]])


def smaller(weights: Weights, vector: Floats, sensors: int) -> Iterator[Weights]:
    """Families of one layer with a role or a set of filters less, around the vector."""
    (first, output), inputs = weights.matrices(vector), weights.template.input_size
    slope = ACTIVATIONS[weights.template.layers[0].activation].slope_at_zero
    offset = len(output) - inputs

    def cleared(matrices: list[Floats], neurons: Sequence[int], columns: Sequence[int]) -> Weights:
        matrices, units = [a.copy() for a in matrices], [unit.copy() for unit in weights.units]
        for layer, last in (matrices, units):
            layer[[*neurons]], last[:, inputs:][:, [*neurons]] = 0, 0
            layer[:, [*columns]], last[:, [*columns]], last[[offset + j for j in columns]] = 0, 0, 0
        for j in columns:
            matrices[1][offset + j, j] = -_FAST  # It stays at 0, and the margin sees it decay.
        return Weights(weights.template.with_matrices(matrices), units)

    roles = [range(k, k + sensors) for k in range(0, len(first), sensors)]
    roles = [role for role in roles if weights.units[0][role].any()]
    for role in roles if len(roles) > 1 else ():
        saturated = output.copy()
        saturated[:, :inputs] -= slope * output[:, inputs:][:, role] @ first[role]
        yield from (cleared([first, start], role, ()) for start in (output, saturated))
    for columns in (range(k, k + sensors) for k in (inputs - 2 * sensors, inputs - sensors)):
        if weights.units[-1][:, columns].any():
            # The innovation stands in for a filter, at the filter's gain for a constant.
            folded = [first.copy(), output.copy()]
            for sensor, j in enumerate(columns):
                for matrix in folded:
                    matrix[:, sensor] -= (
                        matrix[:, j] * output[offset + j, sensor] / output[offset + j, j]
                    )
            yield from (cleared(start, (), columns) for start in ([first, output], folded))


def pruned(network: Network, sensors: int) -> Network:
    """A network of one layer, without the neurons and filter states that reach no estimate."""
    (first, output), inputs = network.matrices, network.input_size
    states = len(output) - inputs + sensors
    reads = (
        np.vstack(
            [
                np.zeros((sensors, output.shape[1])),
                output[states:],
                np.pad(first, ((0, 0), (0, len(first)))),
            ]
        )
        != 0
    )
    kept = output[:states].any(axis=0) | (np.arange(output.shape[1]) < sensors)
    kept[inputs:] &= first.any(axis=1)
    for _ in kept:
        kept |= reads[kept].any(axis=0)
    rows = output[np.r_[np.ones(states, bool), kept[sensors:inputs]]][:, kept]
    if not kept[inputs:].any():
        return Network(output=rows)
    return network.with_matrices([first[kept[inputs:]][:, kept[:inputs]], rows])

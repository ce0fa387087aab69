"""The default form: a linear observer, a low-pass filter on each innovation, and a few neurons.

Its network takes (r, the linear observer's own filter states, the low-pass ones). Neuron k belongs
to sensor k % m and has the role k // m, which fixes what it starts by watching.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from rtobs.codegen.precision import Floats
from rtobs.networks.activations import ACTIVATIONS
from rtobs.networks.network import Layer, Network
from rtobs.networks.starts import deeper_layers, typical_result
from rtobs.networks.weights import Weights

# Where a role's neuron starts to bend, in standard deviations of the innovation. Even roles watch
# the innovation itself, and odd ones its filtered copy.
_THRESHOLDS = np.array([2.5, 0.5, 4.0, 1.0])


@dataclass(frozen=True)
class Filtered:
    linear: Floats
    sigma: Floats
    bandwidth: float
    widths: Sequence[int]
    activation: str
    separate: bool
    """Whether each neuron sees only its own sensor."""

    def weights(self, seed: int = 0) -> Weights:
        """Its template is the linear observer. Other seeds vary the thresholds and the filter."""
        m, size, rng = len(self.sigma), self.linear.shape[1], np.random.default_rng(seed)
        bandwidth = min(0.5, self.bandwidth * (2 ** rng.uniform(-0.5, 2) if seed else 1))
        linear = block_diag(self.linear, -bandwidth * np.eye(m))
        linear[-m:, :m] = bandwidth * np.eye(m)
        neuron = np.arange(self.widths[0])
        sensor, role = neuron % m, neuron // m
        varied = np.exp(rng.uniform(-1.5, 0.5, len(role))) ** (
            (role >= len(_THRESHOLDS)) | bool(seed)
        )
        first, first_unit = np.zeros((2, len(neuron), size + m))
        thresholds = np.resize(_THRESHOLDS, role[-1] + 1)[role] * varied * self.sigma[sensor]
        first[neuron, sensor + size * (role % 2)] = 1 / thresholds
        sees = (sensor[:, None] == np.arange(m)) | (not self.separate)
        first_unit[:, :m], first_unit[:, -m:] = sees / (4 * self.sigma), sees / self.sigma
        layers = [first, *deeper_layers(self.widths, rng)]
        # Resonators are too sharply tuned to be moved weight by weight, so they stay as they are.
        update = np.r_[typical_result(self.linear[:, :m], self.sigma), self.bandwidth * self.sigma]
        strength = 2 * np.sqrt(min(1.0, len(_THRESHOLDS) * m / self.widths[-1]))
        columns = np.r_[
            1 / self.sigma, np.zeros(size - m), 1 / self.sigma, [strength] * self.widths[-1]
        ]
        units = [first_unit, *(np.full(w.shape, w.shape[1] ** -0.5) for w in layers[1:])]
        template = Network(
            layers=[Layer(weights=weights, activation=self.activation) for weights in layers],
            output=np.hstack([linear, np.zeros((len(linear), self.widths[-1]))]),
        )
        return Weights(template, [*units, np.outer(update, columns)])


def without_neurons(weights: Weights) -> Weights:
    """The linear observers with the same filter states."""
    inputs = weights.template.input_size
    return Weights(
        Network(output=weights.template.output[:, :inputs]), [weights.units[-1][:, :inputs]]
    )


def smaller(weights: Weights, vector: Floats, sensors: int) -> Iterator[Weights]:
    """Families of one layer with a role less, or with no low-pass filter, around the vector."""
    (first, output), inputs = weights.matrices(vector), weights.template.input_size
    slope = ACTIVATIONS[weights.template.layers[0].activation].slope_at_zero

    def cleared(start: Floats, neurons: slice, columns: slice) -> Weights:
        matrices, units = [first.copy(), start.copy()], [unit.copy() for unit in weights.units]
        for layer, last in (matrices, units):
            layer[neurons], last[:, inputs:][:, neurons] = 0, 0
            layer[:, columns], last[:-sensors, columns] = 0, 0
        return Weights(weights.template.with_matrices(matrices), units)

    roles = [
        slice(k, k + sensors) for k in range(0, len(first), sensors) if first[k : k + sensors].any()
    ]
    for role in roles if len(roles) > 1 else ():
        saturated = output.copy()
        saturated[:, :inputs] -= slope * output[:, inputs:][:, role] @ first[role]
        yield from (cleared(start, role, slice(0)) for start in (output, saturated))
    if first[:, -sensors:].any():
        yield cleared(output, slice(0), slice(inputs - sensors, inputs))


def pruned(network: Network, sensors: int) -> Network:
    """Without the neurons and filter states that `smaller` has switched off."""
    if len(network.layers) != 1 or network.biased or network.layers[0].biased:
        return network
    (first, output), inputs = network.matrices, network.input_size
    states, neurons = len(output) - inputs + sensors, first.any(axis=1)
    last = slice(max(inputs - sensors, sensors), inputs)
    unread = not (first[:, last].any() or output[: len(output) - sensors, last].any())
    kept = inputs - sensors * (unread and inputs > sensors)
    rows = output[: states + kept - sensors]
    return network.with_matrices(
        [first[neurons, :kept], np.hstack([rows[:, :kept], rows[:, inputs:][:, neurons]])]
    )

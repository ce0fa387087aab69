"""Residual networks around a linear gain, and the weights that their training starts from."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy.linalg import solve_continuous_lyapunov

from rtobs.base.floats import Floats
from rtobs.certificates.loop import wiring
from rtobs.networks.activations import ACTIVATIONS
from rtobs.networks.editing import side_by_side
from rtobs.networks.network import Layer, Network
from rtobs.training.weights import Weights

_BEND = 3.0  # Where the first layer's neurons start to bend, in typical sizes of their input.


def typical_result(gain: Floats, sizes: Floats) -> Floats:
    """Of each row, for independent inputs of these sizes."""
    return np.asarray(np.linalg.norm(gain * sizes, axis=1))


def deeper_layers(widths: Sequence[int], rng: np.random.Generator) -> list[Floats]:
    """Each nearly copies the layer before it."""
    return [
        (np.arange(after)[:, None] % before == np.arange(before))
        + rng.normal(0, 0.1 / np.sqrt(before), (after, before))
        for before, after in pairwise(widths)
    ]


def around_gain(
    gain: Floats,
    sizes: Floats,
    groups: Sequence[Sequence[int]],
    hidden: Sequence[int],
    activation: str,
) -> Weights:
    """A separate network for each group of the gain's rows. The template is the gain itself."""
    rng, m, networks, units = np.random.default_rng(0), len(sizes), [], []
    neuron = np.arange(hidden[0])[:, None]
    for rows in groups:
        first = (neuron % m == np.arange(m)) * (-1.0) ** (neuron // m)
        first = (first + rng.normal(0, 0.3 / np.sqrt(m), first.shape)) / (_BEND * sizes)
        layers = [first, *deeper_layers(hidden, rng)]
        output = np.hstack([gain[[*rows]], np.zeros((len(rows), hidden[-1]))])
        own = [Layer(weights=weights, activation=activation) for weights in layers]
        networks.append(Network(layers=own, output=output))
        scales = np.r_[1 / sizes, np.full(hidden[-1], _BEND / np.sqrt(hidden[-1]))]
        unit = [np.ones_like(first) / (_BEND * sizes)]
        unit += [np.full(weights.shape, weights.shape[1] ** -0.5) for weights in layers[1:]]
        unit.append(np.outer(typical_result(gain[[*rows]], sizes), scales))
        units.append(networks[-1].with_matrices(unit))
    order = np.argsort(np.concatenate(groups))
    template, unit_network = (
        joined.changed(output=joined.output[order])
        for joined in map(side_by_side, (networks, units))
    )
    return Weights(template, unit_network.matrices)


def resisting(weights: Weights, watched: int) -> Floats:
    """Past their thresholds, the neurons take back half of the gain on the first inputs."""
    *layers, output = (matrix.copy() for matrix in weights.template.matrices)
    inputs, path = weights.template.input_size, np.eye(weights.template.input_size)
    for layer in weights.template.layers:
        path = ACTIVATIONS[layer.activation].slope_at_zero * layer.weights @ path
    lengths = np.linalg.norm(path, axis=0)  # Each input has its own unit.
    lengths[lengths == 0] = 1
    for row, unit in zip(output, weights.units[-1], strict=True):
        own = unit[inputs:] != 0
        taken = 0.5 * row[:inputs] * (np.arange(inputs) < watched)
        row[inputs:][own] = (taken / lengths) @ np.linalg.pinv(path[own] / lengths)
    return weights.vector([*layers, output])


def constructive(weights: Weights, rates: Floats, push: Floats, sense: Floats) -> Network:
    """Weights for x' = rates x + push network(sense x) that satisfy the continuous-time LMI.

    The template's gain is the shortcut, and must make the loop stable. P solves its Lyapunov
    equation for Q = I. The other weights are then scaled until the LMI's matrix is strictly
    diagonally dominant, which is how Propositions 2 and 3 of the paper construct a solution.
    """
    template, inputs = weights.template, weights.template.input_size
    first, *deeper, output = (matrix.copy() for matrix in template.matrices)
    closed = rates + push @ output[:, :inputs] @ sense
    lyapunov = solve_continuous_lyapunov(closed.T, -np.eye(len(closed)))
    links = abs(wiring(template)[len(output) :, inputs:])
    shrink = 0.5 / max(_norm(links + links.T), 0.5)
    # In units of x in which the first layer's rows sum to at most 1/2, the multipliers are all:
    unit = 0.5 / _norm(first @ sense)
    multiplier = 0.5 / _norm(unit * (first @ sense).T)
    drawn = weights.units[-1][:, inputs:] * np.random.default_rng(0).normal(
        size=output[:, inputs:].shape
    )
    coupling = lyapunov @ push @ drawn / unit
    output[:, inputs:] = drawn * min(0.45 / _norm(coupling), 0.9 * multiplier / _norm(coupling.T))
    return template.with_matrices([first, *(shrink * matrix for matrix in deeper), output])


def _norm(matrix: Floats) -> float:
    return max(float(np.linalg.norm(matrix, np.inf)), 1e-300)

"""New networks from old ones."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import block_diag

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.networks.network import Layer, Network


def side_by_side(networks: Sequence[Network]) -> Network:
    """One network that gives all their results, in order, for the same inputs."""
    first, inputs = networks[0], networks[0].input_size
    kinds = {(n.input_size, *(layer.activation for layer in n.layers)) for n in networks}
    if len(kinds) > 1:
        raise InputError("the networks must agree in their inputs, depth and activations.")
    layers = []
    for depth, layer in enumerate(first.layers):
        own = [(n.layers[depth].weights, n.layers[depth].biased) for n in networks]
        weights, biased = _joined(own, 0 if depth else inputs)
        layers.append(Layer(weights=weights, activation=layer.activation, biased=biased))
    output, biased = _joined([(n.output, n.biased) for n in networks], inputs)
    return Network.parse({"layers": layers, "output": output, "biased": biased})


def _joined(parts: Sequence[tuple[Floats, bool]], shared: int) -> tuple[Floats, bool]:
    """The first `shared` columns and the biases are stacked, and the rest stay separate."""
    biased = any(own for _, own in parts)
    whole = [matrix if own else np.pad(matrix, ((0, 0), (0, 1))) for matrix, own in parts]
    columns = (
        np.vstack([matrix[:, :shared] for matrix in whole]),
        block_diag(*(matrix[:, shared:-1] for matrix in whole)),
        np.vstack([matrix[:, -1:] for matrix in whole])[:, : int(biased)],
    )
    return np.hstack(columns), biased


def rescaled(network: Network, before: float, after: Floats) -> Network:
    """after @ network(before * inputs)."""
    matrices = [matrix.copy() for matrix in network.matrices]
    for index in {0, len(network.layers)}:
        matrices[index][:, : network.input_size] *= before
    return network.with_matrices([*matrices[:-1], after @ matrices[-1]])

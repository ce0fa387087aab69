"""How the estimation error moves over one step, from just after a correction to the next.

    p = e + F e + G (terms' errors) + d         r = C p + H (terms' errors) + v
    e+ = p - network(r, z) + q

The error is truth less estimate, so a filter state z has the error -z. d is the process
mismatch, v the sensor noise and q rounding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtobs.certificates.dissipation import Step
from rtobs.codegen.precision import Floats
from rtobs.codegen.records import Numbers, Record
from rtobs.estimators.observer.plant import ObservedPlant, Part
from rtobs.networks.activations import ACTIVATIONS
from rtobs.networks.network import Network


class Bounds(Record):
    """On d, v and q."""

    process: Numbers
    sensor: Numbers
    output: Numbers


@dataclass(frozen=True)
class ErrorSystem:
    """A step, and further rows over its z."""

    step: Step
    predicted: Any
    innovations: Any
    """As they would be if every sample were there."""
    feed: Any
    """(r, z, each neuron's output), which `wiring` multiplies."""
    neurons: slice
    """Their rows among the step's channels."""


def wiring(network: Network) -> Floats:
    """The rows (result, each neuron's argument) over (inputs, each neuron's output)."""
    inputs, outputs = network.input_size, len(network.output)
    matrix = np.zeros((outputs + sum(network.widths), inputs + sum(network.widths)))
    for weights, place in zip(network.matrices, wiring_places(network), strict=True):
        matrix[place] = weights
    return matrix


def wiring_places(network: Network) -> list[Any]:
    """Where each of the network's matrices stands in `wiring`."""
    inputs, outputs = network.input_size, len(network.output)
    edges = np.cumsum([0, inputs, *network.widths])
    groups = [np.arange(a, b) for a, b in pairwise(edges)]
    hidden = [np.ix_(after - inputs + outputs, before) for before, after in pairwise(groups)]
    last = np.r_[groups[0], groups[-1]] if network.layers else groups[0]
    return [*hidden, np.ix_(np.arange(outputs), last)]


def error_system(
    plant: ObservedPlant,
    network: Network,
    bounds: Bounds,
    present: NDArray[np.bool_] | None,
    matrix: Callable[[Floats], Any] = np.asarray,
    predict: bool = True,
) -> ErrorSystem:
    """For those sensors, or for any set of them if `present` is None.

    `matrix` is `Exact` for a proof. Without `predict`, this is a run's first correction.
    """
    n, m, size = len(plant.model.states), len(plant.model.sensors), len(network.output)
    neurons, gates = sum(network.widths), m * (present is None)
    sloped = sum(len(term.slopes or ()) for term in plant.channels)
    sized = sum(term.slopes is None for term in plant.channels)
    rounded = np.flatnonzero(bounds.output)
    z = _Signals(matrix, size, sloped + gates + neurons, sized + n + m + len(rounded))
    plant_part = np.eye(n, size)
    moved = z.through(plant.change, plant_part @ z.state) + np.diag(bounds.process) @ z.inputs(n)
    predicted = z.state + plant_part.T @ moved if predict else z.state
    innovations = z.through(plant.sensing, plant_part @ predicted) + np.diag(
        bounds.sensor
    ) @ z.inputs(m)
    # A sample that may or may not arrive is its innovation times 0 or 1: one more sector.
    used = z.channels(innovations) if present is None else np.diag(present * 1.0) @ innovations
    own = slice(sloped + gates, sloped + gates + neurons)
    feed = _stack(used, -np.eye(size)[n:] @ predicted, z.channels(count=neurons))
    wires = wiring(network)
    following = (
        predicted
        - wires[:size] @ feed
        + np.diag(bounds.output)[:, rounded] @ z.inputs(len(rounded))
    )
    sectors = [(0.0, 1.0)] * (sloped + gates)
    for layer in network.layers:
        sectors += [ACTIVATIONS[layer.activation].sector] * len(layer.weights)
    low, high = np.reshape(sectors, (-1, 2)).T
    step = Step(following, _stack(*z.arguments, wires[size:] @ feed), low, high)
    return ErrorSystem(step, predicted, innovations, feed, own)


class _Signals:
    """Hands out the entries of z = (e, channels, inputs), in order."""

    def __init__(
        self, matrix: Callable[[Floats], Any], states: int, channels: int, inputs: int
    ) -> None:
        self.matrix, self.axes = matrix, np.eye(states + channels + inputs)
        self.state = matrix(self.axes[:states])
        self.next_channel, self.next_input = states, states + channels
        self.arguments: list[Any] = []

    def channels(self, arguments: Any = None, count: int = 0) -> Any:
        if arguments is not None:
            self.arguments.append(arguments)
            count = arguments.shape[0]
        self.next_channel += count
        return self.matrix(self.axes[self.next_channel - count : self.next_channel])

    def inputs(self, count: int) -> Any:
        self.next_input += count
        return self.matrix(self.axes[self.next_input - count : self.next_input])

    def through(self, part: Part, error: Any) -> Any:
        """The part at the truth, less the part at the estimate."""
        total = part.stored.of_state @ error
        for column, term in part.channels.items():
            if term.slopes is None:
                difference = self.inputs(1) * term.size
            else:
                # Each slope is its lowest, plus a share of its range that lies in [0, 1].
                low, high = np.transpose(term.slopes)[:, None]
                arguments = term.directions @ error
                shares = self.channels(arguments)
                difference = low @ (arguments - shares) + high @ shares
            total = total + part.stored.of_terms[:, [column]] @ difference
        return total


def _stack(*blocks: Any) -> Any:
    edges = np.cumsum([0, *(block.shape[0] for block in blocks)])
    places = np.eye(edges[-1])
    parts = [places[:, a:b] @ block for a, b, block in zip(edges, edges[1:], blocks, strict=False)]
    return sum(parts[1:], parts[0])

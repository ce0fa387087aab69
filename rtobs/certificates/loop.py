"""A network inside a feedback loop: the step that certificates are about, and its contraction."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from rtobs.base.floats import Floats
from rtobs.base.records import Numbers, Record
from rtobs.certificates.sectors import offset, sectors
from rtobs.networks.network import Network
from rtobs.proofs.dissipation import Step, StepProof
from rtobs.proofs.exact import Exact, is_positive_definite
from rtobs.proofs.lyapunov import find_cycle, growths_to_try

Matrix = Callable[[Floats], Any]
"""`np.asarray` for a search, and `Exact` for a proof."""


@dataclass(frozen=True)
class NetworkLoop:
    """The neurons are the last of the step's channels."""

    step: Step
    feed: Any
    """The rows (network's inputs, each neuron's output), which `wiring` multiplies."""


def wiring(network: Network) -> Floats:
    """The rows (result, each neuron's argument) over (inputs, each neuron's output).

    All are measured from their values at rest, where the inputs are 0, so biases drop out.
    """
    inputs, outputs = network.input_size, len(network.output)
    matrix = np.zeros((outputs + sum(network.widths), inputs + sum(network.widths)))
    for weights, place in zip(network.matrices, wiring_places(network), strict=True):
        matrix[place] = weights[:, : place[1].size]
    return matrix


def wiring_places(network: Network) -> list[Any]:
    """Where each of the network's matrices stands in `wiring`."""
    inputs, outputs = network.input_size, len(network.output)
    edges = np.cumsum([0, inputs, *network.widths])
    groups = [np.arange(a, b) for a, b in pairwise(edges)]
    hidden = [np.ix_(after - inputs + outputs, before) for before, after in pairwise(groups)]
    last = np.r_[groups[0], groups[-1]] if network.layers else groups[0]
    return [*hidden, np.ix_(np.arange(outputs), last)]


class Signals:
    """Hands out the entries of z = (state, channels, inputs), in order."""

    def __init__(self, matrix: Matrix, states: int, channels: int, inputs: int) -> None:
        self.matrix, self.axes = matrix, np.eye(states + channels + inputs)
        self.state = matrix(self.axes[:states])
        self.next_channel, self.next_input = states, states + channels
        self.arguments: list[Any] = []
        self.sectors: list[Floats] = []

    def shares(self, arguments: Any, least: Floats | float = 0.0) -> Any:
        """Channels that each lie between their argument and the `least` share of it."""
        self.arguments.append(arguments)
        return self._channels(
            np.column_stack(np.broadcast_arrays(least, np.ones(arguments.shape[0])))
        )

    def inputs(self, count: int) -> Any:
        self.next_input += count
        return self.matrix(self.axes[self.next_input - count : self.next_input])

    def within(self, bounds: Floats) -> Any:
        """A vector within these bounds, which takes an input for each that is not 0."""
        return np.diag(bounds)[:, bounds != 0] @ self.inputs(int(np.count_nonzero(bounds)))

    def network(
        self, network: Network, inputs: Any, reach: Floats | None, both_ends: bool = False
    ) -> tuple[Any, Any]:
        """Its result, less that at rest, and the feed. For the options, see `sectors`."""
        feed = stack(inputs, self._channels(sectors(network, reach, both_ends)))
        result, arguments = np.split(wiring(network), [len(network.output)])
        self.arguments.append(arguments @ feed)
        return result @ feed, feed

    def step(self, following: Any) -> Step:
        return Step(following, stack(*self.arguments), *np.vstack(self.sectors).T)

    def _channels(self, ends: Floats) -> Any:
        self.sectors.append(ends)
        self.next_channel += len(ends)
        return self.matrix(self.axes[self.next_channel - len(ends) : self.next_channel])


@dataclass(frozen=True)
class LinearLoop:
    """x+ = x + step (change x + push network(sense x + v)) + d, with d and v within their bounds.

    With `predicts`, the network sees x + step change x in place of x, as an observer's does.
    """

    change: Floats
    push: Floats
    sense: Floats
    disturbance: Floats
    noise: Floats
    step: float = 1.0
    predicts: bool = False

    def closed(self, network: Network, matrix: Matrix = np.asarray) -> NetworkLoop:
        at_rest = offset(network)
        inputs = sum(map(np.count_nonzero, (self.disturbance, self.noise, at_rest)))
        z = Signals(matrix, len(self.disturbance), sum(network.widths), inputs)
        moved = z.state + (self.change @ z.state) * self.step
        seen = self.sense @ (moved if self.predicts else z.state) + z.within(self.noise)
        result, feed = z.network(network, seen, None)
        pushed = (self.push @ (result + z.within(at_rest))) * self.step
        return NetworkLoop(z.step(moved + pushed + z.within(self.disturbance)), feed)


def stack(*blocks: Any) -> Any:
    edges = np.cumsum([0, *(block.shape[0] for block in blocks)])
    places = np.eye(edges[-1])
    parts = [places[:, a:b] @ block for a, b, block in zip(edges, edges[1:], blocks, strict=False)]
    return sum(parts[1:], parts[0])


class Contraction(Record):
    """V = x' matrix x obeys V+ <= proof.growth V + proof.supply, with a growth below 1."""

    matrix: Numbers
    proof: StepProof

    def holds(self, loop: LinearLoop, network: Network) -> bool:
        """Exactly."""
        return self.holds_for(loop.closed(network, Exact).step)

    def holds_for(self, step: Step) -> bool:
        matrix, n = self.matrix, step.states
        return (
            matrix.shape == (n, n)
            and 0 < self.proof.growth < 1
            and np.array_equal(matrix, matrix.T)
            and is_positive_definite(Exact(matrix))
            and self.proof.holds(step, matrix, matrix)
        )


def find_contraction(loop: LinearLoop, network: Network, tight: bool = True) -> Contraction | None:
    """One that has passed the exact check. If not `tight`, any rate and bounds will do."""
    steps = [loop.closed(network).step]
    for growth in growths_to_try(steps)[0 if tight else -1 :]:
        if found := find_cycle(steps, growth, tight):
            contraction = Contraction(matrix=found[0][0], proof=found[1][0])
            if contraction.holds(loop, network):
                return contraction
    return None

"""Tables and networks whose numbers are free. Each is scaled so that 1 is a large change."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import binary_dilation

from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import Exprs, as_exprs, symbol
from rtobs.codegen.graph import evaluate
from rtobs.codegen.numeric import Curve
from rtobs.codegen.program import Program
from rtobs.model.spec import Table
from rtobs.networks.activations import ACTIVATIONS
from rtobs.networks.network import Layer, Network

Recorder = Callable[[Exprs], Exprs]
Linearised = tuple[Floats, Floats, Floats]
"""By row and output: the value, its slopes by the arguments, and those by the free numbers."""
_REACH = 0.5
"""The share of an axis over which the changes to a table are alike."""


@dataclass(frozen=True)
class FreeTable:
    """The numbers are the changes of the `free` values. Until it is `fitted_to`, one moves all."""

    name: str
    given: Table
    scale: float = 1.0
    free: NDArray[np.bool_] | None = None
    outputs = 1

    @cached_property
    def axes(self) -> list[Curve]:
        """From an argument to its place on the grid."""
        knots = [self.given.x, self.given.y][: 1 if self.given.z is None else 2]
        return [Curve(tuple(k), tuple(map(float, range(len(k))))) for k in knots]

    @property
    def arity(self) -> int:
        return len(self.axes)

    @property
    def size(self) -> int:
        return 1 if self.free is None else int(self.free.sum())

    @property
    def most_numbers(self) -> int:
        return self._given.size

    def fitted_to(self, arguments: Floats, scales: Floats) -> Self:
        """Values that are more than a cell from all the arguments stay as given."""
        near = binary_dilation(self.touched(arguments), np.ones((3,) * self.arity, bool))
        return replace(self, scale=float(scales[0]), free=near)

    def touched(self, arguments: Floats) -> NDArray[np.bool_]:
        """The values that count at any of these arguments."""
        touched = np.zeros(self._given.shape, bool)
        for index, shares, _ in self._corners(arguments):
            touched.flat[index[shares != 0]] = True
        return touched

    def precision(self) -> Floats:
        """Of the prior: changes are small, and alike at neighbouring points."""
        if self.free is None:
            return np.eye(1)
        places = [np.linspace(0, 1, len(axis.x)) for axis in self.axes]
        inverses = [np.linalg.inv(np.exp(-abs(a[:, None] - a) / _REACH)) for a in places]
        whole, free = np.kron(*[*inverses, np.eye(1)][:2]), self.free.ravel()
        return np.asarray(whole[np.ix_(free, free)])

    def start(self, rng: np.random.Generator) -> Floats:
        return np.zeros(self.size)

    def offset(self, output: int) -> Floats:
        """The change of the numbers that adds 1 to it wherever the logs went."""
        return np.full(self.size, 1 / self.scale)

    def stored(self, numbers: Floats) -> list[Floats]:
        values = self._given.copy()
        values[... if self.free is None else self.free] += self.scale * numbers
        return [values.ravel()]

    def declare(self, program: Program, name: str) -> Recorder:
        values = program.parameter(f"{name}_0", self._given.size)

        def record(arguments: Exprs) -> Exprs:
            places = [ops.interp(axis, a) for axis, a in zip(self.axes, arguments, strict=True)]
            cells = [
                ops.floor(ops.clip(place, 0.0, len(axis.x) - 2.0))
                for axis, place in zip(self.axes, places, strict=True)
            ]
            corners = self._around([*map(program.as_index, cells)], as_exprs(places) - cells)
            return as_exprs([ops.total(values[index] * share for index, share, _ in corners)])

        return record

    def linearised(self, numbers: Floats, arguments: Floats) -> Linearised:
        (values,), rows = self.stored(numbers), np.arange(len(arguments))
        value, slopes = np.zeros(len(rows)), np.zeros((self.arity, len(rows)))
        basis = np.zeros((len(rows), len(values)))
        for index, share, tilts in self._corners(arguments):
            value += values[index] * share
            slopes += values[index] * np.array(np.broadcast_arrays(*tilts, rows)[:-1])
            basis[rows, index] = self.scale * share
        slopes *= [axis.slope(a) for axis, a in zip(self.axes, arguments.T, strict=True)]
        basis = basis.sum(1, keepdims=True) if self.free is None else basis[:, self.free.ravel()]
        return value[:, None], slopes.T[:, None], basis[:, None]

    def entry(self, numbers: Floats) -> Table:
        values = np.reshape(self.stored(numbers), self._given.shape)
        rounded = np.vectorize(lambda value: float(f"{value:.7g}"))(values)
        key = "y" if self.given.z is None else "z"
        return self.given.changed(
            **{key: np.where(values == self._given, values, rounded).tolist()}
        )

    @cached_property
    def _given(self) -> Floats:
        return np.array(self.given.y if self.given.z is None else self.given.z, float)

    def _corners(self, arguments: Floats) -> list[tuple[Any, Any, list[Any]]]:
        pairs = list(zip(self.axes, arguments.T, strict=True))
        cells = [axis.segment(a) for axis, a in pairs]
        return self._around(cells, np.subtract([axis.value(a) for axis, a in pairs], cells))

    def _around(self, cells: Sequence[Any], within: Any) -> list[tuple[Any, Any, list[Any]]]:
        """Each corner of a cell: its index, its share, and that share's slope along each axis."""
        corners = []
        for sides in product((0, 1), repeat=self.arity):
            index = cells[0] + sides[0]
            shares = [part if side else 1 - part for part, side in zip(within, sides, strict=True)]
            share, tilts = shares[0], [2 * side - 1.0 for side in sides]
            if self.arity == 2:
                index = index * len(self.axes[1].x) + cells[1] + sides[1]
                share, tilts = share * shares[1], [tilts[0] * shares[1], tilts[1] * shares[0]]
            corners.append((index, share, tilts))
        return corners


@dataclass(frozen=True)
class FreeNetwork:
    """The numbers are the output's biases, and then, once it is `fitted_to`, all else.

    The others are the logarithm of a gain for each neuron of the first layer, which makes a sharp
    bend cheap, and the weights. There is no shortcut: what is linear belongs to the physics.
    """

    name: str
    arity: int
    outputs: int
    hidden: tuple[int, ...]
    activation: str
    centre: Floats | None = None
    spread: Floats | float = 1.0
    scales: Floats | float = 1.0

    @property
    def size(self) -> int:
        return self.outputs if self.centre is None else self._edges[-1]

    @property
    def most_numbers(self) -> int:
        return self._edges[-1]

    def fitted_to(self, arguments: Floats, scales: Floats) -> Self:
        centre, spread = arguments.mean(axis=0), arguments.std(axis=0)
        # An argument that never moved teaches nothing.
        spread = np.where(spread > 1e-9 * abs(centre), spread, np.inf)
        return replace(self, centre=centre, spread=spread, scales=scales)

    def precision(self) -> Floats:
        return np.eye(self.size)

    def start(self, rng: np.random.Generator) -> Floats:
        """Random bends, and a result of zero."""
        if self.centre is None:
            return np.zeros(self.size)
        layers = [
            rng.normal(size=(a, b)) / np.r_[[(b - 1) ** 0.5] * (b - 1), 1] for a, b in self._shapes
        ]
        zeros = np.zeros(self.outputs + self.hidden[0]), np.zeros(self.outputs * self.hidden[-1])
        return np.concatenate([zeros[0], *map(np.ravel, layers), zeros[1]])

    def offset(self, output: int) -> Floats:
        scale = float(np.broadcast_to(self.scales, self.outputs)[output])
        return np.eye(1, self.size, output).ravel() / scale

    def stored(self, numbers: Floats) -> list[Floats]:
        """In the arguments' and the outputs' own units."""
        bias, gains, (first, *deeper), output = self._parts(numbers)
        first = gains[:, None] * first
        weights, centre = first[:, :-1] / self.spread, 0.0 if self.centre is None else self.centre
        first = np.c_[weights, first[:, -1] - (weights * centre).sum(axis=1)]
        output = np.c_[np.zeros((self.outputs, self.arity)), output, bias]
        return [first, *deeper, output * np.reshape(self.scales, (-1, 1))]

    def network(self, numbers: Floats) -> Network:
        *matrices, output = self.stored(numbers)
        layers = [Layer(weights=m, activation=self.activation, biased=True) for m in matrices]
        return Network(layers=layers, output=output, biased=True)

    def declare(self, program: Program, name: str) -> Recorder:
        network = self.network(np.zeros(self.size))
        matrices = network.as_parameters(program, name)
        return lambda arguments: network.record(program, arguments, matrices)

    def linearised(self, numbers: Floats, arguments: Floats) -> Linearised:
        bias, gains, layers, output = self._parts(numbers)
        rows, scales = len(arguments), np.reshape(self.scales, (-1, 1))
        w = (arguments - (0.0 if self.centre is None else self.centre)) / self.spread
        passed = []
        for k, weights in enumerate(layers):
            w, gain = np.c_[w, np.ones(rows)], 1.0 if k else gains
            total = w @ weights.T * gain
            result, slope = evaluate(self._activation, {_SUM: total})
            passed.append((w, total, slope * gain * np.ones_like(total), weights))
            w = result
        own = np.eye(self.outputs) * scales
        blocks = [(own[:, :, None] * w[:, None, None]).reshape(rows, self.outputs, -1)]
        back = (scales * output)[None]
        for before, _, slope, weights in reversed(passed):
            by_sum = back * slope[:, None]
            blocks.append(
                (by_sum[..., None] * before[:, None, None]).reshape(*by_sum.shape[:2], -1)
            )
            back = (by_sum.reshape(-1, len(weights)) @ weights[:, :-1]).reshape(
                rows, self.outputs, -1
            )
        blocks += [
            by_sum * (passed[0][1] / gains)[:, None],
            np.broadcast_to(own, (rows, *own.shape)),
        ]
        basis = np.concatenate(blocks[::-1], axis=2)[..., : self.size]
        return (w @ output.T + bias) * scales.T, back / self.spread, basis

    @cached_property
    def _activation(self) -> list[Any]:
        value = ACTIVATIONS[self.activation].build(_SUM)
        return [value, jacobian([value], [_SUM])[0, 0]]

    @cached_property
    def _shapes(self) -> list[tuple[int, int]]:
        before = self.arity, *self.hidden[:-1]
        return [(width, inputs + 1) for width, inputs in zip(self.hidden, before, strict=True)]

    @cached_property
    def _edges(self) -> list[int]:
        sizes = self.outputs, self.hidden[0], *(a * b for a, b in self._shapes)
        return [int(edge) for edge in np.cumsum([*sizes, self.outputs * self.hidden[-1]])]

    def _parts(self, numbers: Floats) -> tuple[Floats, Floats, list[Floats], Floats]:
        every = np.zeros(self._edges[-1])
        every[: len(numbers)] = numbers
        bias, gains, *layers, output = np.split(every, self._edges[:-1])
        layers = [part.reshape(shape) for part, shape in zip(layers, self._shapes, strict=True)]
        return bias, np.exp(gains), layers, output.reshape(self.outputs, -1)


_SUM = symbol("%sum")
FreeTerm = FreeTable | FreeNetwork

"""A dense layer: straight-line code while it is small or sparse, and loops from then on.

A loop stays in a small core's cache, and keeps the constants of a kernel such as tanh in registers.
A layer that follows one of tanh has bounded sums, and so takes a shorter tanh.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array, Index
from rtobs.codegen.expr import Expr, Exprs, Value, as_expr, as_exprs, symbol
from rtobs.codegen.graph import fold, ordered, rebuild, substitute
from rtobs.codegen.kernels.catalogue import KERNELS
from rtobs.codegen.kernels.exponential import tanh_within
from rtobs.codegen.precision import Precision
from rtobs.codegen.program import Program

LARGEST_UNROLLED, LARGEST_TRAINED_UNROLLED = 48, 96
MOST_INPUTS_IN_REGISTERS = 20
MOST_INPUTS_BESIDE_KERNEL = 6
MOST_SUMS_BESIDE_KERNEL = 8
FEWEST_STREAMED = 12  # Products. Fewer do not repay a table.
PRODUCTS_PER_TURN = 16
SHORTEST_SPLIT_SUM = 8
FEWEST_LOOPED_KERNELS = 3
FEWEST_PAIRED_KERNELS = 16  # Two to a turn halve the loop's own work, and double its code.
_ROUNDING = 1.001  # More than 512 roundings can add to a sum, or a kernel to its result.
_SUM = symbol("%sum")

Activate: TypeAlias = Callable[[Expr], Expr]


@dataclass(frozen=True)
class _Neurons:
    """Neurons that are yet to be computed, so that the next layer's loop can do it as it reads.

    `turn` gives those of one turn of such a loop, which are `together` many.
    """

    program: Program
    count: int
    together: int
    turn: Callable[[Index], Exprs]
    reach: float
    place: Array | None = None
    """Memory that they may overwrite."""

    def __len__(self) -> int:
        return self.count

    @cached_property
    def stored(self) -> Array:
        place = self.place or self.program.local("layer", self.count)
        with self.program.loop(self.count // self.together) as turn:
            self.program.note("Work out a layer's neurons.")
            place.part(turn * self.together, self.together).write(self.turn(turn))
        return place


Signal: TypeAlias = Array | Exprs | _Neurons
"""A vector. One that is in memory already need not be copied for a loop to read it."""


def _linear(value: Expr) -> Expr:
    return value


def dense(
    program: Program, weights: Floats | Array, inputs: Exprs, activation: Activate = _linear
) -> Exprs:
    """activation(weights @ inputs). A bias is an input of 1."""
    return entries(layer(program, weights, [inputs], activation))


def entries(signal: Signal) -> Exprs:
    signal = signal.stored if isinstance(signal, _Neurons) else signal
    return signal.read() if isinstance(signal, Array) else signal


def layer(
    program: Program,
    weights: Floats | Array,
    inputs: Sequence[Signal],
    activation: Activate = _linear,
) -> Signal:
    """`dense` of the inputs end to end."""
    rows, columns = weights.shape
    products = weights.size if isinstance(weights, Array) else np.count_nonzero(weights)
    has_kernel = any(node.op in KERNELS for node in ordered([activation(_SUM)]))
    # Training runs on the host, where loops only lengthen the adjoint's tape.
    is_trained = isinstance(weights, Array)
    if has_kernel and rows >= FEWEST_LOOPED_KERNELS and not isinstance(weights, Array):
        return _neurons(program, weights, inputs, activation)
    longest = max(range(len(inputs)), key=lambda k: len(inputs[k]))
    streamed, start = inputs[longest], sum(map(len, inputs[:longest]))
    others = [*inputs[:longest], *inputs[longest + 1 :]]
    is_full = 2 * products > weights.size and products >= FEWEST_STREAMED
    if isinstance(streamed, _Neurons) and rows <= MOST_SUMS_BESIDE_KERNEL and is_full:
        panels = _Panels(program, weights, _joined(others), activation, streamed, start)
        return panels.of_height(rows)
    if products <= max(
        LARGEST_TRAINED_UNROLLED if is_trained else LARGEST_UNROLLED, weights.size // 4
    ):
        values = _joined(inputs)
        return as_exprs([activation(_total(row * values)) for row in entries(weights)])
    if columns <= MOST_INPUTS_IN_REGISTERS and rows >= PRODUCTS_PER_TURN // 2:
        height = max(2, min(rows // 2, PRODUCTS_PER_TURN // columns))
        return _Panels(program, weights, _joined(inputs), activation).of_height(height)
    if isinstance(streamed, np.ndarray):
        streamed, others, start = _joined(inputs), [], 0
    streamed = _in_memory(program, streamed)
    panels = _Panels(program, weights, _joined(others), activation, streamed, start)
    return panels.of_height(min(rows, PRODUCTS_PER_TURN))


def _neurons(
    program: Program, weights: Floats, inputs: Sequence[Signal], activation: Activate
) -> _Neurons:
    rows, columns = weights.shape
    together = 2 if rows >= FEWEST_PAIRED_KERNELS and rows % 2 == 0 else 1
    reaches = [
        reach
        for signal in inputs
        for reach in (
            map(_reach, signal)
            if isinstance(signal, np.ndarray)
            else [signal.reach if isinstance(signal, _Neurons) else math.inf] * len(signal)
        )
    ]
    neurons = partial(_Neurons, program, rows, together, reach=_reach(activation(_SUM)))
    if np.isfinite(reaches).all() and not program.precision.is_fixed:
        largest = _ROUNDING * float((abs(weights) @ reaches).max())
        activation = _within(program.precision, activation, largest)
    if columns <= MOST_INPUTS_BESIDE_KERNEL and 2 * np.count_nonzero(weights) > weights.size:
        panels = _Panels(program, weights, _joined(inputs), activation)
        return neurons(partial(panels.panel, 0, rows // together, together))
    sums = _in_memory(program, layer(program, weights, inputs))

    def turn(k: Index) -> Exprs:
        return as_exprs([*map(activation, sums.part(k * together, together).read())])

    return neurons(turn, place=sums)


def _reach(value: Expr, of_sum: float = math.inf) -> float:
    """A bound on the size of a bias, a neuron or a multiple of its sum. Any other is infinite."""
    if value.is_constant or value.op == "tanh":
        return abs(value.data) if value.is_constant else 1.0
    if value.op in ("add", "mul") and value.args[0].is_constant:
        first, second = (_reach(arg, of_sum) for arg in value.args)
        return first + second if value.op == "add" else first * second
    return of_sum if value is _SUM else math.inf


def _within(precision: Precision, activation: Activate, reach: float) -> Activate:
    """For sums that are no larger than this."""

    def told(node: Expr, *args: Expr) -> Expr:
        if node.op != "tanh":
            return rebuild(node, *args)
        return tanh_within(precision, args[0], _reach(args[0], reach))

    curve = as_exprs(fold([activation(_SUM)], {}, told))
    return lambda total: as_expr(substitute(curve, {_SUM: total})[0])


@dataclass(frozen=True)
class _Panels:
    """A few rows at a time, whose sums stay in registers and do not wait for each other.

    An inner loop reads the `streamed` inputs, which belong before the `others` from `start` on.
    """

    program: Program
    weights: Floats | Array
    others: Exprs
    activation: Activate
    streamed: Array | _Neurons | None = None
    start: int = 0

    def of_height(self, height: int) -> Array:
        rows = len(self.weights)
        outputs, odd = self.program.local("layer", rows), rows % height
        for first, count, size in ((0, rows // height, height), (rows - odd, int(odd > 0), odd)):
            if count == 1:
                outputs.part(first, size).write(self.panel(first, count, size, 0))
            elif count:
                with self.program.loop(count) as k:
                    outputs.part(first + k * size, size).write(self.panel(first, count, size, k))
        self.program.forget(outputs)
        return outputs

    def panel(self, first: int, count: int, height: int, panel: Index) -> Exprs:
        """One of `count` panels, which start at the `first` row."""
        program, weights, streamed = self.program, self.weights, self.streamed
        width, top = 2 ** int(np.log2(PRODUCTS_PER_TURN / height)), first + panel * height
        width = streamed.together if isinstance(streamed, _Neurons) else width
        turns, columns = len(streamed) // width if streamed else 0, weights.shape[1]
        looped = range(self.start, self.start + turns * width)
        rest = [j for j in range(columns) if j not in looped]
        odd = [*streamed.read()[len(looped) :]] if isinstance(streamed, Array) else []
        values = [*self.others[: self.start], *odd, *self.others[self.start :]]
        table = weights
        if not isinstance(table, Array):  # In the order of use, for block loads.
            chosen = table[first : first + count * height, [*rest, *looped]]
            doc = f"A layer's weights, column by column in panels of height {height}."
            in_order = chosen.reshape(count, height, -1).swapaxes(1, 2)
            table = program.constants("weights", in_order, doc=doc)
        sums = program.local("sums", height, initial=0.0)

        def add(value: Expr, column: Index, turn: Index, place: int) -> None:
            """Storing each sum keeps the work in the order of the table."""
            row = table.part((panel * columns + turn * width) * height + place * height)
            for i in range(height):
                weight = table[top + i, column] if table is weights else row.part(i).get()
                sums[i] = sums[i] + weight * value

        for place, (column, value) in enumerate(zip(rest, values, strict=True)):
            add(value, column, 0, place)
        if streamed and turns:
            with program.loop(turns) as turn:
                program.note("Add the next of a layer's inputs, times their weights, to its sums.")
                if isinstance(streamed, _Neurons):
                    # Stored, they are all computed before the block of their weights is loaded.
                    read = program.local("neurons", width, initial=streamed.turn(turn))
                    program.forget(read)
                else:
                    read = streamed.part(turn * width, width)
                for k in range(width):
                    add(read[k], self.start + turn * width + k, turn, len(rest) + k)
        program.forget(sums)
        return as_exprs([*map(self.activation, sums.read())])


def _joined(signals: Sequence[Signal]) -> Exprs:
    return as_exprs([entry for signal in signals for entry in entries(signal)])


def _in_memory(program: Program, signal: Signal) -> Array:
    if isinstance(signal, np.ndarray):
        return program.local("layer_values", len(signal), initial=signal)
    return signal.stored if isinstance(signal, _Neurons) else signal


def _total(terms: Iterable[Value]) -> Expr:
    """A long sum is taken as two, so that neither has to wait for its last result."""
    present = [term for term in map(as_expr, terms) if not term.equals(0)]
    if len(present) < SHORTEST_SPLIT_SUM:
        return ops.total(present)
    return ops.total(present[::2]) + ops.total(present[1::2])

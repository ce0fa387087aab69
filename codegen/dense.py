"""A dense layer: straight-line code while it is small or sparse, and loops from then on.

A loop stays in a small core's cache, and keeps the constants of a kernel such as tanh in registers.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array, Index
from rtobs.codegen.expr import Expr, Exprs, Value, as_expr, as_exprs, symbol
from rtobs.codegen.graph import ordered
from rtobs.codegen.kernels.catalogue import KERNELS
from rtobs.codegen.program import Program

LARGEST_UNROLLED, LARGEST_TRAINED_UNROLLED = 48, 96
MOST_INPUTS_IN_REGISTERS = 20
MOST_INPUTS_BESIDE_KERNEL = 6
PRODUCTS_PER_TURN = 16
SHORTEST_SPLIT_SUM = 8
FEWEST_LOOPED_KERNELS = 3
FEWEST_PAIRED_KERNELS = 16  # Two to a turn halve the loop's own work, and double its code.

Signal: TypeAlias = Array | Exprs
"""A vector. One that is in memory already need not be copied for a loop to read it."""
Activate: TypeAlias = Callable[[Expr], Expr]


def _linear(value: Expr) -> Expr:
    return value


def dense(
    program: Program, weights: Floats | Array, inputs: Exprs, activation: Activate = _linear
) -> Exprs:
    """activation(weights @ inputs). A bias is an input of 1."""
    return entries(layer(program, weights, [inputs], activation))


def entries(signal: Signal) -> Exprs:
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
    has_kernel = any(node.op in KERNELS for node in ordered([activation(symbol("%sum"))]))
    # Training runs on the host, where loops only lengthen the adjoint's tape.
    is_trained = isinstance(weights, Array)
    if has_kernel and rows >= FEWEST_LOOPED_KERNELS and not is_trained:
        together = 2 if rows >= FEWEST_PAIRED_KERNELS and rows % 2 == 0 else 1
        if columns <= MOST_INPUTS_BESIDE_KERNEL and 2 * products > weights.size:
            return _Panels(program, weights, _joined(inputs), activation).of_height(together)
        sums = _in_memory(program, layer(program, weights, inputs))
        with program.loop(rows // together) as turn:
            for i in range(together):
                sums[turn * together + i] = activation(sums[turn * together + i])
        return sums
    if products <= max(
        LARGEST_TRAINED_UNROLLED if is_trained else LARGEST_UNROLLED, weights.size // 4
    ):
        values = _joined(inputs)
        return as_exprs([activation(_total(row * values)) for row in entries(weights)])
    if columns <= MOST_INPUTS_IN_REGISTERS and rows >= PRODUCTS_PER_TURN // 2:
        height = max(2, min(rows // 2, PRODUCTS_PER_TURN // columns))
        return _Panels(program, weights, _joined(inputs), activation).of_height(height)
    longest = max(range(len(inputs)), key=lambda k: len(inputs[k]))
    if not isinstance(inputs[longest], Array):
        inputs, longest = [_joined(inputs)], 0
    streamed, start = _in_memory(program, inputs[longest]), sum(map(len, inputs[:longest]))
    panels = _Panels(program, weights, _joined(inputs), activation, streamed, start)
    return panels.of_height(min(rows, PRODUCTS_PER_TURN))


@dataclass(frozen=True)
class _Panels:
    """A few rows at a time, whose sums stay in registers and do not wait for each other.

    An inner loop reads the inputs that `streamed` holds, which are those from `start` on.
    """

    program: Program
    weights: Floats | Array
    inputs: Exprs
    activation: Activate
    streamed: Array | None = None
    start: int = 0

    def of_height(self, height: int) -> Array:
        rows = len(self.weights)
        outputs, odd = self.program.local("layer", rows), rows % height
        for first, count, size in ((0, rows // height, height), (rows - odd, int(odd > 0), odd)):
            if count == 1:
                self._panel(outputs, first, count, size, 0)
            elif count:
                with self.program.loop(count) as panel:
                    self._panel(outputs, first, count, size, panel)
        self.program.forget(outputs)
        return outputs

    def _panel(self, outputs: Array, first: int, count: int, height: int, panel: Index) -> None:
        """One of `count` panels, which start at the `first` row."""
        program, weights, streamed = self.program, self.weights, self.streamed
        width, top = 2 ** int(np.log2(PRODUCTS_PER_TURN / height)), first + panel * height
        turns = len(streamed) // width if streamed else 0
        looped = range(self.start, self.start + turns * width)
        rest = [j for j in range(len(self.inputs)) if j not in looped]
        table = weights
        if not isinstance(table, Array):  # In the order of use, for block loads.
            chosen = table[first : first + count * height, [*rest, *looped]]
            table = program.constants("weights", chosen.reshape(count, height, -1).swapaxes(1, 2))
        sums = program.local("sums", height, initial=0.0)

        def add(value: Expr, column: Index, turn: Index, place: int) -> None:
            """Storing each sum keeps the work in the order of the table."""
            row = table.part((panel * len(self.inputs) + turn * width) * height + place * height)
            for i in range(height):
                weight = table[top + i, column] if table is weights else row.part(i).get()
                sums[i] = sums[i] + weight * value

        for place, column in enumerate(rest):
            add(self.inputs[column], column, 0, place)
        if streamed and turns:
            with program.loop(turns) as turn:
                for k in range(width):
                    index = turn * width + k
                    add(streamed[index], self.start + index, turn, len(rest) + k)
        program.forget(sums)
        for i, total in enumerate(sums.read()):
            outputs[top + i] = self.activation(total)


def _joined(signals: Sequence[Signal]) -> Exprs:
    return np.concatenate([entries(signal) for signal in signals])


def _in_memory(program: Program, signal: Signal) -> Array:
    if isinstance(signal, Array):
        return signal
    return program.local("values", len(signal), initial=signal)


def _total(terms: Iterable[Value]) -> Expr:
    """A long sum is taken as two, so that neither has to wait for its last result."""
    present = [term for term in map(as_expr, terms) if not term.equals(0)]
    if len(present) < SHORTEST_SPLIT_SUM:
        return ops.total(present)
    return ops.total(present[::2]) + ops.total(present[1::2])

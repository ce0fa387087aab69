"""A dense layer: straight-line code while it is small or sparse, and loops from then on."""

from collections.abc import Callable, Iterable

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array, Index
from rtobs.codegen.expr import Expr, Exprs, Value, as_expr
from rtobs.codegen.program import Program

LARGEST_UNROLLED = 96
MOST_INPUTS_IN_REGISTERS = 20
COLUMNS_PER_TURN = 8
ROWS_PER_TURN = 4
SHORTEST_SPLIT_SUM = 8


def dense(
    program: Program,
    weights: Floats | Array,
    inputs: Exprs,
    activation: Callable[[Expr], Expr] = lambda value: value,
) -> Exprs:
    """activation(weights @ inputs). A bias is an input of 1."""
    rows, columns = weights.shape
    products = weights.size if isinstance(weights, Array) else np.count_nonzero(weights)
    if products <= max(LARGEST_UNROLLED, weights.size // 4):
        entries = weights.read() if isinstance(weights, Array) else weights
        return np.array([activation(_total(row * inputs)) for row in entries], dtype=object)
    table = weights if isinstance(weights, Array) else program.constants("weights", weights)
    outputs = program.local("layer", rows)
    turns = columns // COLUMNS_PER_TURN if columns > MOST_INPUTS_IN_REGISTERS else 0
    looped = turns * COLUMNS_PER_TURN
    stored = program.local("inputs", turns, COLUMNS_PER_TURN)
    stored.part(0, looped).write(inputs[:looped])

    def row(i: Index) -> None:
        total = program.local("sum", initial=0.0)
        with program.loop(turns) as turn:
            part = table.at(i).part(turn * COLUMNS_PER_TURN, COLUMNS_PER_TURN)
            total.set(_total([total.get(), *(part.read() * stored.at(turn).read())]))
        rest = table.at(i).part(looped, columns - looped).read() * inputs[looped:]
        outputs[i] = activation(_total([total.get() if turns else 0.0, *rest]))

    # Short rows go several to a turn, or the loop's own instructions would be a fifth of the work.
    together = ROWS_PER_TURN if not turns and rows >= 2 * ROWS_PER_TURN else 1
    with program.loop(rows // together) as group:
        for offset in range(together):
            row(group * together + offset)
    for i in range(rows - rows % together, rows):
        row(i)
    return outputs.read()


def _total(terms: Iterable[Value]) -> Expr:
    """A long sum is taken as two, so that neither has to wait for its last result."""
    present = [term for term in map(as_expr, terms) if not term.equals(0)]
    if len(present) < SHORTEST_SPLIT_SUM:
        return ops.total(present)
    return ops.total(present[::2]) + ops.total(present[1::2])

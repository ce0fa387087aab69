"""A fixed store of past samples: the latest from each cell of a grid over the arguments."""

from rtobs.codegen import ops
from rtobs.codegen.expr import INT, Expr, Exprs, as_exprs
from rtobs.codegen.program import Program
from rtobs.identification.law import REACH

ABSENT = 2 * REACH


class ReplayStore:
    """Dwelling in one place fills one cell, so it cannot push out what was seen elsewhere."""

    def __init__(self, program: Program, cells: int, arguments: int, values: int) -> None:
        self.program, self.cells, self._arguments = program, cells, arguments
        doc = f"Scaled samples for replay: arguments, then values or {ABSENT:g}."
        self.samples = program.state("samples", cells, arguments + values, doc=doc)
        self._turn = program.state("turn", kind=INT, doc="The sample to replay next.")

    def forget(self) -> None:
        self._turn.set(0)
        with self.program.loop(self.cells) as k:
            self.samples.at(k).write(ABSENT)

    def keep(self, x: Exprs, y: Exprs, usable: list[Expr]) -> None:
        """Replace the cell's sample, unless that has more of the values."""
        cell = self.samples.at(self._cell(x))
        held = [abs(value) <= REACH for value in cell.read()[len(x) :]]
        with self.program.when(_count(usable) >= _count(held)):
            cell.write([*x, *(ops.select(*row, ABSENT) for row in zip(usable, y, strict=True))])

    def draw(self) -> tuple[Exprs, Exprs, list[Expr]]:
        # A stride near the golden ratio keeps successive samples far apart.
        stride = int(0.382 * self.cells) | 1
        self._turn.set((self._turn.get() + stride) & (self.cells - 1))
        sample = self.samples.at(self._turn.get()).read()
        x, y = sample[: self._arguments], sample[self._arguments :]
        return as_exprs(x), as_exprs(y), [abs(value) <= REACH for value in y]

    def _cell(self, x: Exprs) -> Expr:
        """Arguments share the bits of the index; with too many of them, cells share a slot."""
        bits, place, parts = max(1, self.cells.bit_length() - 1), 0, []
        for i, value in enumerate(x):
            width = max(1, len(range(i, bits, len(x))))
            level = ops.floor(ops.clip((value + 1) * 2.0 ** (width - 1), 0.0, 2.0**width - 1))
            parts.append(level * 2.0 ** (place % bits))
            place += width
        return self.program.as_index(ops.total(parts)) & (self.cells - 1)


def _count(conditions: list[Expr]) -> Expr:
    return ops.total(ops.select(condition, 1.0, 0.0) for condition in conditions)

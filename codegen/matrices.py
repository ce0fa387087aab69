"""Matrices and loops that unroll when they are small or sparse, and otherwise stay loops.

Algorithms over them are written once. Unrolled, indices are plain numbers, so known zeros and ones
fold away as the program is recorded.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rtobs.codegen.arrays import Array, Index
from rtobs.codegen.expr import Expr, Exprs, Value, as_exprs, constant
from rtobs.codegen.program import Program

Pattern: TypeAlias = NDArray[np.bool_]
# The sum of the cubes of the sizes of the diagonal blocks: one block of seven rows, say.
LARGEST_UNROLLED = 350
LARGEST_UNROLLED_ONCE = 750  # Nine.
ROUND = 4  # Loops pad columns to a multiple of this, for the host's vectors.
MOST_BANDS = 4  # More would skip more zeros, and take more flash.


def rounded_up(count: float) -> int:
    return ROUND * math.ceil(count / ROUND)


def nonzero(matrix: Exprs) -> Pattern:
    return np.array([not entry.equals(0) for entry in matrix.flat], bool).reshape(matrix.shape)


def product(left: Exprs, right: Exprs) -> Exprs:
    """`left @ right`, quick to record where either is sparse.

    A term whose weight is 1 is added last, so that many small ones round only once against it.
    """
    sums = np.full((len(left), *right.shape[1:]), constant(0), object)
    places = nonzero(right).reshape(len(right), sums[:1].size)
    for i, weights in enumerate(left):
        used = np.flatnonzero(nonzero(weights)).tolist()
        used.sort(key=[weight.equals(1) for weight in weights].__getitem__)
        row = sums[i : i + 1].reshape(-1)
        for k in used:
            row[places[k]] += weights[k] * right[k : k + 1].reshape(-1)[places[k]]
    return as_exprs(sums)


class Structure:
    """The sparsity pattern of a family of square matrices, and loops over their indices.

    `linked` marks the entries that may be nonzero. `coupled` is its symmetric transitive closure,
    which sums, products and factorisations never leave. `once` says that the program will hold
    one copy of each algorithm, so more can be unrolled. `unroll`, if given, decides it.
    """

    def __init__(
        self, program: Program, linked: Pattern, once: bool = False, unroll: bool | None = None
    ) -> None:
        self.program, self.size = program, len(linked)
        self.names = [*map(str, range(self.size))]  # Of the rows, for the reader of the C.
        self.coupled = linked | linked.T | np.eye(self.size, dtype=bool)
        for _ in range(self.size.bit_length()):
            self.coupled = self.coupled @ self.coupled
        largest = LARGEST_UNROLLED_ONCE if once else LARGEST_UNROLLED
        is_small = (self.coupled.sum(axis=1) ** 2).sum() <= largest
        self.unrolled = is_small if unroll is None else unroll

    def unrolled_in_place(self) -> "Structure":
        """An unrolled one, whose `unit_upper` matrices lie in memory as this one's do."""
        unrolled = Structure(self.program, self.coupled, unroll=True)
        upper = unrolled.unit_upper
        upper.places = {entry: self.unit_upper.places[entry] for entry in upper.places}
        upper.size = self.unit_upper.size
        return unrolled

    def name_entries(self, letter: str, matrix: Exprs) -> None:
        for (i, j), entry in np.ndenumerate(matrix):
            self.program.named(f"{letter}_{self.names[i]}_{self.names[j]}", entry)

    def groups(self) -> list[list[int]]:
        """The indices of each diagonal block."""
        rows = dict.fromkeys(tuple(np.flatnonzero(row).tolist()) for row in self.coupled)
        return [list(row) for row in rows]

    def each(self, stop: int, reverse: bool = False, start: int = 0) -> Iterator[Any]:
        """Each index in turn if unrolled, or else once, the counter of a recorded loop."""
        if self.unrolled:
            yield from reversed(range(start, stop)) if reverse else range(start, stop)
            return
        with self.program.loop(stop - start, reverse) as index:
            yield index + start

    def across(self, count: int, below: Index | None = None) -> Iterator[Any]:
        """Like `each`, for indices that do not affect each other, and only those `below` one."""
        if self.unrolled:
            yield from range(below if isinstance(below, int) else count)
            return
        with self.program.lanes(count, below) as index:
            yield index

    def down(self, below: Index | None = None) -> Iterator[Any]:
        """`across` the rows of a matrix or a `vector`."""
        return self.across(self.height, self.size if below is None else below)

    def bands(self) -> list[range]:
        """The indices, in runs that each get loops of their own length."""
        width = rounded_up(self.size / MOST_BANDS)
        return [range(self.size)[start : start + width] for start in range(0, self.size, width)]

    def vector(self, name: str, initial: Exprs | float = 0.0) -> Array:
        vector = self.program.local(name, self.height)
        vector.part(self.size, self.height - self.size).write(0.0)
        vector.part(0, self.size).write(initial)
        return vector.part(0, self.size)

    def matrix(self, name: str, columns: int) -> "Matrix":
        free = np.ones((self.size, columns), bool)
        packing = Packing(free, np.zeros(free.shape), self)
        return Matrix(packing, self.program.local(name, packing.size))

    @property
    def height(self) -> int:
        """Of a column in memory, with any padding."""
        return self.size if self.unrolled else rounded_up(self.size)

    @cached_property
    def square(self) -> "Packing":
        return Packing(self.coupled, np.zeros((self.size, self.size)), self)

    @cached_property
    def unit_upper(self) -> "Packing":
        return Packing(np.triu(self.coupled, 1), np.eye(self.size), self)


class Packing:
    """Where a matrix keeps its entries, column by column. Unrolled code keeps only the `free`."""

    def __init__(self, free: Pattern, fixed: NDArray[np.float64], structure: Structure) -> None:
        self.fixed, self.height = fixed, structure.height
        kept = free if structure.unrolled else np.ones((self.height, free.shape[1]), bool)
        self.places = {(int(i), int(j)): k for k, (j, i) in enumerate(np.argwhere(kept.T))}
        self.size = len(self.places)

    def place(self, row: Index, column: Index) -> Index | None:
        if isinstance(row, Expr) or isinstance(column, Expr):
            return column * self.height + row
        return self.places.get((row, column))


@dataclass(frozen=True)
class Matrix:
    packing: Packing
    entries: Array

    def __getitem__(self, index: tuple[Index, Index]) -> Value:
        place = self.packing.place(*index)
        return float(self.packing.fixed[index]) if place is None else self.entries[place]  # type: ignore[index]

    def __setitem__(self, index: tuple[Index, Index], value: Value) -> None:
        if (place := self.packing.place(*index)) is not None:
            self.entries[place] = value

    def column(self, j: Index) -> Exprs:
        return as_exprs([self[i, j] for i in range(len(self.packing.fixed))])

    def row(self, i: Index, start: Index, count: int) -> Exprs:
        """Of a matrix that keeps every entry."""
        return as_exprs([self.columns_from(start)[i, k] for k in range(count)])

    def columns_from(self, start: Index) -> "Matrix":
        """Of a matrix that keeps every entry."""
        entries = self.entries.part(start * self.packing.height, self.entries.size)
        return Matrix(self.packing, entries)

    def set_column(self, j: Index, values: Exprs) -> None:
        for i, value in enumerate(values):
            self[i, j] = value

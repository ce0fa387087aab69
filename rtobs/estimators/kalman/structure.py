"""Matrices and loops that unroll for a small model and stay loops for a large one.

Algorithms over them are written once. Unrolled, indices are plain numbers, so known zeros and ones
fold away as the program is recorded.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rtobs.codegen.arrays import Array, Index
from rtobs.codegen.expr import Expr, Exprs, Value, as_exprs
from rtobs.codegen.program import Program

Pattern: TypeAlias = NDArray[np.bool_]
# The sum of the cubes of the sizes of independent groups: one group of seven states, say.
LARGEST_UNROLLED = 350


class Structure:
    """Which states can ever be correlated, given which ones are `linked` directly."""

    def __init__(self, program: Program, linked: Pattern) -> None:
        self.program, self.size = program, len(linked)
        self.coupled = linked | linked.T | np.eye(self.size, dtype=bool)
        for _ in range(self.size.bit_length()):
            self.coupled = self.coupled @ self.coupled
        self.unrolled = (self.coupled.sum(axis=1) ** 2).sum() <= LARGEST_UNROLLED

    def groups(self) -> list[list[int]]:
        rows = dict.fromkeys(tuple(np.flatnonzero(row).tolist()) for row in self.coupled)
        return [list(row) for row in rows]

    def each(self, count: int, reverse: bool = False, below: Index | None = None) -> Iterator[Any]:
        """Indices up to `count`, leaving out those from `below` on."""
        if self.unrolled:
            indices = range(below if isinstance(below, int) else count)
            yield from reversed(indices) if reverse else indices
            return
        with self.program.loop(count, reverse) as index:
            if below is None:
                yield index
            else:
                with self.program.when(index < below):
                    yield index

    @cached_property
    def square(self) -> "Packing":
        return Packing(self.coupled, np.zeros((self.size, self.size)), self.unrolled)

    @cached_property
    def unit_upper(self) -> "Packing":
        return Packing(np.triu(self.coupled, 1), np.eye(self.size), self.unrolled)


class Packing:
    """Where a matrix keeps its entries, column by column. Unrolled code keeps only the `free`."""

    def __init__(self, free: Pattern, fixed: NDArray[np.float64], unrolled: bool) -> None:
        self.fixed, self.unrolled = fixed, unrolled
        kept = free if unrolled else np.ones_like(free)
        self.places = {(int(i), int(j)): k for k, (j, i) in enumerate(np.argwhere(kept.T))}
        self.size = len(self.places)

    def place(self, row: Index, column: Index) -> Index | None:
        if isinstance(row, Expr) or isinstance(column, Expr):
            return column * len(self.fixed) + row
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

    def set_column(self, j: Index, values: Exprs) -> None:
        for i, value in enumerate(values):
            self[i, j] = value

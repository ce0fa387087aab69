"""Arrays as programs use them: indexing one records a load or a store."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from rtobs.codegen.expr import INT, Expr, Exprs, Value, as_expr
from rtobs.codegen.statements import Memory

Index: TypeAlias = Expr | int


class Recorder(Protocol):
    def load(self, memory: Memory, index: Expr) -> Expr: ...
    def store(self, memory: Memory, index: Expr, value: Expr) -> None: ...


@dataclass(frozen=True)
class Array:
    """A row-major view of memory. A scalar has the shape (); see `get` and `set`."""

    recorder: Recorder
    memory: Memory
    offset: Expr
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def at(self, *indices: Index) -> Array:
        """The part under the leading indices, such as one stage of a window."""
        offset = self.offset
        for axis, index in enumerate(indices):
            position = as_expr(index, INT)
            if position.is_constant and not 0 <= position.data < self.shape[axis]:
                raise IndexError(f"{self.memory.name} has no index {position.data}.")
            offset = offset + position * math.prod(self.shape[axis + 1 :])
        return Array(self.recorder, self.memory, offset, self.shape[len(indices) :])

    def part(self, start: Index, *shape: int) -> Array:
        """The entries from the flat position `start` on, seen with another shape."""
        return Array(self.recorder, self.memory, self.offset + start, shape)

    def named(self, entries: Iterable[str], stem: str | None = None) -> Array:
        """Name its entries for the reader of the C, where one is `stem`_`entry` in a variable.

        The names of a matrix's first row serve for every row.
        """
        column = self.memory.column(self.offset)
        if column or self.offset.is_constant:
            first = column[1] if column else self.offset.data
            self.memory.entries |= zip(range(first, first + self.size), entries, strict=False)
            self.memory.stem = self.memory.stem if stem is None else stem
        return self

    def __getitem__(self, indices: Index | tuple[Index, ...]) -> Expr:
        return self.recorder.load(self.memory, self._entry(indices))

    def __setitem__(self, indices: Index | tuple[Index, ...], value: Value) -> None:
        self.recorder.store(self.memory, self._entry(indices), as_expr(value, self.memory.type))

    def get(self) -> Expr:
        """The value of a scalar."""
        return self[()]

    def set(self, value: Value) -> None:
        self[()] = value

    def read(self) -> Exprs:
        """Every entry as it is now; entries that go unused cost nothing."""
        entries = [self[index] for index in np.ndindex(self.shape)]
        return np.array(entries, dtype=object).reshape(self.shape)

    def write(self, values: Any) -> None:
        """Store every entry, broadcasting as NumPy does."""
        for index, value in np.ndenumerate(np.broadcast_to(np.asarray(values, object), self.shape)):
            self[index] = value

    def _entry(self, indices: Index | tuple[Index, ...]) -> Expr:
        entry = self.at(*indices) if isinstance(indices, tuple) else self.at(indices)
        if entry.shape:
            raise IndexError(f"{self.memory.name} needs {len(self.shape)} indices; use at().")
        return entry.offset

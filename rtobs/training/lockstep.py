"""Run and differentiate a program on several runs at once, each in one lane of the vectors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
from numba import njit
from numpy.typing import DTypeLike, NDArray

from rtobs.base.floats import Floats
from rtobs.codegen.adjoint import differentiate
from rtobs.codegen.expr import INT
from rtobs.codegen.llvm_lockstep import LANES, is_shared, print_lockstep
from rtobs.codegen.llvm_printer import entry_name
from rtobs.codegen.machine_code import function_address
from rtobs.codegen.numba_cache import cached
from rtobs.codegen.numba_calls import each_row
from rtobs.codegen.program import Program

_LINE = 64  # A vector that straddles two cache lines takes twice as long.
_FEWEST_FILLED = 2.5
_TRAIL_BYTES = 2**18  # It stays in the cache.


def aligned(shape: Sequence[int], dtype: DTypeLike = float) -> NDArray[Any]:
    """Zeros that begin a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    space = np.zeros(size + _LINE, np.uint8)
    return space[-space.ctypes.data % _LINE :][:size].view(dtype).reshape(shape)


@dataclass(frozen=True)
class Lanes:
    """Runs that lay end to end in rows, dealt out to the lanes."""

    rows: NDArray[np.intp]
    """By step and lane. A lane that is done repeats the longest one's rows, to no effect."""
    lengths: NDArray[np.intp]
    """Of each lane, without those repeats."""

    @classmethod
    def of(cls, runs: Sequence[slice]) -> Self | None:
        """None if they would fill too few lanes to repay the wider arithmetic."""
        dealt, lengths = [list[slice]() for _ in range(LANES)], np.zeros(LANES, int)
        for run in sorted(runs, key=lambda run: run.start - run.stop):
            dealt[lengths.argmin()].append(run)
            lengths[lengths.argmin()] += run.stop - run.start
        if lengths.sum() < _FEWEST_FILLED * lengths.max():
            return None
        longest = np.r_[*dealt[lengths.argmax()]]
        return cls(
            np.column_stack([np.r_[*own, longest][: len(longest)] for own in dealt]), lengths
        )

    def by_step(self, by_row: Floats, padding: float | None = None) -> Floats:
        """By step, entry and lane. Any `padding` takes the place of the repeats."""
        result = aligned((len(self.rows), by_row.shape[1], LANES))
        _deal(by_row, result, self.rows)
        for lane, length in enumerate(self.lengths if padding is not None else ()):
            result[length:, :, lane] = padding
        return result

    def by_row(self, by_step: Floats) -> Floats:
        result = np.empty((self.lengths.sum(), by_step.shape[1]))
        _collect(by_step, result, self.rows, self.lengths)
        return result


@cached
@njit  # type: ignore[untyped-decorator]
def _deal(by_row: Floats, by_step: Floats, rows: NDArray[np.intp]) -> None:
    for step in range(len(rows)):
        for lane in range(LANES):
            for j in range(by_row.shape[1]):
                by_step[step, j, lane] = by_row[rows[step, lane], j]


@cached
@njit  # type: ignore[untyped-decorator]
def _collect(
    by_step: Floats, by_row: Floats, rows: NDArray[np.intp], lengths: NDArray[np.intp]
) -> None:
    for step in range(len(rows)):
        for lane in range(LANES):
            for j in range(by_row.shape[1] * (step < lengths[lane])):
                by_row[rows[step, lane], j] = by_step[step, j, lane]


class Lockstep:
    """As `Differentiable`, for a function with one output and buffers by step, entry and lane.

    The way back repeats one stretch at a time, which is quicker than to keep every step's state.
    """

    def __init__(self, program: Program, name: str) -> None:
        self._function = program.functions[name]
        self._adjoint = differentiate(program, self._function)
        offsets, size, self._changing, views = {}, 0, 0, {}
        for field in program.fields():
            dtype = np.dtype(np.int32 if field.type is INT else float)
            shape = (*field.shape, *[LANES] * (not is_shared(field)))
            offsets[field], views[field.name] = size, (shape, dtype, size)
            size += -(-math.prod(shape) * dtype.itemsize // _LINE) * _LINE
            self._changing = self._changing if is_shared(field) else size
        self._state = aligned((size,), np.uint8)
        self.fields = {
            key: np.ndarray(shape, dtype, self._state, start)
            for key, (shape, dtype, start) in views.items()
        }
        self._parameters = [field for field in program.fields() if is_shared(field)]
        assembly = print_lockstep(program, offsets, [self._function, self._adjoint.function])
        self._entry = cache(lambda name: function_address(assembly, entry_name(name)))
        self._stretch = max(_TRAIL_BYTES // self._changing, 64)
        self._trail = aligned((self._stretch, self._changing), np.uint8)
        self._status = np.empty(self._stretch, np.uint32)
        self._idle = aligned((self._function.arguments[-1].size, LANES))
        self._kept = np.empty(0)
        self._inputs: Sequence[Floats] = ()
        self._starts: list[tuple[int, NDArray[np.uint8]]] = []

    def forward(
        self, parameters: Mapping[str, Floats], inputs: Sequence[Floats], keep: bool = False
    ) -> Floats:
        """The output of every step if it is to be kept, until the next call."""
        for name, values in parameters.items():
            self.fields[name][...] = values
        steps, changing = len(inputs[0]), self._state[: self._changing]
        if keep and len(self._kept) != steps:
            self._kept = aligned((steps, *self._idle.shape))
        output = self._kept if keep else self._idle
        sweep = _Sweep(self._entry(self._function.name), self._state, [*inputs, output])
        changing[:], self._inputs, self._starts = 0, inputs, []
        for first in range(0, steps, self._stretch):
            self._starts.append((first, changing.copy()))
            sweep(self._status[: steps - first], first)
        return output

    def backward(self, seeds: Floats | None, by_fields: Mapping[str, Floats]) -> dict[str, Floats]:
        """A loss's derivative by each parameter, from that by the outputs and the final fields."""
        function, offsets, inputs = self._adjoint.function, self._adjoint.offsets, self._inputs
        slopes, workspace = (aligned((m.size, LANES)) for m in function.arguments[-2:])
        for name, slope in by_fields.items():
            slopes[offsets[name] :][: len(slope)] = slope[:, None]
        seeds = aligned(self._idle.shape) if seeds is None else seeds
        again = _Sweep(self._entry(self._function.name), self._state, [*inputs, self._idle])
        back = _Sweep(self._entry(function.name), self._state, [*inputs, seeds, slopes, workspace])
        for first, start in reversed(self._starts):
            self._state[: self._changing], status = start, self._status[: len(inputs[0]) - first]
            again(status, first, self._trail)
            back(status, first, self._trail, backwards=True)
        total = slopes.sum(axis=1)
        return {
            p.name: total[offsets[p.name] :][: p.size].reshape(p.shape) for p in self._parameters
        }


class _Sweep:
    """One function over a stretch of steps. A buffer with no axis of steps serves them all."""

    def __init__(self, entry: int, state: NDArray[np.uint8], buffers: Sequence[Floats]) -> None:
        self._entry, self._buffers = entry, list[NDArray[Any]]([state, *buffers])
        self._addresses = np.array([array.ctypes.data for array in self._buffers], np.intp)
        self._strides = np.array([a[:1].nbytes * (a.ndim == 3) for a in self._buffers], np.intp)

    def __call__(
        self,
        status: NDArray[np.uint32],
        first: int,
        trail: NDArray[np.uint8] | None = None,
        backwards: bool = False,
    ) -> None:
        addresses = self._addresses + (first + (len(status) - 1) * backwards) * self._strides
        kept = (0, 0) if trail is None else (trail.ctypes.data, trail.shape[1])
        strides = -self._strides if backwards else self._strides
        each_row(self._entry, status, addresses, strides, *kept, backwards)

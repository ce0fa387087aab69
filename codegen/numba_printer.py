"""Call a program on NumPy arrays, as machine code that Numba drives."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rtobs.codegen.llvm_printer import entry_name, print_llvm
from rtobs.codegen.machine_code import function_address
from rtobs.codegen.numba_calls import each_row, once
from rtobs.codegen.program import Program

Buffer = NDArray[Any]


class Runner(ABC):
    """What Python needs of anything that runs a program."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.real: np.dtype[Any] = program.precision.dtype
        self._layout = program.layout()

    def new_state(self) -> Buffer:
        """The C struct, zeroed; index it by field name."""
        return np.zeros((), self._layout)

    @abstractmethod
    def bind(self, name: str, state: Buffer, *buffers: Buffer) -> Callable[[], int]:
        """The cheapest single call: of `name` on these very arrays, which it keeps alive."""

    @abstractmethod
    def run(
        self, name: str, state: Buffer, rows: int, *inputs: ArrayLike
    ) -> tuple[Buffer, list[Buffer]]:
        """Run once per row of the inputs: the statuses, and the outputs row by row."""

    def call(self, name: str, state: Buffer, *inputs: ArrayLike) -> tuple[int, list[Buffer]]:
        """Run once: the status, and the outputs."""
        status, outputs = self.run(name, state, 1, *(np.asarray(given)[None] for given in inputs))
        return int(status[0]), [output[0] for output in outputs]


class Compiled(Runner):
    """A program's functions, each compiled on first use."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        assembly = print_llvm(program)
        self._entry = cache(lambda name: function_address(assembly, entry_name(name)))

    def bind(self, name: str, state: Buffer, *buffers: Buffer) -> Callable[[], int]:
        self._check(name, state, buffers, ())
        addresses = np.array([array.ctypes.data for array in (state, *buffers)], np.intp)
        call = partial(once, self._entry(name), addresses.ctypes.data)
        call.__dict__["buffers"] = (addresses, state, *buffers)
        return call

    def run(
        self, name: str, state: Buffer, rows: int, *inputs: ArrayLike
    ) -> tuple[Buffer, list[Buffer]]:
        with np.errstate(over="ignore"):
            buffers = [np.ascontiguousarray(given, self.real) for given in inputs]
        sizes = [m.size for m in self.program.functions[name].arguments if m.role == "output"]
        outputs = [np.zeros((rows, size), self.real) for size in sizes]
        return self.sweep(name, state, rows, [*buffers, *outputs]), outputs

    def sweep(
        self,
        name: str,
        state: Buffer,
        rows: int,
        buffers: list[Buffer],
        trail: Buffer | None = None,
        backwards: bool = False,
    ) -> Buffer:
        """Run once per row, in place. A buffer without rows is shared by all of them.

        Going forwards, `trail` records the start of the state before each row; going backwards,
        it restores it.
        """
        self._check(name, state, buffers, (rows,))
        trail = np.empty((rows, 0), np.uint8) if trail is None else trail
        if len(trail) != rows or trail.shape[1] > state.nbytes or not trail.flags.c_contiguous:
            raise ValueError("The trail does not fit the rows or the state.")
        status = np.empty(rows, np.uint32)
        arrays = state, *buffers
        addresses = np.array([array.ctypes.data for array in arrays], np.intp)
        strides = np.array([a[:1].nbytes if a.ndim == 2 else 0 for a in arrays], np.intp)
        if backwards:
            addresses, strides = addresses + (rows - 1) * strides, -strides
        kept = trail.ctypes.data, trail.shape[1]
        each_row(self._entry(name), status, addresses, strides, *kept, backwards)
        return status

    def _check(self, name: str, state: Buffer, buffers: Any, rows: tuple[int, ...]) -> None:
        if state.dtype != self._layout or state.shape:
            raise ValueError("This state belongs to another program.")
        for formal, array in zip(self.program.functions[name].arguments, buffers, strict=True):
            fits = array.shape in ((formal.size,), (*rows, formal.size))
            if not (fits and array.dtype == self.real and array.flags.c_contiguous):
                raise ValueError(
                    f"{formal.name} must be contiguous {self.real} of shape {(*rows, formal.size)},"
                    f" not {array.dtype} of shape {array.shape}."
                )

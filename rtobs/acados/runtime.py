"""Run an MHE through acados from Python."""

import ctypes
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from rtobs.acados.generating import AcadosLibrary
from rtobs.codegen.numba_printer import Buffer, Runner
from rtobs.codegen.program import Program
from rtobs.designs.design import Design
from rtobs.designs.runtime import Runtime


class AcadosRuntime(Runtime):
    """As `Runtime`, in float64. The first use of a design builds its C, with make."""

    def _build(self, design: Design) -> Runner:
        library = AcadosLibrary(design)
        self.model, program = library.model, library.program
        return _Loaded(program, library.acados.load_library(program.name, library.files))


class _Loaded(Runner):
    """The built library."""

    def __init__(self, program: Program, library: ctypes.CDLL) -> None:
        super().__init__(program)
        self.library = library

    def bind(self, name: str, state: Buffer, *buffers: Buffer) -> Callable[[], int]:
        sizes = [formal.size for formal in self.program.functions[name].arguments]
        if [buffer.shape for buffer in buffers] != [(size,) for size in sizes]:
            raise ValueError(f"{name} takes arrays of sizes {sizes}.")
        function = self.library[f"{self.program.name}_{name}"]
        function.restype = ctypes.c_uint32 if self.program.functions[name].returns_status else None
        return partial(function, *(a.ctypes.data_as(ctypes.c_void_p) for a in (state, *buffers)))

    def call(self, name: str, state: Buffer, *inputs: ArrayLike) -> tuple[int, list[Buffer]]:
        arguments = self.program.functions[name].arguments
        outputs = [np.zeros(formal.size) for formal in arguments if formal.role == "output"]
        given = (np.ascontiguousarray(values, self.real) for values in inputs)
        return self.bind(name, state, *given, *outputs)() or 0, outputs

    def run(
        self, name: str, state: Buffer, rows: int, *inputs: ArrayLike
    ) -> tuple[Buffer, list[Buffer]]:
        """Of `step` or `detailed_step`."""
        u, y, x = (np.zeros(formal.size) for formal in self.program.functions["step"].arguments)
        correct, predict = self.bind("correct", state, u, y, x), self.bind("predict", state, u)
        std, status = np.zeros_like(x), np.zeros(rows, np.uint32)
        measure = self.bind("std", state, std)
        results = [x] if name == "step" else [x, state["innovation"], std, state["sensor_status"]]
        outputs = [np.zeros((rows, len(result))) for result in results]
        signals = [np.asarray(signal) for signal in inputs]
        for k in range(rows):
            u[:], y[:] = (signal[k] for signal in signals)
            flags = correct()
            measure()
            for output, result in zip(outputs, results, strict=True):
                output[k] = result
            status[k] = flags | predict()
        return status, outputs

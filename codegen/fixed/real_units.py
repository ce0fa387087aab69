"""Call a program over integers with numbers in real units."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rtobs.codegen.fixed.scales import Converter
from rtobs.codegen.numba_printer import Buffer, Compiled, Runner
from rtobs.codegen.program import Program


def encoded(program: Program, key: str, values: ArrayLike) -> Buffer:
    """As the program takes that argument. Without a scale, it is only converted."""
    scales = program.scales.get(key) if program.precision.is_fixed else None
    if scales is None or np.shape(values)[-1:] != (len(scales),):
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(values).astype(program.precision.dtype, copy=False)
    return Converter(scales).integers(values)


def decoded(program: Program, key: str, values: Buffer) -> Buffer:
    scales = program.scales.get(key) if program.precision.is_fixed else None
    return values if scales is None else Converter(scales).reals(values)


class InRealUnits(Runner):
    """An argument that saturates sets `flag`."""

    def __init__(self, program: Program, flag: int) -> None:
        super().__init__(program)
        self.real, self.flag, self.integers = np.dtype(np.float64), flag, Compiled(program)

    def bind(self, name: str, state: Buffer, *buffers: Buffer) -> Callable[[], int]:
        own = [np.zeros(len(buffer), np.int32) for buffer in buffers]
        call = self.integers.bind(name, state, *own)
        sides: dict[str, list[Any]] = {"input": [], "output": []}
        for memory, *pair in zip(self.program.functions[name].arguments, buffers, own, strict=True):
            if memory.size:
                sides[memory.role].append((Converter(self.program.scales[memory.name]), *pair))

        def converting() -> int:
            status = 0
            for converter, reals, integers in sides["input"]:
                integers[:], is_saturated = converter.row(reals.tolist())
                status |= self.flag * is_saturated
            status |= call()
            for converter, reals, integers in sides["output"]:
                reals[:] = converter.reals(integers)
            return status

        return converting

    def run(
        self, name: str, state: Buffer, rows: int, *inputs: ArrayLike
    ) -> tuple[Buffer, list[Buffer]]:
        keys = [memory.name for memory in self.program.functions[name].arguments]
        given = [encoded(self.program, *pair) for pair in zip(keys, inputs, strict=False)]
        status, outputs = self.integers.run(name, state, rows, *given)
        for key, integers in zip(keys, given, strict=False):
            if key in self.program.scales:
                status[Converter(self.program.scales[key]).saturated(integers)] |= self.flag
        pairs = zip(keys[len(inputs) :], outputs, strict=True)
        return status, [decoded(self.program, *pair) for pair in pairs]

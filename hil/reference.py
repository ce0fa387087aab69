"""The Python runtime's answers to the same calls, and their comparison with the target's."""

from collections.abc import Callable, Sequence

import numpy as np

from rtobs.codegen.numba_printer import Buffer, Compiled
from rtobs.codegen.program import Program
from rtobs.hil.signature import Signature


class PythonTwin:
    def __init__(self, program: Program) -> None:
        self._compiled = Compiled(program)
        self._state = self._compiled.new_state()
        self._bound: dict[str, tuple[Callable[[], int], Buffer, Buffer]] = {}

    def run(self, functions: Sequence[Signature], inputs: Buffer) -> tuple[Buffer, Buffer]:
        """For each row of all the inputs side by side: all the outputs, and each status."""
        outputs = np.zeros((len(inputs), sum(f.output_count for f in functions)), inputs.dtype)
        status = np.zeros((len(inputs), len(functions)), np.uint32)
        ins = split(inputs, [function.input_count for function in functions])
        outs = split(outputs, [function.output_count for function in functions])
        plan = list(zip(map(self._bind, functions), ins, outs, status.T, strict=True))
        for row in range(len(inputs)):
            for (call, arguments, answers), given, results, flags in plan:
                arguments[:], answers[:] = given[row], 0
                flags[row] = call() & 0xFFFF_FFFF
                results[row] = answers
        return outputs, status * np.array([f.returns_status for f in functions])

    def _bind(self, function: Signature) -> tuple[Callable[[], int], Buffer, Buffer]:
        if function.name not in self._bound:
            inputs = np.zeros(function.input_count, self._compiled.real)
            outputs = np.zeros(function.output_count, self._compiled.real)
            buffers = *split(inputs, function.inputs), *split(outputs, function.outputs)
            call = self._compiled.bind(function.name, self._state, *buffers)
            self._bound[function.name] = call, inputs, outputs
        return self._bound[function.name]


class Gaps:
    """For another generator's code: differences, over the largest size that each output has had."""

    def __init__(self) -> None:
        self.largest, self.other_flags = 0.0, 0
        self._sizes: dict[tuple[Signature, ...], Buffer] = {}

    def measure(self, functions: Sequence[Signature], found: Buffer, wanted: Buffer) -> Buffer:
        key, tiny = tuple(functions), np.finfo(wanted.dtype).tiny
        sizes = np.fmax(self._sizes.get(key, tiny), np.fmax.reduce(abs(wanted), axis=0))
        self._sizes[key] = sizes
        with np.errstate(all="ignore"):
            gaps = np.where(different_bits(found, wanted), abs(found - wanted) / sizes, 0)
        self.largest = max(self.largest, float(np.nan_to_num(gaps, nan=1.0).max(initial=0)))
        return gaps


def split(values: Buffer, sizes: Sequence[int]) -> list[Buffer]:
    """Views of consecutive columns."""
    end = 0
    return [values[..., end : (end := end + size)] for size in sizes]


def different_bits(left: Buffer, right: Buffer) -> Buffer:
    """Entry by entry. IEEE leaves the sign and payload of a NaN open, so all NaNs are alike."""
    word = f"u{left.itemsize}"
    differs: Buffer = (left.view(word) != right.view(word)) & ~(np.isnan(left) & np.isnan(right))
    return differs

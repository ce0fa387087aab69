"""Differentiate a whole run of a program by its parameters, back through time."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from rtobs.codegen.adjoint import differentiate
from rtobs.codegen.numba_printer import Buffer, Compiled
from rtobs.codegen.program import Program


class Differentiable:
    """One function of a flat program, run once per row of fixed inputs.

    Set parameters in `state`, call `forward`, then pass `backward` the derivative of any loss by
    the outputs. The rest of the state starts at zero, so the first row should initialise it.
    """

    def __init__(self, program: Program, name: str) -> None:
        if not program.flat:
            raise ValueError("Only a program made with flat=True can be differentiated.")
        self.name, self.function = name, program.functions[name]
        self.adjoint = differentiate(program, self.function)
        self.compiled = Compiled(program)
        self.state = self.compiled.new_state()
        self.parameters = [field for field in program.fields() if field.role == "parameter"]
        self._changing = min(map(program.offset, self.parameters), default=self.state.nbytes)
        self._inputs: list[Buffer] = []
        self._trail = np.empty((0, 0), np.uint8)

    def forward(self, *inputs: ArrayLike) -> list[Buffer]:
        self._inputs = [np.ascontiguousarray(given, self.compiled.real) for given in inputs]
        rows = len(self._inputs[0])
        if self._trail.shape != (rows, self._changing):
            self._trail = np.empty((rows, self._changing), np.uint8)
        self.state.reshape(1).view(np.uint8)[: self._changing] = 0
        sizes = [memory.size for memory in self.function.arguments if memory.role == "output"]
        outputs = [np.empty((rows, size), self.compiled.real) for size in sizes]
        self.compiled.sweep(self.name, self.state, rows, [*self._inputs, *outputs], self._trail)
        return outputs

    def backward(self, seeds: Sequence[ArrayLike]) -> dict[str, Buffer]:
        """The loss's derivative by each parameter, for the last `forward`."""
        function, real = self.adjoint.function, self.compiled.real
        sensitivities, workspace = (np.zeros(m.size, real) for m in function.arguments[-2:])
        buffers = [*self._inputs, *(np.ascontiguousarray(seed, real) for seed in seeds)]
        buffers += [sensitivities, workspace]
        self.compiled.sweep(function.name, self.state, len(self._trail), buffers, self._trail, True)
        offsets = self.adjoint.offsets
        return {
            p.name: sensitivities[offsets[p.name] :][: p.size].reshape(p.shape)
            for p in self.parameters
        }

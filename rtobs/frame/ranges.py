"""The flag for a state or an input that is outside its `range`."""

from collections.abc import Iterable

from rtobs.codegen import ops
from rtobs.codegen.expr import Expr, Exprs
from rtobs.codegen.program import Program
from rtobs.frame.status import Status
from rtobs.model.model import Model


def flag_states(program: Program, model: Model, x: Exprs) -> None:
    for i, state in enumerate(model.spec.states.values()):
        if state.range:
            _flag(program, model.state_space.nearest(i, x[i], sum(state.range) / 2), *state.range)


def flag_inputs(program: Program, model: Model, u: Exprs, used: Iterable[int]) -> None:
    entries = [*model.spec.inputs.values()]
    for i in used:
        if ends := entries[i].range:
            _flag(program, u[i], *ends)


def _flag(program: Program, value: Expr, low: float, high: float) -> None:
    outside = abs(value) > high if low == -high else (value < low) | (value > high)
    program.flag(ops.select(outside, int(Status.OUT_OF_RANGE), 0))

"""One row of a log, as calls of an estimator's functions, for programs that replay it."""

from collections.abc import Callable
from functools import partial

from rtobs.codegen.arrays import Array
from rtobs.codegen.program import Program
from rtobs.model.model import Model


def record_step(
    program: Program, model: Model, u: Array, y: Array, x: Array, look: Callable[[], None]
) -> None:
    """Do as `step` does, and record `look` straight after the correction.

    `u` is a row of `Log.timed`, so with `varying_dt` it ends with the step's seconds.
    """
    if model.spec.varying_dt:
        inputs, seconds = u.part(0, len(u) - 1), u.part(len(u) - 1, 1)
        advance = partial(program.call, program.functions["advance"], inputs, seconds)
        for begun in (memory for memory in program.memories if memory.name == "begun"):
            with program.when(program.view(begun).get() > 0):
                advance()
        program.call(program.functions["correct"], inputs, y, x)
        look()
        if not model.inputs_act_before:
            advance()
        return
    program.call(program.functions["step" if model.inputs_act_before else "correct"], u, y, x)
    look()
    if not model.inputs_act_before:
        program.call(program.functions["predict"], u)

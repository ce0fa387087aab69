"""Replay logs through an estimator whose numbers are parameters, with gradients."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Value, as_exprs
from rtobs.codegen.gradient import Differentiable
from rtobs.codegen.program import Program
from rtobs.frame.frame import Frame, Steps
from rtobs.frame.memory_store import BEFORE_FIELD
from rtobs.frame.stepping import record_step
from rtobs.model.memories import primed
from rtobs.model.model import Model
from rtobs.training.lockstep import Lanes, Lockstep
from rtobs.training.loss import Batch


class Replay:
    """`make_steps` declares its trainable numbers with `frame.program.parameter`.

    `observe` reads `observed` more values after each correction, as further columns. A batch with
    enough runs has them made in lockstep, which gives the same estimates several times sooner.
    """

    def __init__(
        self,
        model: Model,
        make_steps: Callable[[Frame], Steps],
        observe: Callable[[], Iterable[Value]] = tuple,
        observed: int = 0,
    ) -> None:
        self._model, self._record = model, partial(_recorded, model, make_steps, observe, observed)
        self._lanes: Lanes | None = None

    def estimates(self, parameters: Mapping[str, Floats], batch: Batch) -> Floats:
        self._lanes = lanes = batch.lanes
        if lanes:
            return lanes.by_row(self._together.forward(parameters, batch.in_lanes, keep=True))
        for name, values in parameters.items():
            self._singly.state[name] = values
        return self._singly.forward(batch.restart, batch.u, batch.y)[0]

    def gradient(self, by_estimates: Floats) -> dict[str, Floats]:
        """Given a loss's derivative by the last `estimates`, its derivative by each parameter."""
        if self._lanes:
            return self._together.backward(self._lanes.by_step(by_estimates, 0.0), {})
        return self._singly.backward([by_estimates])

    def squares(self, parameters: Mapping[str, Floats], batch: Batch) -> Floats:
        """Each state's sum of squared errors, where none is a rotation. No row need be kept."""
        self._lanes = batch.lanes
        if self._lanes:
            self._scoring.forward(parameters, [*batch.in_lanes, batch.truth_in_lanes])
            return np.asarray(self._scoring.fields["squares"].sum(axis=1))
        self._errors = batch.errors(self.estimates(parameters, batch))
        return np.asarray(np.einsum("ij,ij->j", self._errors, self._errors))

    def gradient_of_squares(self, by_squares: Floats) -> dict[str, Floats]:
        """As `gradient`, for the last `squares`."""
        if self._lanes:
            return self._scoring.backward(None, {"squares": by_squares})
        return self.gradient(self._errors * (2 * by_squares))

    @cached_property
    def _singly(self) -> Differentiable:
        return Differentiable(self._record(), "replay")

    @cached_property
    def _together(self) -> Lockstep:
        return Lockstep(self._record(), "replay")

    @cached_property
    def _scoring(self) -> Lockstep:
        program, space = self._record(), self._model.state_space
        replay, squares = program.functions["replay"], program.state("squares", space.size)

        def scored(restart: Array, u: Array, y: Array, truth: Array, x: Array) -> None:
            program.call(replay, restart, u, y, x)
            pairs = zip(truth.read(), space.difference(x.read(), truth.read()), strict=True)
            errors = as_exprs([ops.select(abs(known) < math.inf, e, 0.0) for known, e in pairs])
            squares.write(squares.read() + errors * errors)

        inputs = {memory.name: memory.size for memory in replay.arguments[:3]}
        program.function("scored", scored, inputs | {"truth": space.size}, {"x": space.size})
        return Lockstep(program, "scored")


def _recorded(
    model: Model,
    make_steps: Callable[[Frame], Steps],
    observe: Callable[[], Iterable[Value]],
    observed: int,
) -> Program:
    """With the function `replay`, which takes one row of a batch."""
    frame = Frame(model, "Training", trainable=True)
    program = frame.assemble(make_steps(frame))

    def replay(restart: Array, u: Array, y: Array, x: Array) -> None:
        states = model.state_space.size
        with program.when(restart[0] > 0):
            program.call(program.functions["init"], restart.part(1, states))
            if model.estimate_remembers:
                origin = model.bind(u=restart.read()[1 + states :], p=frame.parameters())
                before = next(m for m in program.fields() if m.name == BEFORE_FIELD)
                program.view(before).write(primed(model.memories, origin))

        def look() -> None:
            x.part(states, observed).write(as_exprs(list(observe())))

        record_step(program, model, u, y, x.part(0, states), look)

    u, y, x = (memory.size for memory in program.functions["step"].arguments)
    head = 1 + x + u * model.estimate_remembers
    u += model.spec.varying_dt
    program.function("replay", replay, {"restart": head, "u": u, "y": y}, {"x": x + observed})
    return program

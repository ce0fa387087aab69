"""kind = "custom": the state equations are the estimator, and its measurements are inputs."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from rtobs.base.errors import InputError
from rtobs.base.records import Record
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr, Exprs, constant
from rtobs.codegen.graph import substitute, symbols_in
from rtobs.codegen.program import Program
from rtobs.estimators.estimator import Designed, Estimator, Fits, Supports, own_keys
from rtobs.frame.estimate_store import EstimateStore
from rtobs.frame.frame import Frame, Steps
from rtobs.frame.scales import USUAL_BITS, in_fixed_point, require_ranges, scales_of_ranges
from rtobs.frame.status import Status
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.model.stiffness import too_stiff, varying_change


class CustomSettings(Record):
    bits: Annotated[int, Field(strict=True, ge=USUAL_BITS, le=24)] = USUAL_BITS
    """Of each range, that a product keeps in fixed point."""


class Custom(Estimator):
    title = "Custom estimator"
    Settings = CustomSettings
    supports = Supports(
        sensors=False,
        fixed_point=True,
        rotations=True,
        inputs_before=True,
        formula_start=True,
        memories=True,
        exponential=True,
        comparison=False,
    )
    kind: str = "custom"

    @classmethod
    def design(cls, model: Model, logs: Sequence[Log], fits: Fits) -> Designed[Estimator]:
        for name, state in model.spec.states.items():
            if state.bounds or state.noise_std or state.noise_bound:
                raise InputError(
                    f"states.{name}: a custom estimator does only what its equations say, so it"
                    " takes no noise or bounds. Remove the key, and use clip(...) for a limit."
                )
        if model.precision.is_fixed:
            require_ranges(model, model.state_space.wraps.tolist())
        return Designed(cls(), notes=_holding_notes(model))

    def verify(self, model: Model) -> None:
        return None

    def steps(self, frame: Frame) -> Steps:
        frame.flags_ranges |= frame.program.precision.is_fixed  # Beyond them, signals saturate.
        return CustomSteps(frame)

    def in_integers(self, program: Program, model: Model) -> Program:
        bits = CustomSettings.parse(own_keys(model), "estimator").bits
        return in_fixed_point(program, model, scales_of_ranges(model, bits), bits).program


def _holding_notes(model: Model) -> list[str]:
    """A loop that compares a state with a held sample settles half a step away from the signal."""
    rows = zip(model.spec.states.values(), model.dynamics.equations, strict=True)
    rates = symbols_in(equation for state, equation in rows if state.rate is not None)
    if rates.isdisjoint(model.u) or rates.isdisjoint(model.x):
        return []
    return [
        "Each `rate` is integrated with the inputs held over the step, so a state that follows a"
        f" sampled signal {'leads' if model.inputs_act_before else 'lags'} it by a further"
        f" {model.dt / 2:g} s. For the usual difference equation of a loop, write `next`."
    ]


class CustomSteps(Steps):
    def __init__(self, frame: Frame) -> None:
        self.frame, self.store = frame, EstimateStore(frame.program, frame.model.state_space)

    def init(self, x0: Exprs) -> None:
        self.store.reset(x0)

    def place(self, state: int, value: Expr) -> None:
        raise AssertionError("With no sensors, no state starts from a sample.")

    def correct(self, u: Exprs, y: Array) -> Exprs:
        return self.store.read()

    def predict(self, u: Exprs) -> Iterable[Expr]:
        frame, model = self.frame, self.frame.model
        frame.program.note("Step the spec's equations.")
        x, space = self.store.read(), model.state_space
        program, values = frame.program, model.bind(x, u, frame.parameters())
        if model.spec.varying_substeps:
            stiff = substitute(np.array([too_stiff(model)]), values)[0]
            program.flag(ops.select(stiff, int(Status.TOO_STIFF), 0))
            change = varying_change(program, model.dynamics, values, model.dynamics.substeps)
        else:
            change = model.dynamics.change(program, values)
        turned, correction = space.normalised(x + change), change[space.errors]
        for _, error in space.rotations:  # The quaternion is at hand, so its turn is not needed.
            correction[error] = constant(0)
        self.store.settle(correction)
        for stored, _ in space.rotations:
            self.store.rounded.part(stored.start, 4).write(turned[stored])
        return self.store.rounded.read()

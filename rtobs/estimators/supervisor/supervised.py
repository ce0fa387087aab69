"""`Supervisor`, for certify = true: any estimator, held within reach of a certified observer."""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from operator import and_
from typing import Self

import numpy as np

from rtobs.certificates.claim import Claim
from rtobs.certificates.figures import Decay, SupervisorFigures
from rtobs.certificates.wording.supervisor import claim
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import BOOL, Expr, Exprs, as_exprs, constant
from rtobs.estimators.supervisor.guarantee import LimitBounds, guarantee
from rtobs.estimators.supervisor.observer import PeriodicObserver
from rtobs.estimators.supervisor.plant import SupervisedPlant
from rtobs.estimators.supervisor.proof import enclose_jacobians, prove
from rtobs.estimators.supervisor.stored import SupervisorNumbers
from rtobs.estimators.supervisor.typical import typical_error
from rtobs.frame.frame import Frame, Steps
from rtobs.frame.status import Status
from rtobs.model.model import Model
from rtobs.proofs.intervals import EVERYTHING, Interval

_WORTH_A_FLAG = 0.25
"""Of `reach`. Noise-free data pull the level to nothing, and then every last digit is overruled."""


class Supervisor(SupervisorNumbers):
    """With z a certified observer and x any estimate, the output is z + clip(x - z, +-radius).

    The radius follows the observer's recent innovations, so the output converges if z does.
    """

    @classmethod
    def design(cls, model: Model) -> Self:
        """Raise `CheckFailed`, which names the obstacle, if there is no certificate."""
        from rtobs.estimators.supervisor.design import design_numbers  # It loads SciPy.

        return cls(**dict(design_numbers(model)))

    def verify(self, model: Model) -> Claim:
        plant = SupervisedPlant(model)
        jacobians = enclose_jacobians(plant)
        proved = guarantee(self, plant, prove(self, plant, jacobians))

        def decay(bounds: LimitBounds) -> Decay:
            return Decay(-math.log(bounds.decay) / model.dt * (1 - 1e-6), bounds.error)

        figures = SupervisorFigures(
            plant.assumed,
            plant.noise_bound(None),
            proved.start,
            proved.covers_rounding,
            plant.without_range,
            proved.first_error,
            proved.peak,
            typical_error(self, plant),
            proved.with_rounding,
            decay(proved.on_schedule),
            decay(proved.with_misses) if proved.with_misses else None,
            self.misses.costs,
            self.misses.limit,
            plant.period,
            has_jumps=any(jacobian.jumps.any() for jacobian in jacobians.values()),
        )
        return claim(figures)

    def wrap(self, frame: Frame, inner: Steps) -> Steps:
        return Supervised(frame, self, inner)


class Supervised(Steps):
    def __init__(self, frame: Frame, numbers: SupervisorNumbers, inner: Steps) -> None:
        self.frame, self.program, self.model, self.inner = frame, frame.program, frame.model, inner
        self.plant, self.reach = SupervisedPlant(frame.model), numbers.tube.reach
        numbers.require_fits(self.plant)
        self.observer = PeriodicObserver(frame, self.plant, numbers)

    def init(self, x0: Exprs) -> None:
        self.inner.init(x0)
        self.observer.init(x0)

    def place(self, state: int, value: Expr) -> None:
        self.inner.place(state, value)
        self.observer.place(state, value)

    def correct(self, u: Exprs, y: Array) -> Exprs:
        program, model = self.program, self.model
        proposed = self.model.state_space.canonical(self.inner.correct(u, y))
        program.note("This is the estimate that the supervisor judges.")
        estimate = program.local("estimate", len(proposed), initial=proposed).named(model.states)
        z, slack = self.observer.correct(u, y), self.observer.slack()
        lapsed = self.observer.debt.check()
        for i in range(len(z)):
            self._hold(estimate, i, z[i], self.reach[i] * slack, lapsed)
        sensed = model.sensed_inputs
        sides = (self.plant.box[x] for x in model.x)
        middles = [sum(side) / 2 if side.is_finite else 0.0 for side in sides]
        states = map(model.state_space.nearest, range(len(z)), estimate.read(), middles)
        self._flag_ranges([*model.x, *model.u[sensed]], [*states, *u[sensed]])
        return estimate.read()

    def predict(self, u: Exprs) -> Iterable[Expr]:
        driving = self.model.driving_inputs
        self._flag_ranges(self.model.u[driving], u[driving])
        watched = ops.total(self.inner.predict(u))
        overflowed = self.program.local("overflowed", initial=watched)
        self.observer.predict(u)
        return [overflowed.get()]

    def restart(self, afresh: Callable[[], None]) -> None:
        """Only the inner estimator, which must not be able to reset the observer."""
        self.inner.init(self.observer.z.read())

    def _hold(self, estimate: Array, i: int, z: Expr, radius: Expr, lapsed: Expr) -> None:
        program, usable, value = self.program, self.frame.is_usable, estimate[i]
        program.note(f"Hold {self.model.states[i]} within its radius of the certified observer.")
        space = self.model.state_space
        gap, largest = space.nearest(i, value - z), space.largest_difference[i]
        sound, near = usable(value), abs(gap) < radius
        if np.isfinite(largest):  # Wrapping a huge value gives any number at all.
            sound = abs(value) < float(np.ceil(1.01 * largest))
            near = (abs(gap) <= radius) & sound
        with program.when(~near), program.when(~sound | (usable(z) & ~lapsed)):
            allowed = ops.select(sound, ops.clip(gap, -radius, radius), 0.0)
            centre = ops.select(usable(z), z, float(self.model.initial[i]))
            estimate[i] = self._within_bounds(i, centre + allowed)
            slight = sound & (abs(gap - allowed) < _WORTH_A_FLAG * self.reach[i])
            program.flag(ops.select(slight, 0, int(Status.SUPERVISED)))

    def _within_bounds(self, i: int, value: Expr) -> Expr:
        """The truth is within them, so this only brings the estimate closer."""
        low, high = self.plant.assumed.constraints.get(self.model.x[i], EVERYTHING)
        value = ops.maximum(value, low) if np.isfinite(low) else value
        return ops.minimum(value, high) if np.isfinite(high) else value

    def _flag_ranges(self, signals: Iterable[Expr], values: Iterable[Expr]) -> None:
        self.program.note("Flag what is outside the ranges that the certificate covers.")
        inside = [
            _is_within(value, side)
            for signal, value in zip(signals, as_exprs(list(values)), strict=True)
            if (side := self.plant.box[signal]).is_finite
        ]
        fine = reduce(and_, inside, constant(True, BOOL))
        self.program.flag(ops.select(fine, 0, int(Status.OUT_OF_RANGE)))


def _is_within(value: Expr, side: Interval) -> Expr:
    low, high = map(float, side)
    return abs(value) <= high if low == -high else (value >= low) & (value <= high)

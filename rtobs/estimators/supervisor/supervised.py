"""Any estimator, held within reach of the certified observer."""

from collections.abc import Iterable
from functools import reduce
from operator import and_

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import BOOL, Expr, Exprs, as_exprs, constant
from rtobs.codegen.graph import symbols_in
from rtobs.estimators.supervisor.observer import PeriodicObserver
from rtobs.estimators.supervisor.plant import SupervisedPlant
from rtobs.estimators.supervisor.stored import SupervisorNumbers
from rtobs.frame.frame import Frame, Steps
from rtobs.frame.status import Status
from rtobs.proofs.intervals import Interval

_WORTH_A_FLAG = 0.25
"""Of `reach`. Noise-free data pull the level to nothing, and then every last digit is overruled."""


class Supervised:
    def __init__(self, frame: Frame, numbers: SupervisorNumbers, inner: Steps) -> None:
        self.frame, self.program, self.model, self.inner = frame, frame.program, frame.model, inner
        self.plant, self.reach = SupervisedPlant(frame.model), numbers.leash.reach
        numbers.require_fits(self.plant)
        self.observer = PeriodicObserver(frame, self.plant, numbers)

    def init(self, x0: Exprs) -> None:
        self.inner.init(x0)
        self.observer.init(x0)

    def correct(self, u: Exprs, y: Array) -> Exprs:
        program, model = self.program, self.model
        proposed = self.model.state_space.canonical(self.inner.correct(u, y))
        estimate = program.local("estimate", len(proposed), initial=proposed)
        z, slack = self.observer.correct(u, y), self.observer.slack()
        lapsed = self.observer.has_lapsed()
        program.flag(ops.select(lapsed, int(Status.TOO_MANY_MISSED), 0))
        for i in range(len(z)):
            self._hold(estimate, i, z[i], self.reach[i] * slack, lapsed)
        sensed = model.sensed_inputs
        self._flag_ranges([*model.x, *model.u[sensed]], [*estimate.read(), *u[sensed]])
        return estimate.read()

    def predict(self, u: Exprs) -> Iterable[Expr]:
        watched = ops.total(self.inner.predict(u))
        overflowed = self.program.local("overflowed", initial=watched)
        self.observer.predict(u)
        # The frame's own restart would let the inner estimator reset the observer as well.
        with self.program.when(~self.frame.is_usable(overflowed.get())):
            self.program.flag(int(Status.RESET))
            self.inner.init(self.observer.z.read())
        named = symbols_in(self.model.dynamics.equations)
        driving = [index for index, node in enumerate(self.model.u) if node in named]
        self._flag_ranges(self.model.u[driving], u[driving])
        return []

    def _hold(self, estimate: Array, i: int, z: Expr, radius: Expr, lapsed: Expr) -> None:
        program, usable, value = self.program, self.frame.is_usable, estimate[i]
        if self.model.state_space.wraps[i]:
            # Wrapping a huge angle gives any number at all.
            gap, sound = ops.wrap(value - z), abs(value) < 4
            near = (abs(gap) <= radius) & sound
        else:
            gap, sound = value - z, usable(value)
            near = abs(gap) < radius
        with program.when(~near), program.when(~sound | (usable(z) & ~lapsed)):
            allowed = ops.select(sound, ops.clip(gap, -radius, radius), 0.0)
            centre = ops.select(usable(z), z, float(self.model.initial[i]))
            estimate[i] = self._within_bounds(i, centre + allowed)
            slight = sound & (abs(gap - allowed) < _WORTH_A_FLAG * self.reach[i])
            program.flag(ops.select(slight, 0, int(Status.SUPERVISED)))

    def _within_bounds(self, i: int, value: Expr) -> Expr:
        """The truth is within them, so this only brings the estimate closer."""
        state = self.model.spec.states[self.model.states[i]]
        if state.bounds is None or state.angle:
            return value
        low, high = state.bounds
        value = ops.maximum(value, low) if np.isfinite(low) else value
        return ops.minimum(value, high) if np.isfinite(high) else value

    def _flag_ranges(self, signals: Iterable[Expr], values: Iterable[Expr]) -> None:
        angles = set(self.model.x[self.model.state_space.wraps])
        inside = [
            _is_within(value, side, signal in angles)
            for signal, value in zip(signals, as_exprs(list(values)), strict=True)
            if (side := self.plant.box[signal]).is_finite
        ]
        fine = reduce(and_, inside, constant(True, BOOL))
        self.program.flag(ops.select(fine, 0, int(Status.OUT_OF_RANGE)))


def _is_within(value: Expr, side: Interval, is_angle: bool) -> Expr:
    low, high = map(float, side)
    if is_angle:
        return abs(ops.wrap(value - (low + high) / 2)) <= (high - low) / 2
    return abs(value) <= high if low == -high else (value >= low) & (value <= high)

"""The moving-horizon estimator. Over the states of its window, and within the bounds, it minimises

    |x[0] - prior|^2 / P  +  sum |x[k+1] - f(x[k], u[k])|^2 / Q  +  sum loss(y[k] - h(x[k], u[k]))

The prior and P are the Kalman prediction from the samples that have left the window. `predict` runs
the first iteration as far as the newest samples, so one iteration leaves `correct` an EKF's work.
"""

import math
from collections.abc import Iterable
from functools import reduce
from operator import or_

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import INT, Expr, Exprs
from rtobs.estimators.kalman.gaussian import Gaussian
from rtobs.estimators.kalman.plain_sweeps import PlainSweeps
from rtobs.estimators.kalman.sampling import NEVER
from rtobs.estimators.kalman.second_starts import SecondStarts, hidable
from rtobs.estimators.kalman.stages import Stages
from rtobs.estimators.kalman.sweeps import Sweeps
from rtobs.estimators.kalman.window import Stage
from rtobs.frame.frame import Steps
from rtobs.frame.status import Status


class MheSteps(Steps):
    """With a `discount`, weights fade with age, and the prior is the estimate that was output when
    the oldest stage was the newest, with the weight of the initial state."""

    def __init__(
        self, stages: Stages, horizon: int, iterations: int, discount: float | None = None
    ) -> None:
        self.stages, self.program, self.iterations = stages, stages.program, iterations
        self.sweeps = sweeps = (
            PlainSweeps(stages, horizon) if stages.is_plain else Sweeps(stages, horizon, discount)
        )
        self.window, self.bounds, self.belief = sweeps.window, sweeps.bounds, sweeps.newest
        self.space = stages.model.state_space
        self.is_constrained = bool(sweeps.bounds.limits or sweeps.noise_bounds.limits)
        self.latest = stages.publish_std(self.belief.shift)
        self.second_starts = SecondStarts(stages.frame) if hidable(stages.model) else None
        n = self.space.size
        doc = (
            f"The smoothed states of the last {horizon + 1} steps, {n} values each, oldest first."
            " Steps before the start are NaN. After predict, the last is the prediction."
        )
        outputs = {"states": (horizon + 1) * n}
        self.program.function(
            "window", self._write_window, None, outputs, doc=doc, returns_status=False
        )

    def init(self, x0: Exprs) -> None:
        stage = self.sweeps.reset()
        stage["scales"].write(self.stages.scales(x0))
        self._open(stage, x0, stage["scales"].read())
        for shift in (self.belief.shift, stage["predicted"], stage["output"]):
            shift.write(0.0)
        self.stages.reset()
        for belief in (self.belief, self.latest, self.sweeps.predicted(stage)):
            self.stages.start(belief)
        self.bounds.rescale(self.belief)

    def place(self, state: int, value: Expr) -> None:
        self.window.shift(state, value - self._newest()["point"][state])

    def correct(self, u: Exprs, y: Array) -> Exprs:
        stages, stage = self.stages, self._newest()
        self.program.note("Begin with what the newest stage has predicted.")
        stage["sensed"].write(stages.sensed(u))
        if longest := max(stages.model.sensor_delay):
            with self.program.when(stages.store_late(self.window, u, y)):
                self.program.note("A late sample has come, so filter again from its step.")
                self.sweeps.forward(self.window.back(longest))
                # Samples of this very step, if this is not its first correct.
                self.sweeps.measure(self.belief, stage)
        belief, point = self.belief.draft(), stage["point"].read()
        self.sweeps.use_prompt(belief, stage, u, y)
        self._finish(belief)
        estimate = self._iterate(self.space.retract(point, self.belief.shift.read()))
        if self.is_constrained:
            self.program.note("Flag samples that contradict the bounds.")
            contradicted = self._is_contradicted()
            self.program.flag(ops.select(contradicted, int(Status.INFEASIBLE), 0))
            if self.second_starts:
                active = (~ops.is_nan(bound) for bound in stage["bounds"].read())
                self.second_starts.hear(contradicted, reduce(or_, active))
        if self.sweeps.discount:
            stage["output"].write(self.belief.shift.read())
        return self.bounds.clip(estimate)

    def predict(self, u: Exprs) -> Iterable[Expr]:
        stages, sweeps, window = self.stages, self.sweeps, self.window
        if self.second_starts:
            estimate = self.space.retract(self._newest()["point"].read(), self.belief.shift.read())
            self.second_starts.attempt(self.bounds.clip(estimate), self.latest, self.init)
        stages.check_step(self._newest()["point"].read(), u)
        self.program.note("Keep what drives this step.")
        self._newest()["driven"].write(stages.driven(u))
        with self.program.when(window.is_full()):
            self.program.note("The window is full, so its oldest stage gives way to a new prior.")
            self._drop_oldest()
        self.program.note("Smooth backwards over the window, which moves each stage's point.")
        self.bounds.rescale(sweeps.predicted(window.at(window.oldest.get())))
        sweeps.backward(window.oldest.get())
        point, scales = self._newest()["point"].read(), self._newest()["scales"].read()
        self.program.note("Move on to a new stage.")
        window.newest.set(window.after(window.newest.get()))
        stage = self._newest()
        self._open(stage, point, scales)
        self.program.note("Filter forwards over the window, up to the new stage.")
        sweeps.forward(window.oldest.get())
        # The sweep has predicted the new state as a shift from the one before.
        self.program.note("Move the new stage's point to its prediction.")
        shift = self.belief.shift.read()
        moved = self.space.retract(point, shift)
        wrapped, remainder = self.space.unwound(moved, moved, self.program.precision)
        stage["point"].write(wrapped)
        for rest in (self.belief.shift, stage["predicted"], stage["output"]):
            rest.write((shift - self.space.taken(point, moved, shift) + remainder)[: len(rest)])
        stage["scales"].write(stages.scales(wrapped))
        return stages.watched(wrapped, self.belief)

    def _newest(self) -> Stage:
        return self.window.at(self.window.newest.get())

    def _open(self, stage: Stage, point: Exprs, scales: Exprs) -> None:
        """`scales` are those of the step that leads to it."""
        self.stages.open(stage, point)
        self.sweeps.open(stage)
        stage["bounds"].write(math.nan)
        self.sweeps.noise_bounds.release(self.stages.noise(scales), stage)

    def _drop_oldest(self) -> None:
        """The last sweep left the next prior in the next stage, unless bounds had a part in it."""
        sweeps, window, slot = self.sweeps, self.window, self.window.oldest.get()
        oldest, following = window.at(slot), window.at(window.after(slot))
        if sweeps.discount:
            self.stages.start(sweeps.predicted(following))
            following["predicted"].write(following["output"].read())
        elif self.is_constrained:
            belief = sweeps.working_copy(oldest)
            sweeps.measure(belief, oldest)
            sweeps.advance(belief, oldest, following, in_sweep=False)
        window.oldest.set(window.after(slot))

    def _finish(self, belief: Gaussian) -> None:
        """End a forward sweep, once the belief has the newest samples."""
        stage = self._newest()
        self.program.note("Keep the newest estimate, within its bounds.")
        self.latest.assign(belief, shift=False)
        self.bounds.impose(belief, stage["point"].read(), stage["bounds"])
        self.bounds.impose_broken(belief, stage["point"].read(), stage["bounds"])
        self.belief.assign(belief)

    def _iterate(self, first_estimate: Exprs) -> Exprs:
        program, sweeps, window = self.program, self.sweeps, self.window
        # Bounds on the last step's noise are found by a short iteration over that step alone.
        short = int(bool(sweeps.noise_bounds.limits))
        if self.iterations + short == 1:
            return first_estimate
        estimate = program.local("estimate", len(first_estimate), initial=first_estimate)
        estimate.named(self.stages.model.states)
        with program.loop(self.iterations - 1 + short) as k:
            program.note("One more Gauss-Newton iteration.")
            first = ops.select(k < short, window.back(1), window.oldest.get())
            sweeps.backward(first)
            sweeps.forward(first)
            belief = self.belief.draft()
            sweeps.measure(belief, self._newest())
            self._finish(belief)
        program.note("Take the iterations' result, unless they have overflowed.")
        final = self.space.retract(self._newest()["point"].read(), self.belief.shift.read())
        # If the iterations overflowed, the next predict restarts.
        with program.when(self.stages.frame.is_usable(ops.total(final))):
            estimate.write(final)
        return estimate.read()

    def _is_contradicted(self) -> Expr:
        """Whether a bound gave way, or keeps the estimate from a sample by more than its noise."""
        stages, window, newest = self.stages, self.window, self._newest()
        shift = self.belief.shift.read()
        result = self.bounds.overshot(newest["point"].read(), shift, newest["bounds"])
        for j, delay in enumerate(stages.model.sensor_delay):
            stage, active = window.at(window.back(delay)) if delay else newest, NEVER
            for bound in (*stage["bounds"].read(), *stage["noise_bounds"].read()):
                active |= ~ops.is_nan(bound)
            point, sensed = stage["point"].read(), stage["sensed"].read()
            sample = stages.sample(j, stage["samples"][j], point, sensed)
            error = sample.residual - ops.dot(
                sample.row, stage["filtered"].read() if delay else shift
            )
            scale = stage["scales"][j] if stages.scale_count else 1.0
            result |= active & (error * error > stages.model.noise.sensor_bound[j] ** 2 * scale)
        return result

    def _write_window(self, output: Array) -> None:
        program, window, n = self.program, self.window, self.space.size
        states = output.part(0, window.steps + 1, n)
        program.note("Steps before the start stay NaN.")
        with program.loop(output.size) as k:
            output[k] = math.nan
        row = program.local("row", kind=INT, initial=window.steps)

        def write(slot: Expr, shift: Exprs) -> None:
            program.note("Write this stage's smoothed state.")
            x = self.bounds.clip(self.space.retract(window.at(slot)["point"].read(), shift))
            states.at(row.get()).write(self.space.canonical(x))
            row.set(row.get() - 1)

        oldest = window.oldest.get()
        write(oldest, self.sweeps.smoothed_shifts(oldest, write, renewing=False))

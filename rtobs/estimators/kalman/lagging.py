"""An EKF that takes late samples at a cost which does not grow with their delay.

The filter runs the longest delay behind, where every sample is in its order. Only the state is
carried on to the present: the estimate takes each step as it comes, and each of the filter's
corrections by way of a constant transition. What that misses cannot build up, since a runner keeps
setting out from the filter's state, takes two steps in one, and replaces the estimate on arrival.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import INT, Expr, Exprs, as_exprs
from rtobs.codegen.graph import substitute, symbols_in
from rtobs.estimators.kalman.backlog import Backlog
from rtobs.estimators.kalman.equations import Split
from rtobs.estimators.kalman.identities import with_rational_turns
from rtobs.estimators.kalman.sampling import NO_SCALES
from rtobs.estimators.kalman.short_cuts import Lagging
from rtobs.estimators.kalman.stages import Stages
from rtobs.estimators.kalman.window import Stage, Window
from rtobs.frame.arrivals import arrivals
from rtobs.frame.estimate_store import EstimateStore
from rtobs.frame.frame import Steps
from rtobs.model.space import Space
from rtobs.model.stiffness import varying_change

RUNNER_STEPS = 2
_COASTING = "A state that the filter had, then its change since."


class _Coasting:
    """A state without a covariance. It is short-lived, so its changes need never be settled."""

    def __init__(self, space: Space, values: Array) -> None:
        self.space, self.values = space, values.part(0, 2 * space.size)
        self.start, self.moved = values.part(0, space.size), values.part(space.size, space.size)

    def reset(self, start: Exprs) -> None:
        self.start.write(start)
        self.moved.write(0.0)

    def read(self) -> Exprs:
        return as_exprs(self.start.read() + self.moved.read())

    def add(self, correction: Exprs, rough: bool) -> None:
        change, x = as_exprs(self.space.spread(correction)), self.read()
        for stored, _ in self.space.rotations:
            change[stored] = (self.space.retract(x, correction, rough) - x)[stored]
        self.moved.write(self.moved.read() + change)


class LaggingEkfSteps(Steps):
    def __init__(self, stages: Stages, lagging: Lagging) -> None:
        lagging.check(stages.model)
        self.stages, self.program, self.model = stages, stages.program, stages.model
        program, model, self.lagging = self.program, self.model, lagging
        self.lag, self.space, n = max(model.sensor_delay), model.state_space, stages.structure.size
        self.lagged = EstimateStore(program, self.space, "lagged", stages.is_rational)
        self.estimate, self.runner = (
            _Coasting(self.space, program.state(name, 2 * self.space.size, doc=_COASTING))
            for name in ("estimate", "runner")
        )
        doc = "The covariance at the oldest stage"
        self.belief = stages.gaussian.state(stages.structure, self.lagged.carry, "covariance", doc)
        self.missed = program.state("missed", n, doc="Corrections since the runner set out.")
        self.missed.named(model.errors)
        for coasting in (self.estimate, self.runner):
            coasting.values.named(
                f"{part}_{x}" for part in ("start", "moved") for x in model.states
            )
        self.cursor = program.state("runner_stage", kind=INT, doc="The runner's slot.")
        self.behind = program.state("runner_behind", kind=INT, doc="Its steps from the present.")
        self.idle = program.state("idle", kind=INT, doc="The predicts since the last correct.")
        sensors = range(len(model.measures))
        self.backlog = Backlog(stages) if lagging.samples_per_step < len(sensors) else None
        # A sample with the longest delay arrives just when it is due, so it needs no ring.
        varying = model.formulas.delays
        self.early = [j for j in sensors if j in varying or model.sensor_delay[j] < self.lag]
        self.weighed = [j for j in self.early if not model.formulas.sensor_factors[j].is_constant]
        self.driving = self._named(stages.motion, stages.process)
        self.sensed = self._named(stages.sensing)
        kept = self.early, self.weighed, self.sensed, self.driving
        fields = dict(zip(("samples", "factors", "sensed", "driving"), map(len, kept), strict=True))
        self.window = Window(program, self.lag, fields)
        self._declare_functions()

    def init(self, x0: Exprs) -> None:
        self.stages.start(self.belief)
        self.stages.reset()
        for store in (self.estimate, self.lagged, self.runner):
            store.reset(x0)
        self.missed.write(0.0)
        for counter in (self.cursor, self.behind):
            counter.set(0)
        self.idle.set(1)
        if self.backlog:
            self.backlog.reset()
        self._open(self.window.reset())

    def place(self, state: int, value: Expr) -> None:
        change = value - self.estimate.read()[state]
        for point in (self.lagged.rounded, self.runner.start):
            point[state] = point[state] + change
        self.estimate.start[state], self.estimate.moved[state] = value, 0.0

    def correct(self, u: Exprs, y: Array) -> Exprs:
        stages, program, window = self.stages, self.program, self.window
        point = self.estimate.read()
        program.note("Keep this step's samples until the filter, which runs behind, reaches them.")
        self._newest()["sensed"].write(u[self.sensed])
        samples, factors = arrivals(stages.frame, u, y, point)
        due = program.local("due", 2, len(factors), initial=math.nan)
        for j, value in stages.prompt_samples(samples):
            for _ in stages.arriving(j, value, point, stages.sensed(u)):
                self._keep(self._newest(), j, value, factors[j])
        for j in np.flatnonzero(self.model.sensor_delay).tolist():
            stages.frame.innovation[j] = 0.0
            for slot in stages.taken_at(window, j, u, samples[j]):
                for _ in stages.heard(j, samples[j], stages.frame.is_usable(samples[j])):
                    if j in self.early:
                        self._keep(window.at(slot), j, samples[j], factors[j])
                    else:
                        due[0, j], due[1, j] = samples[j], factors[j]
        program.note("Use the samples that have fallen due.")
        program.call(self._use, due.part(0, due.size))
        self.idle.set(0)
        return self.estimate.read()

    def predict(self, u: Exprs) -> Iterable[Expr]:
        program, window = self.program, self.window
        self.stages.check_step(self.estimate.read(), u)
        program.note("Samples fall due even if correct was skipped.")
        with program.when(self.idle.get() > 0):
            count = 2 * len(self.model.measures)
            program.call(self._use, program.local("due", count, initial=math.nan))
        self.idle.set(ops.minimum(self.idle.get() + 1, window.size))
        program.note("Keep the inputs, and move the filter on once it is the whole lag behind.")
        self._newest()["driving"].write(u[self.driving])
        with program.when(window.is_full()):
            at, belief = self._oldest_step(), self.belief.draft()
            change = self.stages.predict(belief, *at, NO_SCALES)
            self.belief.assign(belief, shift=False)
            self.lagged.settle(change, [*self.stages.motion.turned(*at)])
            window.oldest.set(window.after(window.oldest.get()))
        program.note("Carry on the corrections that the runner has not seen.")
        self.missed.write(np.array(self.lagging.over_step) @ self.missed.read())
        self._carry_on()
        self._open(self._newest())
        both = *self.estimate.moved.read(), *self.lagged.rounded.read()
        return self.stages.watched(as_exprs(both), self.belief)

    def _carry_on(self) -> None:
        """Bring the estimate to the next stage, and make that the newest."""
        program, window, behind, cursor = self.program, self.window, self.behind, self.cursor
        program.note("The runner goes from the filter to the present, a few steps at a time.")
        behind.set(behind.get() + 1)
        with program.loop(RUNNER_STEPS), program.when(behind.get() > 0):
            program.call(self._coast, window.at(cursor.get())["driving"], self.runner.values)
            cursor.set(window.after(cursor.get()))
            behind.set(behind.get() - 1)
        last = self._newest()["driving"]
        window.newest.set(window.after(window.newest.get()))
        with program.when(behind.get() > 0):
            program.call(self._coast, last, self.estimate.values)
        with program.otherwise():
            program.note("It has arrived, so it becomes the estimate and sets out again.")
            self.runner.add(self.missed.read(), self.stages.is_rational)
            self.missed.write(0.0)
            self.estimate.values.write(self.runner.values.read())
            self._set_out()
            cursor.set(window.oldest.get())
            behind.set(window.span())

    def _set_out(self) -> None:
        """Start the runner from the filter, which seldom carries a turn after its own step."""
        start, carry = self.lagged.rounded.read(), self.lagged.carry.read()
        self.runner.reset(start)
        self.runner.moved.write(as_exprs(self.space.spread(carry)))
        for stored, error in self.space.rotations:
            with self.program.when(ops.dot(carry[error], carry[error]) > 0):
                turned = self.space.retract(start, carry, self.stages.is_rational) - start
                self.runner.moved.part(stored.start, 4).write(turned[stored])

    def _declare_functions(self) -> None:
        stages, program, model = self.stages, self.program, self.model
        dynamics = model.dynamics.defined

        def coast(inputs: Array, values: Array) -> None:
            state, u = _Coasting(self.space, values), self._inputs(self.driving, inputs.read())
            present = model.bind(state.read(), u, stages.levels().parameters)
            if stages.is_rational:
                step = with_rational_turns(dynamics.substep + dynamics.jumps, dynamics)
                change = substitute(step, present)
            elif model.spec.varying_substeps:
                change = varying_change(program, dynamics, present, dynamics.substeps)
            else:
                change = dynamics.change(program, present)
            state.moved.write(state.moved.read() + change)

        sizes = {"inputs": len(self.driving)}, {"values": len(self.runner.values)}
        self._coast = program.function(
            "coast",
            coast,
            *sizes,
            doc="Move a state on by one step, with no covariance.",
            public=False,
            returns_status=False,
        )
        due = {"due": 2 * len(self.model.measures)}
        self._use = program.function(
            "use_due", self._use_due, due, doc="Correct the filter that runs behind.", public=False
        )
        stages.declare_std(self._present_variances)

    def _use_due(self, given: Array) -> None:
        """`given` has the samples that no ring holds, then the factors on their noise."""
        stages, program, window = self.stages, self.program, self.window
        model, stage = self.model, window.at(window.oldest.get())
        due, before = given.part(0, 2, len(model.measures)), self.lagged.carry.read()
        point, belief = self.lagged.rounded.read(), self.belief.draft()
        sensed = stages.sensed(self._inputs(self.sensed, stage["sensed"].read()))
        # The constant transition is for the whole lag, or for none of it.
        is_ripe = window.is_full() | ops.equal(window.span(), 0)
        crowd = program.local("crowd", kind=INT, initial=0)
        for j, factor in enumerate(model.formulas.sensor_factors):
            value = due[0, j]
            if j in self.early:
                cell = stage["samples"].at(self.early.index(j))
                value = ops.select(is_ripe, cell.get(), math.nan)
                cell.set(ops.select(is_ripe, math.nan, cell.get()))
            with stages.stored(j, value, point, sensed) as sample:
                if model.sensor_delay[j]:
                    stages.frame.innovation[j] = sample.residual
                if not factor.is_constant:
                    is_kept = j in self.weighed
                    factor = stage["factors"][self.weighed.index(j)] if is_kept else due[1, j]
                if self.backlog:
                    self.backlog.add(replace(sample, factor=factor), belief)
                    crowd.set(crowd.get() + 1)
                else:
                    stages.use_new(belief, replace(sample, factor=factor))
        if self.backlog:
            with program.when(self.backlog.length.get() > 0):
                self.backlog.serve(belief, self.lagging.samples_per_step, crowd.get())
        self.belief.assign(belief)
        program.note("Carry the correction over the lag, to the present estimate.")
        correction = self.lagged.carry.read() - before
        change = program.local("change", len(correction), initial=correction)
        with program.when(window.is_full()):
            change.write(np.array(self.lagging.over_lag) @ correction)
        self.estimate.add(change.read(), stages.is_rational)
        self.missed.write(self.missed.read() + change.read())

    def _present_variances(self) -> Exprs:
        """Worked out only when asked for, on the model as it is at the filter's step.

        Each state is traced back to that step, which takes no copy of the covariance.
        """
        stages, program, window, n = self.stages, self.program, self.window, len(self.missed)
        steps, variances = window.span() - self.idle.get(), program.local("variances", n)
        with program.when(steps > 0):
            at = self._oldest_step()
            matrices, noise = stages.jacobian(*at), stages.noise(NO_SCALES, at)
            with program.loop(n) as i:
                unit = [ops.select(ops.equal(i, k), 1.0, 0.0) for k in range(n)]
                row, total = program.local("row", n, initial=unit), variances.at(i)
                total.set(0.0)
                with program.loop(self.lag) as k, program.when(k < steps):
                    loadings = row.read() @ noise.columns
                    total.set(total.get() + ops.dot(loadings * loadings, noise.variances))
                    row.write(reduce(np.matmul, matrices[::-1], row.read()))
                total.set(total.get() + self.belief.variance(row.read()))
        with program.otherwise():
            variances.write(self.belief.variances())
        return variances.read()

    def _oldest_step(self) -> tuple[Exprs, Exprs]:
        """The filter's state, and what drives it."""
        kept = self.window.at(self.window.oldest.get())["driving"].read()
        return self.lagged.read(), self.stages.driven(self._inputs(self.driving, kept))

    def _keep(self, stage: Stage, j: int, value: Expr, factor: Expr) -> None:
        stage["samples"][self.early.index(j)] = value
        if j in self.weighed:
            stage["factors"][self.weighed.index(j)] = factor

    def _newest(self) -> Stage:
        return self.window.at(self.window.newest.get())

    def _open(self, stage: Stage) -> None:
        stage["samples"].write(math.nan)
        stage["sensed"].write(0.0)

    def _named(self, *parts: Split) -> list[int]:
        """The inputs and memories that they read. A ring of those is smaller than of `terms`."""
        named = symbols_in([term for part in parts for term in part.terms])
        return [i for i, node in enumerate((*self.model.u, *self.model.memories)) if node in named]

    def _inputs(self, places: list[int], kept: Exprs) -> Exprs:
        u = as_exprs([0.0] * (len(self.model.u) + len(self.model.memories)))
        u[places] = kept
        return u

"""The certified observer as it runs: periodic gains, a sample at a time, and a debt for misses."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import INT, REAL, Expr, Exprs, as_expr, as_exprs, constant
from rtobs.codegen.graph import substitute
from rtobs.codegen.program import Program
from rtobs.codegen.ring import Ring
from rtobs.estimators.supervisor.plant import SupervisedPlant
from rtobs.estimators.supervisor.stored import SupervisorNumbers
from rtobs.frame.frame import Frame, tick
from rtobs.frame.schedule import Debt
from rtobs.frame.status import Status
from rtobs.model.model import Model


class RecentSteps(Ring):
    """The last few steps' inputs and samples, for an observer that runs behind."""

    def __init__(self, program: Program, model: Model, lag: int) -> None:
        super().__init__(program, lag + 1, "watch_newest", "This step's row of the recent ones.")
        self.lag = lag
        inputs, sensed = len(model.inputs), len(model.inputs) if model.sensed_inputs else 0
        self.driving = program.state("watch_u", lag + 1, inputs, doc="Recent inputs.")
        self.sensed = program.state(
            "watch_sensed_u", lag + 1, sensed, doc="Those given to correct."
        )
        self.samples = program.state("watch_y", lag + 1, len(model.sensors), doc="Recent samples.")
        self.behind = program.state("watch_behind", kind=INT, doc="Steps that the observer lags.")

    def reset(self) -> None:
        self.newest.set(0)
        self.behind.set(0)
        with self.program.loop(self.size) as row:
            for ring in (self.driving, self.sensed, self.samples):
                ring.at(row).write(0.0)

    def row(self, ring: Array, age: Expr | int) -> Array:
        """What was stored `age` steps ago."""
        return ring.at(self.slot(age))

    def is_full(self) -> Expr:
        return self.behind.get() >= self.lag

    def advance(self) -> None:
        self.behind.set(ops.minimum(self.behind.get() + 1, self.lag))
        super().advance()


class PeriodicObserver:
    """It never reads the inner estimator, so nothing that one does can disturb it."""

    def __init__(self, frame: Frame, plant: SupervisedPlant, numbers: SupervisorNumbers) -> None:
        self.frame, self.plant, self.numbers, self.model = frame, plant, numbers, plant.model
        self.program = program = frame.program
        self.z = program.state("watch_x", plant.size, doc="The certified observer.", labels="x")
        self.level = program.state("watch_level", doc="Its recent innovations, in usual sizes.")
        limit, doc = numbers.misses.limit, "Steps owed for missed samples."
        recovery = max(*numbers.misses.costs, *self.model.sensor_every) + 1
        self.debt = Debt(program, "watch_debt", doc, limit, limit + recovery)
        doc = "Steps until a large innovation is reported."
        self.settling = program.state("watch_settling", kind=INT, doc=doc)
        self.calls = program.state("watch_calls", kind=INT, doc="1 between correct and predict.")
        self.phase = None
        if plant.period > 1:
            self.phase = program.state("watch_phase", kind=INT, doc="The step of the cycle.")
        self.history = RecentSteps(program, self.model, plant.lag) if plant.lag else None

    def init(self, x0: Exprs) -> None:
        self.program.note("Start the certified observer.")
        self._restart(x0)
        for counter in (self.debt.owed, self.calls, self.phase):
            if counter is not None:
                counter.set(0)
        if self.history:
            self.history.reset()

    def place(self, state: int, value: Expr) -> None:
        z = self.z.read()
        z[state] = value
        self._restart(z)

    def correct(self, u: Exprs, y: Array) -> Exprs:
        """Return the estimate of the present state."""
        self._count_call(1)
        if not (history := self.history):
            for j in range(len(y)):
                self._use(j, y[j], u)
            return self.z.read()
        self.program.note("The certified observer runs behind by the longest delay.")
        history.row(history.samples, 0).write(y.read())
        history.row(history.sensed, 0).write(u[: history.sensed.shape[1]])
        with self.program.when(history.is_full()):
            then = (
                history.row(history.sensed, history.lag).read() if self.model.sensed_inputs else u
            )
            for j, age in enumerate(self.model.sensor_delay):
                self._use(j, history.row(history.samples, history.lag - age)[j], then)
        present = self._caught_up(history)
        for j, age in enumerate(self.model.sensor_delay):
            if not age:
                # Or a sudden change would be held back until the observer got to it.
                with self._when_due(j, history.lag), self.program.when(self.frame.is_usable(y[j])):
                    self._hear(j, self._innovation(j, y[j], present, u))
        return present

    def predict(self, u: Exprs) -> None:
        self._count_call(0)
        self.program.note("Move the certified observer on.")
        self.level.set(self.level.get() * self.numbers.tube.memory)
        if history := self.history:
            history.row(history.driving, 0).write(u)
            with self.program.when(history.is_full()):
                self._advance(history.row(history.driving, history.lag).read())
            history.advance()
        else:
            self._advance(u)
        if self.phase is not None:
            tick(self.phase, self.plant.period)

    def slack(self) -> Expr:
        """The radius that the estimate is held to, over `reach`."""
        debt = ops.cast(self.debt.owed.get(), REAL)
        return self.level.get() * (1 + self.numbers.misses.widening * debt)

    def _restart(self, x0: Exprs) -> None:
        self.z.write(self.plant.space.canonical(x0))
        self.level.set(self.numbers.tube.first_level)
        self.settling.set(self.numbers.alarm.settling)

    def _count_call(self, parity: int) -> None:
        """A skipped or repeated `correct` is not what was certified."""
        self.program.note("The certificate needs correct and predict to alternate.")
        with self.program.when(ops.equal(self.calls.get(), parity)):
            self.debt.exceed()
        self.calls.set(parity)

    def _use(self, j: int, sample: Expr, u: Exprs) -> None:
        program, numbers = self.program, self.numbers
        program.note(f"Correct the certified observer with {self.model.sensors[j]}, if it is due.")
        with self._when_due(j, 0) as gain:
            with program.when(self.frame.is_usable(sample)):
                z = self.z.read()
                innovation = self._innovation(j, sample, z, u)
                self.z.write(z + gain.read() * innovation)
                self._hear(j, innovation)
                with program.when(abs(innovation) > numbers.alarm.innovations[j]):
                    settled = ops.equal(self.settling.get(), 0)
                    program.flag(ops.select(settled, int(Status.LARGE_INNOVATION), 0))
            with program.otherwise():
                program.note("The sample is missing, which adds to the debt.")
                self.debt.owed.set(self.debt.plus(numbers.misses.costs[j]))
                self.settling.set(numbers.alarm.settling)

    @contextmanager
    def _when_due(self, j: int, ahead: int) -> Iterator[Array]:
        """Yield the sensor's gain, if it is due `ahead` steps after the observer's own time."""
        plant, program = self.plant, self.program
        due = [
            (stage.phase, stored.gain)
            for stage, stored in zip(plant.stages, self.numbers.stages, strict=True)
            if stage.sensor == j
        ]
        rows = np.full(plant.period, -1)
        rows[[phase for phase, _ in due]] = range(len(due))
        gains = program.constants(
            "watch_gain",
            np.array([gain for _, gain in due]),
            doc="The certified observer's gains for one sensor.",
        )
        if self.phase is None:
            yield gains.at(0)
            return
        doc = "For each step of the cycle, a sensor's row of gains, or -1 if it is not due."
        row = program.constants("watch_row", np.roll(rows, plant.lag - ahead), INT, doc)[
            self.phase.get()
        ]
        with program.when(row >= 0):
            yield gains.at(row if len(due) > 1 else constant(0, INT))

    def _innovation(self, j: int, sample: Expr, z: Exprs, u: Exprs) -> Expr:
        def measure(x: Exprs) -> Exprs:
            return substitute(self.plant.equations(j), self.model.bind(x, u))

        self.program.names.stand_for(z, self.model.x)
        (expected,) = self.plant.continued(j, self.numbers.sensors[j].slopes.centre, z, measure)
        innovation = as_expr(self.model.sensor_space.nearest(j, sample - expected))
        return self.program.named(f"watch_innovation_{self.model.sensors[j]}", innovation)

    def _hear(self, j: int, innovation: Expr) -> None:
        tube = self.numbers.tube
        size = abs(innovation) / tube.innovation_scale[j]
        with self.program.when(size > self.level.get()):
            most = as_expr(self.frame.absurd)
            if cap := tube.cap:
                ordinary = abs(innovation) < cap.innovations[j]
                most = ops.select(ordinary, ops.maximum(self.level.get(), cap.level), most)
            self.level.set(ops.minimum(size, most))

    def _next(self, z: Exprs, u: Exprs) -> Exprs:
        def change(x: Exprs) -> Exprs:
            return self.model.dynamics.change(self.program, self.model.bind(x, u))

        return self.plant.space.canonical(
            z + self.plant.continued(None, self.numbers.step.slopes.centre, z, change)
        )

    def _advance(self, u: Exprs) -> None:
        self.z.write(self._next(self.z.read(), u))
        self.debt.owed.set(self.debt.repaid())
        self.settling.set(ops.maximum(self.settling.get() - 1, 0))
        with self.program.when(~self.frame.is_usable(ops.total(map(abs, self.z.read())))):
            self.program.flag(int(Status.RESET))
            self.program.note("It has overflowed, so it starts again.")
            self._restart(as_exprs(self.model.initial))
            self.debt.exceed()

    def _caught_up(self, history: RecentSteps) -> Exprs:
        self.program.note("Bring a copy of the certified observer up to the present.")
        present = self.program.local("present", self.plant.size, initial=self.z.read())
        present.named(self.model.states)
        with (
            self.program.loop(history.lag, reverse=True) as older,
            self.program.when(older < history.behind.get()),
        ):
            present.write(
                self._next(present.read(), history.row(history.driving, older + 1).read())
            )
        return present.read()

"""The window and its arrival cost, on either side of a call to acados."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from rtobs.acados.stage import StageProblem
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import INT, Expr, Exprs, as_exprs
from rtobs.codegen.graph import substitute
from rtobs.estimators.kalman.gaussian import Factors, Gaussian
from rtobs.estimators.kalman.sampling import NEVER
from rtobs.estimators.kalman.stages import Stages
from rtobs.estimators.kalman.window import Stage, Window
from rtobs.frame.frame import Steps
from rtobs.frame.status import Status

# In standard deviations: a bound this near is active, and one overshot by more has given way.
_TOUCHING = 1e-3


class AcadosSteps(Steps):
    """`prepare` writes `problem`, the caller solves it into `solution`, and `correct` reads that.

    A filter also runs over the window, for the standard deviations and the limits of Huber's loss.
    """

    def __init__(self, stages: Stages, horizon: int, discount: float | None) -> None:
        self.stages, self.model, self.discount = stages, stages.model, discount
        self.program = program = stages.program
        self.stage = stage = StageProblem(self.model, stages.is_huber)
        n, inputs, self.last = len(self.model.states), len(self.model.inputs), horizon + 1
        own = {"point": n, "target": n, "u": inputs, "sensed_u": inputs, "output": n}
        own |= dict.fromkeys(("parameters", "sensed_parameters"), len(self.model.p))
        self.window = Window(program, horizon, own | stages.fields)
        shift = program.state("prior", n, doc="Its mean less the oldest point.", labels="x")
        self.prior = Gaussian.state(stages.structure, shift, "prior_covariance", "The prior's")
        self.latest = stages.publish_std(shift)
        self.problem = program.state("problem", horizon + 2, len(stage.p), doc="For acados.")
        self.solution = program.state("solution", horizon + 2, n + len(stage.u), doc="From it.")
        self.failed = program.state("failed", kind=INT, doc="Whether acados gave no solution.")
        doc = f"The smoothed states of the last {horizon + 1} steps, oldest first, or NaN."
        outputs = {"states": (horizon + 1) * n}
        program.function("window", self._write_window, None, outputs, doc=doc, returns_status=False)

    def init(self, x0: Exprs) -> None:
        self._open(self.window.reset(), x0)
        self.stages.reset()
        self.prior.shift.write(0.0)
        for belief in (self.prior, self.latest):
            self.stages.start(belief)
        for table in (self.problem, self.solution):
            with self.program.loop(table.size) as k:
                table.part(0, table.size)[k] = 0.0
        self.failed.set(0)

    def prepare(self, u: Exprs, y: Array) -> None:
        stages, window, newest = self.stages, self.window, self._newest()
        newest["sensed"].write(stages.sensed(u))
        newest["sensed_u"].write(u)
        newest["sensed_parameters"].write(self.model.p)
        stages.store_late(window, u, y)
        belief = Gaussian.local(stages.structure, self.prior)
        with window.forwards(window.oldest.get()) as (here, following):
            self._advance(belief, window.at(here), window.at(following))
        stages.use_prompt(belief, newest["point"].read(), u, y, newest["scales"].read(), newest)
        self.latest.assign(belief, shift=False)
        self._pose(belief.variances())

    def place(self, state: int, value: Expr) -> None:
        self.window.shift(state, value - self._newest()["point"][state])

    def correct(self, u: Exprs, y: Array) -> Exprs:
        program, window, n = self.program, self.window, len(self.model.states)
        total = program.local("total", initial=0.0)
        with program.loop(self.solution.size) as k:
            total.set(total.get() + abs(self.solution.part(0, self.solution.size)[k]))
        # Some versions report success with a solution that is NaN.
        with program.when(
            ops.equal(self.failed.get(), 0) & self.stages.frame.is_usable(total.get())
        ):
            before = window.at(window.oldest.get())["point"].read()
            for row, stage in self._newest_first():
                scale = self.stage.fields(self.problem.at(row))["scale"].read()
                stage["point"].write(
                    stage["point"].read() + scale * self.solution.at(row).read()[:n]
                )
            moved = window.at(window.oldest.get())["point"].read() - before
            self.prior.shift.write(self.prior.shift.read() - moved)
            program.flag(ops.select(self._is_contradicted(), int(Status.INFEASIBLE), 0))
        with program.otherwise():
            program.flag(int(Status.INFEASIBLE))
        newest = self._newest()
        newest["output"].write(newest["point"].read())
        return self._clipped(newest["point"].read())

    def predict(self, u: Exprs) -> Iterable[Expr]:
        stages, window, newest = self.stages, self.window, self._newest()
        stages.check_step(newest["point"].read(), u)
        newest["driven"].write(stages.driven(u))
        newest["u"].write(u)
        newest["parameters"].write(self.model.p)
        point = newest["point"].read()
        predicted = point + self.model.dynamics.defined.change(
            self.program, self.model.bind(point, u)
        )
        with self.program.when(window.is_full()):
            offset = window.oldest.get()
            oldest, following = window.at(offset), window.at(window.after(offset))
            if self.discount:
                stages.start(self.prior)
                self.prior.shift.write(following["output"].read() - following["point"].read())
            else:
                self._advance(self.prior, oldest, following)
            window.oldest.set(window.after(offset))
        window.advance()
        self._open(self._newest(), self.model.state_space.canonical(predicted))
        return stages.watched(predicted, self.latest)

    def _newest(self) -> Stage:
        return self.window.at(self.window.newest.get())

    def _newest_first(self) -> Iterator[tuple[Expr, Stage]]:
        """Record the caller's loop body for each stage, with its row of the problem."""
        window = self.window
        offset = self.program.local("offset", kind=INT, initial=window.newest.get())
        more = self.program.local("more", kind=INT, initial=1)
        with self.program.loop(self.last) as age, self.program.when(more.get() > 0):
            here = offset.get()
            yield self.last - age, window.at(here)
            more.set(ops.select(ops.equal(here, window.oldest.get()), 0, 1))
            offset.set(window.before(here))

    def _open(self, stage: Stage, point: Exprs) -> None:
        stage["point"].write(point)
        stage["output"].write(point)
        stage["samples"].write(math.nan)
        stage["scales"].write(self.stages.scales(point))

    def _advance(self, belief: Gaussian, here: Stage, following: Stage) -> None:
        stages, point = self.stages, here["point"].read()
        stages.reuse(belief, here, point, smoothed=True)
        if self.discount:
            belief.diagonal.write(belief.diagonal.read() / self.discount)
        noise = stages.noise(here["scales"].read())
        change = stages.move(belief, point, here["driven"].read(), noise)
        defect = self.model.state_space.difference(point - following["point"].read(), -change)
        belief.shift.write(belief.shift.read() + defect)
        here["target"].write(point + change - defect)

    def _pose(self, variances: Exprs) -> None:
        """Rows before the start all say the same as the one just before the oldest stage."""
        program, stages, point = self.program, self.stages, self._newest()["point"].read()
        # The floor is for a state that is known exactly.
        floors = (1e-12 * self.model.state_space.scale).tolist()
        rows = zip(variances, point, floors, strict=True)
        scale = [ops.sqrt(v) + 1e-8 * abs(x) + floor for v, x, floor in rows]
        first = program.local("first", kind=INT, initial=self.last)
        fade = program.local("fade", initial=1.0)
        for row, stage in self._newest_first():
            fields, is_linked = self._cleared(row, scale), row < self.last
            with program.when(is_linked):
                fields["linked"].write(1.0)
                fields["spread"].write(_root(stages.noise(stage["scales"].read())) / fade.get())
                for key in ("target", "u", "parameters"):
                    fields[key].write(stage[key].read())
                fade.set(fade.get() * math.sqrt(self.discount or 1.0))
            fields["real"].write(1.0)
            for key in ("point", "sensed_u", "sensed_parameters"):
                fields[key].write(stage[key].read())
            self._pose_samples(fields, stage, fade.get())
            first.set(row)
        with program.loop(self.last) as row, program.when(row < first.get()):
            fields = self._cleared(row, scale)
            fields["point"].write(point)
            fields["target"].write(self.prior.shift.read())
            fields["spread"].write(_root(self.prior.factors()) / fade.get())

    def _cleared(self, row: Expr, scale: list[Expr]) -> dict[str, Array]:
        self.problem.at(row).write(0.0)
        fields = self.stage.fields(self.problem.at(row))
        fields["scale"].write(scale)
        for key in ("parameters", "sensed_parameters"):  # Zero may be outside their ranges.
            fields[key].write(self.model.p)
        return fields

    def _pose_samples(self, fields: dict[str, Array], stage: Stage, fade: Expr) -> None:
        stages, point, sensed = self.stages, stage["point"].read(), stage["sensed"].read()
        for j, std in enumerate(self.model.noise.sensor_std.tolist()):
            with stages.stored(j, stage["samples"][j], point, sensed) as sample:
                # An angle's sample goes to the turn that is nearest the point.
                fields["sample"][j] = (
                    stages.sensing.linearised(j, point, sensed)[0] + sample.residual
                )
                scaled = std * ops.sqrt(stage["scales"][j]) if stages.scale_count else std
                fields["weight"][j] = fade / scaled
                if stages.is_huber[j]:
                    fields["give"][j] = 1 / (fade * fade * stage["limits"][j])

    def _is_contradicted(self) -> Expr:
        """Whether a bound gave way, or keeps the estimate from a sample by more than its noise."""
        stage, broken, active = self.stage, NEVER, NEVER
        margins = [
            *self._solved(as_exprs(stage.state_margins()), self.last),
            *self._solved(as_exprs(stage.noise_margins()), self.last - 1),
        ]
        for margin in margins:
            broken, active = broken | (margin < -_TOUCHING), active | (margin < _TOUCHING)
        weights = stage.fields(self.problem.at(self.last))["weight"].read()
        limits = self.model.noise.sensor_bound / self.model.noise.sensor_std
        for error, limit in zip(
            self._solved(stage.errors(), self.last) * weights, limits, strict=True
        ):
            broken |= active & (abs(error) > float(limit))
        return broken

    def _solved(self, expressions: Exprs, row: int) -> Exprs:
        names = (*self.stage.p, *self.stage.x, *self.stage.u)
        values = (*self.problem.at(row).read(), *self.solution.at(row).read())
        return substitute(expressions, dict(zip(names, values, strict=True)))

    def _clipped(self, x: Exprs) -> Exprs:
        for i, state in enumerate(self.model.spec.states.values()):
            for limit, hold in zip(state.bounds or (), (ops.maximum, ops.minimum), strict=False):
                x[i] = hold(limit, x[i]) if math.isfinite(limit) else x[i]
        return x

    def _write_window(self, output: Array) -> None:
        with self.program.loop(output.size) as k:
            output[k] = math.nan
        states = output.part(0, self.last, len(self.model.states))
        for row, stage in self._newest_first():
            states.at(row - 1).write(
                self.model.state_space.canonical(self._clipped(stage["point"].read()))
            )


def _root(factors: Factors) -> Exprs:
    """G, flat, such that G G' is the covariance."""
    roots = [ops.sqrt(ops.maximum(variance, 0.0)) for variance in factors.variances]
    return as_exprs(factors.columns * np.array(roots)).ravel()

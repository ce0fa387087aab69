"""The spec's scenarios: runs to look at, each held against the proven envelope."""

from dataclasses import dataclass

import numpy as np

from rtobs.base.errors import InputError, suggest
from rtobs.base.floats import Floats
from rtobs.codegen.expr import Expr, as_exprs
from rtobs.keep_close.certificate import Proven
from rtobs.keep_close.loop import TIME, ClosedLoop
from rtobs.keep_close.search import INTEGRATION_ERROR, energy_so_far, output_errors
from rtobs.keep_close.simulation import MOST_STEPS, LoopSimulator, Trajectory
from rtobs.keep_close.spec import Scenario
from rtobs.model.dynamics import sampled


@dataclass(frozen=True)
class ScenarioRun:
    """A scenario as it went."""

    name: str
    run: Trajectory
    errors: Floats
    envelope: Floats
    """At each time and for each output."""
    uncovered: str | None
    """Why the certificate says nothing of this run."""
    shown: dict[str, tuple[Floats, Floats]]
    """In the true loop and in the reference model."""
    goals: dict[str, bool]

    @property
    def inside(self) -> bool:
        noise = 1e-6 * self.envelope.max(axis=0)
        return bool((abs(self.errors) <= INTEGRATION_ERROR * self.envelope + noise).all())


class ScenarioRunner:
    """A scenario with its expressions checked, which is quick and so comes before the proof."""

    def __init__(self, loop: ClosedLoop, name: str, scenario: Scenario) -> None:
        self.loop, self.name, self.duration = loop, name, scenario.duration
        key = f"scenarios.{name}"
        tables = (
            ("references", scenario.references, loop.spec.references),
            ("initial", scenario.initial, loop.spec.states),
        )
        for table, given, known in tables:
            for unknown in given.keys() - known.keys():
                raise InputError(
                    f"{key}.{table}: unknown name {unknown!r}. {suggest(unknown, known)}"
                )
        self.references = as_exprs(
            [
                loop.expression(f"{key}.references.{n}", scenario.references.get(n, "0"), [TIME])
                for n in loop.spec.references
            ]
        )
        self.initial = np.array([scenario.initial.get(n, 0.0) for n in loop.spec.states])
        allowed = [*loop.linear, *loop.p, *loop.u, TIME]
        self.shown = {text: loop.expression(f"{key}.show", text, allowed) for text in scenario.show}
        self.goals = {
            n: loop.expression(f"{key}.goals.{n}", text, allowed)
            for n, text in scenario.goals.items()
        }

    def run(self, simulator: LoopSimulator, deltas: Floats) -> Trajectory:
        # A run that nobody asked for is cut short, not refused.
        longest = np.inf if self.loop.spec.scenarios else MOST_STEPS / 10 * simulator.step
        t = simulator.times(min(self.duration, longest))
        r, p = (sampled(signals, {TIME: t}) for signals in (self.references, self.loop.schedules))
        if not np.isfinite(np.c_[r, p]).all():
            raise InputError(
                f"scenarios.{self.name}: a reference or a schedule is not always finite."
            )
        return simulator.run(t, r, p, self.initial, deltas)

    def assess(self, simulator: LoopSimulator, deltas: Floats, proven: Proven) -> ScenarioRun:
        loop, run = self.loop, self.run(simulator, deltas)
        envelope = np.tile(list(proven.envelope.values()), (len(run.t), 1))
        if not self.initial.any():
            gains, floors = np.transpose([(b.value, b.floor) for b in proven.sigma.values()])
            so_far = np.outer(energy_so_far(run), gains**2) + np.outer(run.t, floors**2)
            envelope = np.minimum(envelope, np.sqrt(so_far))

        def values(expressions: dict[str, Expr], x: Floats, u: Floats) -> Floats:
            columns = np.c_[run.t, run.r, run.p, x, u].T
            known = dict(zip((TIME, *loop.r, *loop.p, *loop.x, *loop.u), columns, strict=True))
            return sampled(loop.expanded(as_exprs(list(expressions.values()))), known)

        true, model = values(self.shown, run.x, run.u), values(self.shown, run.model, run.ideal)
        shown = {text: (true[:, k], model[:, k]) for k, text in enumerate(self.shown)}
        met = (values(self.goals, run.x, run.u)[-1] > 0).tolist()
        goals = dict(zip(self.goals, met, strict=True))
        errors = output_errors(simulator, run)
        return ScenarioRun(self.name, run, errors, envelope, self._uncovered(run), shown, goals)

    def _uncovered(self, run: Trajectory) -> str | None:
        loop = self.loop
        for node, column in zip((*loop.r, *loop.p), np.c_[run.r, run.p].T, strict=True):
            if column.min() < loop.box[node].low or column.max() > loop.box[node].high:
                return f"{node} leaves its range"
        for (name, state), value in zip(loop.spec.states.items(), self.initial, strict=True):
            low, high = state.initial or (0, 0)
            if not low <= value <= high:
                return f"{name} starts outside states.{name}.initial"
        return None


def scenario_runners(loop: ClosedLoop) -> list[ScenarioRunner]:
    """The spec's, or else one in which each reference swings through its range."""
    scenarios = loop.spec.scenarios
    if not scenarios:
        waves = {
            str(r): f"{min(map(abs, loop.box[r]))!r} * sin({loop.bandwidth / (k + 2)!r} * t)"
            for k, r in enumerate(loop.r)
        }
        scenarios = {"sine": Scenario(duration=40 / loop.bandwidth, references=waves)}
    return [ScenarioRunner(loop, name, scenario) for name, scenario in scenarios.items()]

"""An estimator's design as a `Subject`: what to feed it, and how accurate it was."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rtobs.base.errors import InputError, suggest
from rtobs.base.floats import Floats
from rtobs.base.records import located
from rtobs.designs.design import Design
from rtobs.designs.health import HealthSummary
from rtobs.designs.runtime import estimate
from rtobs.frame.formula_start import default_start
from rtobs.hil.calls import Calls
from rtobs.hil.run import BoardRun
from rtobs.hil.target import Target
from rtobs.logs.accuracy import rmse
from rtobs.logs.log import Log
from rtobs.logs.reading import read_logs
from rtobs.report.page import Bullets, Check, Outcome, Section
from rtobs.simulation.simulator import FIRST_TRAINING_RUN, Simulator
from rtobs.targets.subject import REPLAY, Findings, Signals, Subject

CLOSED_LOOP = "closed loop"


class EstimatorSubject(Subject):
    design: Design

    def __init__(self, design: Design) -> None:
        self.design, self.model = design, design.model
        self.name, self.title = self.model.name, design.estimator.title
        self.dt, self.budget = self.model.dt, design.spec.budget
        self.logs: list[Log] = []
        move = "advance" if design.spec.varying_dt else "predict"
        halves = (move, "correct") if self.model.inputs_act_before else ("correct", move)
        outputs = ("outputs",) * bool(self.model.outputs)
        self.sequences = halves, ("step", *outputs)
        self.origin = ""
        for name in self.budget.error:
            if name not in self.model.scored:
                with located(self.model.source):
                    hint = suggest(name, self.model.scored)
                    raise InputError(f"budget.error.{name}: is no state. {hint}")

    def setup(self) -> list[Calls]:
        return [Calls.once("init", default_start(self.model))]

    def changes(self) -> list[Calls]:
        """Corners of the parameters' ranges, a point within, then values that must be refused."""
        settable = self.model.settable
        if not settable.names:
            return []
        beyond, unknown = 2 * settable.high - settable.low, np.nan * settable.low
        values = [*settable.corners(8), settable.samples(4)[2], beyond, unknown]
        return [Calls.once("set_parameters", p, label="parameters") for p in values]

    def episodes(self, log: Any, rows: int, most_rows: int) -> list[Signals]:
        if log is not None:
            return self.keep(read_logs(self.model, log), "the log")
        simulator = Simulator(self.model)
        return self.simulated(simulator, rows, min(max(simulator.rows, rows), most_rows))

    def simulated(self, simulator: Simulator, rows: int, length: int) -> list[Signals]:
        """Runs of up to `length` steps, with at least `rows` in all."""
        logs = enough_runs(rows, lambda number: simulator.run(number, length))
        if self.model.spec.simulation:
            return self.keep(logs, "a simulated run that training did not use")
        outliers = " and some outliers" * bool(self.model.sensors)
        return self.keep(logs, f"an invented run with random inputs{outliers}")

    def close_loop(self, target: Target, rows: int) -> list[Signals]:
        if self.model.inputs_act_before:
            raise InputError('--mode closed-loop needs inputs_act = "after". Use --mode replay.')
        simulator = Simulator(self.model)

        def on_target(name: str) -> Callable[..., Floats]:
            return lambda *given: np.ravel(target.call(name, *given, label=CLOSED_LOOP)).astype(
                float
            )

        correct, predict = on_target("correct"), on_target("predict")
        control = on_target("control") if "control" in self.sequences[0] else None

        def run(number: int) -> Log:
            self.begin(target)
            return simulator.close_loop(correct, predict, number, rows, control)

        origin = "closed by the target's own controller" if control else "closed around the target"
        return self.keep(enough_runs(rows, run), f"a loop {origin}")

    def findings(self, run: BoardRun) -> Findings:
        log, x = self._longest(run)
        notes = list(dict.fromkeys([*self.design.notes, *log.notes]))
        sections = [Section("Notes", [Bullets("From the design and the run", notes)])] * bool(notes)
        if len(log) < 2:
            return Findings(sections=sections)
        estimates = {self.title: x}
        for title, baseline in self.design.baselines.items():
            estimates[title] = estimate(self.design.changed(estimator=baseline), log).x
        ours, *others = (rmse(self.model, each, log.truth) for each in estimates.values())
        facts = {
            "rmse": ours,
            "baseline_rmse": dict(zip(self.design.baselines, others, strict=True)),
        }
        health = HealthSummary(self.model, len(log))
        health.add(log, estimate(self.design, log, details=True))
        return Findings(
            [self._accuracy(ours, others), *health.checks(), *self._error_budgets(ours)],
            [*self.plots(log, estimates), *sections],
            {"kind": self.design.estimator.kind, "accuracy": facts, "notes": notes},
        )

    def plots(self, log: Log, estimates: dict[str, Floats]) -> list[Section]:
        from rtobs.report.accuracy import accuracy_section

        return [accuracy_section(self.model, log, estimates, self.origin)]

    def keep(self, logs: list[Log], origin: str) -> list[Signals]:
        self.logs, self.origin = logs, origin
        signals = [{"u": log.u, "y": log.y} for log in logs]
        for log, each in zip(logs, signals, strict=True):
            if self.model.spec.varying_dt:
                each["seconds"] = log.timed(self.model)[:, -1:]
            if self.model.outputs:
                each["x"] = estimate(self.design, log).x
        return [*signals]

    def _longest(self, run: BoardRun) -> tuple[Log, Floats]:
        """The longest episode that the target finished or began, with its estimates."""
        replays = [trace for trace in run.traces if trace.label == REPLAY]
        pairs = zip(self.logs, replays, strict=False)
        log, trace = max(pairs, key=lambda pair: len(pair[1]))
        return log[: len(trace)], trace.outputs["correct"][0].astype(np.float64)

    def _accuracy(self, ours: dict[str, float], others: list[dict[str, float]]) -> Check:
        parts = []
        for name, error in list(ours.items())[:4]:
            best = min((scores[name] for scores in others), default=0.0)
            ratio = f" ({error / best:.2f})" if best else ""
            parts.append(f"{name} {self._with_unit(name, error)}{ratio}")
        listed = ", ".join(parts) + (", ..." if len(ours) > len(parts) else "")
        listed += f" on {self.origin}"
        listed += "; in brackets, as a share of the best baseline's" * bool(others)
        return Check(
            "Accuracy", Outcome.INFORMATION, f"RMSE {listed}" if ours else "no ground truth"
        )

    def _error_budgets(self, ours: dict[str, float]) -> list[Check]:
        checks = []
        for name, limit in self.budget.error.items():
            title, allowed = f"Error of {name}", self._with_unit(name, limit)
            if name not in ours:
                checks.append(
                    Check(title, Outcome.NOT_JUDGED, f"not judged: there is no truth for {name}")
                )
                continue
            passed, detail = ours[name] <= limit, f"RMSE {ours[name]:.3g} of {allowed} allowed"
            advice = ". Tune on logs, try another kind with `rtobs compare`, or raise budget.error."
            checks.append(Check(title, Outcome.of(passed), detail + advice * (not passed)))
        return checks

    def _with_unit(self, state: str, value: float) -> str:
        return f"{value:.3g} {self.model.error_unit(state)}".rstrip()


def enough_runs(rows: int, run: Callable[[int], Log]) -> list[Log]:
    """A plant that escapes ends its run early, so it may take several."""
    logs: list[Log] = []
    while sum(map(len, logs)) < rows and len(logs) < FIRST_TRAINING_RUN:
        logs.append(run(len(logs)))
    return logs

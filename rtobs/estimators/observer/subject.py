"""An observer on a target: with its controller, if it has one, and beside its rivals."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rtobs.codegen.precision import Floats
from rtobs.controllers.generated import kind_of
from rtobs.controllers.simulating import controlled_run
from rtobs.designs.design import Design
from rtobs.designs.runtime import estimate
from rtobs.estimators.estimator import own_keys
from rtobs.estimators.observer.rivals import rivals_of
from rtobs.hil.run import Run
from rtobs.hil.target import Target
from rtobs.logs.log import Log
from rtobs.simulation.simulator import Simulator
from rtobs.targets.estimator_subject import CLOSED_LOOP, EstimatorSubject, _at_least
from rtobs.targets.subject import Findings, Signals


class ObserverSubject(EstimatorSubject):
    sequences: Any

    def __init__(self, design: Design) -> None:
        super().__init__(design)
        self.design = design.changed(baselines=design.baselines | rivals_of(self.model))
        self.is_controlled = kind_of(self.model) is not None
        if self.is_controlled:
            self.sequences = (("correct", "control", "predict"), ("step",))

    def episodes(self, log: Any, rows: int, most_rows: int) -> list[Signals]:
        if log is not None or not self.is_controlled:
            return super().episodes(log, rows, most_rows)
        simulator = Simulator(self.model)
        length = min(max(simulator.rows, rows), most_rows)
        logs = _at_least(rows, partial(controlled_run, self.design, simulator, rows=length))
        return self._keep(logs, "a simulated closed loop that training did not use")

    def close_loop(self, target: Target, rows: int) -> list[Signals]:
        if not self.is_controlled:
            return super().close_loop(target, rows)
        simulator = Simulator(self.model)

        def on_target(name: str) -> Callable[..., Floats]:
            return lambda *inputs: np.ravel(target.call(name, *inputs, label=CLOSED_LOOP)).astype(
                float
            )

        def run(number: int) -> Log:
            for calls in self.setup():
                target.run(calls)
            correct, predict, control = map(on_target, ("correct", "predict", "control"))
            return simulator.close_loop(correct, predict, number, rows, control)

        return self._keep(_at_least(rows, run), "a loop closed by the target's own controller")

    def findings(self, run: Run) -> Findings:
        from rtobs.estimators.observer.trajectories import trajectories_section

        found, (log, x) = super().findings(run), self._longest(run)
        if len(log) < 2 or not (self.is_controlled or own_keys(self.model).get("beside")):
            return found
        estimates = {self.title: x}
        for title, baseline in self.design.baselines.items():
            estimates[title] = estimate(self.design.changed(estimator=baseline), log).x
        return replace(
            found, sections=[trajectories_section(self.model, log, estimates), *found.sections]
        )

    def _keep(self, logs: list[Log], origin: str) -> list[Signals]:
        episodes = super()._keep(logs, origin)
        if not self.is_controlled:
            return episodes
        pairs = zip(episodes, logs, strict=True)
        return [{**signals, "x": estimate(self.design, log).x} for signals, log in pairs]

"""An observer on a target: with its controller, if it has one, and beside its baselines."""

from functools import partial

from rtobs.base.floats import Floats
from rtobs.controllers.simulating import controlled_run
from rtobs.designs.design import Design
from rtobs.designs.runtime import estimate
from rtobs.estimators.estimator import own_keys
from rtobs.estimators.observer.baselines import given_baselines
from rtobs.logs.log import Log
from rtobs.report.page import Section
from rtobs.simulation.simulator import Simulator
from rtobs.targets.estimator_subject import EstimatorSubject, enough_runs
from rtobs.targets.subject import Signals


class ObserverSubject(EstimatorSubject):
    def __init__(self, design: Design) -> None:
        super().__init__(design)
        self.design = design.changed(baselines=design.baselines | given_baselines(self.model))
        self.is_controlled = design.spec.controller_kind is not None
        if self.is_controlled:
            self.sequences = (("correct", "control", "predict"), ("step",))

    def simulated(self, simulator: Simulator, rows: int, length: int) -> list[Signals]:
        if not self.is_controlled:
            return super().simulated(simulator, rows, length)
        logs = enough_runs(rows, partial(controlled_run, self.design, simulator, rows=length))
        return self.keep(logs, "a simulated closed loop that training did not use")

    def plots(self, log: Log, estimates: dict[str, Floats]) -> list[Section]:
        from rtobs.report.accuracy import trajectories_section

        wanted = self.is_controlled or own_keys(self.model).get("beside")
        first = [trajectories_section(self.model, log, estimates)] if wanted else []
        return [*first, *super().plots(log, estimates)]

    def keep(self, logs: list[Log], origin: str) -> list[Signals]:
        episodes = super().keep(logs, origin)
        if not self.is_controlled:
            return episodes
        pairs = zip(episodes, logs, strict=True)
        return [{**signals, "x": estimate(self.design, log).x} for signals, log in pairs]

"""How `rtobs hil` runs an identifier whose spec has a controller."""

from typing import Any

from rtobs.designs.runtime import Runtime
from rtobs.simulation.simulator import Simulator
from rtobs.targets.estimator_subject import EstimatorSubject
from rtobs.targets.subject import Signals


class ControlledSubject(EstimatorSubject):
    """Replays a run in which the controller acted on what was learned, not on the truth."""

    def episodes(self, log: Any, rows: int, most_rows: int) -> list[Signals]:
        if log is None and self.design.spec.controller:
            simulator, runtime = Simulator(self.model), Runtime(self.design)
            length = min(max(simulator.rows, rows), most_rows)
            run = simulator.close_loop(runtime.correct, runtime.predict, rows=length)
            if len(run) >= rows:
                return self.keep([run], "a simulated loop closed around the identifier")
        return super().episodes(log, rows, most_rows)

"""An identifier on a target."""

from rtobs.designs.runtime import Runtime
from rtobs.simulation.simulator import Simulator
from rtobs.targets.estimator_subject import EstimatorSubject
from rtobs.targets.subject import Signals


class IdentifierSubject(EstimatorSubject):
    """Replays a run in which the controller acted on what was learned, not on the truth."""

    def simulated(self, simulator: Simulator, rows: int, length: int) -> list[Signals]:
        if self.design.spec.controller:
            runtime = Runtime(self.design)
            run = simulator.close_loop(runtime.correct, runtime.predict, rows=length)
            if len(run) >= rows:
                return self.keep([run], "a simulated loop closed around the identifier")
        return super().simulated(simulator, rows, length)

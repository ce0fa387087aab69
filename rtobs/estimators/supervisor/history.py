"""The last few steps' inputs and samples, for an observer that runs behind."""

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import INT, Expr
from rtobs.codegen.program import Program
from rtobs.codegen.ring import Ring
from rtobs.model.model import Model


class RecentSteps(Ring):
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

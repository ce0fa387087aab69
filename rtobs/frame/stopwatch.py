"""Real time, for all that otherwise counts steps. With `varying_dt`, a step is a length of `dt`."""

from rtobs.codegen import ops
from rtobs.codegen.expr import INT, Expr
from rtobs.codegen.program import Program
from rtobs.frame.status import Status
from rtobs.model.model import Model
from rtobs.model.pace import FASTEST_PACE

_MOST_TICKS = 1e6
_EARLY = 0.01  # Steps by which rounding may fall short of a period.


class Stopwatch:
    def __init__(self, program: Program, model: Model, periods: list[int]) -> None:
        self.program, self.dt = program, model.dt
        self.pace = program.state("pace", doc="The length of the last step, over dt.")
        self._rest = program.state("untold", doc="Steps that have passed, and are in no `ticks`.")
        self.ticks = program.state("ticks", kind=INT, doc="Steps between the last two corrects.")
        doc = "Steps into the period of the sensors with a value."
        self._phases = {n: program.state(f"phase_{n}", doc=doc) for n in periods}

    def reset(self) -> None:
        self.pace.set(1.0)
        self._rest.set(0.0)
        self.ticks.set(0)
        for period, phase in self._phases.items():
            phase.set(float(period))

    def advance(self, seconds: Expr) -> None:
        """Too long a time is cut short, and one that is negative or no number counts as `dt`."""
        self.program.note("Take the step's length, as a multiple of dt.")
        given = seconds * (1 / self.dt)
        is_sound = (given >= 0) & (given <= FASTEST_PACE)
        self.program.flag(ops.select(is_sound, 0, int(Status.BAD_INPUT)))
        self.pace.set(pace := ops.select(given >= 0, ops.minimum(given, FASTEST_PACE), 1.0))
        self._rest.set(ops.minimum(self._rest.get() + pace, _MOST_TICKS))
        for period, phase in self._phases.items():
            over = ops.minimum(phase.get() - period, period / 2)
            phase.set(ops.select(self.is_due(period), over, phase.get()) + pace)

    def tell(self) -> None:
        """Begin a `correct`."""
        self.program.note("Count the whole steps of dt since the last correct.")
        self.ticks.set(self.program.as_index(ops.turns(ops.maximum(self._rest.get(), 0.0), 1.0)))
        self._rest.set(self._rest.get() - ops.cast(self.ticks.get(), self._rest.memory.type))

    def is_due(self, period: int) -> Expr:
        return self._phases[period].get() > period - _EARLY

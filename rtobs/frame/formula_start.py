"""States whose `initial` is a formula start from the first row on which it has a value."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.expr import INT, Expr, Exprs, Value, as_expr, as_exprs
from rtobs.codegen.graph import substitute
from rtobs.codegen.program import Program
from rtobs.frame.inputs import Inputs
from rtobs.model.direct_sensors import direct_sensors
from rtobs.model.model import Model

_STARTED, _PROVISIONAL, _WAITING = range(3)
_POSTPONED = -1


def default_start(model: Model) -> Floats:
    """The x0 that leaves the start to the spec: NaN where a formula or a first sample gives it."""
    start = model.initial.copy()
    start[[*model.formulas.starts, *direct_sensors(model)]] = math.nan
    return start


class FormulaStart:
    """A start from the stand-in for an unusable input is provisional, and is made once more."""

    def __init__(self, program: Program, model: Model, is_usable: Callable[[Expr], Expr]) -> None:
        self.program, self.model, self._is_usable = program, model, is_usable
        self._formulas = model.formulas.starts
        doc = "What to start from; NaN where a formula is to say."
        self._x0 = program.state("start", len(model.states), doc=doc, labels="x")
        doc = "2 before the start, 1 after a provisional one, and then 0; -1 to skip a row."
        self._stage = program.state("starting", kind=INT, doc=doc)

    def arm(self, given: Exprs, taken: Exprs) -> None:
        """`taken` is the x0 that was `given`, with the spec's numbers for what is unusable."""
        x0, stage = taken.copy(), as_expr(_STARTED, INT)
        for i in self._formulas:
            x0[i] = ops.select(self._is_usable(given[i]), taken[i], math.nan)
            stage = ops.select(self._is_usable(given[i]), stage, _WAITING)
        self._x0.write(x0)
        self._stage.set(stage)

    def postpone(self) -> None:
        """Make no attempt in the next `correct`."""
        self._stage.set(_POSTPONED)

    def attempted(
        self, present: Mapping[Expr, Value], inputs: Inputs, init: Callable[[Exprs], None]
    ) -> Iterator[None]:
        """Try to start if that is still to do, and record the caller's loop body in that branch."""
        program, formulas = self.program, as_exprs([*self._formulas.values()])
        program.note("Start from the spec's formulas, on the first step on which they have values.")
        program.names.stand_for(present.values(), present)
        is_sound = inputs.are_own(self.model.scope.memories.sources(formulas))
        stage = ops.select(is_sound, _STARTED, _PROVISIONAL)
        with program.when(stage < self._stage.get(), usually=False):
            x0 = self._x0.read()
            for i, value in zip(self._formulas, substitute(formulas, present), strict=True):
                x0[i] = ops.select(ops.is_nan(x0[i]), value, x0[i])
            x0 = self.model.state_space.normalised(x0)
            with program.when(self._is_usable(ops.total(np.abs(x0)))):
                self._stage.set(stage)
                init(x0)
            yield

    def follow(self, estimate: Exprs) -> None:
        """A start on a later row keeps the other states' estimates."""
        self.program.note("Until the formulas have given a start, keep the estimate for it.")
        with self.program.when(~ops.equal(self._stage.get(), _STARTED), usually=False):
            self._stage.set(ops.select(self._stage.get() < _STARTED, _WAITING, self._stage.get()))
            pairs = zip(self._x0.read(), estimate, strict=True)
            self._x0.write(
                [ops.select(self._is_usable(a) & self._is_usable(b), b, a) for a, b in pairs]
            )

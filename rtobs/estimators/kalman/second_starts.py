"""A way out for a bounded MHE whose start has led it to a false minimum.

A bound can hide a state: at a speed of zero, no sample says anything of the heading. If samples
keep contradicting a bound while such a state is as uncertain as at the start, the estimator starts
again, with that state moved by its standard deviation, or by half a turn.
"""

from collections.abc import Callable

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.codegen.graph import symbols_in
from rtobs.estimators.kalman.gaussian import Gaussian
from rtobs.frame.frame import Frame
from rtobs.frame.status import Status
from rtobs.model.linear import LinearForm
from rtobs.model.model import Model

CONTRADICTIONS = 5
MOST_STARTS = 4  # A contradiction that outlasts these is a true one.
_UNDETERMINED = 0.5  # Of the first standard deviation.


def hidable(model: Model) -> list[int]:
    """The errors of the unbounded states that share a nonlinear term with a bounded one."""
    states = [*model.spec.states.values()]
    bounded = {x for x, state in zip(model.x, states, strict=True) if state.bounds}
    terms = LinearForm.of([*model.dynamics.equations, *model.measures], model.x).terms
    sharing = symbols_in([term for term in terms if symbols_in([term]) & bounded]) - bounded
    errors = enumerate(model.state_space.errors)
    return [e for e, i in errors if model.x[i] in sharing and model.noise.initial_std[e] > 0]


class SecondStarts:
    def __init__(self, frame: Frame) -> None:
        self.program, self.model = frame.program, frame.model
        self._count = frame.clock("contradictions", "Of a bound that has stayed active.")
        self._starts = frame.clock("second_starts", "Those made to leave a false minimum.")

    def hear(self, is_contradicted: Expr, is_bound: Expr) -> None:
        count = ops.minimum(self._count.get() + ops.select(is_contradicted, 1, 0), CONTRADICTIONS)
        self._count.set(ops.select(is_bound, count, 0))

    def attempt(self, estimate: Exprs, belief: Gaussian, init: Callable[[Exprs], None]) -> None:
        program, model = self.program, self.model
        is_due = (self._count.get() >= CONTRADICTIONS) & (self._starts.get() < MOST_STARTS)
        with program.when(is_due):
            program.note("The bounds keep contradicting the samples, so try another start.")
            variances, step = belief.variances(), as_exprs(np.zeros(len(model.errors)))
            for e in hidable(model):
                is_hidden = variances[e] > (_UNDETERMINED * model.noise.initial_std[e]) ** 2
                step[e] = ops.select(is_hidden, ops.sqrt(variances[e]), 0.0)
                if period := float(model.state_space.periods[model.state_space.errors[e]]):
                    step[e] = ops.select(is_hidden, period / 2, 0.0)
            with program.when(ops.total(step) > 0):
                self._count.set(0)
                self._starts.set(self._starts.get() + 1)
                program.flag(int(Status.RESET))
                init(model.state_space.normalised(model.state_space.retract(estimate, step)))

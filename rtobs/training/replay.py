"""Replay logs through an estimator whose numbers are parameters, with gradients."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Value, as_exprs
from rtobs.codegen.gradient import Differentiable
from rtobs.frame.frame import Frame, Steps
from rtobs.logs.log import Log
from rtobs.model.model import Model


class Rows:
    """Logs laid end to end. The estimator restarts on the first row of each."""

    def __init__(self, model: Model, logs: Sequence[Log], initials: Sequence[Floats] = ()) -> None:
        self.lengths = [len(log) for log in logs]
        self.u, self.y, self.truth = (
            np.ascontiguousarray(np.concatenate([getattr(log, part) for log in logs]))
            for part in ("u", "y", "truth")
        )
        self.firsts = np.cumsum([0, *self.lengths[:-1]])
        self.restart = np.zeros((len(self.u), 1 + len(model.states)))
        self.restart[self.firsts, 0] = 1
        self.restart[self.firsts, 1:] = initials if len(initials) else model.initial


class Replay:
    """`make_steps` declares its trainable numbers with `frame.program.parameter`.

    `observe` reads `observed` more values after each correction, as further columns.
    """

    def __init__(
        self,
        model: Model,
        make_steps: Callable[[Frame], Steps],
        observe: Callable[[], Iterable[Value]] = tuple,
        observed: int = 0,
    ) -> None:
        frame = Frame(model, "Training", trainable=True)
        program = frame.assemble(make_steps(frame))

        def replay(restart: Array, u: Array, y: Array, x: Array) -> None:
            states = len(model.states)
            with program.when(restart[0] > 0):
                program.call(program.functions["init"], restart.part(1, states))
            program.call(program.functions["correct"], u, y, x.part(0, states))
            x.part(states, observed).write(as_exprs(list(observe())))
            program.call(program.functions["predict"], u)

        u, y, x = (memory.size for memory in program.functions["step"].arguments)
        program.function("replay", replay, {"restart": 1 + x, "u": u, "y": y}, {"x": x + observed})
        self._run = Differentiable(program, "replay")

    def estimates(self, parameters: Mapping[str, Floats], rows: Rows) -> Floats:
        for name, values in parameters.items():
            self._run.state[name] = values
        return self._run.forward(rows.restart, rows.u, rows.y)[0]

    def gradient(self, by_estimates: Floats) -> dict[str, Floats]:
        """Given a loss's derivative by the last `estimates`, its derivative by each parameter."""
        return self._run.backward([by_estimates])

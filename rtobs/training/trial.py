"""Score a learning estimator on logs, for each choice of the numbers that it leaves open."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rtobs.base.floats import Floats
from rtobs.codegen.arrays import Array
from rtobs.codegen.numba_printer import Compiled
from rtobs.frame.frame import Frame, Steps
from rtobs.logs.accuracy import SETTLING_SHARE, rmse
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.simulation.simulator import Simulator

MOST_ROWS = 120_000
MOST_STARTS = 4
FIRST_TUNING_RUN = 1000
_TIE = 0.02

Choice = TypeVar("Choice")


def tuning_logs(model: Model, logs: Sequence[Log]) -> list[Log]:
    """The start of each log, or else runs of the spec's [simulation] if it has one."""
    if logs or not model.spec.simulation:
        return [log[: max(MOST_ROWS // len(logs), 1000)] for log in logs]
    simulator = Simulator(model)
    rows = min(simulator.rows, MOST_ROWS)
    runs = range(min(MOST_STARTS, MOST_ROWS // rows))
    return [simulator.run(FIRST_TUNING_RUN + run, rows) for run in runs]


def first_of_the_best(
    choices: Iterable[Choice], loss: Callable[[Choice], float]
) -> tuple[float, Choice]:
    """The least loss, and the first choice that ties with it: list the safer ones first."""
    scored = [(loss(choice), choice) for choice in choices]
    least = min(score for score, _ in scored)
    return least, next(choice for score, choice in scored if score <= least + _TIE)


class Trial:
    """`make_steps` declares the open numbers with `frame.program.parameter`."""

    def __init__(
        self, model: Model, make_steps: Callable[[Frame], Steps], logs: Sequence[Log]
    ) -> None:
        self.model, self.logs, frame = model, logs, Frame(model, "Trial")
        program = frame.assemble(make_steps(frame))

        def traced(u: Array, y: Array, x: Array, innovation: Array) -> None:
            program.call(program.functions["step"], u, y, x)
            innovation.write(frame.innovation.read())

        u, y, x = map(len, (model.inputs, model.sensors, model.states))
        program.function("traced", traced, {"u": u, "y": y}, {"x": x, "innovation": y})
        for name, function in program.functions.items():
            function.public = name in ("init", "traced")  # Nothing else needs compiling.
        self._compiled = Compiled(program)
        # What is learned depends on the start, so one start alone would reward luck.
        errors = np.random.default_rng(0).standard_normal((len(logs), len(model.states)))
        self._initials = model.initial + errors * model.noise.initial_std

    def run(self, numbers: Mapping[str, ArrayLike]) -> list[list[Floats]]:
        """The estimates and the innovations of each log. `numbers` are set after `init`."""
        compiled, state, results = self._compiled, self._compiled.new_state(), []
        for log, initial in zip(self.logs, self._initials, strict=True):
            compiled.call("init", state, initial)
            for name, value in numbers.items():
                state[name] = value
            outputs = compiled.run("traced", state, len(log), log.u, log.y)[1]
            results.append([output.astype(float) for output in outputs])
        return results

    def loss(self, numbers: Mapping[str, ArrayLike], scales: Floats | None = None) -> float:
        """The mean logarithm of the RMSEs where there is truth, or else of the innovations.

        Given each state's scale, the RMSEs are pooled into one.
        """
        squares, sizes = defaultdict(list), []
        for log, (x, innovation) in zip(self.logs, self.run(numbers), strict=True):
            for name, error in rmse(self.model, x, log.truth).items():
                squares[name].append(error * error)
            sizes.append(abs(innovation[int(SETTLING_SHARE * len(x)) :]).mean(axis=0))
        errors = np.sqrt([np.mean(each) for each in squares.values()])
        if not squares:
            errors = np.mean(sizes, axis=0)
        elif scales is not None:
            scaled = errors / scales[[*map(self.model.states.index, squares)]]
            errors = np.array([np.linalg.norm(scaled)])
        loss = float(np.log(np.add(errors, 1e-30)).mean())
        return loss if math.isfinite(loss) else math.inf

"""Score a learning estimator on logs, for each choice of the numbers that it leaves open."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rtobs.base.floats import Floats
from rtobs.codegen.arrays import Array
from rtobs.codegen.numba_printer import Compiled
from rtobs.frame.frame import Frame, Steps
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.training.data import Dataset, simulated_logs
from rtobs.training.loss import mean_log

MOST_ROWS, MOST_RUNS = 120_000, 4
_TIE = 0.02

Choice = TypeVar("Choice")


def tuning_logs(model: Model, logs: Sequence[Log]) -> Sequence[Log]:
    """The logs, or else runs of the spec's [simulation] if it has one."""
    if logs or not model.spec.simulation:
        return logs
    return simulated_logs(model, MOST_ROWS, most=MOST_RUNS)


def first_of_the_best(
    choices: Iterable[Choice], loss: Callable[[Choice], float]
) -> tuple[float, Choice]:
    """The least loss, and the first choice that ties with it: list the safer ones first."""
    scored = [(loss(choice), choice) for choice in choices]
    least = min(score for score, _ in scored)
    return least, next(choice for score, choice in scored if score <= least + _TIE)


class GridSearch:
    """`make_steps` declares the open numbers with `frame.program.parameter`."""

    def __init__(
        self, model: Model, make_steps: Callable[[Frame], Steps], logs: Sequence[Log]
    ) -> None:
        frame, space = Frame(model, "Tuning"), model.state_space
        program = frame.assemble(make_steps(frame))

        def traced(u: Array, y: Array, x: Array, innovation: Array) -> None:
            program.call(program.functions["step"], u, y, x)
            innovation.write(frame.innovation.read())

        u, y, x = len(model.inputs), model.sensor_space.size, space.size
        program.function(
            "traced",
            traced,
            {"u": u, "y": y},
            {"x": x, "innovation": model.sensor_space.error_size},
        )
        for name, function in program.functions.items():
            function.public = name in ("init", "traced")  # Nothing else needs compiling.
        self._compiled = Compiled(program)
        # What is learned depends on the start, so one start alone would reward luck.
        errors = np.random.default_rng(0).standard_normal((len(logs), space.error_size))
        pairs = zip(Dataset(model, logs).initials, errors * model.noise.initial_std, strict=True)
        initials = [space.retract(initial, error) for initial, error in pairs]
        self._batch = Dataset(model, logs, initials).batch(held=False)

    def run(self, numbers: Mapping[str, ArrayLike]) -> list[Floats]:
        """The estimates and the innovations. `numbers` are set after `init`."""
        compiled, batch, state, runs = self._compiled, self._batch, self._compiled.new_state(), []
        for initial, rows in batch.runs:
            compiled.call("init", state, initial)
            for name, value in numbers.items():
                state[name] = value
            u, y = batch.u[rows], batch.y[rows]
            runs.append(compiled.run("traced", state, len(y), u, y)[1])
        return [np.concatenate(parts, dtype=float) for parts in zip(*runs, strict=True)]

    def loss(self, numbers: Mapping[str, ArrayLike], scales: Floats | None = None) -> float:
        """Of the RMSEs, or without truth of the innovations. `scales` pool the RMSEs into one."""
        batch, (x, innovation) = self._batch, self.run(numbers)
        if not batch.has_truth:
            return mean_log(abs(innovation[batch.settled]).mean(axis=0))
        rmse, scored = batch.rmse(x), batch.scores_truth.any(axis=0)
        return mean_log(rmse[scored] if scales is None else np.linalg.norm((rmse / scales)[scored]))

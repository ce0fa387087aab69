"""The EKF, with the variables as parameters to differentiate by."""

from collections.abc import Iterator

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.expr import Expr
from rtobs.designs.tuning.variables import Variables
from rtobs.estimators.kalman.replaying import ekf_steps
from rtobs.estimators.kalman.uneven import stages_for
from rtobs.frame.frame import Frame, Steps
from rtobs.model.ages import Rows, taken_rows
from rtobs.model.model import Model
from rtobs.model.spec import Spec
from rtobs.training.loss import Batch
from rtobs.training.replay import Replay

_GAUSSIAN = 1e150  # A threshold that nothing reaches.


class FilterReplay:
    """The sub-steps are those that `sized_for` needs, by default the variables' own spec."""

    def __init__(self, variables: Variables, sized_for: Spec | None = None) -> None:
        self.variables = variables
        free = [variable.name for variable in variables.entries if variable.table == "parameters"]
        self.model = model = Model(sized_for or variables.spec, free=free)
        self.is_huber = np.array(
            [s.loss == "huber" for s in map(model.spec.sensors.__getitem__, model.sensors)], bool
        )
        self._replay = Replay(model, self._steps, self._observe, 2 * len(model.sensors))

    def thresholds(self, values: Floats) -> Floats:
        thresholds = np.full(len(self.is_huber), _GAUSSIAN)
        thresholds[self.is_huber] = values[self.variables.is_threshold]
        return thresholds

    def run(self, values: Floats, batch: Batch) -> tuple[Floats, Floats, Floats]:
        """The estimates, the innovations, and their variances, which are 0 for an unused sample."""
        outputs = self._replay.estimates({"variables": values}, batch)
        self._shape = outputs.shape
        x, innovation, variance = self._split(outputs)
        self._moves = [*self._where_heard(batch)]
        for j, arrived, heard in self._moves:
            _move((innovation[:, j], variance[:, j]), heard, arrived)
        return x, innovation, variance

    def gradient(
        self,
        by_x: Floats | float,
        by_innovation: Floats,
        by_variance: Floats,
        by_threshold: Floats,
    ) -> Floats:
        """Of a loss on the last run, from its slopes by the states and by the leading samples."""
        seeds = np.zeros(self._shape)
        x, innovation, variance = self._split(seeds)
        x[:] = by_x
        innovation[: len(by_innovation)], variance[: len(by_variance)] = by_innovation, by_variance
        for j, arrived, heard in self._moves:
            _move((innovation[:, j], variance[:, j]), arrived, heard)
        gradient = self._replay.gradient(seeds)["variables"].copy()
        gradient[self.variables.is_threshold] += by_threshold[self.is_huber]
        return gradient

    def _split(self, outputs: Floats) -> tuple[Floats, Floats, Floats]:
        n, m = self.model.state_space.size, len(self.model.sensors)
        return outputs[:, :n], outputs[:, n : n + m], outputs[:, n + m :]

    def _where_heard(self, batch: Batch) -> Iterator[tuple[int, Rows, Rows]]:
        """With delays, a sample is heard only when the lagging filter reaches it."""
        longest = max(self.model.sensor_delay)
        for j in range(len(self.model.sensors) if longest else 0):
            arrived = np.flatnonzero(np.isfinite(batch.y[:, j]))
            heard = taken_rows(self.model, j, batch.u, arrived) + longest + 1
            # Of two that were taken on one step, the filter keeps the later.
            heard, last = np.unique(heard[::-1], return_index=True)
            within = heard < len(batch.y)
            yield j, arrived[::-1][last][within], heard[within]

    def _steps(self, frame: Frame) -> Steps:
        variables, program = self.variables, frame.program
        parameters = program.parameter("variables", len(variables))
        self._heard = heard = program.state("heard", 2, len(self.is_huber))
        frame.beginnings.append(lambda: heard.write(0.0))  # No run hears the one before.

        def listen(sensor: int, innovation: Expr, variance: Expr) -> None:
            if sensor < len(self.is_huber):  # One with a `value` is an assumption, not data.
                heard[0, sensor], heard[1, sensor] = innovation, variance

        return ekf_steps(
            stages_for(frame.model)(frame, lambda: variables.levels(parameters.read())), listen
        )

    def _observe(self) -> Iterator[Expr]:
        yield from self._heard.read().flat
        self._heard.write(0.0)


def _move(columns: tuple[Floats, Floats], source: Rows, target: Rows) -> None:
    for column in columns:
        values, column[:] = column[source], 0.0
        column[target] = values

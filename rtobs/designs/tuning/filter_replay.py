"""The EKF, with the variables as parameters to differentiate by."""

from collections.abc import Iterator

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.expr import Expr
from rtobs.designs.tuning.variables import Variables
from rtobs.estimators.kalman.ekf import ekf_steps
from rtobs.estimators.kalman.stages import Stages
from rtobs.frame.frame import Frame, Steps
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
        # With delays, a sample is heard only when the lagging filter reaches it.
        longest = max(model.sensor_delay)
        self._lags = [
            longest - delay + 1 if longest else 0
            for delay in model.sensor_delay[: len(model.sensors)]
        ]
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
        self._shift(innovation, variance, -1)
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
        self._shift(innovation, variance, 1)
        gradient = self._replay.gradient(seeds)["variables"].copy()
        gradient[self.variables.is_threshold] += by_threshold[self.is_huber]
        return gradient

    def _split(self, outputs: Floats) -> tuple[Floats, Floats, Floats]:
        n, m = self.model.state_space.size, len(self.model.sensors)
        return outputs[:, :n], outputs[:, n : n + m], outputs[:, n + m :]

    def _shift(self, innovation: Floats, variance: Floats, direction: int) -> None:
        for j, lag in enumerate(self._lags):
            for block in (innovation, variance) if lag else ():
                block[:, j] = np.roll(block[:, j], direction * lag)

    def _steps(self, frame: Frame) -> Steps:
        variables, program = self.variables, frame.program
        parameters = program.parameter("variables", len(variables))
        self._heard = heard = program.state("heard", 2, len(self.is_huber))

        def listen(sensor: int, innovation: Expr, variance: Expr) -> None:
            if sensor < len(self.is_huber):  # One with a `value` is an assumption, not data.
                heard[0, sensor], heard[1, sensor] = innovation, variance

        return ekf_steps(Stages(frame, lambda: variables.levels(parameters.read())), listen)

    def _observe(self) -> Iterator[Expr]:
        yield from self._heard.read().flat
        self._heard.write(0.0)

"""Noise levels, which are numbers in a shipped filter and expressions in one being tuned."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.expr import Exprs, as_exprs
from rtobs.estimators.kalman.gaussian import Factors
from rtobs.model.model import Model

# The rounding error of a matrix exponential, which must not make a covariance indefinite.
_JITTER = 1e-15


@dataclass(frozen=True)
class Levels:
    """In the spec's units and order. `parameters` gives the model's free ones, `model.p`."""

    process_std: Exprs
    sensor_std: Exprs
    huber_threshold: Exprs
    parameters: Exprs

    @classmethod
    def of(cls, model: Model) -> Self:
        thresholds = [sensor.huber_threshold for sensor in model.spec.sensors.values()]
        parameters = [model.spec.parameters[str(name)].value for name in model.p]
        return cls(
            *map(
                as_exprs, (model.noise.process_std, model.noise.sensor_std, thresholds, parameters)
            )
        )


class ProcessNoise:
    """The covariance of one step's noise, as a function of each state's own variance."""

    def __init__(self, model: Model) -> None:
        self.sources = [model.dynamics.noise_covariance(unit) for unit in np.eye(len(model.x))]
        for source in self.sources:
            spread = np.diag(source)
            if np.count_nonzero(spread) > 1:
                source += np.diag((spread > 0) * _JITTER * spread.max())

    def factors(self, variances: Exprs) -> Factors:
        """U D U', with U unit upper triangular."""
        n = len(variances)
        rest, upper = as_exprs(np.zeros((n, n))), as_exprs(np.eye(n))
        for variance, source in zip(variances, self.sources, strict=True):
            rest[source != 0] += source[source != 0] * variance
        for j in reversed(range(n)):
            rows = [i for i in range(j) if not rest[i, j].equals(0)]
            upper[rows, j] = rest[rows, j] * ops.select(rest[j, j] > 0, 1 / rest[j, j], 0.0)
            rest[np.ix_(rows, rows)] -= np.outer(upper[rows, j], rest[rows, j])
        return Factors(upper, as_exprs(np.diag(rest)))

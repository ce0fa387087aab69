"""One step's process noise, in the factors that a filter takes."""

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.expr import Exprs, as_exprs
from rtobs.estimators.kalman.gaussian import LEAST_VARIANCE, Factors
from rtobs.model.model import Model

# Of each state's own variance: rounding must not make a covariance indefinite.
_JITTER = 1e-13


class ProcessNoise:
    """The covariance of one step's noise, as a function of each state's own variance."""

    def __init__(self, model: Model) -> None:
        self.sources = model.noise.unit_covariances()
        for source in self.sources:
            spread = np.diag(source)
            if np.count_nonzero(spread) > 1:
                source += np.diag(_JITTER * spread)
        # A term near the least variance is later raised to it, so it must not load other states.
        self._least = 1e3 * LEAST_VARIANCE[model.precision.bits]

    def factors(self, variances: Exprs) -> Factors:
        """U D U', with U unit upper triangular."""
        n = len(variances)
        rest, upper = as_exprs(np.zeros((n, n))), as_exprs(np.eye(n))
        for variance, source in zip(variances, self.sources, strict=True):
            rest[source != 0] += source[source != 0] * variance
        for j in reversed(range(n)):
            rows = [i for i in range(j) if not rest[i, j].equals(0)]
            upper[rows, j] = rest[rows, j] * ops.select(
                rest[j, j] > self._least, 1 / rest[j, j], 0.0
            )
            rest[np.ix_(rows, rows)] -= np.outer(upper[rows, j], rest[rows, j])
        return Factors(upper, as_exprs(np.diag(rest)))

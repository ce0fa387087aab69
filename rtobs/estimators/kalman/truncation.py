"""Cut a Gaussian off at a state's bounds, and keep the mean and covariance of what is left."""

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.expr import Expr, as_exprs
from rtobs.estimators.kalman.gaussian import Gaussian

NODES = 12
# The density is followed until it has fallen as far as it does at this many standard deviations.
REACH = 4.5
LEAST_SHRINKAGE = 1e-4


def truncate(belief: Gaussian, state: int, low: Expr, high: Expr) -> None:
    """`low` and `high` bound the shift. The moments come from Gauss-Legendre quadrature."""
    program, row = belief.structure.program, as_exprs(np.eye(belief.structure.size)[state])
    variance, mean = belief.variance(row), belief.shift[state]
    std = ops.sqrt(variance)
    low, high = (low - mean) / std, (high - mean) / std
    with program.when((low > -REACH) | (high < REACH)):
        peak = ops.clip(0.0, low, high)
        width = REACH**2 / (ops.sqrt(peak * peak + REACH**2) + abs(peak))
        first, last = ops.maximum(low - peak, -width), ops.minimum(high - peak, width)
        nodes, weights = np.polynomial.legendre.leggauss(NODES)
        moments = program.local("moments", 3, initial=0.0)
        with program.loop(NODES) as k:
            z = first + (last - first) * ops.lookup((nodes + 1) / 2, k)
            mass = ops.lookup(weights, k) * ops.exp(-z * (peak + 0.5 * z))
            moments.write(moments.read() + as_exprs([mass, mass * z, mass * z * z]))
        offset = moments[1] / moments[0]
        kept = ops.clip(moments[2] / moments[0] - offset * offset, 1e-12, 1 - LEAST_SHRINKAGE)
        # The one sample that would leave these very moments.
        belief.observe(row, std * (peak + offset) / (1 - kept), variance * kept / (1 - kept))

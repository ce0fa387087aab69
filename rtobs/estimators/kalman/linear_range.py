"""How large each state's error may be before the model's slopes say little about it."""

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.expr import as_exprs
from rtobs.estimators.kalman.slopes import error_slopes
from rtobs.model.dynamics import sampled
from rtobs.model.model import Model

LARGEST_SLOPE_CHANGE = 0.5  # Of its typical size.


def linear_ranges(model: Model, probes: Floats) -> Floats:
    """Infinite for a state that enters linearly. `probes` are small errors of each state."""
    dynamics, space = model.dynamics.defined, model.state_space
    equations = np.concatenate([dynamics.equations[space.errors], model.measures])
    varying = as_exprs([*{s for s in error_slopes(equations, dynamics).flat if not s.is_constant}])
    ranges, typical = np.full(len(probes), np.inf), dynamics.samples
    if not len(varying):
        return ranges
    before = sampled(varying, typical)
    for k, node in enumerate(model.x[space.errors]):
        change = sampled(varying, {**typical, node: typical[node] + probes[k]}) - before
        shares = np.nansum(abs(change), axis=0) / np.nansum(abs(before), axis=0)
        if (largest := shares[np.isfinite(shares)].max(initial=0)) > 0:
            ranges[k] = LARGEST_SLOPE_CHANGE * probes[k] / largest
    return ranges

"""Steps of any length, for `varying_dt`. A step's pace is its length over the spec's `dt`."""

import numpy as np

from rtobs.codegen.expr import symbol
from rtobs.model.dynamics import Dynamics

PACE = symbol("%pace")
FASTEST_PACE = 2.0**36  # At 1 kHz, two years.


def paced(dynamics: Dynamics, substeps: int) -> Dynamics:
    """Rates that are `PACE` times as great make a step of `dt` stand for one so much longer."""
    samples = {**dynamics.samples, PACE: np.ones_like(dynamics.samples[dynamics.x[0]])}
    equations, given = dynamics.defined.equations * PACE, (dynamics.discrete, dynamics.dt)
    result = Dynamics(dynamics.x, equations, *given, samples, substeps, None, dynamics.rotations)
    result.defined = result
    return result


def speed(dynamics: Dynamics) -> float:
    """The largest eigenvalue at the typical points, times `dt`."""
    poles = np.linalg.eigvals(dynamics.sampled_jacobians(dynamics.rates))
    return float(dynamics.dt * abs(poles).max(initial=0))

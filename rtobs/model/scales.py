"""The size of a typical error in each state, in the state's own unit."""

import numpy as np

from rtobs.base.floats import Floats
from rtobs.model.dynamics import Dynamics
from rtobs.model.noise import Noise

_STEPS = 30  # Over which an error is taken to gather.


def error_scales(dynamics: Dynamics, noise: Noise, initial: Floats) -> Floats:
    """`initial_std`, or where that is 0, what noise and the other states' errors soon make of it.

    A state that nothing disturbs has its own size, or else 1.
    """
    scale, errors = noise.initial_std, dynamics.space.errors
    if scale.all():
        return scale
    changes = dynamics.sampled_jacobians(dynamics.dt * dynamics.rates + dynamics.jumps)
    coupling = abs(changes).max(axis=0, initial=0)[np.ix_(errors, errors)]
    own = noise.process_std * np.sqrt(_STEPS * np.where(dynamics.discrete[errors], 1, dynamics.dt))
    # An error gathers only for as long as the state remembers it.
    memory = 1 / np.maximum(np.diag(coupling), 1 / _STEPS)
    for _ in errors:
        scale = np.where(scale > 0, scale, np.maximum(own, memory * (coupling @ scale)))
    sizes = abs(initial[errors])
    return np.where(scale > 0, scale, np.where(sizes > 0, sizes, 1.0))

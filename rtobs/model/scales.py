"""The size of a typical error in each state, in the state's own unit."""

import numpy as np

from rtobs.base.floats import Floats

_STEPS = 30  # Over which an error is taken to gather.


def error_scales(initial_std: Floats, step_std: Floats, changes: Floats, sizes: Floats) -> Floats:
    """`initial_std`, or where that is 0, what noise and the other states' errors soon make of it.

    `changes` are Jacobians of one step's change. A state that nothing disturbs has its size, or 1.
    """
    coupling, scale = abs(changes).max(axis=0, initial=0), initial_std
    for _ in scale:
        gathered = np.maximum(np.sqrt(_STEPS) * step_std, _STEPS * coupling @ scale)
        scale = np.where(scale > 0, scale, gathered)
    return np.where(scale > 0, scale, np.where(sizes != 0, abs(sizes), 1.0))

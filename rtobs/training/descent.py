"""BFGS for losses with kinks and small jumps, on which SciPy's strong Wolfe search gives up.

The weak Wolfe conditions suit kinks (Lewis and Overton). Jumps come from terms such as Coulomb
friction, so a step may also rise a little.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize

from rtobs.base.floats import Floats

Objective = Callable[[Floats], tuple[float, Floats]]
_LARGEST_DENSE = 600
_ROUGHNESS, _TRIES = 1e-3, 8
_PATIENCE, _PROGRESS = 60, 1e-4
_PATIENT_FACTOR = 3


def descend(
    objective: Objective, x: Floats, evaluations: int, patient: bool = False
) -> tuple[Floats, float]:
    """The best point seen, and its value. Steps of about 1 should be large but not absurd.

    A `patient` one climbs larger bumps and waits longer, so it follows a rough, narrow valley.
    """
    if len(x) > _LARGEST_DENSE:
        found = minimize(objective, x, jac=True, method="L-BFGS-B", options={"maxfun": evaluations})
        return found.x, float(found.fun)
    value, slope = objective(x)
    best, lowest, mark = x, value, value
    inverse, used, last_progress = np.eye(len(x)), 1, 0
    factor = _PATIENT_FACTOR if patient else 1
    roughness, patience = factor * _ROUGHNESS, factor * (_PATIENCE + len(x))
    while used < min(evaluations, last_progress + patience) and abs(slope).max() > 1e-5:
        direction = -inverse @ slope
        direction /= max(1.0, float(np.linalg.norm(direction)))
        length, low, high, promise = 1.0, 0.0, np.inf, float(slope @ direction)
        accepted, allowance = None, roughness * (1 - used / evaluations)
        for _ in range(_TRIES):
            new, new_slope = objective(x + length * direction)
            used += 1
            if new < lowest:
                best, lowest = x + length * direction, new
            if new > min(value + 1e-4 * length * promise + allowance, lowest + 3 * roughness):
                high = length
            else:
                accepted, low = (length * direction, new, new_slope), length
                if new_slope @ direction >= 0.9 * promise:
                    break
            length = low + 0.3 * (high - low) if high < np.inf else 2 * length
        if lowest < mark - _PROGRESS:
            mark, last_progress = lowest, used
        if accepted is None:
            inverse = np.eye(len(x)) * length / max(float(np.linalg.norm(slope)), 1e-5)
            continue
        step, value, following = accepted
        inverse = _updated(inverse, step, following - slope)
        x, slope = x + step, following
    return best, lowest


def _updated(inverse: Floats, step: Floats, change: Floats) -> Floats:
    curvature, mapped = step @ change, inverse @ change
    if curvature <= 1e-10 * np.linalg.norm(step) * np.linalg.norm(change):
        return inverse
    half = np.outer((1 + change @ mapped / curvature) / 2 * step - mapped, step) / curvature
    return np.asarray(inverse + half + half.T)

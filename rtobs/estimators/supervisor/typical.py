"""The usual size of the supervisor's error, to set beside its bounds. No claim rests on it."""

import numpy as np

from rtobs.base.floats import Floats
from rtobs.estimators.supervisor.plant import SupervisedPlant
from rtobs.estimators.supervisor.stored import SupervisorNumbers
from rtobs.proofs.recursion import periodic_sums


def typical_error(numbers: SupervisorNumbers, plant: SupervisedPlant) -> Floats | None:
    """The observer's root mean square under the spec's noise, linearised at the nominal state."""
    model, n = plant.model, plant.size
    slopes = model.dynamics.sampled_jacobians(np.r_[plant.change, model.measures])
    if not len(slopes):
        return None
    step, process = np.eye(n) + slopes[0, :n], model.noise.process_covariance(linear_part=True)
    moves, added = [], []
    for (_, j), stored in zip(plant.stages, numbers.stages, strict=True):
        if j is None or stored.gain is None:
            moves.append(step)
            added.append(process)
        else:
            moves.append(np.eye(n) - np.outer(stored.gain, slopes[0, n + j]))
            added.append(np.outer(stored.gain, stored.gain) * model.noise.sensor_std[j] ** 2)
    with np.errstate(all="ignore"):
        before = np.roll(periodic_sums(np.array(moves), np.array(added)), 1, axis=0)
        covariance = before[[stage.sensor is None for stage in plant.stages]].mean(axis=0)
        for _ in range(plant.lag):
            covariance = step @ covariance @ step.T + process
        sizes = np.sqrt(np.diag(covariance))
    return sizes if np.isfinite(sizes).all() else None

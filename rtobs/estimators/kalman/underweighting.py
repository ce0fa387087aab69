"""Find the sensors whose first samples would leave an EKF sure of a wrong estimate.

An update takes the sensor's slope at the prediction. If the slope changes across a wide prior, a
precise sample leaves an error far beyond the new standard deviation. Such a sensor's variance is
held to at least a share of the prediction's, so that the next samples finish the job.
"""

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.graph import symbols_in
from rtobs.estimators.kalman.sampling import LEAST_NOISE_SHARE
from rtobs.estimators.kalman.trial import SETTLED, Trial
from rtobs.model.direct_sensors import direct_sensors
from rtobs.model.dynamics import sampled
from rtobs.model.model import Model

LARGEST_BEND = 5.0  # The RMS error of linearising a sensor across the start, over its noise.
SETTLED_MARGIN = 5.0  # By which a settled filter stays clear of underweighting.


def bent_sensors(model: Model) -> list[int]:
    """Only those on which it has no effect once the filter has settled."""
    model = model.adjustable
    if model.dynamics.rotations:
        return []
    with np.errstate(all="ignore"):
        is_bent = (_bends(model) > LARGEST_BEND) | _bends_with_an_unknown(model)
        if not is_bent.any() or not len((trial := Trial(model)).jacobians):
            return []
        predicted = ((trial.rows @ trial.covariances[0, SETTLED + 1]) * trial.rows).sum(axis=-1)
        is_clear = np.median(predicted, axis=0) * LEAST_NOISE_SHARE * SETTLED_MARGIN < 1
    return [int(j) for j in np.flatnonzero(is_bent & is_clear)]


def _bends(model: Model) -> Floats:
    rng, formulas, sampled_first = np.random.default_rng(0), model.formulas, direct_sensors(model)
    guess, truth = dict(model.dynamics.samples), dict(model.dynamics.samples)
    for i, (x, state) in enumerate(zip(model.x, model.spec.states.values(), strict=True)):
        if i in sampled_first:
            continue
        if i not in formulas.starts:
            guess[x] = np.full_like(guess[x], state.nominal)
        drawn = rng.normal(guess[x], state.nominal_std)
        truth[x] = np.clip(drawn, *state.bounds or state.range or (-np.inf, np.inf))
    moves = np.transpose([truth[x] - guess[x] for x in model.x])
    linear = (sampled(jacobian(model.measures, model.x), guess) @ moves[..., None])[..., 0]
    change = sampled(model.measures, truth) - sampled(model.measures, guess)
    noise = sampled(model.noise.levels().sensor_std * formulas.sensor_factors, guess)
    errors = model.sensor_space.difference(change, linear) / noise
    return np.asarray(np.sqrt(np.mean(np.where(np.isfinite(errors), errors, 0.0) ** 2, axis=0)))


def _bends_with_an_unknown(model: Model) -> list[bool]:
    """Whether a sensor's slope depends on a state that may have to wait for its first sample."""
    sensors = [*model.spec.sensors.values()]
    waiting = {
        model.x[i]
        for i, own in direct_sensors(model).items()
        if all(sensors[j].range or model.sensor_every[j] > 1 for j in own)
    }
    return [bool(symbols_in(row) & waiting) for row in jacobian(model.measures, model.x)]

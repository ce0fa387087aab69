"""The exact check of the periodic inequality.

With e the observer's error and V = e'Pe, a stage maps e to F (e, q, n): q has a block for each
ellipsoid, no longer than the error of its state, and n is the noise over its scale. If

    blockdiag(a P - sum of multiplier_j on entry (j, j), multipliers, I) - F' P_next F > 0

then V_next <= a V + |n|^2. Here a is the contraction for a prediction, and 1 for a correction.
"""

import math
from dataclasses import dataclass

import numpy as np

from rtobs.base.errors import CheckFailed
from rtobs.base.floats import Floats
from rtobs.estimators.supervisor.jacobian import Jacobian
from rtobs.estimators.supervisor.plant import Stage, SupervisedPlant
from rtobs.estimators.supervisor.slopes import UP, Deviation
from rtobs.estimators.supervisor.stored import Channel, StageNumbers, SupervisorNumbers
from rtobs.proofs.exact import Exact, is_positive_definite, root_up, round_up

Jacobians = dict[int | None, Jacobian]
_LARGEST_EXPONENT = 600.0


@dataclass(frozen=True)
class ProvedStage:
    """Upper bounds only. Sizes are for an error with V = 1 before the stage."""

    sensor: int | None
    contraction: float
    noise: Floats
    """The bound on each noise, jumps included."""
    noise_scale: Floats
    weight: Floats
    """|P| before the stage."""
    error_sizes: Floats
    reading_size: float
    """Of what the centre of a sensor's slopes makes of the error."""
    centre: Floats
    deviation: Deviation
    entering: Floats
    """|gain|, or I for the step: how the equations' values reach the error."""
    passing: Floats
    """|e_next| <= passing @ |e| + entering @ noise."""
    nominal: Floats
    pushes: Floats
    """With signs, to the nearest float: e_next = nominal @ e + pushes @ (noise + deviation)."""


def enclose_jacobians(plant: SupervisedPlant) -> Jacobians:
    plant.assumed.require_periodic(plant.change)
    return {sensor: Jacobian(plant, sensor) for sensor in (None, *range(len(plant.model.sensors)))}


def prove(
    numbers: SupervisorNumbers, plant: SupervisedPlant, jacobians: Jacobians
) -> list[ProvedStage]:
    numbers.require_fits(plant)
    deviations = {key: numbers.channel(key).slopes.check(found) for key, found in jacobians.items()}
    weights = [(Exact(stage.weight) + stage.weight.T) * 0.5 for stage in numbers.stages]
    proved = []
    for index, (stage, stored) in enumerate(zip(plant.stages, numbers.stages, strict=True)):
        before, after = weights[index], weights[(index + 1) % len(weights)]
        sensor, channel = stage.sensor, numbers.channel(stage.sensor)
        _require(is_positive_definite(before), plant, stage, "has a P that is not positive")
        contraction, entering = numbers.contraction, np.eye(plant.size)
        if sensor is not None:
            assert stored.gain is not None
            contraction, entering = 1.0, -plant.model.precision.round(stored.gain)[:, None]
            _require(np.isfinite(entering).all(), plant, stage, "has too large a gain")
            growth = _power_down(numbers.misses.growth, numbers.misses.costs[sensor])
            missed = is_positive_definite(before * growth - after)
            _require(missed, plant, stage, "costs more when it is missed than is stored")
        margin = _inequality(channel, stored, entering, before * contraction, after)
        _require(is_positive_definite(margin), plant, stage, "breaks its matrix inequality")
        centre, inverse, deviation = channel.slopes.centre, before.inverse(), deviations[sensor]
        nominal = (Exact(entering) @ centre + np.eye(plant.size)).floats()
        proved.append(
            ProvedStage(
                sensor=sensor,
                contraction=contraction,
                noise=(plant.noise_bound(sensor) + jacobians[sensor].jumps) * UP,
                noise_scale=np.array(channel.noise_scale),
                weight=np.abs(before.floats()) * UP,
                error_sizes=np.array([root_up(round_up(inverse[i, i])) for i in range(plant.size)]),
                reading_size=root_up(round_up((centre[:1] @ inverse @ centre[:1].T)[0, 0])),
                centre=np.abs(centre),
                deviation=deviation,
                entering=np.abs(entering),
                passing=(np.abs(nominal) + np.abs(entering) @ deviation.whole) * UP,
                nominal=nominal,
                pushes=entering,
            )
        )
    return proved


def _inequality(
    channel: Channel, stage: StageNumbers, entering: Floats, before: Exact, after: Exact
) -> Exact:
    slopes, (size, height) = channel.slopes, entering.shape
    ranks = [len(ellipsoid.rows) for ellipsoid in slopes.ellipsoids]
    picks = np.split(np.eye(size + sum(ranks) + height), np.cumsum([size, *ranks]))
    error, noise = picks[0], picks[-1]
    values = Exact(slopes.centre) @ error + Exact(np.diag(channel.noise_scale)) @ noise
    allowed = error.T @ before @ error + noise.T @ noise
    for ellipsoid, pick, value in zip(
        slopes.ellipsoids, picks[1:-1], stage.multipliers, strict=True
    ):
        values = values + ellipsoid.axes(height) @ pick
        state = error[[ellipsoid.state]]
        allowed = allowed + Exact(pick.T @ pick - state.T @ state) * value
    image = entering @ values + error
    return allowed - image.T @ after @ image


def _power_down(base: float, exponent: int) -> float:
    return math.exp(min(exponent * math.log(base), _LARGEST_EXPONENT)) / UP


def _require(holds: object, plant: SupervisedPlant, stage: Stage, problem: str) -> None:
    if not holds:
        sensor = stage.sensor
        what = "prediction" if sensor is None else f"correction by {plant.model.sensors[sensor]}"
        raise CheckFailed(
            f"The certificate is not valid: the {what} in phase {stage.phase} {problem}."
        )

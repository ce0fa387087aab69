"""How far floating point can move the observer, while its state stays in a box."""

import math
from functools import partial

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.expr import Exprs
from rtobs.codegen.graph import substitute, symbols_in
from rtobs.estimators.supervisor.bounds import ErrorBounds, Rounding
from rtobs.estimators.supervisor.observer_equations import continued
from rtobs.estimators.supervisor.plant import SupervisedPlant
from rtobs.estimators.supervisor.proof import ProvedStage
from rtobs.estimators.supervisor.stored import SupervisorNumbers
from rtobs.proofs.intervals import Interval
from rtobs.proofs.rounding import SLACK, expression_error

LARGEST_ANGLE_SAMPLE = 4 * math.pi
_WRAPPED = Interval(-3.2, 3.2)


def without_range(plant: SupervisedPlant) -> list[str]:
    """The signals that have no largest size, and so no largest rounding error."""
    model = plant.model
    wrapping, used = (
        set(model.x[plant.wraps]),
        symbols_in([*model.x, *plant.change, *model.measures]),
    )
    return [
        str(node)
        for node, side in plant.box.items()
        if node in used and node not in wrapping and not side.is_finite
    ]


def state_sides(plant: SupervisedPlant) -> list[Interval]:
    pairs = zip(plant.model.x, plant.wraps, strict=True)
    return [_WRAPPED if wraps else plant.box[x] for x, wraps in pairs]


def first_rounding(plant: SupervisedPlant) -> Floats:
    """Of an angle's first estimate, as it is wrapped."""
    error = _wrap_error(np.array(LARGEST_ANGLE_SAMPLE), plant.model.precision.roundoff)
    return np.where(plant.wraps, error, 0.0)


def rounding_within(
    numbers: SupervisorNumbers,
    plant: SupervisedPlant,
    stages: list[ProvedStage],
    limits: ErrorBounds,
) -> tuple[Rounding, Floats]:
    """The rounding, and the sizes of the observer's states, as long as `limits` hold."""
    model, unit = plant.model, plant.model.precision.roundoff
    tiny = 4 * model.precision.smallest_normal
    moves = np.zeros((len(model.sensors), plant.size))
    for stage in stages:
        if (j := stage.sensor) is not None:
            moves[j] = np.maximum(moves[j], stage.entering[:, 0] * limits.innovation[j])
    # An angle is wrapped once a step, so only that step's corrections carry it past half a turn.
    margins = np.where(plant.wraps, moves.sum(axis=0), limits.anywhere) * 1.01
    sides = [
        Interval(np.nextafter(side.low - margin, -np.inf), np.nextafter(side.high + margin, np.inf))
        for side, margin in zip(state_sides(plant), margins, strict=True)
    ]
    box = plant.box | dict(zip(model.x, sides, strict=True))
    sizes = np.array([side.magnitude for side in sides])

    def computed(sensor: int | None, start: Exprs | float) -> tuple[Floats, Floats]:
        evaluate = partial(_at, plant.equations(sensor), model.x)
        values = start + continued(plant, sensor, numbers.channel(sensor).slopes, model.x, evaluate)
        found = [expression_error(value, box, model.precision) for value in values]
        return np.array([side.magnitude for side, _ in found]), np.array([e for _, e in found])

    values, errors = computed(None, model.x)
    state: dict[int | None, Floats] = {None: errors + plant.wraps * _wrap_error(values, unit)}
    innovation = np.zeros(len(model.sensors))
    for j, is_angle in enumerate(model.sensor_space.wraps):
        (value,), (error,) = computed(j, 0.0)
        difference = limits.heard[j]
        if is_angle:
            difference = value + LARGEST_ANGLE_SAMPLE
            error += _wrap_error(difference, unit)
        # The sample was rounded too, on its way into the format.
        sample = value + error + difference
        innovation[j] = SLACK * (error + unit * (sample + 2 * difference) + tiny)
        if not sample < plant.absurd:
            innovation[j] = math.inf  # The code would take it for a missed one.
        state[j] = 2 * unit * (sizes + 2 * moves[j]) + tiny
    return Rounding(innovation, state), sizes


def _at(equations: Exprs, x: Exprs, z: Exprs) -> Exprs:
    return substitute(equations, dict(zip(x, z, strict=True)))


def _wrap_error(size: Floats, unit: float) -> Floats:
    """From 2 pi, its product and the difference. A wrong count of turns is no error."""
    return 4 * unit * (size + math.tau)

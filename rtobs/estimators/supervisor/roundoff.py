"""How far floating point can move the observer, while its state stays in a box."""

import math
from functools import partial

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.expr import Exprs
from rtobs.codegen.graph import substitute
from rtobs.estimators.supervisor.bounds import ErrorBounds, Rounding
from rtobs.estimators.supervisor.plant import SupervisedPlant
from rtobs.estimators.supervisor.proof import ProvedStage
from rtobs.estimators.supervisor.stored import SupervisorNumbers
from rtobs.proofs.intervals import Interval
from rtobs.proofs.rounding import SLACK, expression_error

# In turns: the largest sample or first estimate, and the largest value once it is wrapped.
_LARGEST_GIVEN, _LARGEST_WRAPPED = 2, 0.51


def state_sides(plant: SupervisedPlant) -> list[Interval]:
    halves = plant.model.bind(_LARGEST_WRAPPED * plant.space.periods).items()
    return [Interval(-half, half) if half else plant.box[x] for x, half in halves]


def first_rounding(plant: SupervisedPlant) -> Floats:
    """Of an angle's first estimate, as it is wrapped."""
    periods = plant.space.periods
    return _wrap_error(_LARGEST_GIVEN * periods, periods, plant.model.precision.roundoff)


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
    margins = np.where(plant.space.periods, moves.sum(axis=0), limits.anywhere) * 1.01
    sides = [
        Interval(np.nextafter(side.low - margin, -np.inf), np.nextafter(side.high + margin, np.inf))
        for side, margin in zip(state_sides(plant), margins, strict=True)
    ]
    box = plant.box | model.bind(sides)
    sizes = np.array([side.magnitude for side in sides])

    def computed(sensor: int | None, start: Exprs | float) -> tuple[Floats, Floats]:
        evaluate = partial(_at, plant, sensor)
        values = start + plant.continued(
            sensor, numbers.channel(sensor).slopes.centre, model.x, evaluate
        )
        found = [expression_error(value, box, model.precision) for value in values]
        return np.array([side.magnitude for side, _ in found]), np.array([e for _, e in found])

    values, errors = computed(None, model.x)
    state: dict[int | None, Floats] = {
        None: errors + _wrap_error(values, plant.space.periods, unit)
    }
    innovation = np.zeros(len(model.sensors))
    for j, period in enumerate(model.sensor_space.periods):
        (value,), (error,) = computed(j, 0.0)
        difference = value + _LARGEST_GIVEN * period if period else limits.heard[j]
        error += _wrap_error(difference, period, unit)
        # The sample was rounded too, on its way into the format.
        sample = value + error + difference
        innovation[j] = SLACK * (error + unit * (sample + 2 * difference) + tiny)
        if not sample < plant.absurd:
            innovation[j] = math.inf  # The code would take it for a missed one.
        state[j] = 2 * unit * (sizes + 2 * moves[j]) + tiny
    return Rounding(innovation, state), sizes


def _at(plant: SupervisedPlant, sensor: int | None, z: Exprs) -> Exprs:
    return substitute(plant.equations(sensor), plant.model.bind(z))


def _wrap_error(size: Floats, period: Floats, unit: float) -> Floats:
    """From the period, its product and the difference. A wrong count of turns is no error."""
    return np.where(period, 4 * unit * (size + period), 0.0)

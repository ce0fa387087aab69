"""What a certificate assumes of a plant: its ranges, its disturbance, and which states turn."""

import math
from collections.abc import Iterable
from itertools import compress

import numpy as np

from rtobs.base.errors import CheckFailed
from rtobs.base.floats import Floats
from rtobs.codegen.expr import Expr, Exprs
from rtobs.codegen.precision import Precision
from rtobs.model.direct_sensors import direct_sensors
from rtobs.model.model import Model
from rtobs.model.noise import NOISE_BOUND_STDS
from rtobs.model.periods import NEARLY_A_TURN, is_whole, shifts
from rtobs.model.space import Space
from rtobs.proofs.intervals import EVERYTHING, Interval

# In turns.
_UNDER_HALF = 3.14 / math.tau  # By more than rounding can blur the point at which a value wraps.
_OVER_HALF = 3.1416 / math.tau


class Assumptions:
    """A periodic state whose range is less than a turn is `confined`: an ordinary number.

    The others have no range, and their errors count up to whole turns, as `space` says. Given the
    `change` of the state in a step, only those whose turns the equations can tell are confined.
    """

    def __init__(self, model: Model, change: Exprs | None = None) -> None:
        self.model, whole, states = model, model.state_space, model.spec.states.values()
        widths = np.array([np.ptp(s.range) if s.range else np.inf for s in states])
        narrow = widths < NEARLY_A_TURN * whole.periods
        self.space = Space(whole.periods * (~narrow if change is None else 1), whole.scale)
        if change is not None:
            for _ in range(narrow.sum()):  # To confine one may make a turn of another tell.
                told = narrow & [key is not None for key in self._telling(change)]
                self.space = Space(self.space.periods * ~told, whole.scale)
        self.periodic = [*compress(model.states, self.space.wraps)]
        self.confined = [*compress(model.states, whole.wraps > self.space.wraps)]
        self.has_periodic_sensor = bool(model.sensor_space.wraps.any())
        ranges = [None if w else s.range for s, w in zip(states, self.space.wraps, strict=True)]
        ranges += [entry.range for entry in model.spec.inputs.values()]
        pairs = zip((*model.x, *model.u), ranges, strict=True)
        self.box = {node: Interval(*ends) if ends else EVERYTHING for node, ends in pairs}
        self.parameters = {p: widened(model.dynamics.box[p], model.precision) for p in model.p}
        """A settable one is to a proof as an input is: anywhere in its range, at every step."""
        plain = compress(zip(model.x, states, strict=True), ~whole.wraps)
        self.constraints = {node: state.bounds for node, state in plain if state.bounds}

    def without_range(self, used: set[Expr]) -> list[str]:
        """The states and `used` inputs with no largest size, and so no largest rounding error."""
        wanted = used.union(self.model.x).difference(self.model.x[self.space.wraps])
        return [
            str(node) for node, side in self.box.items() if node in wanted and not side.is_finite
        ]

    def may_wrap(self, innovations: Floats) -> Floats:
        """Each innovation's bound if it may reach half a turn, and be taken for another; else 0."""
        space = self.model.sensor_space
        return np.where(space.wraps & ~(innovations < _UNDER_HALF * space.periods), innovations, 0)

    def one_turn(self, signal: Expr, equations: Exprs) -> Interval | None:
        """Values of the signal that show every slope of the equations, if those repeat."""
        period = self.model.bind(self.model.state_space.periods.tolist()).get(signal) or math.tau
        repeats = None not in shifts(equations, signal, period)
        return Interval(-_OVER_HALF * period, _OVER_HALF * period) if repeats else None

    def require_periodic(self, change: Exprs) -> None:
        """Dropping a state's whole turns is harmless only if no equation can tell."""
        for name, key in zip(self.model.states, self._telling(change), strict=True):
            if key:
                raise CheckFailed(
                    f"No certificate: {key} may change when the angle {name} gains a whole turn."
                    f" Give {name} a range of less than a turn, or remove angle = true."
                )

    def _telling(self, change: Exprs) -> Iterable[str | None]:
        """For each state, an equation that a whole turn of it may change."""
        model = self.model
        keys = [*(f"states.{n}" for n in model.states), *(f"sensors.{n}" for n in model.sensors)]
        periods = [*self.space.periods, *model.sensor_space.periods]
        for node, period in zip(model.x, self.space.periods, strict=True):
            found = shifts([*change, *model.measures], node, period) if period else []
            rows = zip(keys, found, periods, strict=False)
            yield next((key for key, shift, own in rows if not is_whole(shift, own)), None)


def disturbance_bound(model: Model, least: Floats, linear_part: bool = False) -> Floats:
    """Per step. A state with no noise gets `least`, or the error's ellipsoid would be flat."""
    stds = np.sqrt(np.diag(model.noise.process_covariance(linear_part)))
    given = [
        NOISE_BOUND_STDS * std if state.noise_bound is None else state.noise_bound
        for state, std in zip(model.spec.states.values(), stds, strict=True)
    ]
    return np.asarray(np.maximum(given, least))


def initial_bound(model: Model) -> Floats:
    """A state that starts from a sample starts with that sample's error."""
    bounds: Floats = NOISE_BOUND_STDS * model.noise.initial_std
    for i, slopes in direct_sensors(model).items():
        coarsest = max(model.noise.sensor_bound[j] / abs(slope) for j, slope in slopes.items())
        bounds[i] = max(bounds[i], coarsest)
    return bounds


def widened(span: Interval, precision: Precision) -> Interval:
    """To the next numbers that the generated code can hold."""
    return Interval(*precision.round_towards(span, EVERYTHING).tolist())

"""The model as the certificate sees it: one step, a box, noise bounds and a cycle of stages."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rtobs.base.errors import CheckFailed
from rtobs.base.floats import Floats
from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.codegen.graph import ordered, substitute, symbols_in
from rtobs.estimators.supervisor.turns import turns_gained
from rtobs.frame.frame import Frame
from rtobs.model.dynamics import Dynamics
from rtobs.model.linear import LinearForm
from rtobs.model.model import Model
from rtobs.model.noise import NOISE_BOUND_STDS
from rtobs.proofs.intervals import EVERYTHING, Interval

MOST_STATES = 24
MOST_STAGES = 2500
MOST_STEP_OPERATIONS = 20_000
LONGEST_DELAY_STEPS = 256
_NEARLY_A_TURN = 6.0


class Stage(NamedTuple):
    """A correction by one sensor, or the prediction that ends a step."""

    phase: int
    sensor: int | None


def whole_step(dynamics: Dynamics) -> Exprs:
    """Next x less x, with the operations of `Dynamics.change` and its loop written out."""
    x, moved = dynamics.x, dynamics.substep
    for _ in range(dynamics.substeps - 1):
        moved = moved + substitute(dynamics.substep, dict(zip(x, x + moved, strict=True)))
    return as_exprs(moved + dynamics.jumps)


class SupervisedPlant:
    def __init__(self, model: Model) -> None:
        self.model, self.size = model, len(model.states)
        self.lag = max(model.sensor_delay)
        """The observer runs this many steps behind, where every sample has arrived."""
        self.period = math.lcm(*model.sensor_every)
        self.absurd = Frame(model, "").absurd
        """The size from which the generated code takes a value for an overflow."""
        self.box: dict[Expr, Interval] = {}
        self.wraps: list[bool] = []
        for node, state in zip(model.x, model.spec.states.values(), strict=True):
            # An angle that is confined to part of the circle is an ordinary number.
            confined = state.range is not None and np.ptp(state.range) < _NEARLY_A_TURN
            self.wraps.append(state.angle and not confined)
            self.box[node] = self._representable(None if self.wraps[-1] else state.range)
        for node, entry in zip(model.u, model.spec.inputs.values(), strict=True):
            self.box[node] = self._representable(entry.range)
        self._check_limits()

    @cached_property
    def stages(self) -> list[Stage]:
        timing = list(enumerate(zip(self.model.sensor_every, self.model.sensor_delay, strict=True)))
        return [
            Stage(phase, sensor)
            for phase in range(self.period)
            for sensor in (*(j for j, (every, age) in timing if (phase + age) % every == 0), None)
        ]

    @cached_property
    def change(self) -> Exprs:
        dynamics = self.model.dynamics
        if dynamics.substeps * len(ordered(dynamics.substep)) > MOST_STEP_OPERATIONS:
            raise CheckFailed(
                f"No certificate: a step of {dynamics.substeps} sub-steps has more than"
                f" {MOST_STEP_OPERATIONS:,} operations to enclose. Shorten dt."
            )
        return whole_step(dynamics)

    def equations(self, sensor: int | None) -> Exprs:
        return self.change if sensor is None else self.model.measures[sensor : sensor + 1]

    def keys(self, sensor: int | None) -> list[str]:
        """Where the spec has those equations."""
        if sensor is None:
            return [f"states.{name}" for name in self.model.states]
        return [f"sensors.{self.model.sensors[sensor]}"]

    def clipped(self, sensor: int | None) -> list[int]:
        """The states that the observer holds to their ranges before it evaluates the equations."""
        curved = symbols_in(LinearForm.of(self.equations(sensor), self.model.x).terms)
        return [i for i, x in enumerate(self.model.x) if x in curved and self.box[x].is_finite]

    def noise_bound(self, sensor: int | None) -> Floats:
        return self._disturbance if sensor is None else self.model.noise.sensor_bound[[sensor]]

    @cached_property
    def _disturbance(self) -> Floats:
        model = self.model
        spread = np.sqrt(np.diag(model.noise.process_covariance(linear_part=True)))
        given = [
            NOISE_BOUND_STDS * std if state.noise_bound is None else state.noise_bound
            for state, std in zip(model.spec.states.values(), spread, strict=True)
        ]
        # A state without noise still gets some room, or rounding would be its whole error.
        sizes = np.nan_to_num([self.box[x].magnitude for x in model.x], posinf=0)
        room = np.maximum(1e-6 * model.noise.initial_std, 16 * model.precision.roundoff * sizes)
        return np.asarray(np.maximum(given, np.where(room > 0, room, 1e-9)))

    def require_whole_turns(self) -> None:
        """Wrapping an angle is harmless only if no equation can tell."""
        model = self.model
        keys = [*self.keys(None), *(f"sensors.{name}" for name in model.sensors)]
        circular = [*self.wraps, *model.sensor_space.wraps]
        for angle in model.x[self.wraps]:
            gains = turns_gained([*self.change, *model.measures], angle)
            for key, gain, is_angle in zip(keys, gains, circular, strict=True):
                if gain is None or (gain.denominator != 1 if is_angle else gain != 0):
                    raise CheckFailed(
                        f"No certificate: {key} may change when the angle {angle} gains a whole"
                        f" turn. Give {angle} a range of less than a turn, or remove angle = true."
                    )

    def _representable(self, limits: tuple[float, float] | None) -> Interval:
        """The range, widened to the next numbers that the generated code can hold."""
        if limits is None:
            return EVERYTHING
        ends = self.model.precision.round(limits).astype(self.model.precision.dtype)
        beyond = np.nextafter(ends, np.array([-np.inf, np.inf], ends.dtype))
        low, high = ends.astype(float)
        return Interval(
            float(beyond[0] if low > limits[0] else low),
            float(beyond[1] if high < limits[1] else high),
        )

    def _check_limits(self) -> None:
        model = self.model
        if self.size > MOST_STATES:
            raise CheckFailed(f"No certificate: certify = true takes at most {MOST_STATES} states.")
        for node, side in self.box.items():
            # With one end infinite, the slopes would rest on a range that nothing else keeps to.
            if side is not EVERYTHING and not side.magnitude < self.absurd:
                table = "states" if str(node) in model.states else "inputs"
                raise CheckFailed(
                    f"No certificate: {table}.{node}.range reaches {self.absurd:g}, which counts as"
                    f" an overflow in {model.precision.name}. Narrow it, or remove it."
                )
        if self.lag > LONGEST_DELAY_STEPS:
            raise CheckFailed(
                f"No certificate: sensors.{model.sensors[model.sensor_delay.index(self.lag)]}.delay"
                f" is {self.lag} steps, and certify = true takes at most {LONGEST_DELAY_STEPS}."
            )
        stages = self.period + sum(self.period // every for every in model.sensor_every)
        if stages > MOST_STAGES:
            slowest = model.sensors[int(np.argmax(model.sensor_every))]
            raise CheckFailed(
                f"No certificate: the schedule repeats only after {stages:,} steps and samples, and"
                f" the limit is {MOST_STAGES:,}. Shorten sensors.{slowest}.period, make the periods"
                " multiples of each other, or lengthen dt."
            )

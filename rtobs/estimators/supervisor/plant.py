"""The model as the certificate sees it: one step, a box, noise bounds and a cycle of stages."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rtobs.base.errors import CheckFailed
from rtobs.base.floats import Floats
from rtobs.certificates.assumptions import Assumptions, disturbance_bound, widened
from rtobs.codegen import ops
from rtobs.codegen.expr import Exprs, as_exprs
from rtobs.codegen.graph import ordered, substitute, symbols_in
from rtobs.frame.frame import absurd_size
from rtobs.model.dynamics import Dynamics
from rtobs.model.linear import LinearForm
from rtobs.model.model import Model

MOST_STATES = 24
MOST_STAGES = 2500
MOST_STEP_OPERATIONS = 20_000
LONGEST_DELAY_STEPS = 256
_WIDE = 1000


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
        model = model.adjustable
        self.model, self.size = model, model.state_space.error_size
        self.lag = max(model.sensor_delay)
        """The observer runs this many steps behind, where every sample has arrived."""
        self.period = math.lcm(*model.sensor_every)
        self.absurd = absurd_size(model)
        """The size from which the generated code takes a value for an overflow."""
        self.assumed = Assumptions(model)
        self.space = self.assumed.space
        self.box = {node: widened(side, model.precision) for node, side in self.assumed.box.items()}
        self._check_limits()
        self.box |= self.assumed.parameters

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

    def continued(
        self, sensor: int | None, slopes: Floats, z: Exprs, evaluate: Callable[[Exprs], Exprs]
    ) -> Exprs:
        """The equations at z, continued beyond the ranges along `slopes`, the enclosure's centre.

        That keeps them inside it however far off z is, so only the true state has to stay in range.
        """
        x, inside = self.model.x, z.copy()
        curved = symbols_in(LinearForm.of(self.equations(sensor), x).terms)
        clipped = [i for i, node in enumerate(x) if node in curved and self.box[node].is_finite]
        for i in clipped:
            inside[i] = ops.clip(z[i], *self.box[x[i]])
        beyond = [ops.dot(row[clipped].tolist(), (z - inside)[clipped]) for row in slopes]
        return as_exprs(evaluate(inside) + np.array(beyond))

    def noise_bound(self, sensor: int | None) -> Floats:
        return self._disturbance if sensor is None else self.model.noise.sensor_bound[[sensor]]

    @cached_property
    def _disturbance(self) -> Floats:
        model = self.model
        # A state without noise still gets some room, or rounding would be its whole error.
        sizes = np.nan_to_num([self.box[x].magnitude for x in model.x], posinf=0)
        # A very wide range must not pass for a disturbance. Its rounding then goes uncovered.
        sizes = np.minimum(sizes, _WIDE * (abs(model.initial) + model.state_space.scale))
        room = np.maximum(1e-6 * model.noise.initial_std, 16 * model.precision.roundoff * sizes)
        least = 1e-9 * model.state_space.scale
        return disturbance_bound(model, np.where(room > 0, room, least), linear_part=True)

    @property
    def without_range(self) -> list[str]:
        return self.assumed.without_range(symbols_in([*self.change, *self.model.measures]))

    def _check_limits(self) -> None:
        model = self.model
        if self.size > MOST_STATES:
            raise CheckFailed(f"No certificate: certify = true takes at most {MOST_STATES} states.")
        for node, side in self.box.items():
            # With one end infinite, the slopes would rest on a range that nothing else keeps to.
            if self.assumed.box[node].is_finite and not side.magnitude < self.absurd:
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

"""The numbers that a design file stores for a supervisor."""

from collections.abc import Sized
from typing import Annotated

import numpy as np
from pydantic import ConfigDict, Field

from rtobs.base.errors import InputError
from rtobs.base.records import Number, Numbers, Positive, Record, require_shape
from rtobs.estimators.supervisor.plant import SupervisedPlant
from rtobs.estimators.supervisor.slopes import Slopes
from rtobs.frame.schedule import LARGEST_DEBT

Share = Annotated[Number, Field(gt=0, lt=1)]
Steps = Annotated[int, Field(strict=True, ge=0, le=LARGEST_DEBT)]


class Channel(Record):
    """The step's equations, or one sensor's."""

    slopes: Slopes
    noise_scale: list[Positive]
    """Noise counts in the inequality by the square of its size over this."""


class StageNumbers(Record):
    weight: Numbers
    """P, before the stage."""
    multipliers: list[Positive] = []
    gain: Numbers | None = None


class Misses(Record):
    """A missed sample adds its sensor's cost to a debt, of which each step repays 1."""

    growth: Annotated[Number, Field(ge=1, le=100)]
    """V may be this factor larger for each unit of debt."""
    costs: list[Annotated[Steps, Field(ge=1)]]
    limit: Steps

    @property
    def widening(self) -> float:
        """The tube's growth for each unit of debt, since the observer is then running blind."""
        return 1 / max(self.costs)


class Cap(Record):
    """An innovation within its sensor's entry raises the level to no more than `level`."""

    level: Positive
    innovations: list[Positive]


class Tube(Record):
    """The estimate stays within `reach` times a level of the observer's.

    The level is the largest innovation over its `innovation_scale`, fading by `memory` each step.
    """

    reach: list[Positive]
    innovation_scale: list[Positive]
    memory: Share
    first_level: Positive
    cap: Cap | None = None


class SupervisorAlarm(Record):
    """When to report a large innovation. No claim rests on it."""

    innovations: list[Positive]
    settling: Steps


class SupervisorNumbers(Record):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)
    contraction: Share
    step: Channel
    sensors: list[Channel]
    stages: list[StageNumbers]
    misses: Misses
    tube: Tube = Field(validation_alias="leash", serialization_alias="leash")
    alarm: SupervisorAlarm

    def channel(self, sensor: int | None) -> Channel:
        return self.step if sensor is None else self.sensors[sensor]

    def require_fits(self, plant: SupervisedPlant) -> None:
        size, sensors = plant.size, len(plant.model.sensors)
        _require_count("sensors", self.sensors, sensors)
        _require_count("stages", self.stages, len(plant.stages))
        _require_count("misses.costs", self.misses.costs, sensors)
        _require_count("leash.reach", self.tube.reach, size)
        _require_count("leash.innovation_scale", self.tube.innovation_scale, sensors)
        if self.tube.cap:
            _require_count("leash.cap.innovations", self.tube.cap.innovations, sensors)
        _require_count("alarm.innovations", self.alarm.innovations, sensors)
        for channel, height in [(self.step, size), *((channel, 1) for channel in self.sensors)]:
            channel.slopes.require_fits(height, size)
            _require_count("noise_scale", channel.noise_scale, height)
        for (_, sensor), stage in zip(plant.stages, self.stages, strict=True):
            require_shape("supervisor.stages.weight", stage.weight, size, size)
            ellipsoids = self.channel(sensor).slopes.ellipsoids
            _require_count("stages.multipliers", stage.multipliers, len(ellipsoids))
            if sensor is not None:
                gain = np.zeros(0) if stage.gain is None else stage.gain
                require_shape("supervisor.stages.gain", gain, size)


def _require_count(key: str, entries: Sized, count: int) -> None:
    if len(entries) != count:
        raise InputError(f"supervisor.{key}: has {len(entries)} entries; the model needs {count}.")

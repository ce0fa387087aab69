"""The numbers of a spec that tuning moves, as a vector that is zero at the spec's own values."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from rtobs.base.floats import Floats
from rtobs.model.spec import Spec

# A parameter moves by factors until it is this share of its guess, and can then pass through zero.
LINEAR_SHARE = 0.02
# A state without noise starts with this share of its initial_std, per root of a step.
SEED_NOISE = 1e-7
WIDEST_FACTOR = 1e6
THRESHOLDS = 0.05, 10.0


@dataclass(frozen=True)
class Variable:
    table: Literal["parameters", "states", "sensors"]
    name: str
    key: str
    given: float
    start: float

    @property
    def title(self) -> str:
        return self.name if self.table == "parameters" else f"{self.name}.{self.key}"


class Variables:
    """In order: process noise, sensor noise, Huber thresholds, and parameters marked `fit`."""

    def __init__(self, spec: Spec, fixed_thresholds: bool = False) -> None:
        self.spec, self.fixed_thresholds = spec, fixed_thresholds
        self.entries: list[Variable] = []
        for name, state in spec.states.items():
            per_step = SEED_NOISE * (state.initial_std or 1.0)
            seed = per_step if state.rate is None else per_step / spec.dt**0.5
            start = state.noise_std or seed
            self.entries.append(Variable("states", name, "noise_std", state.noise_std, start))
        for key in ("noise_std", "huber_threshold"):
            for name, sensor in spec.sensors.items():
                if key == "noise_std" or sensor.loss == "huber":
                    value = getattr(sensor, key)
                    self.entries.append(Variable("sensors", name, key, value, value))
        for name, parameter in spec.parameters.items():
            if parameter.fit:
                value = parameter.value
                self.entries.append(Variable("parameters", name, "value", value, value))
        self.start = np.array([entry.start for entry in self.entries])
        self.is_parameter = np.array([entry.table == "parameters" for entry in self.entries])
        self.is_process = np.array([entry.table == "states" for entry in self.entries])
        self.is_threshold = np.array([entry.key == "huber_threshold" for entry in self.entries])
        self.is_seed = self.is_process & np.array([entry.given == 0 for entry in self.entries])
        self._unit = np.where(self.start == 0, 1.0, LINEAR_SHARE * abs(self.start))

    def __len__(self) -> int:
        return len(self.entries)

    def values(self, position: Floats) -> Floats:
        swung = self._unit * np.sinh(position + np.arcsinh(self.start / self._unit))
        moved = np.where(self.is_parameter, swung, self.start * np.exp(position))
        return np.where(position == 0, self.start, moved)

    def slopes(self, position: Floats) -> Floats:
        values = self.values(position)
        return np.where(self.is_parameter, np.hypot(values, self._unit), values)

    def bounds(self) -> Floats:
        reach = np.log(WIDEST_FACTOR) * np.where(self.is_seed | self.is_parameter, 1.5, 1.0)
        bounds = np.column_stack([np.where(self.is_seed, 0.0, -reach), reach])
        allowed = np.log(np.divide(THRESHOLDS, self.start[self.is_threshold, None]))
        bounds[self.is_threshold] = np.clip(allowed, [-np.inf, 0], [0, np.inf])
        bounds[self.is_threshold & self.fixed_thresholds] = 0.0
        return bounds

    def stored(self, position: Floats) -> list[float]:
        """Six digits are plenty, and one that has not moved keeps exactly the spec's value."""
        rows = zip(self.entries, position, self.values(position), strict=True)
        return [float(f"{value:.6g}") if moved else entry.given for entry, moved, value in rows]

    def spec_at(self, position: Floats, onto: Spec | None = None) -> Spec:
        """Their own spec, or another for the same plant, with the values that have moved."""
        spec = onto or self.spec
        tables = {entry.table: dict(getattr(spec, entry.table)) for entry in self.entries}
        for entry, moved, value in zip(self.entries, position, self.stored(position), strict=True):
            if moved:
                table = tables[entry.table]
                table[entry.name] = table[entry.name].changed(**{entry.key: value})
        return spec.changed(**tables)

"""The numbers of a spec that tuning moves, as a vector that is zero at the spec's own values."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.expr import Exprs, as_exprs
from rtobs.model.entries import whole_name
from rtobs.model.noise import Levels
from rtobs.model.spec import Spec, State, error_states

# A parameter moves by factors until it is this share of its guess, and can then pass through zero.
LINEAR_SHARE = 0.02
# A state without noise starts with this share of its initial_std, per root of a step.
SEED_NOISE = 1e-7
WIDEST_FACTOR = 1e6
THRESHOLDS = 0.05, 10.0
Table = Literal["parameters", "states", "inputs", "sensors"]


@dataclass(frozen=True)
class Variable:
    table: Table
    name: str
    key: str
    given: float
    start: float
    shares: Mapping[str, float]
    """The lines of the spec that it sets, each to this multiple of itself."""
    limits: tuple[float, float] | None = None

    @property
    def title(self) -> str:
        return self.name if self.table == "parameters" else f"{self.name}.{self.key}"


class Variables:
    """In order: the noise of states, inputs and sensors, Huber thresholds, and `fit` parameters.

    One variable scales all the noise of a vector, unless its name is in `apart`.
    """

    def __init__(
        self, spec: Spec, fixed_thresholds: bool = False, apart: Collection[str] = ()
    ) -> None:
        self.spec, self.fixed_thresholds = spec, fixed_thresholds
        self.entries: list[Variable] = []
        for table, lines in self._noisy_tables().items():
            self.entries += _noises(table, lines, spec.dt, apart)
        for name in spec.logged_sensors:
            if spec.sensors[name].loss == "huber":
                value = spec.sensors[name].huber_threshold
                self.entries.append(
                    Variable("sensors", name, "huber_threshold", value, value, {name: 1})
                )
        for name, parameter in spec.parameters.items():
            if parameter.fit:
                value = parameter.value
                self.entries.append(
                    Variable("parameters", name, "value", value, value, {name: 1}, parameter.range)
                )
        self.start = np.array([entry.start for entry in self.entries])
        self.is_parameter = np.array([entry.table == "parameters" for entry in self.entries])
        self.is_process = np.array([entry.table == "states" for entry in self.entries])
        self.is_threshold = np.array([entry.key == "huber_threshold" for entry in self.entries])
        self.is_seed = self.is_process & np.array([entry.given == 0 for entry in self.entries])
        self._unit = np.where(self.start == 0, 1.0, LINEAR_SHARE * abs(self.start))

    def __len__(self) -> int:
        return len(self.entries)

    def levels(self, values: Exprs) -> Levels:
        """With these values in place of the spec's."""
        moved = {
            (entry.table, name, entry.key): share * value
            for entry, value in zip(self.entries, values, strict=True)
            for name, share in entry.shares.items()
        }

        def column(table: Table, key: str) -> Exprs:
            lines = self._noisy_tables()[table].items()
            return as_exprs([moved.get((table, n, key), getattr(line, key)) for n, line in lines])

        noise = column("states", "noise_std"), column("sensors", "noise_std")
        thresholds, inputs = column("sensors", "huber_threshold"), column("inputs", "noise_std")
        return Levels(*noise, thresholds, values[self.is_parameter], inputs)

    def of_states(self, marked: Iterable[bool]) -> list[bool]:
        """For each process noise, whether any of its states is marked."""
        names = {n for n, on in zip(error_states(self.spec.states), marked, strict=True) if on}
        return [not names.isdisjoint(e.shares) for e in self.entries if e.table == "states"]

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
        for k, entry in enumerate(self.entries):
            if entry.limits:
                ends = np.arcsinh(np.array([entry.start, *entry.limits]) / self._unit[k])
                bounds[k] = np.clip(ends[1:] - ends[0], *bounds[k])
        return bounds

    def stored(self, position: Floats) -> list[float]:
        """Six digits are plenty, and one that has not moved keeps exactly the spec's value."""
        rows = zip(self.entries, position, self.values(position), strict=True)
        return [
            float(np.clip(float(f"{value:.6g}"), *entry.limits or (-np.inf, np.inf)))
            if moved
            else entry.given
            for entry, moved, value in rows
        ]

    def spec_at(self, position: Floats, onto: Spec | None = None) -> Spec:
        """Their own spec, or another for the same plant, with the values that have moved."""
        spec = onto or self.spec
        tables = {entry.table: dict(getattr(spec, entry.table)) for entry in self.entries}
        for entry, moved, value in zip(self.entries, position, self.stored(position), strict=True):
            if moved:
                table = tables[entry.table]
                for name, share in entry.shares.items():
                    table[name] = table[name].changed(**{entry.key: share * value})
        return spec.changed(**tables)

    def _noisy_tables(self) -> dict[Table, Mapping[str, Any]]:
        spec = self.spec
        return {"states": error_states(spec.states), "inputs": spec.inputs, "sensors": spec.sensors}


def _noises(
    table: Table, lines: Mapping[str, Any], dt: float, apart: Collection[str]
) -> Iterator[Variable]:
    vectors: dict[str, dict[str, float]] = {}
    for name, line in lines.items():
        if line.noise_std or isinstance(line, State):
            vectors.setdefault(whole_name(name), {})[name] = line.noise_std or _seed(line, dt)
    for whole, starts in vectors.items():
        is_mixed = len({lines[name].noise_std > 0 for name in starts}) > 1
        groups = (
            {n: {n: s} for n, s in starts.items()}
            if whole in apart or is_mixed
            else {whole: starts}
        )
        for name, group in groups.items():
            start, given = max(group.values()), max(lines[n].noise_std for n in group)
            shares = {entry: own / start for entry, own in group.items()}
            yield Variable(table, name, "noise_std", given, start, shares)


def _seed(state: State, dt: float) -> float:
    per_step = SEED_NOISE * (state.initial_std or 1.0)
    return per_step if state.rate is None else per_step / dt**0.5

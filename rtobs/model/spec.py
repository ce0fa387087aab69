"""The spec: a plant, its sensors and what to build, as written in TOML."""

from collections.abc import Mapping
from itertools import pairwise
from math import prod
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    PlainValidator,
    StrictBool,
    field_validator,
    model_validator,
)

from rtobs.base.records import (
    NonNegative,
    Number,
    Positive,
    Range,
    Record,
    rising,
)
from rtobs.codegen.precision import PrecisionName
from rtobs.model.budget import Budget
from rtobs.model.entries import entry_names, shapes_of, whole_name
from rtobs.model.language import Entry, Formula, Name
from rtobs.model.log_settings import LogSettings
from rtobs.model.simulation_settings import SimulationSettings
from rtobs.model.terms import NetworkTerm
from rtobs.networks.activations import ActivationName
from rtobs.networks.network import Network, Widths

MOST_SIGNALS = 64
MOST_OUTPUTS = 256
MOST_DEFINITIONS = 20_000
MOST_TABLE_POINTS = 4096
MOST_SUBSTEPS = 1000
HUBER_THRESHOLD = 1.345
_CONTROLLER_KEYS = {
    None: ("law",),
    "rejecting": ("gains", "limits", "rho"),
    "network": ("hidden", "activation", "network", "tolerances"),
}

Unit = Annotated[str, Field(max_length=200)]
_Limit = Annotated[float, Field(strict=True, allow_inf_nan=True)]
_Limits = Annotated[tuple[_Limit, _Limit], AfterValidator(rising)]


def _gate(value: Any) -> Any:
    if value is False or (type(value) in (int, float) and 1 <= value <= 1e6):
        return value and float(value)
    raise ValueError("give standard deviations, from 1 to a million, or false for no gate")


class Parameter(Record):
    value: Number
    fit: StrictBool = False
    settable: StrictBool = False
    range: Range | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_number(cls, data: Any) -> Any:
        return data if isinstance(data, dict | Parameter) else {"value": data}

    @model_validator(mode="after")
    def _within_its_range(self) -> Self:
        if self.settable and not self.range:
            raise ValueError("a settable parameter needs range = [low, high]")
        if self.range and not self.settable:
            raise ValueError("range is for a parameter with settable = true")
        if self.range and not self.range[0] <= self.value <= self.range[1]:
            raise ValueError(f"the value {self.value:g} is outside its range")
        return self


class Table(Record):
    x: Annotated[list[Number], Field(min_length=2, max_length=MOST_TABLE_POINTS)]
    y: Annotated[list[Number], Field(max_length=MOST_TABLE_POINTS)]
    z: list[list[Number]] | None = None
    """With it, the table is a map over x and y, and this has a row for each x."""
    fit: StrictBool = False

    @model_validator(mode="before")
    @classmethod
    def _one_number_fills_a_map(cls, data: Any) -> Any:
        match data:
            case {"x": list(x), "y": list(y), "z": z} if z is not None:
                if len(x) * len(y) > MOST_TABLE_POINTS:
                    raise ValueError(f"a map has at most {MOST_TABLE_POINTS:,} values; use fewer")
                return data if isinstance(z, list) else {**data, "z": [[z] * len(y)] * len(x)}
        return data

    @model_validator(mode="after")
    def _is_function(self) -> Self:
        if self.z is None and len(self.x) != len(self.y):
            raise ValueError(f"x has {len(self.x)} entries and y has {len(self.y)}; match them")
        if self.z is not None and [*map(len, self.z)] != [len(self.y)] * len(self.x):
            raise ValueError(
                f"z needs {len(self.x)} rows, one for each x, of {len(self.y)} numbers each"
            )
        for key, knots in [("x", self.x), ("y", self.y)][: 1 if self.z is None else 2]:
            if len(knots) < 2 or any(after <= before for before, after in pairwise(knots)):
                raise ValueError(f"{key} must rise from each entry to the next; sort the points")
        return self


class Input(Record):
    unit: Unit = ""
    range: Range | None = None
    typical: Range | None = None
    """Where it usually lies, without a `range`. `design` writes in what logs show."""
    noise_std: NonNegative = 0.0
    noise_factor: Formula | None = None
    """Here and below, a `noise_std` that was written as a formula. The number then scales it."""


class State(Record):
    rotation: StrictBool = False
    """On each of a quaternion's entries. The last three hold the noise about x, y and z."""
    rate: Formula | None = None
    next: Formula | None = None
    noise_std: NonNegative = 0.0
    noise_factor: Formula | None = None
    initial: Number | None = None
    initial_formula: Formula | None = None
    initial_std: NonNegative | None = None
    unit: Unit = ""
    angle: StrictBool = False
    range: Range | None = None
    bounds: _Limits | None = None
    noise_bound: NonNegative | None = None

    @model_validator(mode="after")
    def _one_equation(self) -> Self:
        if (self.rate is None) == (self.next is None):
            raise ValueError("give one of rate (continuous time) and next (discrete time)")
        for key in ("next", "angle", "range", "bounds", "noise_bound") * self.rotation:
            if getattr(self, key) is not None and getattr(self, key) is not False:
                raise ValueError(f"a rotation has a rate, and takes no {key}")
        return self

    @property
    def nominal(self) -> float:
        """The start, unless the caller or a first sample gives another."""
        return 0.0 if self.initial is None else self.initial

    @property
    def nominal_std(self) -> float:
        return 1.0 if self.initial_std is None else self.initial_std


class Sensor(Record):
    measures: Formula
    noise_std: Positive
    noise_factor: Formula | None = None
    value: Formula | None = None
    """The sample, in place of a column."""
    when: Formula | None = None
    unit: Unit = ""
    period: Positive | None = None
    delay: NonNegative = 0.0
    delay_input: Entry | None = None
    """A `delay` that was written as an input. The number is then the top of its range."""
    angle: StrictBool = False
    wraps: StrictBool = True
    """False where the reading never wraps, whatever its equation suggests."""
    loss: Literal["quadratic", "huber"] = "quadratic"
    huber_threshold: Positive = HUBER_THRESHOLD
    noise_bound: Positive | None = None
    range: _Limits | None = None
    """A sample at or beyond either end is saturated."""
    gate: Annotated[float | bool, PlainValidator(_gate)] | None = None
    gate_timeout: Positive | None = None
    takes_turns: StrictBool = False

    @model_validator(mode="after")
    def _has_a_sample_for_any_turn(self) -> Self:
        if self.takes_turns and (
            self.value is None or self.period or self.delay or self.delay_input
        ):
            raise ValueError("takes_turns is for a sensor with a value, and no period or delay")
        return self


class EstimatorChoice(Record):
    """Further keys belong to the kind, which checks them."""

    model_config = ConfigDict(extra="allow")
    kind: str = "neural"
    precision: PrecisionName = "float32"


class ControllerSettings(Record):
    kind: Literal["network", "rejecting"] | None = None
    """These two are generated with the observer. Without one, `law` is only simulated."""
    law: dict[Entry, Formula] = {}
    """Inputs as expressions of the estimated states."""

    gains: list[Number] | None = None
    limits: list[Positive] | None = None
    rho: Positive | None = None

    hidden: Widths | None = None
    activation: ActivationName | None = None
    network: str | Network | None = None
    tolerances: dict[Entry, Positive] | None = None
    """Sizes of states and inputs that cost alike."""

    @model_validator(mode="after")
    def _keys_suit_the_kind(self) -> Self:
        for kind, keys in _CONTROLLER_KEYS.items():
            for key in keys:
                if getattr(self, key) and kind != self.kind:
                    remedy = f'set kind = "{kind}"' if kind else "remove kind"
                    raise ValueError(f"{key} is for another kind of controller; {remedy}")
        if self.kind == "rejecting" and not (self.gains and self.limits):
            raise ValueError('kind = "rejecting" needs gains and limits')
        return self


class Spec(Record):
    version: Literal[1] = 1
    name: Annotated[str, Field(min_length=1, max_length=64)]
    dt: Positive
    inputs_act: Literal["after", "before"] = "after"
    varying_dt: StrictBool = False
    integrator: (
        Literal["rk4", "exponential1", "exponential2", "exponential2c", "exponential4"] | None
    ) = None
    """`design` writes in the exponential one that it chooses."""
    substeps: Annotated[int, Field(strict=True, ge=1, le=MOST_SUBSTEPS)] | None = None
    varying_substeps: StrictBool = False
    """Each step takes as many as it needs, up to `substeps`. `design` writes it in."""
    parameters: Annotated[dict[Entry, Parameter], Field(max_length=MOST_DEFINITIONS)] = {}
    tables: Annotated[dict[Name, Table], Field(max_length=MOST_SIGNALS)] = {}
    networks: Annotated[dict[Name, NetworkTerm], Field(max_length=MOST_SIGNALS)] = {}
    inputs: Annotated[dict[Entry, Input], Field(max_length=MOST_SIGNALS)] = {}
    define: Annotated[dict[Name, Formula], Field(max_length=MOST_DEFINITIONS)] = {}
    states: Annotated[dict[Entry, State], Field(min_length=1, max_length=MOST_SIGNALS)]
    sensors: Annotated[dict[Entry, Sensor], Field(max_length=MOST_SIGNALS)] = {}
    outputs: Annotated[dict[Name, Formula], Field(max_length=MOST_OUTPUTS)] = {}
    estimator: EstimatorChoice = EstimatorChoice()
    simulation: SimulationSettings | None = None
    controller: ControllerSettings | None = None
    log: LogSettings = LogSettings()
    budget: Budget = Budget()

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        require_distinct(self, "parameters", "tables", "networks", "inputs", "define", "states")
        # Expressions never name a sensor, so it only has to differ from log columns.
        require_distinct(self, "inputs", "states", "sensors")
        require_distinct(self, "states", "outputs")
        for table in ("states", "outputs"):
            if "status" in getattr(self, table):
                raise ValueError(f"{table}.status: estimates have a column of this name; rename it")
        for name, state in self.states.items() if self.varying_dt else ():
            if state.next is not None:
                raise ValueError(f"states.{name}.next: with varying_dt, give a rate instead")
        if self.simulation and self.simulation.intervals and not self.varying_dt:
            raise ValueError("simulation.intervals: uneven steps need varying_dt = true")
        is_counted = self.substeps and not (self.is_exponential or self.varying_dt)
        if self.varying_substeps and not is_counted:
            raise ValueError("varying_substeps: it needs substeps of rk4, and no varying_dt")
        for name in (name for name, line in self.inputs.items() if line.range and line.typical):
            raise ValueError(f"inputs.{name}.typical: is for an input with no range; remove it")
        if self.controller and self.inputs_act == "before":
            raise ValueError("inputs_act: a controller's inputs act after the estimate; remove it")
        return self

    @model_validator(mode="after")
    def _whole_vectors(self) -> Self:
        for table in ("parameters", "inputs", "states", "sensors"):
            names = iter(getattr(self, table))
            for name, shape in shapes_of(getattr(self, table)).items():
                if prod(shape) > MOST_DEFINITIONS or any(
                    next(names, None) != entry for entry in entry_names(name, shape)
                ):
                    raise ValueError(f"{table}.{name}: write a vector on one line, with its size")
        for name, shape in shapes_of(n for n, s in self.states.items() if s.rotation).items():
            whole = all(self.states[entry].rotation for entry in entry_names(name, shape))
            if shape != (4,) or not whole or f"{name}[4]" in self.states:
                raise ValueError(f"states.{name}: a rotation has four entries; give it no size")
        return self

    @field_validator("sensors")
    @classmethod
    def _logged_first(cls, sensors: dict[str, Sensor]) -> dict[str, Sensor]:
        """So a sensor has one index, whether among them all or in y."""
        return dict(sorted(sensors.items(), key=lambda line: line[1].value is not None))

    def in_precision(self, name: PrecisionName) -> Self:
        return self.changed(estimator=self.estimator.changed(precision=name))

    @property
    def controller_kind(self) -> str | None:
        """Of the controller that is generated with the estimator, if there is one."""
        return self.controller.kind if self.controller else None

    @property
    def is_exponential(self) -> bool:
        """Whether it names an exponential integrator."""
        return self.integrator not in (None, "rk4")

    @property
    def logged_sensors(self) -> list[str]:
        return [name for name, sensor in self.sensors.items() if sensor.value is None]


def rotations_in(states: Mapping[str, State]) -> list[int]:
    """Where each quaternion begins."""
    return [i for i, (n, s) in enumerate(states.items()) if s.rotation and n.endswith("[0]")]


def error_states(states: Mapping[str, State]) -> dict[str, State]:
    """The line of each entry of an error or a noise: all but the first of each quaternion."""
    return {n: s for n, s in states.items() if not (s.rotation and n.endswith("[0]"))}


def require_distinct(spec: Record, *tables: str) -> None:
    owners: dict[str, str] = {}
    for table in tables:
        for name in map(whole_name, getattr(spec, table)):
            if (other := owners.setdefault(name, table)) != table:
                raise ValueError(f"{table}.{name}: [{other}] has this name too; rename one")

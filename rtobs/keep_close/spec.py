"""The keep-close spec: a plant, an ideal law, uncertainty and a network, as written in TOML."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, StrictBool, model_validator

from rtobs.base.errors import InputError
from rtobs.base.records import (
    Count,
    NonNegative,
    Number,
    Positive,
    Range,
    Record,
    located,
    read_toml,
)
from rtobs.codegen.precision import PrecisionName
from rtobs.keep_close.uncertainty import Uncertainty
from rtobs.model.budget import Budget
from rtobs.model.language import Formula, Name
from rtobs.model.spec import (
    MOST_DEFINITIONS,
    MOST_SIGNALS,
    Parameter,
    Table,
    Unit,
    require_distinct,
)
from rtobs.networks.activations import ActivationName
from rtobs.networks.network import MOST_LAYERS, MOST_NEURONS

MOST_STATES, MOST_BLOCKS = 12, 8
Form = Literal["residual", "paper"]
FORMS: tuple[Form, ...] = ("residual", "paper")


def _around_zero(ends: tuple[float, float]) -> tuple[float, float]:
    if not ends[0] < 0 < ends[1]:
        raise ValueError("must have 0 inside it; measure the quantity from its resting value")
    return ends


Around = Annotated[Range, AfterValidator(_around_zero)]


class LoopState(Record):
    rate: Formula
    reference_rate: Formula | None = None
    range: Around
    initial: Around | None = None
    unit: Unit = ""


class ReferenceInput(Record):
    range: Around
    unit: Unit = ""


class Combination(Record):
    value: Formula
    range: Around | None = None


class SchedulingVariable(Record):
    value: Formula
    range: Range


class NetworkSettings(Record):
    inputs: Annotated[list[Name], Field(min_length=1, max_length=2 * MOST_STATES)] | None = None
    file: str | None = None
    trim: StrictBool | None = None
    hidden: Annotated[list[Annotated[Count, Field(ge=1)]], Field(max_length=MOST_LAYERS)] = [8]
    activation: ActivationName | list[ActivationName] = "tanh"
    shortcut: StrictBool = True
    weight_decay: NonNegative | None = None
    iterations: Annotated[Count, Field(ge=1, le=100_000)] = 1500
    seed: Count = 0
    hold: StrictBool = False
    precision: PrecisionName = "float32"

    @model_validator(mode="after")
    def _layers_agree(self) -> Self:
        if len(self.activations) != len(self.hidden):
            raise ValueError("give one activation, or one for each entry of hidden")
        if sum(self.hidden) > MOST_NEURONS:
            raise ValueError(f"hidden has {sum(self.hidden)} neurons; the limit is {MOST_NEURONS}")
        if self.inputs and len(set(self.inputs)) < len(self.inputs):
            raise ValueError("inputs lists a name twice")
        return self

    @property
    def activations(self) -> list[str]:
        chosen = self.activation
        return [chosen] * len(self.hidden) if isinstance(chosen, str) else chosen

    @property
    def decay(self) -> float:
        """Without a shortcut the neurons carry the linear part too, and must be gentler."""
        default = 1e-5 if self.shortcut else 1e-3
        return default if self.weight_decay is None else self.weight_decay

    @property
    def is_trimmed(self) -> bool:
        return self.file is None if self.trim is None else self.trim


class AnalysisSettings(Record):
    form: Form | Literal["best"] = "best"
    filters: StrictBool = True


class Scenario(Record):
    duration: Positive
    references: dict[Name, Formula] = {}
    initial: dict[Name, Number] = {}
    show: Annotated[list[Formula], Field(max_length=6)] = []
    goals: dict[str, Formula] = {}


class KeepCloseSpec(Record):
    version: Literal[1] = 1
    name: Annotated[str, Field(min_length=1, max_length=64)]
    dt: Positive
    parameters: Annotated[dict[Name, Parameter], Field(max_length=MOST_DEFINITIONS)] = {}
    tables: Annotated[dict[Name, Table], Field(max_length=MOST_SIGNALS)] = {}
    define: Annotated[dict[Name, Formula], Field(max_length=MOST_DEFINITIONS)] = {}
    references: Annotated[dict[Name, ReferenceInput], Field(min_length=1, max_length=MOST_STATES)]
    schedules: Annotated[dict[Name, SchedulingVariable], Field(max_length=MOST_STATES)] = {}
    states: Annotated[dict[Name, LoopState], Field(min_length=1, max_length=MOST_STATES)]
    signals: Annotated[dict[Name, Combination], Field(max_length=MOST_STATES)] = {}
    ideal: Annotated[dict[Name, Formula], Field(min_length=1, max_length=MOST_STATES)]
    uncertainty: Annotated[dict[Name, Uncertainty], Field(max_length=MOST_BLOCKS)] = {}
    outputs: Annotated[dict[Name, Formula], Field(max_length=MOST_STATES)] = {}
    controller: NetworkSettings = NetworkSettings()
    analysis: AnalysisSettings = AnalysisSettings()
    scenarios: Annotated[dict[str, Scenario], Field(max_length=8)] = {}
    budget: Budget = Budget()
    # A `Scope` asks for these two tables, which this kind of spec lacks.
    sensors: ClassVar[dict[str, Any]] = {}
    networks: ClassVar[dict[str, Any]] = {}

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        tables = "parameters tables define references schedules states signals ideal uncertainty"
        require_distinct(self, *tables.split())
        return self

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a TOML spec. Its name defaults to the file's."""
        data = read_toml(Path(path))
        with located(path):
            if "ideal" not in data:
                raise InputError(
                    "has no [ideal] law, so it is no keep-close spec. `rtobs demo robot-arm` writes"
                    " one to start from."
                )
            return cls.parse({"name": Path(path).stem[:64], **data})

"""The spec's [simulation] table."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, StrictBool, model_validator

from rtobs.base.records import Count, NonNegative, Number, Positive, Range, Record, rising
from rtobs.model.language import Entry, Formula

Fraction = Annotated[float, Field(strict=True, ge=0, le=1)]


class Signal(Record):
    """An expression, or a random process."""

    value: Formula | None = None
    kind: Literal["steps", "noise"] | None = None
    rate: Positive | None = None
    """Steps per second on average, or the noise's bandwidth in radians per second."""
    range: Range = (-1.0, 1.0)
    std: NonNegative = 1.0

    @model_validator(mode="before")
    @classmethod
    def _bare_expression(cls, data: Any) -> Any:
        return data if isinstance(data, dict | Signal) else {"value": data}

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if (self.value is None) == (self.kind is None) or (self.kind == "steps" and not self.rate):
            raise ValueError('give an expression, kind = "noise", or kind = "steps" with a rate')
        return self


class Jumps(Record):
    rate: Positive
    std: NonNegative


class TrueState(Record):
    """Changes to a state of the model, or a state that only the true plant has."""

    rotation: StrictBool | None = None
    rate: Formula | None = None
    next: Formula | None = None
    value: Formula | None = None
    noise_std: NonNegative | None = None
    initial: Number | None = None
    initial_std: NonNegative | None = None
    jumps: Jumps | None = None

    @model_validator(mode="after")
    def _one_equation(self) -> Self:
        if sum(text is not None for text in (self.rate, self.next, self.value)) > 1:
            raise ValueError("give only one of rate, next and value")
        return self


class Outliers(Record):
    fraction: Fraction = 0.01
    size: NonNegative = 50.0
    """Their standard deviation, in multiples of the sensor's."""


class TrueSensor(Record):
    measures: Formula | None = None
    noise_std: Formula | None = None
    resolution: Positive | None = None
    outliers: Outliers | None = None
    missing: Fraction | None = None


class SimulationSettings(Record):
    duration: Positive | None = None
    seed: Count = 0
    intervals: Annotated[tuple[Positive, Positive], AfterValidator(rising)] | None = None
    """The shortest and the longest time between rows."""
    outliers: Outliers | None = None
    missing: Fraction = 0.0
    parameters: dict[Entry, Number] = {}
    signals: dict[Entry, Signal] = {}
    inputs: dict[Entry, Signal] = {}
    states: dict[Entry, TrueState] = {}
    sensors: dict[Entry, TrueSensor] = {}

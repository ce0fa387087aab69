"""The spec's [log] table: where each signal stands in the user's files."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rtobs.base.records import Number, Record

TimeUnit = Literal["s", "ms", "us", "ns", "min", "h"]


class Column(Record):
    """The signal is `scale` times the cell, plus `offset`."""

    column: Annotated[str, Field(min_length=1)] | None = None
    scale: Number | None = None
    offset: Number = 0.0

    @model_validator(mode="before")
    @classmethod
    def _bare_header(cls, data: Any) -> Any:
        return {"column": data} if isinstance(data, str) else data

    @field_validator("scale")
    @classmethod
    def _keeps_the_signal(cls, scale: float | None) -> float | None:
        if scale == 0:
            raise ValueError("must not be 0")
        return scale


class TimeColumn(Column):
    unit: TimeUnit | None = None
    format: str | None = None
    """Of date-times, in strftime's codes."""

    @model_validator(mode="after")
    def _one_meaning(self) -> Self:
        if sum(given is not None for given in (self.scale, self.unit, self.format)) > 1:
            raise ValueError("give only one of scale, unit and format")
        return self


class LogSettings(Record):
    time: TimeColumn = TimeColumn()
    clock: Literal["column", "rows"] = "column"
    """With "rows" there is no time column, and each row is one step."""
    columns: dict[str, Column] = {}
    decimal: Literal[".", ","] | None = None
    encoding: Literal["utf-8", "utf-16", "cp1252"] = "utf-8"

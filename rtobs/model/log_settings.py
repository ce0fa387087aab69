"""The spec's [log] table: where each signal stands in the user's files."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rtobs.base.errors import InputError
from rtobs.base.records import Number, Record
from rtobs.model.entries import described, entry_names, shapes_of

TimeUnit = Literal["s", "ms", "us", "ns", "min", "h"]


class Column(Record):
    """The signal is `scale` times the cell, plus `offset`."""

    column: Annotated[str, Field(min_length=1)] | None = None
    columns: list[Any] | None = None
    """A vector's, one for each entry."""
    scale: Number | None = None
    offset: Number = 0.0

    @model_validator(mode="before")
    @classmethod
    def _bare_header(cls, data: Any) -> Any:
        if isinstance(data, list):
            return {"columns": data}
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

    def unfolded(self, signals: Iterable[str]) -> Self:
        """With a rule for each entry in place of a vector's."""
        shapes, rules = shapes_of(signals), dict[str, Column]()
        for name, rule in self.columns.items():
            shape, key = shapes.get(name), f"log.columns.{name}"
            if shape is None or not (shape or rule.columns):
                rules[name] = rule
                continue
            if rule.column is not None or (rule.columns and (len(rule.columns),) != shape):
                remedy = f"columns = [...] with {shape[0]} entries" if shape else "one column"
                raise InputError(f"{key}: {name} is {described(shape)}, so give {remedy}.")
            shared = rule.model_dump(exclude={"columns"}, exclude_unset=True)
            for i, entry in enumerate(entry_names(name, shape)):
                own = rule.columns[i] if rule.columns else {}
                own = own if isinstance(own, dict) else {"column": own}
                rules.setdefault(entry, Column.parse(shared | own, key))
        return self.changed(columns=rules)

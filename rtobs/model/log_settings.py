"""The spec's [log] table: where each signal stands in the user's files."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, field_validator, model_validator

from rtobs.base.errors import InputError
from rtobs.base.records import Number, Record
from rtobs.model.entries import described, entry_names, shapes_of

TimeUnit = Literal["s", "ms", "us", "ns", "min", "h"]
Cell = str | float
Header = str | int
"""A column's name, or its position from 1."""


def _header(given: Any) -> Any:
    if not ((isinstance(given, str) and given) or (type(given) is int and given > 0)):
        raise ValueError("must be a column's name, or its position counted from 1")
    return given


def _cells(given: Any) -> Any:
    cells = given if isinstance(given, list) else [given]
    if not all(isinstance(cell, str | int | float) for cell in cells):
        raise ValueError("must be a number, a text or a list of those")
    return [cell if isinstance(cell, str) or math.isfinite(cell) else str(cell) for cell in cells]


def _some(cells: list[Cell]) -> list[Cell]:
    if not cells:
        raise ValueError("must not be empty")
    return cells


Cells = Annotated[list[Cell], BeforeValidator(_cells)]
Where = dict[str, Annotated[Cells, AfterValidator(_some)]]


class Column(Record):
    """The signal is `scale` times the cell, plus `offset`."""

    column: Annotated[Header, BeforeValidator(_header)] | None = None
    columns: list[Any] | None = None
    """A vector's, one for each entry."""
    scale: Number | None = None
    offset: Number = 0.0
    missing: Cells | None = None
    """Cells that mean no reading, as the file has them."""
    where: Where | None = None
    """The signal's rows are those in which each of these columns has one of its values."""

    @model_validator(mode="before")
    @classmethod
    def _bare_header(cls, data: Any) -> Any:
        if isinstance(data, list):
            return {"columns": data}
        return {"column": data} if isinstance(data, str | int) else data

    @field_validator("scale")
    @classmethod
    def _keeps_the_signal(cls, scale: float | None) -> float | None:
        if scale == 0:
            raise ValueError("must not be 0")
        return scale


class TimeColumn(Column):
    """With two `columns`, the time is their sum, and `unit` is that of the second."""

    unit: TimeUnit | None = None
    format: str | None = None
    """Of date-times, in strftime's codes."""

    @model_validator(mode="after")
    def _one_meaning(self) -> Self:
        if sum(given is not None for given in (self.scale, self.unit, self.format)) > 1:
            raise ValueError("give only one of scale, unit and format")
        if self.missing or self.where:
            raise ValueError("missing and where belong to a signal, or directly under [log]")
        if self.columns is not None:
            if len(self.columns) != 2 or self.column is not None:
                raise ValueError('give one column, or two as in columns = ["date", "time"]')
            for header in self.columns:
                _header(header)
        return self


class LogSettings(Record):
    time: TimeColumn = TimeColumn()
    clock: Literal["column", "rows"] = "column"
    """With "rows" there is no time column, and each row is one step."""
    columns: dict[str, Column] = {}
    missing: Cells | None = None
    where: Where | None = None
    """These two add to every signal's own."""
    sheet: str | None = None
    """The sheet, structure or topic for the signals whose columns name none."""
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
            whole = rule.column if isinstance(rule.column, str) and not rule.columns else None
            if rule.column != whole or (rule.columns and (len(rule.columns),) != shape):
                remedy = f"columns = [...] with {shape[0]} entries" if shape else "one column"
                raise InputError(f"{key}: {name} is {described(shape)}, so give {remedy}.")
            shared = rule.model_dump(exclude={"columns"}, exclude_unset=True)
            for i, entry in enumerate(entry_names(name, shape)):
                own = rule.columns[i] if rule.columns else {}
                own = entry_names(whole, shape)[i] if whole else own
                own = own if isinstance(own, dict) else {"column": own}
                rules.setdefault(entry, Column.parse(shared | own, key))
        return self.changed(columns=rules)

"""Which column of a table holds which signal, and in what unit."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from rtobs.base.errors import InputError
from rtobs.logs import units
from rtobs.model.log_settings import Column, LogSettings, TimeColumn
from rtobs.model.model import Model

TIME = ""  # No signal can have this name.
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0}
_TIME_HEADERS = ("t", "time", "timestamp", "datetime", "date")
_SPELLINGS = {
    "s": "sec secs second seconds",
    "ms": "msec millis millisecond milliseconds",
    "us": "\N{GREEK SMALL LETTER MU}s usec micros microsecond microseconds",
    "ns": "nsec nanosecond nanoseconds",
    "min": "minute minutes",
    "h": "hr hour hours",
}
_TIME_UNITS = {word: unit for unit, more in _SPELLINGS.items() for word in (unit, *more.split())}
_TIME_WITH_UNIT = re.compile(rf"(?:{'|'.join(_TIME_HEADERS)})[ _/]*({'|'.join(_TIME_UNITS)})")
# An index, as in q[0], is part of the name.
_NAME_WITH_UNIT = re.compile(r"(.+?)\s*[(\[](?!\d+[)\]])(.*)[)\]]")


@dataclass(frozen=True)
class Source:
    """A column of the table, and the rule that turns it into a signal."""

    index: int
    header: str
    rule: Column
    unit: str = ""


@dataclass
class Wanted:
    """The model's signals, and the user's rules for finding them."""

    model: Model
    settings: LogSettings
    signals: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.signals = [*self.model.inputs, *self.model.sensors, *self.model.states]

    def rule(self, name: str) -> Column:
        return self.settings.time if name == TIME else self.settings.columns.get(name, Column())

    def find(self, headers: Sequence[str]) -> dict[str, list[Source]]:
        """For each signal that is there, the columns that match it best."""
        found: dict[str, list[Source]] = {}
        for name in self.signals:
            if sources := self._sources(name, [name], headers):
                found[name] = sources
        # A signal called T must not claim the clock's column, nor one called x that of X.
        exact = {s.index for name, ss in found.items() for s in ss if s.header == name}
        if self.settings.clock == "column":
            free = ["" if index in exact else header for index, header in enumerate(headers)]
            if sources := self._sources(TIME, _TIME_HEADERS, free) or _suffixed(free, self):
                found[TIME] = sources
                exact.add(sources[0].index)
        found = {
            name: sources
            for name, sources in found.items()
            if name == TIME
            or sources[0].rule.column
            or sources[0].header == name
            or sources[0].index not in exact
        }
        # A sensor's column is never also truth: tuning would learn to copy the sensor.
        sampled = {found[name][0].index for name in self.model.sensors if name in found}
        copies = {n for n in self.model.states if n in found and found[n][0].index in sampled}
        return {name: sources for name, sources in found.items() if name not in copies}

    def choose(self, headers: Sequence[str]) -> dict[str, Source]:
        found = self.find(headers)
        for name, (first, *others) in found.items():
            if others:
                raise InputError(
                    f"columns {first.index + 1} and {others[0].index + 1}, {first.header!r} and"
                    f" {others[0].header!r}, could both be {name or 'the time'}. Rename one."
                )
        return {name: sources[0] for name, sources in found.items()}

    def conversion(self, name: str, source: Source) -> tuple[float, float]:
        """The scale and the offset that bring a column to its signal's unit."""
        rule, unit = source.rule, re.sub(r"^[(\[]([^(\[]*)[)\]]$", r"\1", source.unit).strip()
        if rule.scale is not None:
            return rule.scale, rule.offset
        if isinstance(rule, TimeColumn):
            if known := rule.unit or _TIME_UNITS.get(unit.casefold()):
                return SECONDS[known], rule.offset
            with suppress(ValueError):  # Such as (UTC). The pace of the rows is checked later.
                return units.conversion(unit, "s")[0], rule.offset
            return 1.0, rule.offset
        own = self.model.unit(name)
        try:
            scale, offset = units.conversion(unit, own)
            if scale != 1 and rule.offset:
                raise ValueError("the unit of its offset is unclear")
            if scale != 1 and source.header.isupper() and unit.startswith("M"):
                raise ValueError("in capitals, M could be milli or mega")
        except ValueError as reason:
            # The user chose this column, whose brackets may hold no unit, as in V(out).
            if isinstance(reason, units.Unrelated) and rule.column:
                return 1.0, rule.offset
            raise InputError(
                f"column {source.header!r} is in {unit[:40]}, and the spec has {name} in {own}:"
                f" {reason}. Give the factor under [log.columns], as {name} = {{ scale = ... }},"
                " even if it is 1."
            ) from None
        return scale, rule.offset or offset

    def _sources(self, name: str, defaults: Sequence[str], headers: Sequence[str]) -> list[Source]:
        rule = self.rule(name)
        if rule.column is None:
            return next((s for d in defaults if (s := _matches(d, headers, rule))), [])
        # A file with the signal's own name, such as a simulation, is already in its unit.
        plain = rule if _plain(rule.column) == _plain(defaults[0]) else type(rule)()
        return _matches(rule.column, headers, rule) or _matches(defaults[0], headers, plain)


def _matches(wanted: str, headers: Sequence[str], rule: Column) -> list[Source]:
    split = [_NAME_WITH_UNIT.fullmatch(header) for header in headers]
    bare = [parts[1] if parts else header for parts, header in zip(split, headers, strict=True)]
    for names, spell in ((headers, str), (bare, str), (headers, _plain), (bare, _plain)):
        sources = [
            Source(index, headers[index], rule, parts[2] if parts else "")
            for index, (name, parts) in enumerate(zip(names, split, strict=True))
            if spell(name) == spell(wanted)
        ]
        if sources:
            return sources
    return []


def _suffixed(headers: Sequence[str], wanted: Wanted) -> list[Source]:
    """Time columns such as time_ms."""
    rule = wanted.settings.time
    matches = enumerate(_TIME_WITH_UNIT.fullmatch(header.casefold()) for header in headers)
    return [Source(i, headers[i], rule, m[1]) for i, m in matches if m and rule.column is None]


def _plain(name: str) -> str:
    return "_".join(name.casefold().split())

"""Which column of a table holds which signal, and in what unit."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from rtobs.base.errors import InputError, suggest
from rtobs.logs import units
from rtobs.model.log_settings import Cell, Column, Header, LogSettings, TimeColumn
from rtobs.model.model import Model

# No signal can have these names.
TIME = ""
ADDED_TIME = "+"  # The second of two time columns.
DATE = "@"  # Beside a time column. It counts only if that holds times of day.
CLOCK = (TIME, ADDED_TIME, DATE)
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0}
_CLAIMED = "\n"  # Stands for a header that a signal has taken.
_TIME_HEADERS = ("t", "time", "timestamp", "datetime", "date")
_SPELLINGS = {
    "s": "sec secs second seconds",
    "ms": "msec msecs millis millisecond milliseconds",
    "us": "\N{GREEK SMALL LETTER MU}s usec usecs micros microsecond microseconds",
    "ns": "nsec nsecs nanos nanosec nanosecond nanoseconds",
    "min": "minute minutes",
    "h": "hr hour hours",
}
_TIME_UNITS = {word: unit for unit, more in _SPELLINGS.items() for word in (unit, *more.split())}
_TIME_WITH_UNIT = re.compile(
    rf"(?:(?:{'|'.join(_TIME_HEADERS)})[ _/]*|(?=millis$|micros$))({'|'.join(_TIME_UNITS)})"
)
# An index, as in q[0], is part of the name.
_NAME_WITH_UNIT = re.compile(r"(.+?)(?:\s*[(\[](?!\d+[)\]])(.*)[)\]]| / (\S+))")
_FRACTION = re.compile(r"(.*?)(?:nano|n|u|m)(secs?)")  # As in stamp.sec and stamp.nanosec.

Conditions = tuple[tuple[int, tuple[Cell, ...]], ...]
"""Columns, each with the values of which a row must have one."""


@dataclass(frozen=True)
class Source:
    """A column of the table, and the rule that turns it into a signal."""

    index: int
    header: str
    rule: Column
    unit: str = ""
    where: Conditions = ()

    @property
    def name(self) -> str:
        """The header without its unit."""
        return _parted(self.header)[0]

    def in_seconds(self) -> "Source":
        """For a clock whose cells show their own unit, as dates do."""
        return replace(self, rule=TimeColumn(offset=self.rule.offset), unit="s")


@dataclass
class Wanted:
    """The model's signals, and the user's rules for finding them."""

    model: Model
    settings: LogSettings
    signals: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.signals = self.signals or self.model.signals

    def rule(self, name: str) -> Column:
        return self.settings.time if name in CLOCK else self.settings.columns.get(name, Column())

    def missing(self, name: str) -> list[Cell]:
        shared = [] if name in CLOCK else self.settings.missing
        return [*(shared or ()), *(self.rule(name).missing or ())]

    def where(self, name: str) -> dict[str, list[Cell]]:
        return (self.settings.where or {}) | (self.rule(name).where or {})

    @property
    def positions(self) -> list[int]:
        """Of the columns that the user counted out."""
        rules = map(self.rule, (TIME, *self.signals))
        return [k for rule in rules for k in rule.columns or [rule.column] if isinstance(k, int)]

    def find(self, headers: Sequence[str]) -> dict[str, list[Source]]:
        """For each signal that is there, the columns that match it best."""
        found: dict[str, list[Source]] = {}
        for name in self.signals:
            if sources := self._sources(name, [name], headers):
                found[name] = sources
        # A signal called T must not claim the clock's column, nor one called x that of X.
        exact = {s.index for name, ss in found.items() for s in ss if s.name == name}
        if self.settings.clock == "column":
            free = [_CLAIMED if index in exact else header for index, header in enumerate(headers)]
            found |= (clock := self._clock(free))
            exact |= {sources[0].index for key, sources in clock.items() if key != DATE}
        found = {
            name: sources
            for name, sources in found.items()
            if name in CLOCK
            or sources[0].rule.column
            or sources[0].name == name
            or sources[0].index not in exact
        }
        # A sensor's column is never also truth: tuning would learn to copy the sensor.
        place = {name: (ss[0].index, str(self.where(name))) for name, ss in found.items()}
        sampled = {place[name] for name in self.model.sensors if name in found}
        copies = {name for name in self.model.states if place.get(name) in sampled}
        return {name: sources for name, sources in found.items() if name not in copies}

    def choose(self, headers: Sequence[str]) -> dict[str, Source]:
        found = self.find(headers)
        for name, (first, *others) in found.items():
            if others and name != DATE:
                what = "the time" if name in CLOCK else name
                raise InputError(
                    f"columns {first.index + 1} and {others[0].index + 1}, {first.header!r} and"
                    f" {others[0].header!r}, could both be {what}. Rename one."
                )
        return {
            name: first if name in CLOCK else self._conditioned(name, first, headers)
            for name, (first, *_) in found.items()
        }

    def counts_nanoseconds(self, source: Source, stamp: float) -> bool:
        """Whether a clock counts nanoseconds since 1970, as nothing else of its size does."""
        scale = self.conversion(TIME, source)[0]
        return (scale == 1e-9 and 2**53 < stamp < 2**63) or (scale == 1 and 1e18 < stamp < 2**63)

    def conversion(self, name: str, source: Source) -> tuple[float, float]:
        """The scale and the offset that bring a column to its signal's unit."""
        rule, unit = source.rule, _unbracketed(source.unit)
        if rule.scale is not None:
            return rule.scale, rule.offset
        if isinstance(rule, TimeColumn):
            if known := rule.unit or time_unit(unit):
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
            return next((s for d in defaults if (s := matches(d, headers, rule))), [])
        # A file with the signal's own name, such as a simulation, is already in its unit.
        is_own = _plain(str(rule.column)) == _plain(defaults[0])
        own = matches(defaults[0], headers, rule if is_own else type(rule)())
        mapped = matches(rule.column, headers, rule)
        if isinstance(rule.column, int) and self._is_own_layout(headers):
            return mapped if mapped and own and mapped[0].index == own[0].index else own
        return mapped or own

    def _is_own_layout(self, headers: Sequence[str]) -> bool:
        """Whether the columns are as `write_log` leaves them."""
        own = ["t", *self.model.inputs, *self.model.sensors]
        begins = headers[: len(own)]
        return len(begins) == len(own) and all(
            a == b or (a == _CLAIMED and b != "t") for a, b in zip(begins, own, strict=True)
        )

    def _clock(self, headers: Sequence[str]) -> dict[str, list[Source]]:
        rule = self.settings.time
        if rule.columns:
            own = matches("t", headers, TimeColumn())
            return self._two_columns(rule.columns, headers) or ({TIME: own} if own else {})
        if sources := self._sources(TIME, _TIME_HEADERS, headers) or _suffixed(headers, self):
            # rostopic prints nanoseconds under %time, and every other column under "field".
            if sources[0].index == 0 and any(h.partition(".")[0] == "field" for h in headers):
                sources[0] = replace(sources[0], unit=sources[0].unit or "ns")
            dates = [
                s for s in matches("date", headers, TimeColumn()) if s.index != sources[0].index
            ]
            return {TIME: sources} | ({DATE: dates} if dates else {})
        pairs = [m for header in headers if (m := _FRACTION.fullmatch(header.casefold()))]
        if rule.column is None and len(pairs) == 1:
            return self._two_columns([pairs[0][1] + pairs[0][2], pairs[0][0]], headers)
        return {}

    def _two_columns(
        self, pair: Sequence[Header], headers: Sequence[str]
    ) -> dict[str, list[Source]]:
        rule, (first, second) = self.settings.time, pair
        found = {
            TIME: matches(first, headers, TimeColumn(offset=rule.offset)),
            ADDED_TIME: matches(second, headers, rule.changed(offset=0.0)),
        }
        if not all(found.values()) or (isinstance(first, int) and self._is_own_layout(headers)):
            return {}
        return {
            key: [replace(s, unit=s.unit or _unit_in(s.header)) for s in sources]
            for key, sources in found.items()
        }

    def _conditioned(self, name: str, source: Source, headers: Sequence[str]) -> Source:
        conditions = []
        for header, values in sorted(self.where(name).items()):
            found = matches(header, headers)
            if not found and header.isdecimal() and not self._is_own_layout(headers):
                found = matches(int(header), headers)
            if found:
                conditions.append((found[0].index, tuple(values)))
            elif source.header != name or not self._is_own_layout(headers):
                raise InputError(
                    f"has no column {header!r}, by which `where` picks the rows of {name}."
                    f" {suggest(header, headers)}"
                )
        return replace(source, where=tuple(conditions))


def matches(wanted: Header, headers: Sequence[str], rule: Column | None = None) -> list[Source]:
    """The columns that go by this name or position, in the strictest spelling that finds any."""
    rule = rule or Column()
    parted = list(map(_parted, headers))
    every = [Source(k, headers[k], rule, unit) for k, (_, unit) in enumerate(parted)]
    if isinstance(wanted, int):
        return every[wanted - 1 : wanted]
    bare = [name for name, _ in parted]
    for names, spell in ((headers, str), (bare, str), (headers, _plain), (bare, _plain)):
        if sources := [s for s in every if spell(names[s.index]) == spell(wanted)]:
            return sources
    return []


def _parted(header: str) -> tuple[str, str]:
    parts = _NAME_WITH_UNIT.fullmatch(header)
    return (parts[1], parts[2] or parts[3] or "") if parts else (header, "")


def time_unit(text: str) -> str:
    """The key in `SECONDS`, or nothing. Most logs then need no Pint, which starts slowly."""
    return _TIME_UNITS.get(_unbracketed(text).casefold(), "")


def _unbracketed(unit: str) -> str:
    return re.sub(r"^[(\[]([^(\[]*)[)\]]$", r"\1", unit).strip()


def _suffixed(headers: Sequence[str], wanted: Wanted) -> list[Source]:
    """Time columns such as time_ms, or Arduino's millis."""
    rule = wanted.settings.time
    found = enumerate(_TIME_WITH_UNIT.fullmatch(header.casefold()) for header in headers)
    return [Source(i, headers[i], rule, m[1]) for i, m in found if m and rule.column is None]


def _unit_in(header: str) -> str:
    """The time unit that a name such as stamp.nanosec ends in."""
    return _TIME_UNITS.get(re.split(r"[\W_]", header.casefold())[-1], "")


def _plain(name: str) -> str:
    return "_".join(name.lstrip("#%").casefold().split())

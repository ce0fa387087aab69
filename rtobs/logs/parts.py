"""Which topic, sheet or structure of a file holds which signal. `PART.COLUMN` names it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial
from typing import Any, TypeVar

from rtobs.base.errors import InputError, suggest
from rtobs.logs.headers import CLOCK, TIME, Wanted, matches
from rtobs.logs.table import RawTable
from rtobs.model.entries import whole_name

_MOST_LISTED = 100


@dataclass
class Part:
    name: str
    headers: list[str]
    is_topic: bool = field(default=False, kw_only=True)
    """Whether its columns were named by other software, whose `x` need not be the user's."""
    clock: str | None = field(default=None, kw_only=True)
    """The time column that the format provides, for when the user names none."""
    remark: str = field(default="", kw_only=True)
    """What could not be read, for when a column is not found."""

    def full(self, header: str) -> str:
        return f"{self.name}.{header}" if self.name else header

    def own(self, header: Any) -> Any:
        """Without this part's name in front. A topic may be spelled as by other tools."""
        if not (self.name and isinstance(header, str)):
            return header
        joint = r"(?:_0)?[./]" if self.is_topic else r"\."
        prefix = re.match(rf"/?{re.escape(self.name.lstrip('/'))}{joint}", header)
        if not prefix or header in self.headers:
            return header
        return header[prefix.end() :].replace("/", "." if self.is_topic else "/")


P = TypeVar("P", bound=Part)


def within(part: Part, wanted: Wanted, signals: Iterable[str]) -> Wanted:
    """The rules for these signals, in the part's own names."""

    def local(rule: Any) -> Any:
        return rule.where and {part.own(header): cells for header, cells in rule.where.items()}

    settings, time = wanted.settings, wanted.settings.time
    columns = {
        name: rule.changed(column=part.own(rule.column), where=local(rule))
        for name, rule in settings.columns.items()
    }
    time = time.changed(
        column=part.own(time.column), columns=time.columns and [*map(part.own, time.columns)]
    )
    settings = settings.changed(columns=columns, time=time, where=local(settings))
    return Wanted(wanted.model, settings, list(signals))


def needed(part: Part, wanted: Wanted) -> set[int]:
    """The part's columns that may be read, whatever other parts the file turns out to have."""
    own = within(part, wanted, wanted.signals)
    found = own.find(part.headers)
    if found.keys() <= {*CLOCK}:
        return set()
    tested = [matches(header, part.headers) for name in found for header in own.where(name)]
    return {source.index for sources in (*found.values(), *tested) for source in sources}


def assign(parts: Sequence[P], wanted: Wanted) -> list[tuple[P, Wanted]]:
    """The parts that hold signals, each with the rules for its own."""
    sheet, names = wanted.settings.sheet, [part.name for part in parts if part.name]
    if sheet is not None and names and sheet not in names:
        raise InputError(f"has no sheet {sheet!r}. {suggest(sheet, names)}")
    claims: dict[str, list[tuple[tuple[int, bool], int, str]]] = {}
    for at, part in enumerate(parts):
        found = within(part, wanted, wanted.signals).find(part.headers)
        ranks = {
            name: _rank(wanted, name, sources[0].rule.column)
            for name, sources in found.items()
            if name not in CLOCK
        }
        is_timed = TIME in found or bool(part.clock)  # Unlike a sheet of averages.
        is_users = any(not rank and name not in wanted.model.states for name, rank in ranks.items())
        for name, rank in ranks.items():
            is_elsewhere = sheet is not None and names and part.name != sheet and rank < 2
            is_chance = part.is_topic and name in wanted.model.states and not (rank or is_users)
            # A misspelt PART.COLUMN must not fall back on whichever part has the signal's name.
            is_misspelt = (
                not rank and part.name and re.search("[./]", str(wanted.rule(name).column))
            )
            if not (is_elsewhere or is_chance or is_misspelt):
                claims.setdefault(name, []).append(((rank, is_timed), at, found[name][0].header))
    chosen: dict[int, list[str]] = {}
    for name, offers in claims.items():
        (_, at, header), *others = [offer for offer in offers if offer[0] == max(offers)[0]]
        if others:
            first, second = parts[at].full(header), parts[others[0][1]].full(others[0][2])
            raise InputError(
                f"{first!r} and {second!r} could both be {name}. Under [log.columns], put"
                f' {_key(name)} = "{first}", or choose for all signals with'
                f' sheet = "{parts[at].name}" under [log].'
            )
        chosen.setdefault(at, []).append(name)
    return [(parts[at], within(parts[at], wanted, names)) for at, names in sorted(chosen.items())]


def described(tables: list[RawTable], parts: Sequence[Part], wanted: Wanted) -> list[RawTable]:
    """Let a file's tables tell what else it holds."""
    left_out, kept = dict[str, str](), []
    for table in tables:
        is_timed = TIME in table.columns or not table.columns or wanted.settings.clock == "rows"
        if misfit := not is_timed and _misfit(table, parts, wanted):
            # A saved workspace may well have some other x.
            if not table.file or not table.columns.keys() <= {*wanted.model.states}:
                raise InputError(f"{misfit}. The columns must be vectors of one length.")
            left_out |= {name: f"{misfit}, so {name} has no truth." for name in table.columns}
        else:
            kept.append(table)
    for name in wanted.model.states if any(part.name for part in parts) else ():
        header = wanted.rule(name).column
        if isinstance(header, str) and "." in header and not any(name in t.columns for t in tables):
            left_out[name] = f"There is no {header!r}, so {name} has no truth."
    first, *others = kept or [RawTable(tables[0].file)]
    first.headers = first.headers or [header for part in parts for header in part.headers]
    if sum(part.is_topic for part in parts) > 1:
        for table in kept:
            unmapped = [n for n in table.columns if n != TIME and not wanted.rule(n).column]
            table.notes += [f"Found {', '.join(unmapped)} here, by name."] * bool(unmapped)
    first.left_out = left_out | first.left_out
    bare = [Part(p.name, p.headers, is_topic=p.is_topic, remark=p.remark) for p in parts]
    first.offer = partial(offer_of_columns, bare)
    return [first, *others]


def _misfit(table: RawTable, parts: Sequence[Part], wanted: Wanted) -> str | None:
    """Arrays of another length than their clock are a part of their own, with the same name."""
    for part in parts:
        clock = within(part, wanted, wanted.signals).find(part.headers).get(TIME)
        if clock and part.name == table.part:
            name = next(iter(table.columns))
            return (
                f"{wanted.rule(name).column or part.full(name)!r} has {len(table.lines):,} rows,"
                f" unlike the clock {part.full(clock[0].header)!r}"
            )
    return None


def _rank(wanted: Wanted, name: str, found_as: str | int | None) -> int:
    """2 if the user named the part too, 1 if only the column, and 0 for the signal's own name."""
    if found_as is None:
        return 0
    return 1 if found_as == wanted.rule(name).column else 2


def offer_of_columns(parts: Sequence[Part], name: str, header: str) -> str:
    every = [part.full(own[:80]) for part in parts for own in part.headers if own]
    names = list(dict.fromkeys(part.name for part in parts))
    sentences = [suggest(header, every)]
    if any(names):
        by_field = {own.casefold(): p.full(own) for p in reversed(parts) for own in p.headers}
        by_name = by_field | {full.casefold(): full for full in every}
        near = [by_name[key] for key in get_close_matches(header.casefold(), by_name, n=1)]
        sentences = [f"Did you mean {full!r}?" for full in near]
        meant = [p for p in parts if p.own(header) != header] or parts[: len(parts) == 1]
        meant = sorted(meant, key=lambda part: len(part.name))
        if meant and meant[-1].headers:
            sentences.append(f"{meant[-1].name} has {_listed(meant[-1].headers)}.")
        else:
            unnamed = [own for part in parts if not part.name for own in part.headers]
            sentences.append(f"It has {_listed([*unnamed, *(f'{n}.*' for n in names if n)])}.")
    form = '"PART.COLUMN"' if any(names) else '"HEADER"'
    form = f"[{form}, ...]" if "[" in name else form
    sentences.append(f"To map it, put {whole_name(name)} = {form} under [log.columns].")
    remarks = (p.remark for p in parts if not p.name or p.own(header) != header)
    return " ".join(filter(None, (*sentences, *dict.fromkeys(remarks))))


def _key(name: str) -> str:
    return f'"{name}"' if "[" in name else name


def _listed(headers: Sequence[str]) -> str:
    """With an array's entries as one, such as q[0..3]."""
    shown = {re.sub(r"\[\d+\]$", "[]", h): re.sub(r"\[(\d+)\]$", r"[0..\1]", h) for h in headers}
    return ", ".join(list(shown.values())[:_MOST_LISTED]) + ", ..." * (len(shown) > _MOST_LISTED)

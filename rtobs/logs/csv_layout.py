"""Find a CSV file's header, its separator and its row of units."""

import csv
import re
from collections.abc import Sequence
from itertools import takewhile
from statistics import mode
from typing import NamedTuple

from rtobs.base.errors import InputError
from rtobs.logs.cells import SWITCHES
from rtobs.logs.headers import DATE, TIME, Wanted, time_unit
from rtobs.logs.units import is_unit

COMMENT = r"^\s*(%|//|#($|[^A-Z]|[A-Z][a-z]))"  # Not a spreadsheet's #VALUE!
_SEPARATORS = ",;\t| "
_WORD = re.compile(r"[^\W\d_eE]")
NUMERIC = re.compile("(?i:[+\N{MINUS SIGN}-]?" r"[.,]?\d[\d.,:/ etz+-]*|nan|[+-]?inf)")


class Layout(NamedTuple):
    first_row: int
    """The index of the first line below the header."""
    separator: str
    headers: list[str]
    is_ragged: bool = False
    """Whether each kind of row has its own number of cells."""
    units: Sequence[str] = ()
    padded_width: int = 0
    """Of the header with its blank cells, as a spreadsheet writes them above notes in a margin."""


def any_signal(wanted: Wanted) -> str:
    """A pattern for what may be a signal's name in a line."""
    mapped = [wanted.rule(name).column for name in wanted.signals]
    names = [name.lstrip("#%") for name in (*mapped, *wanted.signals) if isinstance(name, str)]
    return "(?i)" + "|".join(re.sub(r"[\W_]+", r"[\\W_]+", name) for name in names)


def named(wanted: Wanted, headers: Sequence[str]) -> set[int]:
    """The columns that are found by their names. A position is found in any line."""
    found = [(name, sources[0]) for name, sources in wanted.find(headers).items() if name != DATE]
    counted = wanted.positions
    return {s.index for name, s in found if s.index + 1 not in counted or s.header == name}


def find_layout(lines: Sequence[str], wanted: Wanted, separators: str = _SEPARATORS) -> Layout:
    """The header is the line that names the most signals."""
    if not "".join(lines).strip():
        raise InputError("is empty.")
    mentions = re.compile(any_signal(wanted))
    worded = [at for at, line in enumerate(lines) if _WORD.search(line)][:1] or [0]
    # Rows of data may have text in them too, but a header comes before them.
    candidates = [at for at, line in enumerate(lines) if mentions.search(line)][:50]
    best, layout = (False, -1, False, 0), Layout(1, ",", [""])
    for at in [*candidates, *worded]:
        for separator in [s for s in separators if s in lines[at].lstrip("#%").strip()] or [","]:
            headers = cells_of(lines[at], separator, padded=bool(wanted.positions))
            is_worded = len(headers) > 1 and 2 * sum(map(_is_number, headers)) < len(headers)
            rank = is_worded, len(named(wanted, headers)), separator != " ", len(headers)
            if rank > best:
                best, layout = rank, Layout(at + 1, separator, headers)
    if wanted.positions and (best[1] < 2 or _has_numbers(layout.headers)):
        return _counted(lines, wanted, separators)
    at, separator = layout.first_row - 1, layout.separator
    padded = cells_of(lines[at], separator, padded=True)
    return layout._replace(units=unit_row(lines, at, separator, wanted), padded_width=len(padded))


def unit_row(lines: Sequence[str], header: int, separator: str, wanted: Wanted) -> list[str]:
    """The row beside that line which has the clock's unit, or else the first text below it."""
    headers = cells_of(lines[header], separator)
    found = wanted.find(cells_of(lines[header], separator, padded=True))
    indices = {name: sources[0].index for name, sources in found.items() if name != DATE}

    def may_be_units(line: str) -> bool:
        """Unlike the header again, or a short remark such as "Calibrating, please wait"."""
        cells = cells_of(line, separator, padded=True)
        if re.match(COMMENT, line) or cells[: len(headers)] == headers:
            return False
        return len(cells) >= len(headers) or any(map(is_unit, cells))

    def is_text(line: str) -> bool:
        cells = dict(enumerate(cells_of(line, separator)))
        return not any(_is_value(cells.get(index, "")) for index in indices.values())

    below = list(takewhile(is_text, lines[header + 1 :]))
    for line in [*below, *filter(is_text, lines[:header][-1:])] if TIME in indices else ():
        cells = cells_of(line, separator)
        if len(cells) > max(indices[TIME], 1) and time_unit(cells[indices[TIME]]):
            return cells
    plain = (cells_of(line, separator) for line in below if may_be_units(line))
    return next(filter(any, plain), [])


def _is_value(cell: str) -> bool:
    return _is_number(cell) or cell.lower() in (*SWITCHES, "null", "na")


def _is_number(cell: str) -> bool:
    return bool(NUMERIC.fullmatch(cell))


def _has_numbers(cells: Sequence[str]) -> bool:
    return any(map(_is_number, cells))


def _counted(lines: Sequence[str], wanted: Wanted, separators: str) -> Layout:
    """For columns that go by position: the data begin at the first full row with numbers."""
    last = [line.strip(" \n") for line in lines if re.search(r"\d", line)][-50:]
    # A comma may be a decimal mark, and a space may only follow another separator.
    ranked = sorted(separators, key="\t;|, ".index)
    if wanted.settings.decimal == "," and len(ranked) > 1 and '"' not in "".join(last):
        ranked.remove(",")
    usual = (s for s in ranked if 2 * sum(s in line for line in last) > len(last))
    separator = next(usual, ranked[0])
    rows = [cells_of(line, separator, padded=True) for line in lines]
    numeric = [at for at, row in enumerate(rows) if _has_numbers(row)] or [0]
    width = mode(len(rows[at]) for at in reversed(numeric))
    full = [at for at in numeric if len(rows[at]) == width]
    is_ragged = any(map(wanted.where, wanted.signals)) and len(full) < 0.9 * len(numeric)
    if is_ragged:
        width = max(*wanted.positions, *(len(rows[at]) for at in numeric))
        full = numeric
    # A title may have a number in it, but seldom under half of the columns that are wanted.
    counted = {k - 1 for k in wanted.positions}
    numbers = (sum(_has_numbers(rows[at][k : k + 1]) for k in counted) for at in full)
    starts = (at for at, n in zip(full, numbers, strict=True) if is_ragged or 2 * n >= len(counted))
    first = next(starts, full[0])
    headers = [f"column {k + 1}" for k in range(width)]
    above = [at for at in range(first) if len(rows[at]) == width and at not in numeric]
    if width > 1 and above and any(rows[above[0]]) and first - above[0] <= 2:
        headers = [a or b for a, b in zip(rows[above[0]], headers, strict=True)]
        units = unit_row(lines, above[0], separator, wanted)
        return Layout(above[0] + 1, separator, headers, is_ragged, units)
    return Layout(first, separator, headers, is_ragged)


def cells_of(line: str, separator: str, padded: bool = False) -> list[str]:
    """Unless `padded`, without the blank ones at its end."""
    line = re.sub(r"^[#%]+ *", "", line.strip("\n"))
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    cells = [cell.strip().strip('"') for cell in cells]
    while cells and not cells[-1] and not padded:
        cells.pop()
    if separator == " ":  # Spaces also part a name from its unit in brackets.
        cells = re.sub(r"\n(?=[(\[])(?<![)\]]\n)", " ", "\n".join(filter(None, cells))).split("\n")
    return cells or [""]

"""Find a CSV file's header and its separator, and cut its lines into cells."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from statistics import mode
from typing import NamedTuple

import polars as pl

from rtobs.base.errors import InputError
from rtobs.logs.headers import DATE, Wanted

_SEPARATORS = ",;\t| "
_WORD = re.compile(r"[^\W\d_eE]")
_NUMERIC = re.compile(r"[+-]?[.,]?\d[\d.,:/ eETZ+-]*|(?i:nan)")


class Layout(NamedTuple):
    first_row: int
    """The index of the first line below the header."""
    separator: str
    headers: list[str]
    is_ragged: bool = False
    """Whether each kind of row has its own number of cells."""


def any_signal(wanted: Wanted) -> re.Pattern[str]:
    """Finds what may be a signal's name in a line."""
    mapped = [wanted.rule(name).column for name in wanted.signals]
    names = [name.lstrip("#%") for name in (*mapped, *wanted.signals) if isinstance(name, str)]
    return re.compile("|".join(re.escape(n).replace("_", r"[_\s]+") for n in names), re.I)


def named(wanted: Wanted, headers: Sequence[str]) -> set[int]:
    """The columns that are found by their names. A position is found in any line."""
    found = [(name, sources[0]) for name, sources in wanted.find(headers).items() if name != DATE]
    counted = wanted.positions
    return {s.index for name, s in found if s.index + 1 not in counted or s.header == name}


def find_layout(lines: Sequence[str], wanted: Wanted, separators: str = _SEPARATORS) -> Layout:
    """The header is the line that names the most signals."""
    if not "".join(lines).strip():
        raise InputError("is empty.")
    mentions = any_signal(wanted)
    worded = [at for at, line in enumerate(lines) if _WORD.search(line)]
    # Rows of data may have text in them too, but a header comes before them.
    candidates = [at for at, line in enumerate(lines) if mentions.search(line)][:50]
    best, choice = (-1, False, 0), Layout(1, ",", [""])
    for at in candidates or worded[:1] or [0]:
        line = lines[at].lstrip("#%")
        for separator in [s for s in separators if s in line.strip()] or [","]:
            headers = _row(line, separator, padded=bool(wanted.positions))
            rank = len(named(wanted, headers)), separator != " ", len(headers)
            if rank > best:
                best, choice = rank, Layout(at + 1, separator, headers)
    if wanted.positions and (best[0] < 2 or _has_numbers(choice.headers)):
        return _counted(lines, wanted, separators)
    return choice


def lacks_header(layout: Layout) -> bool:
    return 2 * sum(bool(_NUMERIC.fullmatch(cell)) for cell in layout.headers) > len(layout.headers)


def _has_numbers(cells: Sequence[str]) -> bool:
    return any(_NUMERIC.fullmatch(cell) for cell in cells)


def _counted(lines: Sequence[str], wanted: Wanted, separators: str) -> Layout:
    """For columns that go by position: the data begin at the first full row with numbers."""
    last = [line.strip(" \n") for line in lines if re.search(r"\d", line)][-50:]
    # A comma may be a decimal mark, and a space may only follow another separator.
    ranked = sorted(separators, key="\t;|, ".index)
    if wanted.settings.decimal == "," and len(ranked) > 1 and '"' not in "".join(last):
        ranked.remove(",")
    usual = (s for s in ranked if 2 * sum(s in line for line in last) > len(last))
    separator = next(usual, ranked[0])
    rows = [_row(line, separator, padded=True) for line in lines]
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
        own = _row(lines[above[0]].lstrip("#%"), separator, padded=True)
        headers, first = [a or b for a, b in zip(own, headers, strict=False)], above[0] + 1
    return Layout(first, separator, headers, is_ragged)


def _row(line: str, separator: str, padded: bool = False) -> list[str]:
    try:
        cells = next(csv.reader([line.strip("\n")], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    while cells and not cells[-1].strip() and not padded:
        cells.pop()
    return with_units((cell.strip().strip('"') for cell in cells), separator) or [""]


def with_units(cells: Iterable[str], separator: str) -> list[str]:
    """Spaces that separate columns also part a name from its unit in brackets."""
    if separator != " ":
        return list(cells)
    return re.sub(r"\n+(?=[(\[])", " ", "\n".join(filter(None, cells))).split("\n")


def split(text: str, separator: str, width: int, kept: Sequence[int]) -> pl.DataFrame:
    """A row per line, blank ones included, with columns named by their index."""
    if separator == " ":
        text = re.sub(r"(?m)^ +| +(?= )", "", text)
    quoted = '"' in text and re.search(rf'(?m)(^|[{separator}]) *"', text)
    if quoted:
        text = re.sub(rf'(?<=[{separator}]) +(?=")|(?<=") +(?=[{separator}\n])', "", text)
    header = separator.join(map(str, range(width)))
    return pl.read_csv(
        io.BytesIO(f"{header}\n{text}".encode()),
        columns=list(kept),
        separator=separator,
        quote_char='"' if quoted else None,
        infer_schema=False,
        truncate_ragged_lines=True,
    )

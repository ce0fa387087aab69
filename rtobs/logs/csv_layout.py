"""Find a CSV file's header and its separator, and cut its lines into cells."""

import io
import re
from collections.abc import Iterable, Sequence

import polars as pl

from rtobs.base.errors import InputError
from rtobs.logs.cells import tidy
from rtobs.logs.headers import Wanted

_SEPARATORS = ",;\t| "


def any_signal(wanted: Wanted) -> re.Pattern[str]:
    """Finds what may be a signal's name in a line."""
    names = [wanted.rule(name).column or name for name in wanted.signals] + wanted.signals
    return re.compile("|".join(re.escape(n).replace("_", r"[_\s]+") for n in names), re.I)


def find_header(lines: Sequence[str], wanted: Wanted) -> tuple[int, str, list[str]]:
    """The line that names the most signals: its index, its separator and its cells."""
    if not "".join(lines).strip():
        raise InputError("is empty.")
    if "\0" in lines[0]:
        raise InputError(
            'is not UTF-8 text. Save it as "CSV UTF-8", or for UTF-16 set encoding = "utf-16"'
            " under [log]."
        )
    mentions = any_signal(wanted)
    worded = [at for at, line in enumerate(lines) if re.search(r"[^\W\d_eE]", line)]
    # Rows of data may have text in them too, but a header comes before them.
    candidates = [at for at, line in enumerate(lines) if mentions.search(line)][:50]
    best, choice = (-1, False, 0), (0, ",", [""])
    for at in candidates or worded[:1] or [0]:
        line = lines[at].strip("\n").lstrip("#%")
        for separator in [s for s in _SEPARATORS if s in line.strip()] or [","]:
            headers = _row(line, separator)
            found = wanted.find(headers)
            rank = len(found), separator != " ", len(headers)
            if rank > best:
                best, choice = rank, (at, separator, headers)
    return choice


def _row(line: str, separator: str) -> list[str]:
    width = line.count(separator) + 1
    try:
        cells = split(line, separator, width, range(width)).transpose().to_series()
    except (pl.exceptions.PolarsError, InputError):
        return []
    return with_units(tidy(cells)[: max(cells.is_not_null().arg_true(), default=0) + 1], separator)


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

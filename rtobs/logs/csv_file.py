"""Read a CSV file as people save it, a block at a time so that its text never fills memory."""

import re
from array import array
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.logs.cells import UNCLEAR, date_times, decimal_mark, numbers, tidy
from rtobs.logs.csv_layout import any_signal, find_header, split, with_units
from rtobs.logs.headers import TIME, Wanted
from rtobs.logs.table import RawTable

BLOCK_CHARACTERS = 2**23
MOST_TITLE_LINES = 1000
LONGEST_LINE = 2**20
_COMPARED_LINES = 200
_DATE_OR_TIME = r"\d:\d\d|\d[-/.]\d\d?[-/.]\d"
_COMMENT = r"^\s*(%|//|#($|[^A-Z]|[A-Z][a-z]))"  # Not a spreadsheet's #VALUE!


def read_csv(path: Path, wanted: Wanted) -> RawTable:
    encoding = wanted.settings.encoding.replace("utf-8", "utf-8-sig")
    try:
        with path.open(encoding=encoding, errors="replace") as file:
            head = list(islice(iter(lambda: _line(file), ""), MOST_TITLE_LINES))
            at, separator, headers = find_header(head, wanted)
            reader = _CsvReader(wanted, separator, headers, at + 1)
            for block in _blocks("".join(head[at + 1 :]), file):
                reader.read(block)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.") from None
    except UnicodeError as error:
        raise InputError(f"is not {encoding} text: {error}. Change log.encoding.") from None
    return reader.table(str(path))


def _line(file: TextIO) -> str:
    line = file.readline(LONGEST_LINE)
    if len(line) == LONGEST_LINE:
        raise InputError(f"has a line of over {LONGEST_LINE:,} characters, so it is no CSV log.")
    return line


def _blocks(start: str, file: TextIO) -> Iterator[str]:
    while block := start + file.read(BLOCK_CHARACTERS) + _line(file):
        start = ""
        # A quoted cell may hold line ends.
        if block.count('"') % 2:
            for line in islice(iter(lambda: _line(file), ""), _COMPARED_LINES):
                block += line
                if line.count('"') % 2:
                    break
        yield block


class _CsvReader:
    def __init__(self, wanted: Wanted, separator: str, headers: list[str], line: int) -> None:
        self.wanted, self.separator, self.headers = wanted, separator, headers
        self.sources, self.lines_read = wanted.choose(headers), line
        self.mark: str | None = wanted.settings.decimal
        self.has_dates = wanted.settings.time.format is not None
        # These grow in place, which NumPy's arrays cannot.
        self.values = {name: array("d") for name in self.sources}
        self.lines = array("i")
        self.skipped: list[int] = []
        self.unit_row: list[str] = []
        self.mentions = re.compile(rf"(?i)\b(?:{any_signal(wanted).pattern})(?!\w)")
        self.notes: list[str] = []

    def read(self, text: str) -> None:
        if not self.sources:
            return
        if not text.endswith("\n"):
            text = self._without_cut_line(text)
        frame = self._frame(text)
        lines = self._line_numbers(text, len(frame))
        self.lines_read += text.count("\n")
        cells = {name: frame[str(source.index)] for name, source in self.sources.items()}
        if self.mark in (None, UNCLEAR):
            self.mark = decimal_mark(cells.values(), self.separator)
        parsed = {name: self._parse(name, column) for name, column in cells.items()}
        is_data = self._data_rows(text, lines, cells, parsed)
        self._check_widths(text, frame, lines, is_data)
        for name, column in parsed.items():
            if (unread := np.flatnonzero(column.is_null().to_numpy() & is_data)).size:
                raise self._unreadable(name, lines[unread[0]], cells[name][int(unread[0])])
            self.values[name].frombytes(column.to_numpy()[is_data].tobytes())
        self.lines.frombytes(lines[is_data].tobytes())

    def table(self, origin: str) -> RawTable:
        if self.skipped:
            self.notes.append(
                f"Skipped {len(self.skipped):,} line(s) of text among the data, the first at"
                f" line {self.skipped[0]}."
            )
        table = RawTable(
            origin, self.headers, np.frombuffer(self.lines, np.int32), notes=self.notes
        )
        table.has_dates = self.has_dates
        for name, source in self.sources.items():
            cells: Floats = np.frombuffer(self.values.pop(name))
            table.add(self.wanted, name, source, cells)
        return table

    def _frame(self, text: str) -> pl.DataFrame:
        width = len(self.headers)
        kept = sorted({width - 1, width, *(source.index for source in self.sources.values())})
        try:
            return split(text, self.separator, width + 1, kept)
        except pl.exceptions.PolarsError as error:
            odd = (k for k, line in enumerate(text.split("\n")) if line.count('"') % 2)
            if (at := next(odd, None)) is None:
                raise InputError(f"is not CSV: {str(error).splitlines()[0][:200]}.") from None
            raise InputError(
                f"line {self.lines_read + at + 1}: a quotation mark is never closed."
            ) from None

    def _line_numbers(self, text: str, rows: int) -> NDArray[np.int32]:
        starts = np.arange(rows)
        if text.count("\n") != rows:  # Some quoted cell spans lines.
            open_after = np.cumsum([line.count('"') for line in text.split("\n")]) % 2
            starts = np.resize(np.r_[0, np.flatnonzero(open_after == 0) + 1], rows)
        return np.asarray(self.lines_read + 1 + starts, np.int32)

    def _parse(self, name: str, column: pl.Series) -> pl.Series:
        """Numbers, NaN for a missing sample, and null for text."""
        if name == TIME:
            first = column.drop_nulls().head(50)
            self.has_dates |= 3 * first.str.contains(_DATE_OR_TIME).sum() > len(first)
            if self.has_dates:
                self.sources[TIME] = replace(self.sources[TIME], unit="s")
                try:
                    return date_times(tidy(column), self.wanted.settings.time.format)
                except pl.exceptions.PolarsError as error:
                    raise InputError(f"log.time.format: {str(error).splitlines()[0]}") from None
        if self.mark in (None, "."):
            values = column.cast(pl.Float64, strict=False)
            if values.null_count() == column.null_count():
                return values.fill_null(np.nan)
        return numbers(tidy(column), self.mark, grouped=self.wanted.settings.decimal is not None)

    def _data_rows(
        self,
        text: str,
        lines: NDArray[np.int32],
        cells: dict[str, pl.Series],
        parsed: dict[str, pl.Series],
    ) -> NDArray[np.bool_]:
        """Leaves out blank rows, comments and rows of text. Takes units from above the data."""
        is_data = np.any([~np.isnan(column.to_numpy()) for column in parsed.values()], axis=0)
        has_text = np.any([column.is_null().to_numpy() for column in parsed.values()], axis=0)
        if not is_data.all():
            # Without a clock, a row that spells out its missing samples still takes its step.
            for name, column in cells.items():
                if TIME not in cells:
                    is_data |= (tidy(column) != "").to_numpy() & ~has_text
                # What begins like a number is a damaged one, to be reported.
                if name == TIME or TIME not in cells:
                    is_data |= tidy(column).str.contains(r"^[+-]?\d[\d.,:/ -]{2}").to_numpy()
        if not has_text.any():
            return np.asarray(is_data)
        texts = pl.Series(text.split("\n")).gather(lines - lines[0])
        is_data &= ~texts.str.contains(_COMMENT).to_numpy()
        first = 0 if self.lines else int(np.argmax(np.r_[is_data, True]))
        follows_header = -1
        rows = np.flatnonzero(has_text & ~is_data)
        for row, line in zip(rows.tolist(), texts.gather(rows), strict=True):
            if row >= first and row != follows_header and not self.mentions.search(line):
                continue
            stated = [(column[row] or "").strip() for column in cells.values()]
            if self.unit_row == stated:
                continue
            if self._repeats_header(line, lines[row], row >= first):
                follows_header = row + 1
            elif row < first and not self.unit_row and not re.match(_COMMENT, line):
                self.unit_row = stated
                for (name, source), unit in zip(self.sources.items(), stated, strict=True):
                    self.sources[name] = replace(source, unit=source.unit or unit)
            elif row == follows_header and self.unit_row and stated != self.unit_row:
                raise InputError(f"line {lines[row]}: the units change. Split the file there.")
        self.skipped += lines[first:][(has_text & ~is_data)[first:]].tolist()
        return np.asarray(is_data)

    def _repeats_header(self, line: str, number: int, is_among_data: bool) -> bool:
        """Refuses a header that would put the rows below it under other names or units."""
        cells = [cell.strip(' "') for cell in line.lstrip("#%").split(self.separator)]
        headers = with_units(cells, self.separator)
        indices = [source.index for source in self.sources.values()]
        if all(headers[k : k + 1] == [self.headers[k]] for k in indices):
            return True
        # A row of units, or a remark, may well hold the names of a few signals.
        fewest = 2 if is_among_data and self.separator != " " else max(len(indices), 2)
        if len(headers) < fewest or len(self.wanted.find(headers)) < fewest:
            return False
        raise InputError(
            f"line {number}: is a second header, with other columns or units than the first."
            " Split the file there."
        )

    def _check_widths(
        self, text: str, frame: pl.DataFrame, lines: NDArray[np.int32], is_data: NDArray[np.bool_]
    ) -> None:
        """A row with a cell too many or too few has its values under the wrong names."""
        width = len(self.headers)
        last, beyond = frame[str(width - 1)], frame[str(width)]
        if beyond.null_count() < len(beyond):
            long = np.flatnonzero((tidy(beyond) != "").to_numpy() & is_data)
            if long.size:
                raise InputError(
                    f"line {lines[long[0]]}: has more cells than the {width} that the header"
                    f" names. Name every column, and quote any cell with {self.separator!r} in it."
                )
        if self.separator == " ":
            if (short := np.flatnonzero((tidy(last) == "").to_numpy() & is_data)).size:
                raise InputError(
                    f"line {lines[short[0]]}: has fewer than {width} cells, and spaces do not show"
                    " which is blank. Write NaN for a missing sample."
                )
        elif last.null_count():
            codes = np.frombuffer(text.encode(), np.uint8)
            ends = np.flatnonzero(codes == ord("\n"))
            before = np.searchsorted(np.flatnonzero(codes == ord(self.separator)), ends)
            counts = np.diff(before, prepend=0)[lines - lines[0]] + 1
            short = np.flatnonzero((counts < width) & is_data)
            # Some writers never pad their rows; then being short means nothing.
            if 0 < len(short) <= 0.1 * is_data.sum() and len(ends) == len(frame):
                raise InputError(
                    f"line {lines[short[0]]}: has {counts[short[0]]} cell(s) where the others have"
                    f" {width}, so part of it was lost. Complete or delete it."
                )

    def _without_cut_line(self, text: str) -> str:
        """A last line with no line end is kept, unless it is visibly shorter than the others."""
        body, _, last = text.rpartition("\n")
        above = [line.split(self.separator) for line in body.rsplit("\n", _COMPARED_LINES)[1:]]
        cells, number = last.split(self.separator), self.lines_read + text.count("\n") + 1
        above = [row for row in above if len(row) > 1 or row[0].strip()]
        is_cut = last.count('"') % 2 or len(cells) < min(map(len, above), default=0)
        if not is_cut and any(s.index == len(cells) - 1 for s in self.sources.values()):
            lengths = [len(row[len(cells) - 1]) for row in above if len(row) >= len(cells)]
            is_cut = bool(re.search(r"(\d[eE][+-]?|^\s*[+-])$", cells[-1])) or (
                len(lengths) >= 8 and len(cells[-1]) < min(lengths)
            )
            if not is_cut and last.strip():
                self.notes.append(f"Line {number} has no line end; it was taken as complete.")
        if is_cut and last.strip():
            self.notes.append(f"Line {number} is cut off, and was left out.")
        return f"{body}\n" if is_cut else f"{text}\n"

    def _unreadable(self, name: str, line: int, cell: str) -> InputError:
        cell, header = cell.strip(), self.sources[name].header
        advice = "Correct it, or leave it empty for a missing sample."
        if name == TIME and self.has_dates and re.search(_DATE_OR_TIME, cell):
            advice = (
                "Dates are read year first; for another order, give its layout under [log], as"
                ' time = { format = "%d/%m/%Y %H:%M:%S%.f" }.'
            )
        elif re.fullmatch(r"[+-]?[\d.,]*[.,]\d+", cell):
            advice = 'Its decimal mark is unclear: set decimal = "." or "," under [log].'
        return InputError(f"line {line}: cannot read {cell[:40]!r} in {header!r}. {advice}")

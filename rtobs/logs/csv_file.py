"""Read the rows of a CSV file as people save it, a block of text at a time."""

import re
from array import array
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rtobs.base.errors import InputError, counted
from rtobs.logs.cells import CellParser, date_times, text_among, tidy
from rtobs.logs.csv_layout import Layout, any_signal, named, split, with_units
from rtobs.logs.headers import ADDED_TIME, CLOCK, DATE, TIME, Conditions, Source, Wanted
from rtobs.logs.table import RawTable, Rows
from rtobs.model.log_settings import TimeColumn

COMPARED_LINES = 200
_COMMENT = r"^\s*(%|//|#($|[^A-Z]|[A-Z][a-z]))"  # Not a spreadsheet's #VALUE!


class CsvReader:
    def __init__(self, wanted: Wanted, layout: Layout, table: RawTable) -> None:
        """`table` is empty, and says where the text comes from."""
        self.table, self.word = table, table.row_word
        self.wanted, self.separator, self.headers = wanted, layout.separator, layout.headers
        self.sources, self.lines_read = wanted.choose(self.headers), layout.first_row
        self.is_ragged = layout.is_ragged
        self.parser = CellParser(wanted, self.sources, self.separator)
        # These grow in place, which NumPy's arrays cannot.
        self.values = {name: array("d") for name in self.sources}
        self.kept = {s.where: array("b") for s in self.sources.values() if s.where}
        self.lines, self.unclaimed, self.received = array("i"), array("i"), array("d")
        self.skipped: list[int] = []
        self.unit_row: list[str] = []
        self.mentions = re.compile(rf"(?i)\b(?:{any_signal(wanted).pattern})(?!\w)")
        self.notes: list[str] = []

    def read(self, text: str, stamps: pl.Series | None = None) -> None:
        """`stamps` are those that a serial monitor gave to the lines."""
        if self.sources.keys() <= {*CLOCK}:
            return
        if not text.endswith("\n"):
            text = self._without_cut_line(text)
        frame = self._frame(text)
        lines = self._line_numbers(text, len(frame))
        self.lines_read += text.count("\n")
        kept = {
            where: np.all([text_among(frame[str(k)], values) for k, values in where], axis=0)
            for where in self.kept
        }
        cells = self._cells(frame, kept)
        parsed = self.parser.parse(cells)
        is_data = self._data_rows(text, lines, cells, {n: parsed[n] for n in cells if n != DATE})
        if kept and all(s.where for name, s in self.sources.items() if name not in CLOCK):
            is_claimed = np.any(list(kept.values()), axis=0)
            self.unclaimed.frombytes(lines[is_data & ~is_claimed].tobytes())
            is_data &= is_claimed
        if not self.is_ragged:
            self._check_widths(text, frame, lines, is_data)
        for name, column in parsed.items():
            if (unread := np.flatnonzero(column.is_null().to_numpy() & is_data)).size:
                row = int(unread[0])
                raise self.parser.unreadable(name, f"{self.word} {lines[row]}", cells[name][row])
            rows = is_data & kept.get(self.sources[name].where, True)
            self.values[name].frombytes(column.to_numpy()[rows].tobytes())
        for where, rows in kept.items():
            self.kept[where].frombytes(rows[is_data].tobytes())
        self.lines.frombytes(lines[is_data].tobytes())
        if stamps is not None and TIME not in cells and len(lines):
            seconds = date_times(tidy(stamps.gather(lines[is_data] - lines[0])), None)
            self.received.frombytes(seconds.to_numpy().tobytes())

    def tables(self) -> list[RawTable]:
        table = self.table
        if self.skipped:
            self.notes.append(
                f"Skipped {counted(len(self.skipped), self.word)} of text among the data, the"
                f" first at {self.word} {self.skipped[0]}."
            )
        table.headers, table.lines = self.headers, np.frombuffer(self.lines, np.int32)
        table.has_dates, table.notes = bool(self.parser.dated), self.notes
        if self.unclaimed:
            table.note_unclaimed(len(self.unclaimed), self.unclaimed[0])
        # A monitor's stamps tell when a line arrived, so they only stand in for the sender's own.
        time = self.wanted.settings.time
        if self.received and self.wanted.settings.clock == "column" and not time.column:
            self.sources[TIME] = Source(-1, "stamp", TimeColumn(offset=time.offset))
            self.values[TIME], table.has_dates = self.received, True
        values = {name: np.frombuffer(self.values.pop(name)) for name in self.sources}
        if time.format:
            values.pop(ADDED_TIME, None)
        kept = {where: np.frombuffer(rows, bool) for where, rows in self.kept.items()}
        return table.filled(self.wanted, self.sources, values, kept)

    def _cells(self, frame: pl.DataFrame, kept: dict[Conditions, Rows]) -> dict[str, pl.Series]:
        cells = {name: frame[str(source.index)] for name, source in self.sources.items()}
        for name, source in self.sources.items():
            if source.where:
                cells[name] = cells[name].set(pl.Series(~kept[source.where]), None)
        if ADDED_TIME in cells and self.wanted.settings.time.format:
            cells[TIME] = tidy(tidy(cells[TIME]) + " " + tidy(cells.pop(ADDED_TIME)))
        return cells

    def _frame(self, text: str) -> pl.DataFrame:
        width = len(self.headers)
        tested = (index for where in self.kept for index, _ in where)
        kept = sorted({width - 1, width, *tested, *(s.index for s in self.sources.values())})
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
                for name, unit in zip(cells, stated, strict=True):
                    source = self.sources[name]
                    self.sources[name] = replace(source, unit=source.unit or unit)
            elif row == follows_header and self.unit_row and stated != self.unit_row:
                raise InputError(f"{self.word} {lines[row]}: the units change. Split it there.")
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
        fewest = 2 if is_among_data and self.separator != " " else max(len(set(indices)), 2)
        if len(headers) < fewest or len(named(self.wanted, headers)) < fewest:
            return False
        raise InputError(
            f"{self.word} {number}: is a second header, with other columns or units than the"
            " first. Split the file there."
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
                    f"{self.word} {lines[long[0]]}: has more cells than the {width} that the"
                    f" header names. Name every column, and quote any cell with"
                    f" {self.separator!r} in it."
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
                    f"line {lines[short[0]]}: has {counted(counts[short[0]], 'cell')} where the"
                    f" others have {width}, so part of it was lost. Complete or delete it."
                )

    def _without_cut_line(self, text: str) -> str:
        """A last line with no line end is kept, unless it is visibly shorter than the others."""
        body, _, last = text.rpartition("\n")
        above = [line.split(self.separator) for line in body.rsplit("\n", COMPARED_LINES)[1:]]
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

"""Cut the lines of a CSV file into cells, and sort its rows of data from the text among them."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import takewhile

import numpy as np
import polars as pl

from rtobs.base.errors import InputError, counted
from rtobs.logs.cells import MISSING, SWITCHES, tidy
from rtobs.logs.csv_layout import COMMENT, NUMERIC, Layout, any_signal, cells_of, named, unit_row
from rtobs.logs.frames import OWN_CLOCK, Block, LogFrame, choices, chosen_rows, indices_of
from rtobs.logs.headers import DATE, TIME, Source, Wanted
from rtobs.logs.table import Lines, Rows

Text = tuple[str, pl.Series | None]
"""Whole lines, and apart from them any stamps that a serial monitor put in front."""
_UNQUOTED = "\x01"  # Parts the cells once their quotes are gone.
# What begins like a number is one, or a damaged one that is to be reported.
_LIKE_A_NUMBER = r"^\s*[+-]?\d([\d.,:/ -]{2}|\.?\d*$)"


class CsvFrame(LogFrame):
    def __init__(self, name: str, layout: Layout, texts: Iterable[Text], wanted: Wanted) -> None:
        """The `texts` begin below the header. Only a sheet has a `name`."""
        super().__init__(name, layout.headers, units=layout.units, separator=layout.separator)
        self.layout, self.texts, self.wanted = layout, texts, wanted
        self.row_word, self.skipped, self.has_begun = "row" if name else "line", list[int](), False
        if 2 * sum(bool(NUMERIC.fullmatch(cell)) for cell in self.headers) > len(self.headers):
            self.remark = "If it has no header, give positions, such as time = 1 under [log]."

    def blocks(self, sources: Mapping[str, Source]) -> Iterator[Block]:
        first, width = self.layout.first_row + 1, len(self.headers)
        indices = sorted({*indices_of(sources), width - 1, width} - {OWN_CLOCK})
        read = {n: s.index for n, s in sources.items() if s.index != OWN_CLOCK and n != DATE}
        for text, stamps in self.texts:
            bare, separator = _bare(text, self.separator, first)
            cells = pl.read_csv(
                f"{separator.join(map(str, range(width + 1)))}\n{bare}".encode(),
                columns=indices,
                separator=separator,
                quote_char=None,
                infer_schema=False,
                truncate_ragged_lines=True,
            )
            columns = dict(zip(indices, cells.iter_columns(), strict=True))
            lines = np.arange(first, first := first + len(cells), dtype=np.int32)
            is_data = self._data_rows(text, lines, {n: columns[k] for n, k in read.items()}, read)
            is_even = not columns[width - 1].has_nulls() and columns[width].is_null().all()
            if not (is_even or self.layout.is_ragged):
                chosen = [chosen_rows(where, columns, len(lines)) for where in choices(sources)]
                rows = is_data & np.any(chosen, axis=0)
                self._check_widths(_lines(bare).filter(rows), lines[rows], separator)
            if stamps is not None:
                columns[OWN_CLOCK] = stamps.head(len(lines))
            self.has_begun |= bool(is_data.any())
            yield lines[is_data], {k: column.filter(is_data) for k, column in columns.items()}
        if not self.has_begun:
            raise InputError("has no rows of numbers.")
        if self.skipped:
            self.notes.append(
                f"Skipped {counted(len(self.skipped), self.row_word)} of text among the data, the"
                f" first at {self.row_word} {self.skipped[0]}."
            )

    def _data_rows(
        self, text: str, lines: Lines, cells: Mapping[str, pl.Series], read: Mapping[str, int]
    ) -> Rows:
        """Leaves out blank rows, comments and rows of text."""
        lead = cells.get(TIME, next(iter(cells.values())))
        is_data = lead.str.contains(_LIKE_A_NUMBER).fill_null(False).to_numpy(writable=True)
        if is_data.all() and not any(mark in text for mark in "#%/"):
            return is_data
        others, texts = np.flatnonzero(~is_data), _lines(text)
        words = [tidy(column.gather(others)).str.to_lowercase() for column in cells.values()]
        words = [own.replace(MISSING[1:], MISSING[1]) for own in words]
        values = (w.str.contains(f"^(?:{NUMERIC.pattern})$") | w.is_in([*SWITCHES]) for w in words)
        is_blank = np.zeros(len(lines), bool)
        is_blank[others] = is_spelt = np.all([own.is_in(MISSING) for own in words], axis=0)
        # Without a clock, a row that spells out its missing samples still takes its step.
        is_step = is_spelt & np.any([own != "" for own in words], axis=0) & (TIME not in cells)
        is_data[others] = np.any([*values, is_step], axis=0)
        is_data &= ~texts.str.contains(COMMENT).to_numpy()
        is_among = np.logical_or.accumulate(is_data) | self.has_begun
        self.skipped += lines[is_among & ~is_data & ~is_blank].tolist()
        mentions = texts.filter(~is_data).str.contains(any_signal(self.wanted)).to_numpy()
        for row in np.flatnonzero(~is_data)[mentions].tolist():
            around = texts[max(row - 1, 0) : row + 4].to_list()
            if fault := self._other_header(around, min(row, 1), is_among[row], {*read.values()}):
                raise InputError(f"{self.row_word} {lines[row]}: {fault}. Split the file there.")
        return is_data

    def _other_header(self, lines: list[str], at: int, is_among: bool, read: set[int]) -> str:
        """How that line would put the rows below it under other names or units, if it would."""
        headers = cells_of(lines[at], self.separator)
        if all(headers[k : k + 1] == [self.headers[k]] for k in read):
            units = unit_row(lines, at, self.separator, self.wanted)
            is_changed = any(units[k : k + 1] != self.units[k : k + 1] for k in read)
            return "the units change" * bool(units and self.units and is_changed)
        # A row of units, or a remark, may well hold the names of a few signals.
        fewest = 2 if is_among and self.separator != " " else max(len(read), 2)
        is_header = len(headers) >= fewest and len(named(self.wanted, headers)) >= fewest
        return "is a second header, with other columns or units than the first" * is_header

    def _check_widths(self, texts: pl.Series, lines: Lines, separator: str) -> None:
        """A row with a cell too many or too few has its values under the wrong names."""
        width, ends = len(self.headers), texts.str.strip_chars_end(f"{separator} \t")
        widths, filled = (a.str.count_matches(separator, literal=True) + 1 for a in (texts, ends))
        is_padded = (widths == self.layout.padded_width).all()
        if (long := lines[(filled > width).to_numpy()]).size and not is_padded:
            raise InputError(
                f"{self.row_word} {long[0]}: has more cells than the {width} that the header names."
                f" Name every column, and quote any cell with {self.separator!r} in it."
            )
        short = (widths < width).arg_true()
        # Some writers never pad their rows. Being short then means nothing, except among spaces.
        if 0 < len(short) <= len(lines) * (1 if self.separator == " " else 0.1):
            raise InputError(
                f"line {lines[short[0]]}: has {counted(widths[short[0]], 'cell')} where the header"
                f" has {width}. Complete or delete it, and write NaN for a missing sample."
            )


def _lines(text: str) -> pl.Series:
    return pl.Series(text.split("\n")[:-1], dtype=pl.String)


def _bare(text: str, separator: str, first: int) -> tuple[str, str]:
    """With no quotes and no padding of spaces, but as many lines. Also its separator."""
    if separator == " ":
        spaced = _lines(text).str.strip_chars().str.replace_all(r"[ \t]{2,}|\t", " ")
        text = spaced.str.join("\n").item() + "\n"
    if '"' not in text:
        return text, separator
    # The blank line shows a quotation that runs past the end.
    reader = csv.reader(io.StringIO(f"{text}\n"), delimiter=separator, skipinitialspace=True)
    rows, done, lines = [], 0, text.count("\n")
    with suppress(csv.Error):
        for cells in takewhile(lambda _: reader.line_num <= lines, reader):
            rows.append(_UNQUOTED.join(cells).replace("\n", " ") + "\n" * (reader.line_num - done))
            done = reader.line_num
    if done < lines:
        raise InputError(f"line {first + done}: a quotation mark is never closed.")
    return "".join(rows), _UNQUOTED

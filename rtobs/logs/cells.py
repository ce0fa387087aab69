"""Turn columns of text into numbers. A cell that is neither a number nor missing becomes null."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.logs.headers import CLOCK, DATE, Source, Wanted
from rtobs.logs.stamps import from_nanoseconds
from rtobs.logs.table import Lines, RawTable, Rows, among
from rtobs.model.log_settings import Cell

MISSING = ["", "-", "--", "#n/a", "<na>", "n/a", "na", "nan", "none", "null"]
SWITCHES = {"true": 1.0, "false": 0.0, "on": 1.0, "off": 0.0}
_GROUPED = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_SAMPLED_CELLS = 5000
UNCLEAR = "?"
_ISO_FORMATS = ("%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%d %H:%M:%S%.f%#z")
_DATE_OR_TIME = r"\d:\d\d|\d[-/.]\d\d?[-/.]\d"


class CellParser:
    """Reads a table's text, in one piece or in blocks, and remembers what earlier cells showed."""

    def __init__(
        self, wanted: Wanted, sources: dict[str, Source], table: RawTable, separator: str
    ) -> None:
        self.wanted, self.sources, self.table, self.separator = wanted, sources, table, separator
        self.mark: str | None = wanted.settings.decimal
        self.dated: set[str] = set()
        self.in_nanoseconds: set[str] = set()

    def parse(self, columns: dict[str, pl.Series], lines: Lines) -> dict[str, Floats]:
        """A missing sample becomes NaN, and other text is refused."""
        if self.mark in (None, UNCLEAR):
            self.mark = decimal_mark(columns.values(), self.separator)
        parsed = {name: self._parse(name, cells) for name, cells in columns.items()}
        self.table.has_dates |= bool(self.dated)
        for name, values in parsed.items():
            for row in values.is_null().arg_true().head(1):
                place = f"{self.table.row_word} {lines[row]}"
                raise self._unreadable(name, place, columns[name][row])
        return {name: values.to_numpy() for name, values in parsed.items()}

    def _unreadable(self, name: str, place: str, cell: str) -> InputError:
        cell, header = cell.strip(), self.sources[name].header
        advice = "Correct it, or if it means no reading, list it in missing = [...] under [log]."
        if name in self.dated and re.search(_DATE_OR_TIME, cell):
            advice = (
                "Dates are read year first; for another order, give its layout under [log], as"
                ' time = { format = "%d/%m/%Y %H:%M:%S%.f" }.'
            )
        elif re.fullmatch(r"[+-]?[\d.,]*[.,]\d+", cell):
            advice = 'Its decimal mark is unclear: set decimal = "." or "," under [log].'
        elif name in CLOCK:
            advice = "Correct it, or delete the row."
        return InputError(f"{place}: cannot read {cell[:40]!r} in {header!r}. {advice}")

    def _parse(self, name: str, cells: pl.Series) -> pl.Series:
        if name == DATE:
            # Dates in an unknown order still show where they change. These are no whole days.
            return date_times(tidy(cells), None).fill_null(tidy(cells).hash() % 2**40 + 0.5)
        if name in CLOCK and (seconds := self._stamps(name, cells)) is not None:
            self.sources[name] = self.sources[name].in_seconds()
            return seconds
        if self.mark in (None, "."):
            values = cells.cast(pl.Float64, strict=False)
            if values.null_count() == cells.null_count():
                return values.fill_null(np.nan)
        cells = tidy(cells)
        if words := [cell for cell in self.wanted.missing(name) if isinstance(cell, str)]:
            cells = cells.replace(words, "")
        return numbers(cells, self.mark, grouped=self.wanted.settings.decimal is not None)

    def _stamps(self, name: str, cells: pl.Series) -> pl.Series | None:
        """In seconds, if the cells are dates, times of day or nanoseconds since 1970."""
        first, layout = tidy(cells.drop_nulls().head(50)), self.wanted.settings.time.format
        if layout and not self.dated and first.cast(pl.Float64, strict=False).null_count() == 0:
            layout = layout if date_times(first, layout).is_not_null().any() else None
        if layout or 3 * first.str.contains(_DATE_OR_TIME).sum() > len(first):
            self.dated.add(name)
        if name in self.dated:
            return date_times(tidy(cells), layout)
        counts = first.cast(pl.Int64, strict=False).drop_nulls()
        if len(counts) and self.wanted.counts_nanoseconds(self.sources[name], counts[-1]):
            self.in_nanoseconds.add(name)
        if name not in self.in_nanoseconds:
            return None
        ticks = tidy(cells).cast(pl.Int64, strict=False)
        seconds = pl.Series(from_nanoseconds(ticks.fill_null(0).to_numpy()))
        return seconds.zip_with(ticks.is_not_null(), numbers(tidy(cells), ".", False) / 1e9)


def text_among(cells: pl.Series, values: Sequence[Cell]) -> Rows:
    """Which cells spell one of the values."""
    cells = tidy(cells)
    is_same = cells.is_in([value for value in values if isinstance(value, str)]).to_numpy()
    if all(isinstance(value, str) for value in values):
        return np.array(is_same)
    return np.asarray(is_same | among(numbers(cells, ".", False).to_numpy(), values))


def tidy(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars().str.strip_chars('"').fill_null("")


def decimal_mark(columns: Iterable[pl.Series], separator: str) -> str | None:
    """The mark that these cells prove: None if they have none, `UNCLEAR` if it may group digits."""
    found = [(cells, _with_a_mark(cells)) for cells in columns]
    numeric = pl.concat([marked for _, marked in found])
    if numeric.is_empty():
        return None
    commas = numeric.filter(numeric.str.contains(",", literal=True))
    mark = "." if 2 * len(commas) < len(numeric) else ","
    if not numeric.str.contains(_GROUPED).all() or (mark, separator) == (".", ","):
        return mark
    # All are like 1.234. Beside a 998, or in a file of the other mark's custom, that may be 1234.
    is_mixed = any(
        len(marked) and tidy(cells).str.contains(r"^[+-]?\d+$").any() for cells, marked in found
    )
    return UNCLEAR if is_mixed or (mark == ",") != (separator == ";") else mark


def _with_a_mark(cells: pl.Series) -> pl.Series:
    cells = tidy(cells.filter(cells.str.contains_any([".", ","])).head(_SAMPLED_CELLS))
    return cells.filter(cells.str.contains(r"^[+-]?\d*[.,]\d+([eE][+-]?\d+)?$"))


def numbers(cells: pl.Series, mark: str | None, grouped: bool) -> pl.Series:
    """`cells` are tidy. The other mark groups thousands if `grouped`, and is an error otherwise."""
    text = cells.str.replace("\N{MINUS SIGN}", "-", literal=True)
    if grouped:
        other = "." if mark == "," else ","
        fits = text.str.contains(rf"^[+-]?\d{{1,3}}([{other}]\d{{3}})+([{mark}]\d*)?$")
        text = text.str.replace_all(other, "", literal=True).zip_with(fits, text)
    if mark == ",":
        text = text.str.replace_many([",", "."], [".", "?"])
    elif mark == UNCLEAR:
        text = text.str.replace(".", "?", literal=True)
    values = text.cast(pl.Float64, strict=False)
    if values.null_count():
        switches = cells.str.to_lowercase().replace_strict(SWITCHES, default=None)
        values = values.fill_null(switches)
    return _or_missing(values, cells)


def date_times(cells: pl.Series, layout: str | None) -> pl.Series:
    """Seconds since 1970, or since midnight where there is no date."""
    parsed = []
    if layout:
        try:
            parsed = [cells.str.to_datetime(layout, time_unit="us", strict=False)]
        except pl.exceptions.PolarsError as error:
            raise InputError(f"log.time.format: {str(error).splitlines()[0]}") from None
    # A spreadsheet's date cells come in ISO form, whatever layout it shows them in.
    if not parsed or parsed[0].is_null().all():
        text = cells.str.replace("T", " ").str.replace_all("/", "-").str.replace(",", ".")
        text = text.str.strip_prefix("0 days ")  # As pandas writes durations.
        text = text.str.replace(r"^(\d\d?:\d\d\.\d+)$", "00:$1")  # Minutes and seconds.
        text = text.str.replace(r"^(\d\d?:)", "1970-01-01 $1")
        text = text.str.replace(r"^([\d-]+)$", "$1 00:00")
        text = text.str.replace(r"^([\d-]+ \d\d?:\d\d)($|[Z+-])", "${1}:00$2")
        text = text.zip_with(text.str.contains(r"^\d{4}-"), pl.Series([""]))
        parsed = [text.str.to_datetime(f, time_unit="us", strict=False) for f in _ISO_FORMATS]
    microseconds = pl.select(pl.coalesce(moments.dt.epoch("us") for moments in parsed)).to_series()
    return _or_missing(pl.Series(microseconds.to_numpy() / 1e6).fill_nan(None), cells)


def _or_missing(values: pl.Series, cells: pl.Series) -> pl.Series:
    if not values.null_count():
        return values
    missing = cells.str.to_lowercase().is_in(MISSING)
    return pl.Series([float("nan")]).zip_with(missing, values)

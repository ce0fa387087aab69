"""`LogFrame`: named columns of one length. Every format becomes one or more of them."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from rtobs.base.errors import InputError, counted
from rtobs.base.floats import Floats
from rtobs.base.records import located
from rtobs.logs.headers import ADDED_TIME, CLOCK, DATE, TIME, Conditions, Source, Wanted
from rtobs.logs.parts import Part, assign, described
from rtobs.logs.stamps import from_nanoseconds
from rtobs.logs.table import Lines, RawTable, Rows, among
from rtobs.model.log_settings import Cell, TimeColumn

if TYPE_CHECKING:
    from rtobs.logs.cells import CellParser

Block = tuple[Lines, dict[int, Any]]
"""Some rows: where they stand in the file, and their columns by index."""
OWN_CLOCK = -1
"""The index of a `clock` that is none of the headers, such as a serial monitor's stamps."""
_STALE = 1.0  # Seconds before the recording began.


@dataclass(kw_only=True)
class LogFrame(Part):
    load: Callable[[int], Any] = [].__getitem__
    """Gives a column by its index. Only the columns that are wanted need ever be read."""
    begins: float = -np.inf
    """The second at which the recording began."""
    lines: Lines | None = None
    row_word: str = "row"
    units: Sequence[str] = ()
    separator: str = ","
    """Of the text, which tells what its decimal mark is likely to be."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, name: str, columns: Mapping[str, Any], **more: Any) -> "LogFrame":
        return cls(name, list(columns), load=list(columns.values()).__getitem__, **more)

    def blocks(self, sources: Mapping[str, Source]) -> Iterable[Block]:
        columns = {index: self.load(index) for index in indices_of(sources)}
        shapes = {self.headers[k]: np.shape(cells) for k, cells in columns.items() if k >= 0}
        if len(set(shapes.values())) > 1 or any(len(shape) != 1 for shape in shapes.values()):
            raise InputError(
                f"The columns must be vectors of one length, but have shapes {shapes}."
            )
        rows = np.arange(next(iter(shapes.values()))[0], dtype=np.int32)
        yield rows if self.lines is None else self.lines, columns


def read_frames(file: str | None, frames: Sequence[LogFrame], wanted: Wanted) -> list[RawTable]:
    tables = []
    for frame, own in assign(frames, wanted):
        with located(frame.name or None):
            tables += _read(file, frame, own)
    return described(tables or [RawTable(file)], frames, wanted)


def indices_of(sources: Mapping[str, Source]) -> list[int]:
    return sorted({k for s in sources.values() for k in (s.index, *(k for k, _ in s.where))})


def chosen_rows(where: Conditions, columns: Mapping[int, Any], rows: int) -> Rows:
    tests = (_among(columns[index], values) for index, values in where)
    return np.asarray(np.all([np.ones(rows, bool), *tests], axis=0))


def choices(sources: Mapping[str, Source]) -> list[Conditions]:
    """Each `where` of the signals. An empty one takes every row."""
    return list(dict.fromkeys(s.where for name, s in sources.items() if name not in CLOCK))


class _Gatherer:
    """The numbers of the signals that share a choice of rows, and of their clock."""

    def __init__(self, wanted: Wanted, sources: dict[str, Source], frame: LogFrame) -> None:
        self.wanted, self.sources, self.separator = wanted, sources, frame.separator
        self.table = RawTable(None, frame.name, frame.row_word, frame.headers)
        # These grow in place, which NumPy's arrays cannot.
        self.lines, self.values = array("i"), defaultdict[str, "array[float]"](lambda: array("d"))

    def add(self, lines: Lines, columns: Mapping[int, Any], rows: Rows) -> None:
        cells, lines = {name: columns[s.index] for name, s in self.sources.items()}, lines[rows]
        if ADDED_TIME in cells and self.wanted.settings.time.format:
            cells[TIME] = _text(cells[TIME]) + " " + _text(cells.pop(ADDED_TIME))
        texts = {n: _text(c).filter(rows) for n, c in cells.items() if _kind(c) in "OSUTV"}
        parsed = self._parser.parse(texts, lines) if texts else {}
        for name, column in cells.items():
            numbers = parsed[name] if name in texts else self._numbers(name, column)[rows]
            self.values[name].frombytes(numbers.view(np.uint8).data)
        self.lines.frombytes(lines.tobytes())

    def finished(self, file: str | None, where: Conditions) -> RawTable:
        self.table.file, self.table.lines = file, np.frombuffer(self.lines, np.int32)
        values = {name: np.frombuffer(self.values.pop(name)) for name in list(self.values)}
        self.table.fill(self.wanted, self.sources, values, where)
        return self.table

    @cached_property
    def _parser(self) -> "CellParser":
        from rtobs.logs.cells import CellParser  # Only text needs polars, which loads slowly.

        return CellParser(self.wanted, self.sources, self.table, self.separator)

    def _numbers(self, name: str, column: Any) -> Floats:
        """For a clock whose type shows its unit, in seconds, which `sources` then says."""
        source, kind = self.sources[name], _kind(column)
        if name in CLOCK and kind in "mM":
            moments = np.asarray(column, f"{kind}8[ns]")
            self.sources[name], self.table.has_sure_clock = source.in_seconds(), True
            self.table.has_dates |= name == TIME and DATE in self.sources
            return np.where(np.isnat(moments), np.nan, from_nanoseconds(moments.view(np.int64)))
        if kind in "mMc":
            what = "complex numbers" if kind == "c" else "times"
            raise InputError(f"column {source.header!r} holds {what}, and {name or 'time'} cannot.")
        cells = np.asarray(column)
        is_count = name == TIME and kind in "iu" and len(cells)
        if is_count and self.wanted.counts_nanoseconds(source, cells[0]):
            self.sources[name] = source.in_seconds()
            return from_nanoseconds(cells.astype(np.int64))
        with np.errstate(invalid="ignore"):  # Signalling NaNs.
            return np.asarray(cells, np.float64)


def _read(file: str | None, frame: LogFrame, wanted: Wanted) -> list[RawTable]:
    """A table for each choice of rows."""
    sources, unclaimed = _sources(frame, wanted), array("i")
    gatherers = {
        where: _Gatherer(
            wanted, {n: s for n, s in sources.items() if n in CLOCK or s.where == where}, frame
        )
        for where in choices(sources)
    }
    for lines, columns in frame.blocks(sources):
        is_claimed = np.zeros(len(lines), bool)
        for where, gatherer in gatherers.items():
            gatherer.add(lines, columns, rows := chosen_rows(where, columns, len(lines)))
            is_claimed |= rows
        unclaimed.frombytes(lines[~is_claimed].tobytes())
    tables = [gatherer.finished(file, where) for where, gatherer in gatherers.items()]
    left_out = {name: why for table in tables for name, why in table.left_out.items()}
    if not (tables := [table for table in tables if not table.left_out]):
        raise InputError(next(iter(left_out.values())))
    if unclaimed:
        frame.notes.append(
            f"No signal's `where` takes {counted(len(unclaimed), 'row')}, the first at"
            f" {frame.row_word} {unclaimed[0]}."
        )
    tables[0].notes[:0], tables[0].left_out = frame.notes, left_out
    for table in tables:
        _shed_stale_rows(table, frame.begins + wanted.settings.time.offset, wanted)
    return tables


def _sources(frame: LogFrame, wanted: Wanted) -> dict[str, Source]:
    sources, rule = wanted.choose(frame.headers), wanted.settings.time
    for name, source in sources.items():
        if not source.unit and source.index < len(frame.units):
            sources[name] = replace(source, unit=frame.units[source.index])
    is_named = TIME in sources and (sources[TIME].rule.column or ADDED_TIME in sources)
    is_signal = any(s.header == frame.clock for name, s in sources.items() if name not in CLOCK)
    if frame.clock and wanted.settings.clock == "column" and (frame.is_topic or not is_signal):
        if not is_named and (frame.is_topic or TIME not in sources):
            sources = {name: source for name, source in sources.items() if name not in CLOCK}
            own = TimeColumn(offset=rule.offset) if frame.is_topic else rule
            index = frame.headers.index(frame.clock) if frame.clock in frame.headers else OWN_CLOCK
            sources[TIME] = Source(index, frame.clock, own)
        elif frame.is_topic and sources[TIME].header != frame.clock:
            frame.begins = -np.inf  # It may be another clock.
    return sources


def _kind(column: Any) -> str:
    """NumPy's letter for the column's type."""
    dtype = getattr(column, "dtype", None)
    if hasattr(column, "to_numpy") and not hasattr(dtype, "kind"):
        return "O"  # Polars columns come here only as text.
    kind: str = (np.asarray(column).dtype if dtype is None else dtype).kind
    if kind in "biuf":  # pandas' nullable columns may give objects.
        return np.asarray(column).dtype.kind
    is_numeric = kind == "O" and all(cell is None or isinstance(cell, Real) for cell in column)
    return "f" if is_numeric else kind


def _text(column: Any) -> Any:
    import polars as pl

    if isinstance(column, pl.Series):
        return column
    cells = (cell.decode("latin-1") if isinstance(cell, bytes) else cell for cell in column)
    return pl.Series([str(cell) for cell in cells], dtype=pl.String)


def _among(column: Any, values: Sequence[Cell]) -> Rows:
    if _kind(column) in "biuf":
        return among(np.asarray(column, float), values)
    from rtobs.logs.cells import text_among

    return text_among(_text(column), values)


def _shed_stale_rows(table: RawTable, begins: float, wanted: Wanted) -> None:
    """A logger starts with each topic's latest message, however old. Only an input's holds."""
    t = table.columns.get(TIME, np.empty(0))
    is_stale = t < begins - _STALE
    if not is_stale.any() or (is_stale[1:].all() and len(t) > 1):
        return
    table.notes.append(f"It has {counted(is_stale.sum(), 'row')} from before the log began.")
    has_inputs = any(name in table.columns for name in wanted.model.inputs)
    if is_stale[0] and (has_inputs or len(t) == 1):
        t[0], is_stale[0] = min(begins, t[~is_stale].min(initial=begins)), False
        for name in table.columns.keys() - {TIME, *wanted.model.inputs}:
            table.columns[name][0] = np.nan
    table.lines = table.lines[~is_stale]
    table.columns = {name: cells[~is_stale] for name, cells in table.columns.items()}

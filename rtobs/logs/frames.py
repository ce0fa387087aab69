"""`LogFrame`: named columns of one length. Every format but CSV becomes one or more of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtobs.base.errors import InputError, counted
from rtobs.base.floats import Floats
from rtobs.base.records import located
from rtobs.logs.headers import ADDED_TIME, CLOCK, DATE, TIME, Source, Wanted
from rtobs.logs.parts import Part, assign, described
from rtobs.logs.stamps import from_nanoseconds
from rtobs.logs.table import RawTable, Rows, among
from rtobs.model.log_settings import Cell, TimeColumn

_STALE = 1.0  # Seconds before the recording began.


@dataclass
class LogFrame(Part):
    load: Callable[[int], Any] = field(kw_only=True)
    """Gives a column by its index. Only the columns that are wanted need ever be read."""
    begins: float = -np.inf
    """The second at which the recording began."""
    lines: NDArray[np.int32] | None = None
    """The rows' lines, in a text file."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, name: str, columns: Mapping[str, Any], **more: Any) -> "LogFrame":
        return cls(name, list(columns), load=list(columns.values()).__getitem__, **more)


def read_frames(file: str | None, frames: Sequence[LogFrame], wanted: Wanted) -> list[RawTable]:
    chosen = assign(frames, wanted)
    tables = []
    for frame, own in chosen:
        table = RawTable(file, frame.name, headers=frame.headers, notes=list(frame.notes))
        with located(frame.name or None):
            tables += _read(frame, own, table)
    return described(tables or [RawTable(file)], frames, wanted)


def _read(frame: LogFrame, wanted: Wanted, table: RawTable) -> list[RawTable]:
    sources = _sources(frame, wanted)
    indices = {k for s in sources.values() for k in (s.index, *(k for k, _ in s.where))}
    columns = {index: frame.load(index) for index in sorted(indices)}
    shapes = {frame.headers[index]: np.shape(cells) for index, cells in columns.items()}
    if len(set(shapes.values())) > 1 or any(len(shape) != 1 for shape in shapes.values()):
        raise InputError(f"The columns must be vectors of one length, but have shapes {shapes}.")
    table.lines = np.arange(next(iter(shapes.values()))[0], dtype=np.int32)
    if frame.lines is not None:
        table.lines, table.row_word = frame.lines, "line"
    kept = {
        where: np.all([_among(columns[k], values) for k, values in where], axis=0)
        for where in {source.where for source in sources.values()} - {()}
    }
    if all(source.where for name, source in sources.items() if name not in CLOCK):
        unclaimed = table.lines[~np.any(list(kept.values()), axis=0)]
        if len(unclaimed):
            table.note_unclaimed(len(unclaimed), unclaimed[0])
    if ADDED_TIME in sources and wanted.settings.time.format:
        first, second = (
            _text(columns[k]) for k in (sources[TIME].index, sources[ADDED_TIME].index)
        )
        columns[sources[TIME].index] = first + " " + second
        del sources[ADDED_TIME]
    values = {}
    for name, source in sources.items():
        rows = kept.get(source.where, slice(None))
        values[name] = _numbers(name, columns[source.index], rows, sources, wanted, table)
    tables = table.filled(wanted, sources, values, kept)
    for each in tables:
        _shed_stale_rows(each, frame.begins + wanted.settings.time.offset, wanted)
    return tables


def _sources(frame: LogFrame, wanted: Wanted) -> dict[str, Source]:
    sources, rule = wanted.choose(frame.headers), wanted.settings.time
    is_named = TIME in sources and (sources[TIME].rule.column or ADDED_TIME in sources)
    is_signal = any(s.header == frame.clock for name, s in sources.items() if name not in CLOCK)
    if frame.clock and wanted.settings.clock == "column" and (frame.is_topic or not is_signal):
        if not is_named and (frame.is_topic or TIME not in sources):
            sources = {name: source for name, source in sources.items() if name not in CLOCK}
            own = TimeColumn(offset=rule.offset) if frame.is_topic else rule
            sources[TIME] = Source(frame.headers.index(frame.clock), frame.clock, own)
        elif frame.is_topic and sources[TIME].header != frame.clock:
            frame.begins = -np.inf  # It may be another clock.
    return sources


def _numbers(
    name: str,
    column: Any,
    rows: Rows | slice,
    sources: dict[str, Source],
    wanted: Wanted,
    table: RawTable,
) -> Floats:
    """A copy. For a clock whose type shows its unit, in seconds, which `sources` then says."""
    source, kind = sources[name], _kind(column)
    if name in CLOCK and kind in "mM":
        moments = np.asarray(column, f"{kind}8[ns]")
        sources[name], table.has_sure_clock = source.in_seconds(), True
        table.has_dates |= name == TIME and DATE in sources
        return np.where(np.isnat(moments), np.nan, from_nanoseconds(moments.view(np.int64)))
    if kind in "mMc":
        what = "complex numbers" if kind == "c" else "times"
        raise InputError(f"column {source.header!r} holds {what}, and {name or 'time'} cannot.")
    if kind in "biuf":
        cells = np.asarray(column)[rows]
        is_count = name == TIME and kind in "iu" and len(cells)
        if is_count and wanted.counts_nanoseconds(source, cells[0]):
            sources[name] = source.in_seconds()
            return from_nanoseconds(cells.astype(np.int64))
        with np.errstate(invalid="ignore"):  # Signalling NaNs.
            return np.array(cells, np.float64)
    from rtobs.logs.cells import CellParser  # Only text needs polars, which loads slowly.

    text = _text(column) if isinstance(rows, slice) else _text(column).filter(rows)
    parser = CellParser(wanted, sources)
    values = parser.parse({name: text})[name]
    table.has_dates |= bool(parser.dated)
    if values.null_count():
        row = values.is_null().arg_true()[0]
        raise parser.unreadable(name, f"{table.row_word} {table.lines[rows][row]}", text[row])
    return np.array(values.to_numpy(), np.float64)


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

"""Make a `Log` from files, data frames or arrays."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rtobs.base.errors import InputError, suggest
from rtobs.base.floats import Floats
from rtobs.base.records import located
from rtobs.logs.headers import TIME, Source, Wanted
from rtobs.logs.log import Log
from rtobs.logs.placing import place
from rtobs.logs.table import RawTable
from rtobs.logs.uneven import on_own_stamps
from rtobs.model.log_settings import LogSettings, TimeColumn
from rtobs.model.model import Model
from rtobs.model.spec import read_toml


def read_log(model: Model, source: Any, settings: LogSettings | None = None) -> Log:
    """One recording, from a CSV file, a data frame, a mapping of vectors, or a list of those.

    Those in a list hold different signals on the same clock. `settings` replace the spec's [log].
    """
    logs = read_logs(model, source, settings)
    if len(logs) != 1:
        raise InputError(
            f"These are {len(logs)} recordings, not one. Files of one recording hold different"
            " sensors."
        )
    return logs[0]


def read_logs(model: Model, sources: Any, settings: LogSettings | None = None) -> list[Log]:
    """Neighbours join into one recording until it is complete and a signal comes up again."""
    signals = [*model.inputs, *model.sensors, *model.states]
    wanted = Wanted(model, (settings or model.spec.log).unfolded(signals))
    for name in wanted.settings.columns:
        if name not in wanted.signals:
            with located(model.source):
                raise InputError(
                    f"log.columns.{name}: is no input, sensor or state."
                    f" {suggest(name, wanted.signals)}"
                )
    logs: list[Log] = []
    group: list[RawTable] = []
    for source in sources if isinstance(sources, list | tuple) else [sources]:
        if isinstance(source, Log):
            logs.append(source)
            continue
        table = _table(source, wanted)
        if _starts_another(model, group, table):
            logs.append(_recording(group, wanted))
            group = []
        group.append(table)
    return [*logs, _recording(group, wanted)] if group else logs


def log_from_arrays(
    model: Model,
    y: ArrayLike,
    u: ArrayLike | None = None,
    t: ArrayLike | None = None,
    truth: ArrayLike | None = None,
) -> Log:
    """From matrices with a row per sample and columns in the spec's order; `t` is in seconds."""
    columns: dict[str, Any] = {}
    parts = ("y", y, model.sensors), ("u", u, model.inputs), ("truth", truth, model.states)
    for key, given, names in parts:
        if given is not None:
            matrix = np.asarray(given)
            matrix = matrix[:, None] if matrix.ndim == 1 else matrix
            if matrix.shape[1:] != (len(names),):
                raise InputError(f"{key}: has the shape {matrix.shape}; give a column for {names}.")
            columns |= dict(zip(names, matrix.T, strict=True))
    if t is None:
        return read_log(model, columns, LogSettings(clock="rows"))
    return read_log(model, {"(t)": t, **columns}, LogSettings.parse({"time": "(t)"}))


def read_layout(path: str | Path) -> LogSettings:
    """The [log] table of a TOML file, such as a spec."""
    with located(path):
        tables = read_toml(Path(path))
        if "log" not in tables and "states" not in tables:
            raise InputError("has no [log] table.")
        return LogSettings.parse(tables.get("log", {}), "log")


def _table(source: Any, wanted: Wanted) -> RawTable:
    is_file = isinstance(source, str | PathLike)
    with located(source if is_file else None):
        if is_file:
            from rtobs.logs.csv_file import read_csv  # Only files need polars, which loads slowly.

            table = read_csv(Path(source), wanted)
        else:
            table = _read_frame(source, wanted)
        if not table.columns.keys() - {TIME}:
            raise _absent(wanted.signals[0], [table], wanted)
        if wanted.settings.clock == "rows":
            table.columns[TIME] = np.arange(len(table.lines), dtype=float) * wanted.model.dt
        elif TIME not in table.columns:
            raise InputError(
                f"has no time column {wanted.settings.time.column or 't'!r}. Under [log], name it"
                ' with time = "HEADER", or set clock = "rows" if each row is one step.'
                f" {suggest('time', table.headers)}"
            )
        if not len(table.lines):
            raise InputError("has no rows of numbers.")
    return table


def _read_frame(frame: Any, wanted: Wanted) -> RawTable:
    columns = _columns(frame)
    headers, values = [str(key).strip() for key, _ in columns], [cells for _, cells in columns]
    sources = wanted.choose(headers)
    shapes = {source.header: np.shape(values[source.index]) for source in sources.values()}
    if len(set(shapes.values())) > 1 or any(len(shape) != 1 for shape in shapes.values()):
        raise InputError(f"The columns must be vectors of one length, but have shapes {shapes}.")
    rows = next(iter(shapes.values()), (0,))[0]
    table = RawTable(None, headers, np.arange(rows, dtype=np.int32))
    for name, source in sources.items():
        cells = values[source.index]
        if name == TIME and (seconds := _moments(cells)) is not None:
            table.add(wanted, name, Source(source.index, source.header, TimeColumn()), seconds)
            continue
        try:
            table.add(wanted, name, source, np.array(cells, dtype=np.float64))
        except (TypeError, ValueError) as error:
            raise InputError(f"column {source.header!r} is not numeric: {error}.") from None
    return table


def _columns(frame: Any) -> list[tuple[object, Any]]:
    if isinstance(frame, np.ndarray) and frame.dtype.names:
        return [(name, frame[name]) for name in frame.dtype.names]
    if hasattr(frame, "get_columns"):
        return [(column.name, column.to_numpy()) for column in frame.get_columns()]
    if not hasattr(frame, "items"):
        raise InputError(
            "A log is a path, a data frame or a mapping from names to vectors. For matrices, use"
            " log_from_arrays."
        )
    columns = list(frame.items())
    # pandas often keeps the clock in the index.
    index = getattr(frame, "index", None)
    if index is not None and index.name not in frame and (index.name or index.dtype.kind in "mM"):
        columns.append((index.name or "datetime", index))
    return columns


def _moments(cells: Any) -> Floats | None:
    """Date-times and durations in seconds; None for any other column."""
    kind = cells.dtype.kind if hasattr(cells, "dtype") else np.asarray(cells).dtype.kind
    if kind == "m":
        return np.asarray(np.asarray(cells) / np.timedelta64(1, "s"))
    if kind == "M":
        since = np.asarray(cells, "datetime64[ns]") - np.datetime64(0, "s")
        return np.asarray(since / np.timedelta64(1, "s"))
    return None


def _starts_another(model: Model, group: Sequence[RawTable], table: RawTable) -> bool:
    """Files of one recording may all repeat its inputs and truth, but not a sensor."""
    held = {name for other in group for name in other.columns} - {TIME}
    repeated = held & table.columns.keys()
    return bool(repeated) and (
        held >= {*model.inputs, *model.sensors} or not repeated.isdisjoint(model.sensors)
    )


def _recording(tables: Sequence[RawTable], wanted: Wanted) -> Log:
    model = wanted.model
    with located(tables[0].origin if len(tables) == 1 else None):
        for name in (*model.inputs, *model.sensors):
            columns = [table.columns[name] for table in tables if name in table.columns]
            if not columns:
                raise _absent(name, tables, wanted)
            if all(np.isnan(column).all() for column in columns):
                tables[0].notes.append(f"The column of {name} is empty.")
    return (on_own_stamps if model.spec.varying_dt else place)(model, tables)


def _absent(name: str, tables: Sequence[RawTable], wanted: Wanted) -> InputError:
    header = wanted.rule(name).column or name
    headers = [cell[:40] for table in tables for cell in table.headers if cell]
    return InputError(
        f"{'has no' if len(tables) == 1 else 'No file has a'} column {header!r}."
        f' {suggest(header, headers)} To map it, put {name} = "HEADER" under [log.columns].'
    )

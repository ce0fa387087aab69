"""Make a `Log` from files, data frames or arrays."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rtobs.base.errors import InputError, counted, suggest
from rtobs.base.records import located, read_toml
from rtobs.logs.arrays import frames_of
from rtobs.logs.frames import read_frames
from rtobs.logs.headers import TIME, Wanted
from rtobs.logs.log import Log
from rtobs.logs.placing import place
from rtobs.logs.table import RawTable
from rtobs.logs.uneven import on_own_stamps
from rtobs.model.log_settings import LogSettings
from rtobs.model.model import Model


def read_log(model: Model, source: Any, settings: LogSettings | None = None) -> Log:
    """One recording, from a file, a data frame, a mapping of vectors, or a list of those.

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
    wanted = Wanted(model, (settings or model.spec.log).unfolded(model.signals))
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
        tables = _tables(source, wanted)
        if _starts_another(model, group, tables):
            logs.append(_recording(group, wanted))
            group = []
        group += tables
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


def _tables(source: Any, wanted: Wanted) -> list[RawTable]:
    """One for each part of the source that has a clock of its own, such as a topic."""
    is_file = isinstance(source, str | PathLike)
    with located(source if is_file else None):
        if is_file:
            from rtobs.logs.files import read_file  # Only files need polars, which loads slowly.

            tables = read_file(Path(source), wanted)
        else:
            tables = read_frames(None, frames_of(source), wanted)
        if not any(table.columns.keys() - {TIME} for table in tables):
            raise _absent(wanted.signals[0], tables, wanted)
        if wanted.settings.clock == "rows" and len({len(table.lines) for table in tables}) > 1:
            counts = ", ".join(f"{t.part} has {len(t.lines):,}" for t in tables)
            raise InputError(f"Without a clock, the columns need one length, but {counts} rows.")
    for table in tables:
        with located(table.origin):
            if wanted.settings.clock == "rows":
                table.columns[TIME] = np.arange(len(table.lines), dtype=float) * wanted.model.dt
            elif TIME not in table.columns:
                time = wanted.settings.time
                raise InputError(
                    f"has no time column {time.columns or time.column or 't'!r}. Under [log], name"
                    ' it with time = "HEADER" or its position, or set clock = "rows" if each row'
                    f" is one step. {suggest('time', table.headers)}"
                )
            if not len(table.lines):
                raise InputError("has no rows of numbers.")
    return tables


def _starts_another(model: Model, group: Sequence[RawTable], tables: Sequence[RawTable]) -> bool:
    """Files of one recording may all repeat its inputs and truth, but not a sensor."""
    held, new = ({name for t in some for name in t.columns} - {TIME} for some in (group, tables))
    repeated = held & new
    return bool(repeated) and (
        held >= {*model.inputs, *model.sensors} or not repeated.isdisjoint(model.sensors)
    )


def _recording(tables: Sequence[RawTable], wanted: Wanted) -> Log:
    model = wanted.model
    with located(tables[0].file if len({table.file for table in tables}) == 1 else None):
        for name in model.signals:
            columns = [table.columns[name] for table in tables if name in table.columns]
            remark = next((t.left_out[name] for t in tables if name in t.left_out), None)
            if not columns and remark and name in model.inputs:
                raise InputError(remark)
            if not columns and remark:
                tables[0].notes.append(remark)
            elif name in model.states:
                continue
            elif not columns:
                raise _absent(name, tables, wanted)
            elif all(np.isnan(column).all() for column in columns):
                tables[0].notes.append(f"The column of {name} is empty.")
    name = ", ".join(dict.fromkeys(Path(table.file).name for table in tables if table.file))
    return replace((on_own_stamps if model.spec.varying_dt else place)(model, tables), name=name)


def _absent(name: str, tables: Sequence[RawTable], wanted: Wanted) -> InputError:
    header = wanted.rule(name).column or name
    if isinstance(header, int):
        width = sum(len(table.headers) for table in tables)
        advice = f"It has {counted(width, 'column')}, and {name} is mapped to that one."
    else:
        advice = next(table.offer for table in tables if table.offer)(name, header)
    is_one = len({table.file for table in tables}) == 1
    return InputError(f"{'has no' if is_one else 'No file has a'} column {header!r}. {advice}")

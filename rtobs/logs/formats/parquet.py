"""Parquet and Arrow files, and polars frames. Only the columns that are wanted are read."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl

from rtobs.logs.arrays import WIDEST
from rtobs.logs.frames import LogFrame, read_frames
from rtobs.logs.headers import Wanted
from rtobs.logs.table import RawTable

_PANDAS_INDEX = "__index_level_0__"
_SAMPLED_ROWS = 10_000


def read(path: Path, wanted: Wanted) -> list[RawTable]:
    with path.open("rb") as file:  # Polars would take a name for a pattern or an address.
        scan = pl.scan_ipc if file.peek(5).startswith(b"ARROW") else pl.scan_parquet
        file.seek(0)
        return read_frames(str(path), [polars_frame(scan(file))], wanted)


def polars_frame(table: pl.LazyFrame) -> LogFrame:
    schema = table.collect_schema()
    columns = [
        column
        for index, (name, dtype) in enumerate(schema.items())
        for column in _flat(table, name.strip(), pl.nth(index), dtype)
    ]

    def load(index: int) -> Any:
        cells = table.select(columns[index][1]).collect().to_series()
        return cells if cells.dtype == pl.String else cells.to_numpy()

    has_clock = _PANDAS_INDEX in schema and schema[_PANDAS_INDEX].is_temporal()
    clock = _PANDAS_INDEX if has_clock else None
    return LogFrame("", [header for header, _ in columns], load=load, clock=clock)


def _flat(
    table: pl.LazyFrame, name: str, cells: pl.Expr, dtype: Any
) -> Iterator[tuple[str, pl.Expr]]:
    """A structure's fields become `name.field`, and a list's entries `name[0]`."""
    if isinstance(dtype, pl.Struct):
        for k, field in enumerate(dtype.fields):
            yield from _flat(table, f"{name}.{field.name}", cells.struct[k], field.dtype)
    elif isinstance(dtype, pl.Array | pl.List):
        entries = cells.cast(pl.List(dtype.inner))
        width = table.select(entries.drop_nulls().head(_SAMPLED_ROWS).list.len().max()).collect()
        for k in range(min(width.item() or 0, WIDEST)):
            entry = entries.list.get(k, null_on_oob=True)
            yield from _flat(table, f"{name}[{k}]", entry, dtype.inner)
    elif dtype == pl.Time:
        yield name, cells.dt.to_string("%H:%M:%S%.f")
    elif dtype.is_decimal():
        yield name, cells.cast(pl.String).cast(pl.Float64)  # Rounded once, as its text would be.
    elif dtype in (pl.Categorical, pl.Enum):
        yield name, cells.cast(pl.String)
    else:
        yield name, cells.cast(pl.Float64) if dtype in (pl.Boolean, pl.Null) else cells

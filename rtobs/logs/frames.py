"""Read a data frame, a structured array, or a mapping of arrays."""

from typing import Any

import numpy as np

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.logs.headers import TIME, Source, Wanted
from rtobs.logs.table import RawTable
from rtobs.model.log_settings import TimeColumn


def read_frame(frame: Any, wanted: Wanted) -> RawTable:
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

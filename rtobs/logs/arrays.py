"""Make frames of data frames, and of arrays in nested mappings, as MATLAB and NumPy save them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rtobs.base.errors import InputError
from rtobs.logs.frames import LogFrame

WIDEST = 1024
"""Of a matrix whose columns are offered as signals. A wider one is an image or a table."""
_TIME = re.compile(r"(?i)t|time|timestamps?|tout")
_OWN_TIME = re.compile(r"(t|time)_\w+|\w+_(t|time)")  # As in t_gps.


def frames_of(source: Any) -> list[LogFrame]:
    if hasattr(source, "collect_schema"):
        from rtobs.logs.formats.parquet import polars_frame

        return [polars_frame(source.lazy())]
    if isinstance(source, Mapping) or _fields(source):
        return nested_frames(source)
    if not hasattr(source, "items"):
        raise InputError(
            "A log is a path, a data frame or a mapping from names to vectors. For matrices, use"
            " log_from_arrays."
        )
    return [_pandas_frame(source)]


def nested_frames(tree: Any) -> list[LogFrame]:
    """A frame for the arrays of each length in each structure. It may use an outer one's clock."""
    return list(_frames("", tree, {})) or [LogFrame.of("", {})]


def _frames(path: str, tree: Any, outer: Mapping[int, tuple[str, Any]]) -> Iterator[LogFrame]:
    members = dict(member for key, value in _fields(tree) for member in _members(key, value))
    inner = {key: value for key, value in members.items() if _fields(value)}
    arrays = {key: _squeezed(value) for key, value in members.items() if key not in inner}
    vectors = {key: array for key, array in arrays.items() if np.ndim(array) == 1}
    clocks = {**outer, **{len(t): (key, t) for key, t in vectors.items() if _TIME.fullmatch(key)}}
    groups: dict[int, dict[str, Any]] = {}
    for key, array in arrays.items():
        for header, column in _columns(key, array, [*clocks] or [*map(len, vectors.values())]):
            groups.setdefault(len(column), {})[header] = column
    for rows, columns in groups.items():
        own = [header for header in columns if _OWN_TIME.fullmatch(header)]
        clock = own[0] if len(own) == 1 else None
        if rows in clocks and not (clock and clocks[rows][0] not in columns):
            clock = clocks[rows][0]
            columns.setdefault(*clocks[rows])
        yield LogFrame.of(path, columns, clock=clock)
    for key, value in inner.items():
        yield from _frames(f"{path}.{key}" if path else key, value, clocks)


def _fields(value: Any) -> list[tuple[str, Any]]:
    """Of a structure, and none for anything else."""
    if isinstance(value, np.ndarray):
        return [(name, value[name]) for name in value.dtype.names or ()]
    return [(str(k).strip(), v) for k, v in value.items()] if isinstance(value, Mapping) else []


def _members(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The entries of a list of unlike things, such as MATLAB's cells, go by their indices."""
    if isinstance(value, list) and value and isinstance(value[0], Mapping | np.ndarray):
        first: Any = value[0]
        is_matrix = len(value) > WIDEST or all(
            not isinstance(row, Mapping) and np.size(row) == np.size(first) < len(value)
            for row in value
        )
        if not is_matrix:
            for index, entry in enumerate(value):
                yield from _members(f"{key}[{index}]", entry)
            return
    yield key, value


def _squeezed(value: Any) -> Any:
    if not hasattr(getattr(value, "dtype", None), "kind"):
        try:
            value = np.asarray(value)
        except ValueError:  # Ragged, so no signal.
            return None
    return np.atleast_1d(np.squeeze(value)) if np.ndim(value) > 1 else value


def _columns(key: str, array: Any, lengths: list[int]) -> Iterator[tuple[str, Any]]:
    """Time runs along the axis that is as long as a clock, or else along the longest."""
    shape = np.shape(array)
    if len(shape) == 1:
        yield key, array
    elif shape and array.size:
        axis = max(range(len(shape)), key=lambda k: (shape[k] in lengths, shape[k], -k))
        entries = np.moveaxis(np.asarray(array), axis, -1)
        for index in np.ndindex(entries.shape[:-1]) if array.size <= WIDEST * shape[axis] else ():
            yield key + "".join(f"[{i}]" for i in index), entries[index]


def _pandas_frame(frame: Any) -> LogFrame:
    columns = list(frame.items())
    # pandas often keeps the clock in the index.
    index = getattr(frame, "index", None)
    if index is not None and index.name not in frame and (index.name or index.dtype.kind in "mM"):
        columns.append((index.name or "datetime", index))
    return LogFrame("", [str(key).strip() for key, _ in columns], load=lambda k: columns[k][1])

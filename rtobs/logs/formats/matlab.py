"""MATLAB's .mat files, of versions 4 to 7.3."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from pymatreader import read_mat

from rtobs.logs.arrays import nested_frames
from rtobs.logs.frames import LogFrame, read_frames
from rtobs.logs.headers import Wanted
from rtobs.logs.table import RawTable

_REFERENCE = 0xDD000000  # An object is stored as a few numbers, of which this is the first.
_OBJECTS = (
    "It holds MATLAB objects, such as tables or timeseries, which only MATLAB reads. Save plain"
    ' arrays, as from table2struct(T, "ToScalar", true), or use parquetwrite("log.parquet", T).'
)


def read(path: Path, wanted: Wanted) -> list[RawTable]:
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        variables = read_mat(path, ignore_fields=["#subsystem#"])
    remark = _OBJECTS if any("objects" in str(c.message) for c in complaints) else ""
    frames = nested_frames(_plain(variables))
    return read_frames(str(path), [*frames, LogFrame.of("", {}, remark=remark)], wanted)


def _plain(value: Any, name: str = "") -> Any:
    """Without objects, and without what SciPy adds."""
    if isinstance(value, dict):
        own = {k: _plain(v, k) for k, v in value.items() if k != "None" and not k.startswith("__")}
        return _simulink_signals(own, name) | own
    is_words = isinstance(value, np.ndarray) and value.dtype == np.uint32 and value.size
    return None if is_words and value.flat[0] == _REFERENCE else value


def _simulink_signals(structure: dict[str, Any], name: str) -> dict[str, Any]:
    """Of a "structure with time", by their labels. A lone one also goes by the variable's name."""
    signals = structure.get("signals")
    if not isinstance(signals, dict) or not {"values", "label"} <= signals.keys():
        return {}
    labels, values = signals["label"], signals["values"]
    if not isinstance(labels, list) or not labels:
        labels, values = [name, labels], [values, values]
    # Simulink puts a name that it inherited in angle brackets.
    pairs = zip(labels, values, strict=True)
    return {label.strip("<>"): cells for label, cells in pairs if isinstance(label, str) and label}

"""Write logs and estimates as CSV, gzipped CSV or Parquet, at full precision."""

import gzip
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl
from numpy.typing import NDArray

from rtobs.base.errors import InputError
from rtobs.base.storage import replacing
from rtobs.logs.files import is_binary_name
from rtobs.logs.headers import TIME, Wanted
from rtobs.logs.log import Log
from rtobs.model.model import Model

Columns = Mapping[str, NDArray[Any]]
_PARQUET = (".parquet", ".pq")


def write_columns(path: Path, pieces: Iterable[Columns]) -> None:
    """The pieces follow each other under one header. NaN becomes an empty cell."""
    suffix = path.suffix.lower()
    if suffix in (".bz2", ".xz") or (suffix not in _PARQUET and is_binary_name(path)):
        raise InputError(f"{path}: rtobs writes .csv, .csv.gz and .parquet, and not {suffix}.")
    frames = (pl.DataFrame(dict(columns), nan_to_null=True) for columns in pieces)
    with replacing(path) as file:
        if suffix in _PARQUET:
            # Polars cannot append to Parquet, but it streams into it from other files.
            with TemporaryDirectory(prefix="rtobs-") as folder:
                for number, frame in enumerate(frames):
                    frame.write_ipc(Path(folder, f"{number:09}"))
                pl.scan_ipc(sorted(Path(folder).iterdir())).sink_parquet(file)
        elif suffix == ".gz":
            with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packed:
                for number, frame in enumerate(frames):
                    packed.write(frame.write_csv(include_header=number == 0).encode())
        else:
            for number, frame in enumerate(frames):
                frame.write_csv(file, include_header=number == 0)


def write_log(model: Model, log: Log, path: str | Path) -> None:
    """Under the signals' own names, such that the spec's [log] reads the same values back."""
    wanted = Wanted(model, model.spec.log)
    columns = dict(
        zip(["t", *model.signals], [log.t, *log.u.T, *log.y.T, *log.truth.T], strict=True)
    )
    for name, source in wanted.choose(list(columns)).items():
        if name in model.sensors and source.header in model.states:
            columns.pop(source.header, None)  # It would be read back as the sensor's samples.
    for name, source in wanted.choose(list(columns)).items():
        if source.header == ("t" if name == TIME else name):
            scale, offset = wanted.conversion(name, source)
            columns[source.header] = (columns[source.header] - offset) / scale
    write_columns(Path(path), [columns])

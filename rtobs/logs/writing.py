"""Write logs and estimates as CSV, at full precision."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl
from numpy.typing import NDArray

from rtobs.codegen.storage import replacing
from rtobs.logs.log import Log
from rtobs.model.model import Model


def write_columns(path: Path, columns: Mapping[str, NDArray[Any]]) -> None:
    """NaN becomes an empty cell."""
    with replacing(path) as draft, draft.open("wb") as file:
        pl.DataFrame(dict(columns), nan_to_null=True).write_csv(file)


def write_log(model: Model, log: Log, path: str | Path) -> None:
    names = [*model.inputs, *model.sensors, *model.states]
    columns = dict(zip(names, [*log.u.T, *log.y.T, *log.truth.T], strict=True))
    write_columns(Path(path), {"t": log.t, **columns})

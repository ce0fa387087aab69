"""Read a log from CSV."""

from pathlib import Path

import numpy as np
import polars as pl

from rtobs.codegen.errors import InputError, suggest
from rtobs.codegen.records import located
from rtobs.logs.log import Log
from rtobs.model.model import Model


def read_log(model: Model, path: str | Path) -> Log:
    with located(path):
        try:
            table = pl.read_csv(Path(path).read_bytes(), infer_schema=False)
            known = [model.spec.log.time, *model.inputs, *model.sensors]
            for name in known:
                if name not in table.columns:
                    raise InputError(f"has no column {name!r}. {suggest(name, table.columns)}")
            columns = {
                name: table[name].cast(pl.Float64).to_numpy()
                for name in (*known, *model.states)
                if name in table.columns
            }
        except (OSError, pl.exceptions.PolarsError) as error:
            raise InputError(f"cannot be read: {error}") from None
    absent = np.full(len(table), np.nan)
    u, y, truth = (
        np.array([columns.get(name, absent) for name in names]).reshape(len(names), len(table)).T
        for names in (model.inputs, model.sensors, model.states)
    )
    return Log(columns[known[0]], u, y, truth)

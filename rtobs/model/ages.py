"""How many steps before its arrival a late sample was taken."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.arrays import Index
from rtobs.codegen.expr import Expr, Value, as_expr
from rtobs.codegen.program import Program
from rtobs.model.model import Model

Rows = NDArray[np.intp]


def sample_age(program: Program, model: Model, sensor: int, inputs: Mapping[Expr, Value]) -> Index:
    """To the nearest step, and at most the sensor's longest delay."""
    longest = model.sensor_delay[sensor]
    if sensor not in model.formulas.delays:
        return longest
    seconds = as_expr(inputs[model.formulas.delays[sensor]])
    return program.as_index(ops.clip(seconds * (1 / model.dt), 0.0, longest))


def taken_rows(model: Model, sensor: int, u: Floats, arrived: Rows) -> Rows:
    """The same for a whole log: the rows on which the samples of these rows were taken."""
    longest, name = model.sensor_delay[sensor], model.formulas.delays.get(sensor)
    if name is None:
        return arrived - longest
    stated = u[:, model.inputs.index(str(name))]
    held = np.maximum.accumulate(np.where(np.isfinite(stated), np.arange(len(u)), 0))
    steps = np.nan_to_num(stated[held[arrived]]) * (1 / model.dt)
    return arrived - np.rint(np.clip(steps, 0, longest)).astype(np.intp)

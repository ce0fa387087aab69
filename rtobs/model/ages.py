"""How many steps before its arrival a late sample was taken."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.arrays import Index
from rtobs.codegen.expr import INT, Expr, Value, as_expr
from rtobs.codegen.program import Program
from rtobs.model.model import Model

Rows = NDArray[np.intp]


def sample_age(
    program: Program,
    model: Model,
    sensor: int,
    inputs: Mapping[Expr, Value],
    pace: Callable[[Expr], Expr],
) -> Index:
    """To the nearest step. `pace(k)` is the length over `dt` of the step that ended k steps ago.

    It is at most the sensor's longest delay or, with `varying_dt`, one more than any sensor's.
    """
    longest, stated = model.sensor_delay[sensor], model.formulas.delays.get(sensor)
    if not (model.spec.varying_dt or stated is not None) or not longest:
        return longest
    seconds = [*model.spec.sensors.values()][sensor].delay if stated is None else inputs[stated]
    steps = as_expr(seconds) * (1 / model.dt)
    if not model.spec.varying_dt:
        return program.as_index(ops.turns(ops.clip(steps, 0.0, longest), 1.0))
    left, age = program.local("left", initial=steps), program.local("age", kind=INT, initial=0)
    with program.loop(max(model.sensor_delay) + 1) as k, program.when(left.get() > 1e-6):
        length = pace(k)
        age.set(ops.select(2 * left.get() > length, k + 1, k))
        left.set(left.get() - length)
    return age.get()


def taken_rows(model: Model, sensor: int, u: Floats, arrived: Rows) -> Rows:
    """The same for a whole `Log.timed`: the rows on which the samples of these rows were taken."""
    rows, name = np.arange(len(u)), model.formulas.delays.get(sensor)
    seconds = np.full(len(arrived), [*model.spec.sensors.values()][sensor].delay)
    if name is not None:
        stated = u[:, model.inputs.index(str(name))]
        held = np.maximum.accumulate(np.where(np.isfinite(stated), rows, 0))
        seconds = np.nan_to_num(stated[held[arrived]])
    if not model.spec.varying_dt:
        steps = np.clip(seconds * (1 / model.dt), 0, model.sensor_delay[sensor])
        return arrived - (
            model.sensor_delay[sensor] if name is None else np.rint(steps).astype(int)
        )
    t = np.cumsum(u[:, -1]) - u[:, -1] * (not model.inputs_act_before)
    nearest = np.searchsorted((t[1:] + t[:-1]) / 2, t[arrived] - seconds, "right")
    return np.asarray(np.minimum(nearest, arrived))

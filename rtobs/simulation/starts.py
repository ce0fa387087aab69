"""Where the true plant starts, for the states whose `initial` is a formula."""

import math

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.expr import as_exprs
from rtobs.codegen.graph import numbers, substitute
from rtobs.codegen.numba_printer import Compiled
from rtobs.model.memories import remembered
from rtobs.simulation.plant import TruePlant


def formula_start(plant: TruePlant, compiled: Compiled, nominal: Floats, sources: Floats) -> Floats:
    """`nominal`, with each formula's value for the noiseless first row of a plant that is there.

    A formula that only reads its own state back, through a sensor, thus changes nothing.
    """
    model, start, given = plant.model, nominal.copy(), plant.settings.states
    if not model.formulas.starts:
        return start
    state = compiled.new_state()
    compiled.call("start", state, nominal)
    _, *noises = (m.size for m in plant.program.functions["step"].arguments if m.role == "input")
    u, y, _ = compiled.call("step", state, sources, *map(np.zeros, noises))[1]
    row = model.bind(u=u.tolist()) | dict(zip(model.formulas.samples, y.tolist(), strict=True))
    row |= remembered(model.memories, as_exprs([math.nan] * len(model.memories)), row)
    values = numbers(substitute(as_exprs([*model.formulas.starts.values()]), row), {})
    for i, value in zip(model.formulas.starts, values, strict=True):
        name = model.states[i]
        if name in plant.states and not (name in given and given[name].initial is not None):
            start[[*plant.states].index(name)] = value
    return plant.dynamics.space.normalised(np.where(np.isfinite(start), start, nominal))

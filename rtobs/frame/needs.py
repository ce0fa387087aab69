"""Inputs that only describe a sample, such as its accuracy, may be empty while there is none."""

from functools import reduce
from operator import or_

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr
from rtobs.codegen.graph import symbols_in
from rtobs.model.model import Model


def occasional_inputs(model: Model, y: Array) -> dict[int, Expr]:
    """For each such input, whether a sample in `y` needs it."""
    formulas, sources = model.formulas, model.scope.memories.sources
    optional = formulas.conditions, formulas.delays
    describing = [
        symbols_in([factor, *(own[j] for own in optional if j in own)])
        for j, factor in enumerate(formulas.sensor_factors)
    ]
    steady = [*model.measures, *formulas.values.values(), *formulas.starts.values()]
    always = sources([*steady, *model.memories]).union(*describing[len(y) :])
    readers = {
        i: [~ops.is_nan(y[j]) for j in range(len(y)) if node in describing[j]]
        for i, node in enumerate(model.u)
        if node not in always
    }
    return {i: reduce(or_, arrived) for i, arrived in readers.items() if arrived}

"""What the observer computes, for the program that runs it and for the bound on its rounding."""

from collections.abc import Callable

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.expr import Exprs, as_exprs
from rtobs.estimators.supervisor.plant import SupervisedPlant
from rtobs.estimators.supervisor.slopes import Slopes


def continued(
    plant: SupervisedPlant,
    sensor: int | None,
    slopes: Slopes,
    z: Exprs,
    evaluate: Callable[[Exprs], Exprs],
) -> Exprs:
    """The equations at z, continued beyond the ranges along the centre of their slopes.

    That keeps the slopes inside their enclosure however far off z is, so only the true state has
    to stay in range.
    """
    inside, clipped = z.copy(), plant.clipped(sensor)
    for i in clipped:
        inside[i] = ops.clip(z[i], *plant.box[plant.model.x[i]])
    beyond = [ops.dot(row[clipped].tolist(), (z - inside)[clipped]) for row in slopes.centre]
    return as_exprs(evaluate(inside) + np.array(beyond))


def wrapped(plant: SupervisedPlant, z: Exprs) -> Exprs:
    return as_exprs([ops.wrap(x) if wraps else x for x, wraps in zip(z, plant.wraps, strict=True)])

"""Refuse a model that is too large to compile, or whose numbers its precision cannot hold."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from rtobs.base.errors import InputError
from rtobs.codegen.expr import Expr, Exprs
from rtobs.codegen.graph import ordered
from rtobs.model.delays import LONGEST_DELAY_STEPS
from rtobs.model.entries import whole_name

if TYPE_CHECKING:
    from rtobs.model.model import Model

MOST_OPERATIONS = 20_000
MOST_DERIVATIVES = 400_000


def require_within_limits(model: "Model", formulas: Iterable[Expr]) -> None:
    for stored, _ in model.dynamics.space.rotations:
        if not 0.9 < np.linalg.norm(model.initial[stored]) < 1.1:
            name = whole_name(model.states[stored.start])
            raise InputError(f"states.{name}.initial: [w, x, y, z] must have a length of 1.")
    require_manageable("sensors", model.measures, model.x)
    others = [*model.formulas.outputs.values(), *model.formulas.of_samples]
    require_manageable("outputs and sensors", np.array(others), model.x)
    nodes = ordered(formulas)
    given = [*model.initial, *(node.data for node in nodes if node.is_constant)]
    if not np.isfinite(model.precision.round(given)).all():
        raise InputError(
            f"states: a number of the model is too large for {model.precision.name}."
            " Change its unit."
        )
    for table in ("states", "sensors"):
        for name, entry in getattr(model.spec, table).items():
            for key in ("noise_std", "initial_std"):
                if (getattr(entry, key, None) or 0.0) > 2.0 ** (model.precision.bias // 2):
                    raise InputError(
                        f"{table}.{name}.{key}: its square is too large for"
                        f" {model.precision.name}. Lower it, or change the unit."
                    )
    for name, sensor in model.spec.sensors.items():
        if sensor.delay > LONGEST_DELAY_STEPS * model.dt:
            raise InputError(f"sensors.{name}.delay: the limit is {LONGEST_DELAY_STEPS} steps.")


def require_manageable(key: str, equations: Exprs, x: Exprs, stages: int = 1) -> None:
    """Refuse equations that are too large, before anything expands them.

    Count the operations, then the pairs of an operation and a state that it depends on.
    The latter is the size of the Jacobian's graph. Each of a Runge-Kutta step's `stages` repeats
    the equations at a point that depends on more states.
    """
    nodes = ordered(equations)
    operations = [node for node in nodes if node.args]
    if len(operations) > MOST_OPERATIONS:
        raise InputError(
            f"{key}: the equations take {len(operations):,} operations, and the limit is"
            f" {MOST_OPERATIONS:,}. Simplify them."
        )
    masks, derivatives = dict.fromkeys(nodes, 0) | {s: 1 << i for i, s in enumerate(x)}, 0
    for _ in range(stages):
        for node in operations:
            for arg in node.args:
                masks[node] |= masks[arg]
            derivatives += masks[node].bit_count()
        masks |= {s: masks[s] | masks[rate] for s, rate in zip(x, equations, strict=False)}
    if derivatives > MOST_DERIVATIVES:
        raise InputError(
            f"{key}: the Jacobian of one step takes {derivatives:,} derivatives, and the limit is"
            f" {MOST_DERIVATIVES:,}. Simplify the equations, or couple fewer states."
        )

"""Refuse equations that are too large, before anything expands them."""

from rtobs.base.errors import InputError
from rtobs.codegen.expr import Exprs
from rtobs.codegen.graph import ordered

MOST_OPERATIONS = 20_000
MOST_DERIVATIVES = 400_000


def require_manageable(key: str, equations: Exprs, x: Exprs, stages: int = 1) -> None:
    """Count the operations, then the pairs of an operation and a state that it depends on.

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

"""The model's slopes by the state's error, in which a rotation has three entries.

A rotation's error e is about the world's axes: q = exp(e) q^. Its matrix R then changes by e x R,
and the error outlasts a step unchanged, so the slopes are those that one would derive by hand.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.derivatives import chain
from rtobs.codegen.expr import Expr, Exprs, as_exprs, constant
from rtobs.codegen.graph import fold, substitute
from rtobs.model import rotations
from rtobs.model.algebra import cross
from rtobs.model.dynamics import Dynamics

_STEEP_AT_ZERO = ("sqrt", "atan2")
_LEAST_SQUARE = 1e-37  # Whose inverse float32 still holds.


def tangents(outputs: Iterable[Expr], direction: Mapping[Expr, Expr]) -> Exprs:
    """Directional derivatives. A length or a bearing counts as flat at zero, where it has none."""

    def tangent(node: Expr, *changes: Expr) -> Expr:
        total = ops.total(chain(node, k, c) for k, c in enumerate(changes) if not c.equals(0))
        if node.op in _STEEP_AT_ZERO and not total.equals(0):
            if node.op == "sqrt":
                return ops.select(node > 0, chain(node, 0, constant(1)), 0.0) * changes[0]
            (y, x), size = node.args, ops.dot(node.args, node.args)
            inverse = ops.select(size > _LEAST_SQUARE, 1 / size, 0.0)
            return ops.dot((x * inverse, -y * inverse), changes)
        return total

    return as_exprs(fold(outputs, dict(direction), tangent))


def slopes(outputs: Exprs, x: Exprs) -> Exprs:
    return _along(outputs, [{state: constant(1)} for state in x])


def error_slopes(outputs: Exprs, dynamics: Dynamics) -> Exprs:
    return _along(outputs, _error_directions(dynamics))


def error_change(dynamics: Dynamics) -> Exprs:
    """One sub-step, as the correction that makes it."""
    held = dynamics.glide[dynamics.space.errors]
    return _with_turns(dynamics, held, dynamics.turns)


def substep_jacobian(dynamics: Dynamics) -> Exprs:
    """From the error before a sub-step to the error after it."""
    moved = _substep_along(dynamics, _error_directions(dynamics))
    return as_exprs(moved + np.eye(dynamics.space.error_size))


def input_slopes(dynamics: Dynamics, u: Exprs, half_way: bool = True) -> Exprs:
    """The error that one whole step makes of an error in each input.

    Without `half_way`, the rotations' symbols stand for their values in the middle of the step.
    """
    own = _substep_along(dynamics, [{node: constant(1)} for node in u], half_way)
    total = own
    if dynamics.substeps > 1:
        # The sum of A^k own, by doubling, with every sub-step's A taken at the start.
        power = single = substep_jacobian(dynamics)
        for digit in f"{dynamics.substeps:b}"[1:]:
            total, power = total + power @ total, power @ power
            if digit == "1":
                total, power = own + single @ total, single @ power
    return as_exprs(total + slopes(dynamics.jumps[dynamics.space.errors], u))


def _along(outputs: Exprs, directions: list[dict[Expr, Expr]]) -> Exprs:
    columns = [tangents(outputs, direction) for direction in directions]
    return np.array(columns, object).reshape(len(directions), len(outputs)).T


def _error_directions(dynamics: Dynamics) -> list[dict[Expr, Expr]]:
    directions = [{dynamics.x[i]: constant(1)} for i in dynamics.space.errors]
    for stored, error in dynamics.space.rotations:
        q = dynamics.x[stored]
        matrix = rotations.matrix(q)
        for k, axis in enumerate(as_exprs(np.eye(3)), error.start):
            by_axis = rotations.multiply(as_exprs([0, *(0.5 * axis)]), q)
            turned = cross(axis, matrix.T).T
            directions[k] = dict(zip([*q, *matrix.flat], [*by_axis, *turned.flat], strict=True))
    return directions


def _substep_along(
    dynamics: Dynamics, directions: list[dict[Expr, Expr]], half_way: bool = True
) -> Exprs:
    held = _along(dynamics.glide[dynamics.space.errors], directions)
    turns = [_along(turn, directions) for turn in dynamics.turns]
    return _with_turns(dynamics, held, turns, half_way)


def _with_turns(
    dynamics: Dynamics, held: Exprs, turns: list[Exprs], half_way: bool = True
) -> Exprs:
    """`held` in the middle of the step, and the body's `turns` about the world's axes."""
    if not dynamics.rotations:
        return held
    middle = dynamics.half_way(dynamics.turns) if half_way else {}
    result = substitute(held, middle)
    for (stored, error), turn in zip(dynamics.space.rotations, turns, strict=True):
        result[error] = substitute(rotations.matrix(dynamics.x[stored]), middle) @ turn
    return result

"""The model as a filter uses it: values and slopes at a point, with input-only work done once."""

from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.derivatives import chain
from rtobs.codegen.expr import REAL, Expr, Exprs, Value, as_exprs, constant, symbol
from rtobs.codegen.graph import fold, ordered, substitute, symbols_in
from rtobs.codegen.matrices import Matrix, Pattern, Structure
from rtobs.estimators.kalman.identities import without_arctangents, without_mirrored_sines
from rtobs.model.model import Model

_STEEP_AT_ZERO = ("sqrt", "atan2")


class Split:
    """Expressions whose largest parts that name no state are `terms`, to compute once a step."""

    def __init__(self, expressions: Exprs, model: Model, name: str) -> None:
        self.model = model
        nodes, moving = ordered(expressions.flat), set(model.x)
        for node in nodes:
            # A condition is no number to store, so what it compares is stored.
            if node.args and (node.type is not REAL or not moving.isdisjoint(node.args)):
                moving.add(node)
        edges = [*expressions.flat, *(arg for n in nodes if n in moving for arg in n.args)]
        self.terms = as_exprs([*{e: 0 for e in edges if e not in moving and not e.is_constant}])
        self.symbols = as_exprs([symbol(f"%{name}{i}") for i in range(len(self.terms))])
        self.expressions = substitute(expressions, dict(zip(self.terms, self.symbols, strict=True)))

    def evaluate(self, u: Exprs, parameters: Exprs) -> Exprs:
        return substitute(self.terms, self.model.bind(u=u, p=parameters))

    def bind(self, point: Exprs, terms: Exprs) -> dict[Expr, Value]:
        return self.model.bind(point) | dict(zip(self.symbols, terms, strict=True))


class Sensing(Split):
    def __init__(self, model: Model) -> None:
        # A counter's own `%` is exact, so a sample keeps its digits however far the state has run.
        super().__init__(without_arctangents(model.written_measures), model, "sensed")
        self.slopes = slopes(self.expressions, model.x)

    def linearised(self, sensor: int, point: Exprs, terms: Exprs) -> tuple[Expr, Exprs]:
        """The sample to expect at the point, and its gradient."""
        both = as_exprs([self.expressions[sensor], *self.slopes[sensor]])
        values = substitute(both, self.bind(point, terms))
        return values[0], values[1:]

    def links(self) -> Pattern:
        seen = _dependence(self.expressions, self.model.x)
        return np.asarray(seen.T @ seen)


class Motion(Split):
    def __init__(self, model: Model, swept: bool, pruned: Exprs | None = None) -> None:
        """A `pruned` Jacobian stands in for that of a step with no sub-steps."""
        dynamics, given = model.dynamics.defined, () if pruned is None else pruned
        changes = without_mirrored_sines(np.array([dynamics.substep, dynamics.jumps, *given]))
        # Sweeps would repeat the addition theorems, while an input's arctangent is taken once.
        super().__init__(changes if swept else without_arctangents(changes), model, "driven")
        self.substep, self.jumps = self.expressions[:2]
        self.pruned = None if pruned is None else self.expressions[2:]

    def links(self) -> Pattern:
        return _dependence(self.substep + self.jumps, self.model.x)

    @cached_property
    def reach(self) -> Pattern:
        """Where the whole step's Jacobian may be other than zero."""
        substep = self.links() | np.eye(len(self.model.x), dtype=bool)
        return np.linalg.matrix_power(substep, self.model.dynamics.substeps)

    def push(
        self, structure: Structure, point: Exprs, terms: Exprs, vectors: Array | Matrix, count: int
    ) -> Exprs:
        """Multiply `count` columns by the step's Jacobian, and return the point's change."""
        program, n = structure.program, structure.size
        if self.model.dynamics.substeps == 1:
            return self._advance(structure, self.substep + self.jumps, point, terms, vectors, count)
        jumping = [i for i, jump in enumerate(self.jumps) if not jump.equals(0)]
        # Discrete states stay put while the others move, then jump as the step's start dictates.
        jumped = program.local("jumped", n, count)
        for c in structure.each(count if jumping else 0):
            for i in range(n):
                jumped[i, c] = vectors[i, c]
        jumps = self._advance(structure, self.jumps, point, terms, jumped, count if jumping else 0)
        moved = program.local("moved", n, initial=0.0)
        with program.loop(self.model.dynamics.substeps):
            here = point + moved.read()
            change = self._advance(structure, self.substep, here, terms, vectors, count)
            moved.write(moved.read() + change)
        for c in structure.each(count):
            for i in jumping:
                vectors[i, c] = jumped[i, c]
        return as_exprs(moved.read() + jumps)

    def _advance(
        self,
        structure: Structure,
        change: Exprs,
        point: Exprs,
        terms: Exprs,
        vectors: Array | Matrix,
        count: int,
    ) -> Exprs:
        x, values = self.model.x, self.bind(point, terms)
        is_explicit = structure.unrolled or self.pruned is not None
        if self.pruned is not None:
            matrix = substitute(self.pruned, values)
        elif is_explicit:
            matrix = substitute(slopes(change, x) + np.eye(len(x)), values)
        else:
            # A large Jacobian would fill the flash, so a loop takes one direction at a time.
            direction = as_exprs([symbol(f"%direction{i}") for i in range(len(x))])
            pushed = direction + tangents(change, dict(zip(x, direction, strict=True)))
        for c in structure.across(count):
            column = as_exprs([vectors[i, c] for i in range(len(x))])
            if is_explicit:
                column = matrix @ column
            else:
                column = substitute(pushed, values | dict(zip(direction, column, strict=True)))
            for i, entry in enumerate(column):
                vectors[i, c] = entry
        return substitute(change, values)


def tangents(outputs: Iterable[Expr], direction: Mapping[Expr, Expr]) -> Exprs:
    """Directional derivatives. A length or a bearing counts as flat at zero, where it has none."""

    def tangent(node: Expr, *changes: Expr) -> Expr:
        total = ops.total(chain(node, k, c) for k, c in enumerate(changes) if not c.equals(0))
        if node.op in _STEEP_AT_ZERO and not total.equals(0):
            gradient = [chain(node, k, constant(1)) for k in range(len(changes))]
            size = node if node.op == "sqrt" else ops.dot(node.args, node.args)
            return ops.dot((ops.select(size > 0, slope, 0.0) for slope in gradient), changes)
        return total

    return as_exprs(fold(outputs, dict(direction), tangent))


def slopes(outputs: Exprs, x: Exprs) -> Exprs:
    return np.array([tangents(outputs, {state: constant(1)}) for state in x]).T


def _dependence(outputs: Exprs, x: Exprs) -> Pattern:
    named = [symbols_in([output]) for output in outputs]
    return np.array([[state in symbols for state in x] for symbols in named])

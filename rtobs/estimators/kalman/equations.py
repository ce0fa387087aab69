"""The model as a filter uses it: values and slopes at a point, with input-only work done once."""

from collections.abc import Sequence
from functools import cached_property, reduce

import numpy as np

from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import REAL, Expr, Exprs, Value, as_exprs, symbol
from rtobs.codegen.graph import ordered, substitute, symbols_in
from rtobs.codegen.matrices import Matrix, Pattern, Structure, nonzero
from rtobs.estimators.kalman.identities import (
    with_rational_turns,
    without_arctangents,
    without_mirrored_sines,
)
from rtobs.estimators.kalman.slopes import error_change, error_slopes, substep_jacobian, tangents
from rtobs.model.model import Model
from rtobs.model.pace import PACE, paced
from rtobs.model.stiffness import repeated, substep_count

_SHARE = symbol("%share")  # Of the step that one of a varying number of sub-steps takes.


class Split:
    """Expressions whose largest parts that name no state are `terms`, to compute once a step."""

    def __init__(self, expressions: Exprs, model: Model, name: str) -> None:
        self.model = model
        nodes, moving = ordered(expressions.flat), {*model.x, _SHARE}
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
        """Only the leading `terms` are its own."""
        return self.model.bind(point) | dict(zip(self.symbols, terms, strict=False))


class Sensing(Split):
    def __init__(self, model: Model) -> None:
        # A counter's own `%` is exact, so a sample keeps its digits however far the state has run.
        super().__init__(without_arctangents(model.written_measures), model, "sensed")
        self.slopes = error_slopes(self.expressions, model.dynamics)

    def linearised(self, sensor: int, point: Exprs, terms: Exprs) -> tuple[Expr, Exprs]:
        """The sample to expect at the point, and its gradient."""
        both = as_exprs([self.expressions[sensor], *self.slopes[sensor]])
        values = substitute(both, self.bind(point, terms))
        return values[0], values[1:]

    def links(self) -> Pattern:
        turning = self.model.dynamics.rotations
        seen = nonzero(self.slopes) if turning else _dependence(self.expressions, self.model.x)
        return np.asarray(seen.T @ seen)


class Motion(Split):
    def __init__(
        self, model: Model, swept: bool, factors: Sequence[Exprs] = (), rational: bool = False
    ) -> None:
        """The product of any `factors` stands in for the Jacobian of a step with no sub-steps.

        With rotations, the hand-derived one does, or that of a sub-step if there are some. If they
        are `rational`, `orientations` has where the step takes them.
        """
        dynamics = model.dynamics.defined
        jumps, counts = dynamics.jumps[dynamics.space.errors], []
        if model.spec.varying_substeps and dynamics.substeps > 1:
            counts = [[substep_count(dynamics, dynamics.substeps)] * len(jumps)]
            dynamics = paced(dynamics, 1)
        if not factors and dynamics.rotations:
            jumped = error_slopes(jumps, dynamics) * (model.dynamics.substeps == 1)
            factors = [substep_jacobian(dynamics) + jumped]
        given = [row for factor in factors for row in factor]
        changes = without_mirrored_sines(np.array([error_change(dynamics), jumps, *counts, *given]))
        changes = substitute(changes, {PACE: _SHARE}) if counts else changes
        # Sweeps would repeat the addition theorems, while an input's arctangent is taken once.
        whole = (changes if swept else without_arctangents(changes)).ravel()
        self.names: dict[Expr, str] = {}
        if rational:
            halves = [0.5 * turn for turn in dynamics.turns]
            after = dynamics.turned(dynamics.turned(model.x, halves), halves)
            turned = [after[stored] for stored, _ in dynamics.space.rotations]
            whole = with_rational_turns(np.concatenate([whole, *turned]), dynamics)
            for suffix, x in (("half_way", dynamics.turned(model.x, halves)), ("turned", after)):
                pairs = zip(with_rational_turns(x, dynamics), model.states, strict=True)
                self.names |= {node: f"x_{name}_{suffix}" for node, name in pairs if node.args}
        super().__init__(whole, model, "driven")
        rows = self.expressions[: changes.size].reshape(changes.shape)
        self.substep, self.jumps = rows[:2]
        self.count = rows[2, :1] if counts else None
        self.factors = rows[2 + len(counts) :].reshape(-1, len(jumps), len(jumps))
        self.orientations = self.expressions[changes.size :].reshape(-1, 4)

    def turned(self, point: Exprs, terms: Exprs) -> Exprs:
        return substitute(self.orientations, self.bind(point, terms))

    def links(self) -> Pattern:
        if len(self.factors):
            jumps = nonzero(error_slopes(self.jumps, self.model.dynamics))
            return np.asarray(reduce(np.matmul, nonzero(self.factors)) | jumps)
        return _dependence(self.substep + self.jumps, self.model.x)

    @cached_property
    def reach(self) -> Pattern:
        """Where the whole step's Jacobian may be other than zero."""
        substep = self.links() | np.eye(len(self.substep), dtype=bool)
        return np.linalg.matrix_power(substep, self.model.dynamics.substeps)

    def linearised(self, point: Exprs, terms: Exprs) -> tuple[Exprs, Exprs]:
        """Of a step with no sub-steps: the point's change, and the Jacobian's `factors`."""
        values = self.bind(point, terms)
        return substitute(self.substep + self.jumps, values), substitute(self.factors, values)

    def push(
        self, structure: Structure, point: Exprs, terms: Exprs, vectors: Array | Matrix, count: int
    ) -> Exprs:
        """Multiply `count` columns by the step's Jacobian, and return the point's change."""
        program, n, space = structure.program, structure.size, self.model.state_space
        values, most = self.bind(point, terms), self.model.dynamics.substeps
        if most == 1:
            return self._advance(structure, self.substep + self.jumps, values, vectors, count)
        jumping = [i for i, jump in enumerate(self.jumps) if not jump.equals(0)]
        # Discrete states stay put while the others move, then jump as the step's start dictates.
        jumped = program.local("jumped", n, count)
        for c in structure.each(count if jumping else 0):
            for i in range(n):
                jumped[i, c] = vectors[i, c]
        jumps = self._advance(structure, self.jumps, values, jumped, count if jumping else 0)
        moved = program.local("moved", n, initial=0.0)
        turns = None if self.count is None else substitute(self.count, values)[0]
        values |= {} if turns is None else {_SHARE: 1 / turns}
        with program.loop(most) if turns is None else repeated(program, turns, most):
            here = values | self.model.bind(space.retract(point, moved.read()))
            program.note("Integrate the model and its slopes over one sub-step.")
            program.names.stand_for(here, self.model.x)
            change = self._advance(structure, self.substep, here, vectors, count)
            moved.write(space.combined(moved.read(), change))
        for c in structure.each(count):
            for i in jumping:
                vectors[i, c] = jumped[i, c]
        return as_exprs(moved.read() + jumps)

    def _advance(
        self,
        structure: Structure,
        change: Exprs,
        values: dict[Expr, Value],
        vectors: Array | Matrix,
        count: int,
    ) -> Exprs:
        x = self.model.x
        is_explicit, n = structure.unrolled or len(self.factors) > 0, structure.size
        if len(self.factors) and change is not self.jumps:
            matrices = [*substitute(self.factors, values)]
        elif is_explicit:
            matrices = [substitute(error_slopes(change, self.model.dynamics) + np.eye(n), values)]
        else:
            # A large Jacobian would fill the flash, so a loop takes one direction at a time.
            direction = as_exprs([symbol(f"%direction{i}") for i in range(len(x))])
            pushed = direction + tangents(change, dict(zip(x, direction, strict=True)))
        for matrix in matrices if is_explicit else ():
            structure.name_entries("A", matrix)
        for c in structure.across(count):
            column = as_exprs([vectors[i, c] for i in range(n)])
            if is_explicit:
                for matrix in matrices:
                    column = matrix @ column
            else:
                column = substitute(pushed, values | dict(zip(direction, column, strict=True)))
            for i, entry in enumerate(column):
                vectors[i, c] = entry
        return substitute(change, values)


def _dependence(outputs: Exprs, x: Exprs) -> Pattern:
    named = [symbols_in([output]) for output in outputs]
    return np.array([[state in symbols for state in x] for symbols in named])

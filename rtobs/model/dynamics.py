"""How the state moves over one step: exactly where it is linear, and by RK4 otherwise."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import Expr, Exprs, Value, as_exprs
from rtobs.codegen.graph import evaluate, substitute, symbols_in
from rtobs.codegen.program import Program
from rtobs.model import rotations as quaternions
from rtobs.model.domains import everywhere_defined
from rtobs.model.linear import LinearForm, accumulated_noise, hold, summands
from rtobs.model.space import Space
from rtobs.model.spec import MOST_SUBSTEPS
from rtobs.proofs.intervals import EVERYTHING, Interval

# The largest eigenvalue times sub-step. Oscillation and growth need accuracy; decay, less.
LARGEST_TURN, LARGEST_DECAY = 0.5, 1.0
# Decay times step. Below this, a step's noise is overstated by at most 13% if it does not decay.
STIFF_DECAY = 0.25


class Dynamics:
    """`equations[i]` is the rate of x[i], or its next value where `discrete[i]`.

    Every other symbol is held over the step. `samples` gives each symbol's value at some typical
    points, the nominal one first, at which stiffness is judged. `ranges` has those that are stated.

    A quaternion begins at each index in `rotations`. Its last three equations are the body's
    angular velocity. It turns by the exponential, and is held half way while the others move.
    """

    def __init__(
        self,
        x: Exprs,
        equations: Exprs,
        discrete: NDArray[np.bool_],
        dt: float,
        samples: Mapping[Expr, Floats],
        substeps: int | None = None,
        ranges: Mapping[Expr, tuple[float, float] | None] | None = None,
        rotations: Sequence[int] = (),
    ) -> None:
        self.x, self.equations, self.discrete, self.dt = x, equations, discrete, dt
        self.samples, self._substeps = samples, substeps
        self._ranges = ranges = ranges or {}
        signals = symbols_in(equations).union(samples)
        self.box = {node: Interval(*ranges.get(node) or EVERYTHING) for node in signals}
        self.rotations, self.space = rotations, Space(np.zeros(len(x)), np.empty(0), 0, rotations)
        self.rates = as_exprs(np.where(discrete, 0.0, equations))
        for stored, _ in self.space.rotations:
            self.rates[stored] = as_exprs(np.zeros(4))
        rows = zip(equations, x, discrete, strict=True)
        self.jumps = as_exprs([_change(f, state) if jumps else 0.0 for f, state, jumps in rows])
        self.flow = LinearForm.of(self.rates, x)

    @cached_property
    def held(self) -> tuple[LinearForm, Floats]:
        """The change over a step with the nonlinear terms held, and its coefficients' errors."""
        return hold(LinearForm.of(self.rates + self.jumps, self.x), self.dt, self.discrete)

    @cached_property
    def substeps(self) -> int:
        return 1 if self.flow.is_linear else self._substeps or self.substeps_at(self.samples)

    def rewritten(self, equations: Exprs, substeps: int | None = None) -> "Dynamics":
        if (equations == self.equations).all():
            return self
        given = self.discrete, self.dt, self.samples, substeps or self._substeps, self._ranges
        return Dynamics(self.x, equations, *given, self.rotations)

    @cached_property
    def defined(self) -> "Dynamics":
        """The same, but finite at the edges of its functions' domains too."""
        return self.rewritten(everywhere_defined(self.equations, self.box), self.substeps)

    def needed_substeps(self, points: Mapping[Expr, Floats]) -> float:
        poles = np.linalg.eigvals(self.sampled_jacobians(self.rates, points)).ravel()
        turn, decay = np.maximum(abs(poles.imag), poles.real), -poles.real
        fastest = max(turn.max(initial=0) / LARGEST_TURN, decay.max(initial=0) / LARGEST_DECAY)
        return float(self.dt * fastest)

    def substeps_at(self, points: Mapping[Expr, Floats]) -> int:
        needed = self.needed_substeps(points)
        if needed > MOST_SUBSTEPS:
            raise InputError(
                f"dt: the model is too stiff: it needs {needed:.3g} sub-steps, and the limit is"
                f" {MOST_SUBSTEPS}. Shorten dt, narrow the ranges, or put the fastest state's"
                " steady value in [define]."
            )
        return max(1, math.ceil(needed))

    @cached_property
    def turns(self) -> list[Exprs]:
        """Each rotation's turn over one sub-step, in the body's axes, by the midpoint rule."""
        h = self.dt / self.substeps
        spins = [self.equations[stored][1:] for stored, _ in self.space.rotations]
        middle = self.turned(self.x + h / 2 * self.rates, [h / 2 * spin for spin in spins])
        return [h * substitute(spin, dict(zip(self.x, middle, strict=True))) for spin in spins]

    def turned(self, x: Exprs, turns: Sequence[Exprs]) -> Exprs:
        x = x.copy()
        for (stored, _), turn in zip(self.space.rotations, turns, strict=True):
            x[stored] = quaternions.multiply(x[stored], quaternions.exp(turn))
        return x

    def half_way(self, turns: Sequence[Exprs]) -> dict[Expr, Value]:
        """What stands for each state in `glide`."""
        middle = self.turned(self.x, [0.5 * turn for turn in turns])
        return dict(zip(self.x, middle, strict=True))

    @cached_property
    def substep(self) -> Exprs:
        """The continuous states' change over one sub-step; `jumps` has the discrete ones'."""
        if not self.rotations:
            return self.glide
        change = substitute(self.glide, self.half_way(self.turns))
        for stored, _ in self.space.rotations:
            change[stored] = (self.turned(self.x, self.turns) - self.x)[stored]
        return change

    @cached_property
    def glide(self) -> Exprs:
        """As `substep`, with the rotations held."""
        if self.flow.is_linear:
            return hold(self.flow, self.dt, self.discrete)[0].expressions()
        h, slopes = self.dt / self.substeps, [self.rates]
        for fraction in (0.5, 0.5, 1.0):
            ahead = self.x + fraction * h * slopes[-1]
            slopes.append(substitute(self.rates, dict(zip(self.x, ahead, strict=True))))
        k1, k2, k3, k4 = slopes
        mean = [
            # A rate that no stage changes needs no averaging.
            h * a if a is b is c is d else h / 6 * (a + d) + h / 3 * (b + c)
            for a, b, c, d in zip(k1, k2, k3, k4, strict=True)
        ]
        return as_exprs(mean)

    def change(self, program: Program, values: Mapping[Expr, Value]) -> Exprs:
        """Record the step from the given value of every symbol; return next x less x."""
        jumps = substitute(self.jumps, values)
        if self.substeps == 1:
            return as_exprs(substitute(self.substep, values) + jumps)
        start, moved = substitute(self.x, values), program.local("moved", len(self.x), initial=0.0)
        with program.loop(self.substeps):
            here = dict(zip(self.x, start + moved.read(), strict=True))
            moved.write(moved.read() + substitute(self.substep, {**values, **here}))
        return as_exprs(moved.read() + jumps)

    def noise_covariance(self, noise_std: Floats, linear_part: bool = False) -> Floats:
        """Of one step. Within it, noise spreads through a linear model, or its `linear_part`.

        In any other, only that of the stiff states does.
        """
        rates = self.flow.of_state if linear_part or self.flow.is_linear else self._stiff_columns
        errors = self.space.errors
        rates, discrete = rates[np.ix_(errors, errors)], self.discrete[errors]
        density = np.diag(np.where(discrete, 0.0, noise_std**2))
        continuous = accumulated_noise(rates, density, self.dt)
        return np.asarray(continuous + np.diag(np.where(discrete, noise_std**2, 0.0)))

    def sampled_jacobians(
        self, expressions: Exprs, points: Mapping[Expr, Floats] | None = None
    ) -> Floats:
        """Their Jacobian by x at each sample where it is finite."""
        matrices = sampled(jacobian(expressions, self.x), points or self.samples)
        return np.asarray(matrices[np.isfinite(matrices).all(axis=(1, 2))])

    @cached_property
    def _stiff_columns(self) -> Floats:
        """The Jacobian by the states that decay quickly at every sample, where they are slowest."""
        jacobians = self.sampled_jacobians(self.rates)
        if not len(jacobians):
            return np.zeros_like(self.flow.of_state)
        decays = -self.dt * np.diagonal(jacobians, axis1=1, axis2=2)
        stiff = decays.min(axis=0) > STIFF_DECAY
        slowest = np.log(decays[:, stiff]).sum(axis=1).argmin()
        return np.where(stiff, jacobians[slowest], 0.0)


def _change(following: Expr, state: Expr) -> Expr:
    """next - x, cancelled on paper where it can be, so that a tiny change keeps its digits."""
    if state not in summands(following):
        return following - state
    terms = summands(following - state)
    return ops.dot(terms.values(), terms)


def sampled(expressions: Exprs, values: Mapping[Expr, Floats]) -> Floats:
    """The array of expressions at each sample of the values, which is the first axis."""
    rows = len(next(iter(values.values())))
    columns = [np.broadcast_to(column, rows) for column in evaluate(expressions.flat, values)]
    return np.array(columns, float).T.reshape(rows, *expressions.shape)

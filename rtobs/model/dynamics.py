"""How the state moves over one step: exactly, by an exponential integrator, or by RK4."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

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
from rtobs.model.coefficients import gathered
from rtobs.model.domains import everywhere_defined
from rtobs.model.exponential import SplitRates
from rtobs.model.linear import LinearForm, accumulated_noise, hold, summands
from rtobs.model.space import Space
from rtobs.model.spec import MOST_SUBSTEPS
from rtobs.proofs.intervals import EVERYTHING, Interval

# The largest eigenvalue times sub-step. Oscillation and growth need accuracy; decay, less.
LARGEST_TURN, LARGEST_DECAY = 0.5, 1.0
# Decay times step. Below this, a step's noise is overstated by at most 13% if it does not decay.
STIFF_DECAY = 0.25
_REGROUPING = 2.0**-40  # Of a weight that is a sum of up to 8,000 products of doubles.
FINE_SUBSTEPS = 64  # Of an exponential integrator, where nothing has chosen fewer.


class Dynamics:
    """`equations[i]` is the rate of x[i], or its next value where `discrete[i]`.

    Every other symbol is held over the step. `samples` gives each symbol's value at some typical
    points, the nominal one first, at which stiffness is judged. `ranges` has those that are stated.

    A quaternion begins at each index in `rotations`. Its last three equations are the body's
    angular velocity. It turns by the exponential, and is held half way while the others move.

    The `parameters` are symbols that stay put from step to step, so the linear part may name them.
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
        integrator: str | None = None,
        parameters: Sequence[Expr] = (),
    ) -> None:
        self._integrator, self.parameters = integrator, parameters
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
        """The change over a step with the nonlinear terms held, and its coefficients' errors.

        If it `holds_split`, they leave out `SplitRates.integral_error`.
        """
        if self.holds_split:
            form = LinearForm.of(self.split.change("exponential1", self.dt) + self.jumps, self.x)
            return form, _REGROUPING * abs(np.hstack([form.of_state, form.of_terms]))
        return hold(LinearForm.of(self.rates + self.jumps, self.x), self.dt, self.discrete)

    @property
    def holds_split(self) -> bool:
        """Whether the linear part of `held` names parameters."""
        return self.is_settable and not self.flow.is_linear and self.can_split

    @cached_property
    def split(self) -> SplitRates:
        rates = gathered(self.rates, self.parameters)
        return SplitRates.of(rates, self.x, self.parameters, self.box, self.samples)

    @cached_property
    def can_split(self) -> bool:
        return not self.rotations and self.split.is_affordable

    @cached_property
    def is_settable(self) -> bool:
        """Whether the rates name parameters that have ranges, unlike those being fitted."""
        named = symbols_in(self.rates).intersection(self.parameters)
        return bool(named) and all(self._ranges.get(node) for node in named)

    @cached_property
    def is_exact(self) -> bool:
        if self.flow.is_linear:
            return True
        may_split = self.is_settable or self.method != "rk4"
        return may_split and self.can_split and not self.split.nonlinear

    @cached_property
    def method(self) -> Any:
        """Unless one is named, RK4, wherever its sub-steps are within the limit."""
        if self.flow.is_linear or self._integrator == "rk4":
            return "rk4"
        if self._integrator and not self.can_split:
            raise InputError(
                "integrator: an exponential integrator cannot step a rotation, or more than five"
                " coupled states whose linear part has settable or fitted parameters. Remove the"
                " key."
            )
        if self._integrator or self._substeps:
            return self._integrator or "rk4"
        is_too_stiff = self._needed(self.rates, self.samples) > MOST_SUBSTEPS
        return "exponential4" if is_too_stiff and self.can_split else "rk4"

    @cached_property
    def substeps(self) -> int:
        if self.is_exact:
            return 1
        if self._substeps or self.method == "rk4":
            return self._substeps or self.substeps_at(self.samples)
        return max(FINE_SUBSTEPS, self.substeps_at(self.samples))

    @cached_property
    def sampled_rates(self) -> Exprs:
        """The part of the rates that the integrator samples, and whose stiffness matters."""
        if self.method == "rk4":
            return self.rates
        return self.split.rest(self.dt / (self._substeps or FINE_SUBSTEPS))

    def stepped_by(self, integrator: str, substeps: int) -> "Dynamics":
        return self._like(self.equations, substeps, integrator)

    def rewritten(self, equations: Exprs, substeps: int | None = None) -> "Dynamics":
        if (equations == self.equations).all():
            return self
        integrator = self.method if substeps else self._integrator
        return self._like(equations, substeps or self._substeps, integrator)

    def _like(self, equations: Exprs, substeps: int | None, integrator: str | None) -> "Dynamics":
        given = self.discrete, self.dt, self.samples, substeps, self._ranges, self.rotations
        return Dynamics(self.x, equations, *given, integrator, self.parameters)

    @cached_property
    def defined(self) -> "Dynamics":
        """The same, but finite at the edges of its functions' domains too."""
        return self.rewritten(everywhere_defined(self.equations, self.box), self.substeps)

    def needed_substeps(self, points: Mapping[Expr, Floats]) -> float:
        return self._needed(self.sampled_rates, points)

    def _needed(self, rates: Exprs, points: Mapping[Expr, Floats]) -> float:
        poles = np.linalg.eigvals(self.sampled_jacobians(rates, points)).ravel()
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
        for (stored, _), turn in zip(self.space.rotations, self.turns, strict=True):
            whole = quaternions.doubled(quaternions.exp(0.5 * turn))  # `half_way` has this half.
            change[stored] = quaternions.multiply(self.x[stored], whole) - self.x[stored]
        return change

    @cached_property
    def glide(self) -> Exprs:
        """As `substep`, with the rotations held."""
        if self.flow.is_linear:
            return hold(self.flow, self.dt, self.discrete)[0].expressions()
        h = self.dt / self.substeps
        if self.is_exact or self.method != "rk4":
            return self.split.change("exponential1" if self.is_exact else self.method, h)
        k1, k2, k3, k4 = self.stages[1]
        mean = [
            # A rate that no stage changes needs no averaging.
            h * a if a is b is c is d else h / 6 * (a + d) + h / 3 * (b + c)
            for a, b, c, d in zip(k1, k2, k3, k4, strict=True)
        ]
        return as_exprs(mean)

    @cached_property
    def stages(self) -> tuple[list[Exprs], list[Exprs]]:
        """Of a Runge-Kutta sub-step: the three points after the first, and the four rates."""
        h, points, slopes = self.dt / self.substeps, list[Exprs](), [self.rates]
        for fraction in (0.5, 0.5, 1.0):
            points.append(self.x + fraction * h * slopes[-1])
            slopes.append(substitute(self.rates, dict(zip(self.x, points[-1], strict=True))))
        return points, slopes

    def change(self, program: Program, values: Mapping[Expr, Value]) -> Exprs:
        """Record the step from the given value of every symbol; return next x less x."""
        program.names.stand_for(values.values(), values)
        jumps = substitute(self.jumps, values)
        if self.substeps == 1:
            return as_exprs(substitute(self.substep, values) + jumps)
        start, moved = substitute(self.x, values), program.local("moved", len(self.x), initial=0.0)
        with program.loop(self.substeps):
            here = dict(zip(self.x, start + moved.read(), strict=True))
            program.note("Integrate the model over one sub-step.")
            program.names.stand_for(here.values(), here)
            moved.write(moved.read() + substitute(self.substep, {**values, **here}))
        return as_exprs(moved.read() + jumps)

    def noise_covariance(self, noise_std: Floats, linear_part: bool = False) -> Floats:
        """Of one step. Within it, noise spreads through a linear model, or its `linear_part`.

        In any other, only that of the stiff states does. Settable parameters give the most.
        """
        if self.spreads_noise and not linear_part:
            each = sampled(self.spread(as_exprs(noise_std**2)), self.samples)
            variances = np.diagonal(each, axis1=1, axis2=2)
            widening = np.sqrt(variances.max(0) / np.maximum(variances.mean(0), 1e-300))
            return np.asarray(each.mean(0) * np.outer(widening, widening))
        rates = self.flow.of_state if linear_part or self.flow.is_linear else self._stiff_columns
        errors = self.space.errors
        rates, discrete = rates[np.ix_(errors, errors)], self.discrete[errors]
        density = np.diag(np.where(discrete, 0.0, noise_std**2))
        continuous = accumulated_noise(rates, density, self.dt)
        return np.asarray(continuous + np.diag(np.where(discrete, noise_std**2, 0.0)))

    @cached_property
    def spreads_noise(self) -> bool:
        """Whether the noise of a step is that of `spread`."""
        if self.flow.is_linear:
            return False
        return (self.is_settable or self.method != "rk4") and self.can_split

    def spread(self, variances: Exprs) -> Exprs:
        """The covariance of one step, through the linear part as its parameters make it."""
        density, jumps = (np.where(self.discrete == side, variances, 0.0) for side in (False, True))
        spread = self.split.noise(as_exprs(density), self.dt, self._stiff_columns)
        return as_exprs(spread + np.diag(jumps))

    def sampled_jacobians(
        self, expressions: Exprs, points: Mapping[Expr, Floats] | None = None
    ) -> Floats:
        """Their Jacobian by x at each sample where it is finite."""
        matrices = sampled(jacobian(expressions, self.x), points or self.samples)
        return np.asarray(matrices[np.isfinite(matrices).all(axis=(1, 2))])

    @cached_property
    def _stiff_columns(self) -> Floats:
        """The Jacobian by the states that decay quickly at every sample, where they are slowest."""
        rates = self.split.nonlinear_rates if self.spreads_noise else self.rates
        jacobians = self.sampled_jacobians(rates)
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

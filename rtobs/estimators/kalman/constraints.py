"""Bounds on the states and on the noise, by an active set that each backward sweep renews.

An active bound is a very precise sample, so a sweep's cost has a fixed worst case, and bounds that
contradict each other still have a least-squares compromise. A stage records the active bound of
each constraint, or NaN.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import INT, Expr, Exprs, Value, as_exprs, constant
from rtobs.codegen.matrices import Structure
from rtobs.estimators.kalman.gaussian import LEAST_VARIANCE, Factors, Gaussian
from rtobs.estimators.kalman.sampling import NEVER
from rtobs.estimators.kalman.slopes import error_slopes, input_slopes, substep_jacobian
from rtobs.estimators.kalman.stages import Stages
from rtobs.estimators.kalman.window import Stage
from rtobs.model.dynamics import sampled
from rtobs.model.model import Model
from rtobs.model.spec import error_states

# An active bound's variance over the state's own. The overshoot that this allows tells whether the
# bound is still needed, so it has to stand well clear of rounding.
SOFTNESS = {32: 1e-5, 64: 1e-9}
# In standard deviations of the state. Only a contradiction pushes so far past a bound.
LARGEST_OVERSHOOT = 0.1
NOMINAL_STEPS = 20


class StateBounds:
    def __init__(self, stages: Stages) -> None:
        self.program, self.model = stages.program, stages.model
        states = enumerate(self.model.spec.states.values())
        self.limits = {i: state.bounds for i, state in states if state.bounds}
        self.errors = {i: self.model.state_space.errors.index(i) for i in self.limits}
        self.softness = SOFTNESS[self.program.precision.bits]
        doc = "The variance of each state bound while it is active."
        self.variances = self.program.state("bound_variances", len(self.limits), doc=doc)
        self.variances.named(self.model.states[i] for i in self.limits)
        self.rows = as_exprs(np.eye(self.model.state_space.error_size))
        self.nominal = _nominal_variances(self.model) if self.limits else np.empty(0)

    def rescale(self, arrival: Gaussian) -> None:
        """The arrival cost follows a constant as it gets known, but is vague at the start."""
        least = LEAST_VARIANCE[self.program.precision.bits]
        variances = arrival.variances() if self.limits else self.nominal
        for k, i in enumerate(self.limits):
            self.variances[k] = (
                self.softness * ops.minimum(variances[self.errors[i]], self.nominal[self.errors[i]])
                + least
            )

    def impose(self, belief: Gaussian, point: Exprs, active: Array) -> None:
        for k, i in enumerate(self.limits):
            with self.program.when(~ops.is_nan(active[k])):
                self.program.note(f"Use the active bound on {self.model.states[i]} as a sample.")
                self._observe(belief, point, k, i, active[k])

    def impose_broken(self, belief: Gaussian, point: Exprs, active: Array) -> None:
        """Nothing later can pull the newest state back, so it need not wait for a sweep."""
        for k, i in enumerate(self.limits):
            broken = self._broken(i, point[i], belief.shift[self.errors[i]])
            with self.program.when(ops.is_nan(active[k]) & ~ops.is_nan(broken)):
                self.program.note(f"{self.model.states[i]} breaks a bound, so that becomes active.")
                active[k] = broken
                self._observe(belief, point, k, i, broken)

    def renewer(self) -> Callable[[Exprs, Exprs, Array, Array], None]:
        """A function of a stage's point, shift, bounds and the next's bounds, newest first.

        Of a run of stages that newly break a bound, only the worst gets it. Holding one back moves
        its neighbours too, and a whole run would take many sweeps to release again.
        """
        later_excess = self.program.local("excess", len(self.limits), initial=0.0)
        later_is_new = self.program.local("is_new", len(self.limits), kind=INT, initial=0)

        def renew(point: Exprs, shift: Exprs, active: Array, later_active: Array) -> None:
            for k, i in enumerate(self.limits):
                broken = self._broken(i, point[i], shift[self.errors[i]])
                excess = ops.maximum(
                    abs(shift[self.errors[i]] - self._gap(i, point[i], broken)), 0.0
                )
                stays = ops.equal(active[k], broken)
                is_new = ~stays & (excess > later_excess[k])
                with self.program.when((excess > later_excess[k]) & (later_is_new[k] > 0)):
                    self.program.note("Of a run of new breaches, only the worst stays active.")
                    later_active[k] = math.nan
                active[k] = ops.select(stays | is_new, broken, math.nan)
                later_excess[k], later_is_new[k] = excess, ops.select(is_new, 1, 0)

        return renew

    def overshot(self, point: Exprs, shift: Exprs, active: Array) -> Expr:
        result = NEVER
        for k, i in enumerate(self.limits):
            excess = shift[self.errors[i]] - self._gap(i, point[i], active[k])
            result |= excess * excess > self.variances[k] * (LARGEST_OVERSHOOT**2 / self.softness)
        return result

    def clip(self, x: Exprs) -> Exprs:
        x = x.copy()
        for i, (low, high) in self.limits.items():
            x[i] = self._near(i, x[i])
            inside = self.program.precision.round_towards([low, high], [high, low])
            x[i] = ops.clip(x[i], *inside.tolist())
        return x

    def _observe(self, belief: Gaussian, point: Exprs, k: int, i: int, bound: Expr) -> None:
        innovation = self._gap(i, point[i], bound) - belief.shift[self.errors[i]]
        belief.observe(self.rows[self.errors[i]], innovation, self.variances[k])

    def _broken(self, i: int, point: Expr, shift: Expr) -> Expr:
        low, high = self.limits[i]
        broken = constant(math.nan)
        if math.isfinite(low):
            broken = ops.select(shift < self._gap(i, point, low), low, broken)
        if math.isfinite(high):
            broken = ops.select(shift > self._gap(i, point, high), high, broken)
        return broken

    def _gap(self, i: int, point: Expr, bound: Value) -> Expr:
        return bound - self._near(i, point)

    def _near(self, i: int, point: Expr) -> Expr:
        """The point on the turn that its bounds are on."""
        middle = sum(self.limits[i]) / 2
        return self.model.state_space.nearest(i, point, middle) if math.isfinite(middle) else point


class NoiseBounds:
    """A stage keeps the Gaussian of the noise that led to it, given the active bounds.

    It is kept in `groups` of states whose noises are correlated, and only those with a bound.
    """

    def __init__(self, stages: Stages) -> None:
        self.program, model = stages.program, stages.model
        covariance = model.noise.process_covariance()
        self.limits = {
            i: state.noise_bound
            for i, state in enumerate(error_states(model.spec.states).values())
            if state.noise_bound is not None and covariance[i, i] > 0
        }
        if self.limits and not all(f.equals(1) for f in model.formulas.process_factors):
            raise InputError("states: noise_bound needs every state's noise_std to be a number.")
        self.places = {i: k for k, i in enumerate(self.limits)}
        self.groups = [
            (group, Structure(self.program, np.ones((len(group), len(group)), bool)))
            for group in Structure(self.program, covariance != 0).groups()
            if not self.limits.keys().isdisjoint(group)
        ]
        self.size = sum(part.size + Gaussian.factored_size(part) for _, part in self.groups)
        # These bounds have their forces computed, so they can be stiffer than those of states.
        self.softness = SOFTNESS[self.program.precision.bits] / 10

    def release(self, noise: Factors, stage: Stage) -> None:
        stage["noise_bounds"].write(math.nan)
        for group, kept in self._kept(stage):
            kept.assign(self._free(noise, group, kept.structure))

    def given(self, noise: Factors, stage: Stage) -> tuple[Factors, Exprs]:
        """The whole noise's covariance and mean."""
        columns, variances = noise.columns.copy(), noise.variances.copy()
        mean = as_exprs(np.zeros(len(columns)))
        for group, kept in self._kept(stage):
            factors, mean[group] = kept.factors(), kept.shift.read()
            columns[np.ix_(group, group)], variances[group] = factors.columns, factors.variances
        return Factors(columns, variances), mean

    def renew(self, noise: Factors, pull: Exprs, stage: Stage) -> None:
        """`pull` is the window's, on the stage's state."""
        program, active = self.program, stage["noise_bounds"]
        for group, kept in self._kept(stage):
            belief = self._free(noise, group, kept.structure)
            variances = belief.variances()
            if len(group) == 1:
                wanted = variances * pull[group]
            else:
                wanted = self._wanted(group, belief, kept, pull[group], active)
            for j, i in enumerate(group):
                if i not in self.limits:
                    continue
                limit, k = self.limits[i], self.places[i]
                before, active[k] = active[k], math.nan
                # From one bound straight to the other would overshoot, and might never settle.
                with program.when(abs(wanted[j]) > limit), program.when(~(before * wanted[j] < 0)):
                    active[k] = bound = ops.select(wanted[j] > 0, limit, -limit)
                    row = as_exprs(np.eye(len(group))[j])
                    belief.observe(row, bound - belief.shift[j], self.softness * variances[j])
            kept.assign(belief)

    def _wanted(
        self, group: list[int], free: Gaussian, kept: Gaussian, pull: Exprs, active: Array
    ) -> Exprs:
        """Each noise, plus the force on its bound if that is active, in the same units."""
        factors = kept.factors()
        values = kept.shift.read() + factors.columns @ (
            factors.variances * (pull @ factors.columns)
        )
        forces = (pull - free.pull(free.whitened(values))) * free.variances()
        for j, i in enumerate(group):
            if i in self.limits:
                values[j] += ops.select(ops.is_nan(active[self.places[i]]), 0.0, forces[j])
        return as_exprs(values)

    def _kept(self, stage: Stage) -> Iterator[tuple[list[int], Gaussian]]:
        start = 0
        for group, part in self.groups:
            n, size = part.size, Gaussian.factored_size(part)
            shift, factored = stage["noise"].part(start, n), stage["noise"].part(start + n, size)
            yield group, Gaussian(part, shift, factored)
            start += n + size

    @staticmethod
    def _free(noise: Factors, group: list[int], structure: Structure) -> Gaussian:
        free = Gaussian.local(structure)
        free.shift.write(0.0)
        free.reset(noise.variances[group])
        for j, i in enumerate(group):
            free.upper.set_column(j, noise.columns[group, i])
        return free


def _nominal_variances(model: Model) -> Floats:
    """A scale for each state: its variance after a few steps of a filter at a typical point."""
    dynamics, identity = model.dynamics, np.eye(model.state_space.error_size)

    def typical(matrix: Exprs) -> Floats:
        found = sampled(matrix, dynamics.samples)
        found = found[np.isfinite(found).all(axis=(1, 2))]
        return np.asarray(found[-1] if len(found) else np.zeros(matrix.shape))

    step = np.linalg.matrix_power(typical(substep_jacobian(dynamics)), dynamics.substeps)
    step = step + typical(error_slopes(dynamics.jumps[dynamics.space.errors], dynamics))
    rows, spread = (
        typical(error_slopes(model.measures, dynamics)),
        np.diag(model.noise.initial_std**2),
    )
    noise = model.noise.process_covariance()
    if model.noise.input_std.any():
        driven = typical(input_slopes(dynamics, model.u)) * model.noise.input_std
        noise = noise + driven @ driven.T
    with np.errstate(all="ignore"):
        for _ in range(NOMINAL_STEPS):
            spread = step @ spread @ step.T + noise
            for row, variance in zip(rows, model.noise.sensor_std**2, strict=True):
                gain = spread @ row / (row @ spread @ row + variance)
                kept = identity - np.outer(gain, row)
                spread = kept @ spread @ kept.T + variance * np.outer(gain, gain)
    widths = [
        np.ptp(state.bounds or (-np.inf, np.inf))
        for state in error_states(model.spec.states).values()
    ]
    return np.asarray(np.fmin(abs(np.diag(spread)), np.square(widths)))

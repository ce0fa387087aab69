"""Try a model's filter at design time, to find the short cuts that leave its covariance right.

At typical points, the trial follows the exact covariance from the start until it has settled,
through a long outage of all or some sensors, and through the recovery. An outage ends early once
an error has outgrown the model's slopes, since the exact covariance then describes nothing.
"""

from functools import cached_property
from itertools import product

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.expr import Exprs, as_exprs
from rtobs.codegen.graph import ordered
from rtobs.codegen.matrices import Pattern, nonzero
from rtobs.estimators.kalman.gaussian import LEAST_VARIANCE
from rtobs.estimators.kalman.identities import LARGEST_RATIONAL_TURN
from rtobs.estimators.kalman.linear_range import linear_ranges
from rtobs.estimators.kalman.plain import FlooredGaussian
from rtobs.estimators.kalman.riccati import (
    DOUBLINGS,
    after_span,
    deviations,
    doubled,
    independence,
    informed,
    is_within,
    lack_of_independence,
    relative,
)
from rtobs.estimators.kalman.short_cuts import NO_SHORT_CUTS, Form, Pruning, ShortCuts
from rtobs.estimators.kalman.slopes import error_slopes, input_slopes, substep_jacobian
from rtobs.estimators.kalman.sparse_jacobian import Terms
from rtobs.model.dynamics import sampled
from rtobs.model.model import Model
from rtobs.model.typical import regressors, trial_points

POINTS = 8
SETTLED = 10  # After so many doublings, the standard deviations serve as the states' scales.
LARGEST_CHANGE = 0.02  # Of a covariance, against the product of its two standard deviations.
LARGEST_DRIFT = 0.04  # The same, from rounding at its worst: 2% of a standard deviation.
LARGEST_ROUND = 0.04  # The same, over a round of turns with no sample.
LARGEST_GROWTH = 1e8  # Of a variance in an outage. Beyond it, the filter has lost that state.
LARGEST_TURN = 0.1  # The same for a rotation's standard deviation, in radians.
TURN_HEADROOM = 8  # Between the largest turn that is tried, and that at which a step is flagged.
# The least eigenvalue of a correlation matrix. Rounding errors grow by its inverse.
LEAST_INDEPENDENCE = {32: 3e-5, 64: 1e-7}
OUTAGE_ALLOWANCE = 30  # On that limit while no sample comes, and so nothing is subtracted.
THRESHOLDS = 10 ** -np.arange(2.5, 8.1, 0.5)
MOST_OPERATIONS = 12_000  # On the covariance in a time step of the plain form, as straight code.


def safe_short_cuts(model: Model, may_be_plain: bool, may_prune: bool) -> ShortCuts:
    model = model.adjustable
    with np.errstate(all="ignore"):
        trial = Trial(model)
        if not len(trial.jacobians):
            return NO_SHORT_CUTS
        pruning = trial.pruning() if may_prune and model.dynamics.substeps == 1 else None
        whole = as_exprs(2.0 * trial.jacobians.any(axis=0))  # Sub-steps fill it in.
        matrices = pruning.matrices(model) if pruning else [whole]
        is_small = _operations(matrices) <= MOST_OPERATIONS
        may_be_plain &= not regressors(model)
        form = trial.quickest_form() if may_be_plain and is_small else "factored"
    return ShortCuts(covariance=form, pruning=pruning)


def turns_slowly(model: Model) -> bool:
    """Whether it has rotations, and they stay far from where Pade's form would lose digits."""
    dynamics = model.adjustable.dynamics.defined
    if not dynamics.rotations or dynamics.substeps > 1:
        return False
    turns = sampled(as_exprs(dynamics.turns), trial_points(model.adjustable))
    return bool((np.linalg.norm(turns, axis=-1) * TURN_HEADROOM <= LARGEST_RATIONAL_TURN).all())


def may_move_in_rounds(model: Model) -> bool:
    """A discrete state's Jacobian may be far from the identity at any step."""
    is_smooth = model.dynamics.substeps == 1 and not model.dynamics.discrete.any()
    is_prompt = not (any(model.sensor_delay) or model.spec.varying_dt)
    return bool(model.taking_turns) and is_smooth and is_prompt


def suits_rounds(model: Model) -> bool:
    """Whether the covariance need only move on once in each round of the sensors' turns."""
    with np.errstate(all="ignore"):
        return may_move_in_rounds(model) and Trial(model.adjustable).suits_rounds()


class Trial:
    """The model, linearised for good at each of some `points`. Arrays have a row for each."""

    def __init__(self, model: Model) -> None:
        self.model, self.everywhere = model, trial_points(model)
        dynamics, noise, formulas = model.dynamics.defined, model.noise, model.formulas
        levels, noisy = noise.levels(), np.flatnonzero(noise.input_std)

        def at(expressions: Exprs) -> Floats:
            return sampled(expressions, self.everywhere)

        substep = substep_jacobian(dynamics)
        jumps = error_slopes(dynamics.jumps[dynamics.space.errors], dynamics)
        self.exact = substep + jumps
        jacobians = np.linalg.matrix_power(at(substep), dynamics.substeps) + at(jumps)
        sensor_std = at(levels.sensor_std * formulas.sensor_factors)
        rows = at(error_slopes(model.measures, dynamics)) / sensor_std[..., None]
        driven = at(input_slopes(dynamics, model.u[noisy]) if noisy.size else substep[:, :0])
        driven *= at(levels.input_std * formulas.input_factors)[:, None, noisy]
        own = levels.process_std * formulas.process_factors
        if noise.follows_parameters:
            added = at(noise.step_covariance(own * own))
        else:
            added = np.tensordot(at(own) ** 2, noise.unit_covariances(), 1)
        added += driven @ driven.mT
        is_defined = [np.isfinite(each).all(axis=(1, 2)) for each in (jacobians, rows, added)]
        used = np.flatnonzero(np.all(is_defined, axis=0))[:POINTS]
        self.points = {node: values[used] for node, values in self.everywhere.items()}
        # A sensor's row is in units of its noise.
        self.jacobians, self.rows, self.noise = jacobians[used], rows[used], added[used]
        self.start = np.broadcast_to(np.diag(noise.initial_std**2), self.noise.shape)
        self.rates = 1 / np.array(model.sensor_every, float)

    def pruning(self) -> Pruning | None:
        """The cheapest Jacobian that passes, if it is cheaper than the exact one."""
        std = deviations(self.covariances)
        settled = std[0, SETTLED + 1]
        if not (np.isfinite(std[0]).all() and (settled > 0).all()):
            return None
        scales = [float(f"{scale:.3g}") for scale in np.median(settled, axis=0)]
        best, least = None, self._cost([self.exact])
        for series, sheared in product((True, False), repeat=2):
            # The series holds no rotation, and where it passes it is the cheaper by far.
            if (series and self.model.dynamics.rotations) or (best and best.series > series):
                continue
            terms = Terms.of(self.model, series, sheared)
            values = terms.values(self.points)
            importance = terms.importance(self.everywhere, np.array(scales))
            # One threshold stands for all that keep the same terms.
            for threshold in {(importance > t).sum(): t for t in THRESHOLDS.tolist()}.values():
                if (cost := self._cost(terms.matrices(importance > threshold))) >= least:
                    break
                if self._is_like_exact(terms.numbers(values, importance > threshold)):
                    least = cost
                    best = Pruning(
                        series=series, sheared=sheared, threshold=threshold, scales=scales
                    )
        return best

    def suits_rounds(self) -> bool:
        steps, change = len(self.model.taking_turns) + 1, self.jacobians - np.eye(len(self.exact))
        before = after = self.covariances[0, [SETTLED + 1, DOUBLINGS + 1]]
        for _ in range(steps):
            after = self.jacobians @ after @ self.jacobians.mT + self.noise
        stale = relative(after - before, deviations(before))[is_within(before, self._limits)]
        # To second order, so many such steps make one with the sum of the changes.
        like_summed = self.jacobians - (steps - 1) / 2 * change @ change
        return bool((abs(stale) <= LARGEST_ROUND).all()) and self._is_like_exact(like_summed)

    def quickest_form(self) -> Form:
        before = self._followed(self.jacobians, self._turn_limits)
        is_apart, is_lost = self._is_apart(before), ~is_within(before[1], self._limits).all(axis=0)
        judged = is_within(before, self._turn_limits)
        may_be_plain = is_apart[judged].all() and self._outlasts(0.0, self._turn_limits)
        if may_be_plain and not self.model.spec.varying_dt:
            return "plain"
        # Unless an outage loses the state, the exact covariance is true however large it grows.
        if self.model.precision.bits != 32 or not is_lost.any():
            return "factored"
        # With a floor, states that are almost equal only cost a little of the next samples' worth.
        after = informed(before[0], self.information(self.rates > 0))
        is_apart[0, 1:] |= np.minimum.accumulate(~is_within(after, self._ranges))[:-1]
        may_floor = is_apart[0].all() and is_apart[1:, :, ~is_lost].all()
        if may_floor and self._outlasts(FlooredGaussian.FLOOR, self._limits):
            return "floored"
        return "plain" if may_be_plain else "factored"

    @cached_property
    def covariances(self) -> Floats:
        return self._followed(self.jacobians, self._outage_limits)

    @cached_property
    def _turn_limits(self) -> Floats:
        """On standard deviations. A filter that has lost its bearings has no true covariance."""
        limits = np.full(len(self.exact), np.inf)
        for _, axes in self.model.state_space.rotations:
            limits[axes] = np.maximum(LARGEST_TURN, 1.5 * self.model.noise.initial_std[axes])
        return limits

    @cached_property
    def _ranges(self) -> Floats:
        """The same for the other states that the slopes depend on."""
        return np.maximum(linear_ranges(self.model, self._settled), 1.5 * self._settled)

    @cached_property
    def _settled(self) -> Floats:
        span = [*doubled(self.jacobians, self.noise, self.information(self.rates))][SETTLED]
        return np.asarray(np.median(deviations(after_span(self.start, *span)), axis=0))

    @cached_property
    def _outage_limits(self) -> Floats:
        """From further out, this trial's own rounding would spoil the recovery."""
        grown = np.fmax(LARGEST_GROWTH**0.5 * self._settled, 1.5 * self.model.noise.initial_std)
        return np.asarray(np.fmin(self._limits, grown))

    @cached_property
    def _limits(self) -> Floats:
        others = np.maximum(self._ranges, 1.5 * self.model.noise.initial_std)
        return np.where(np.isinf(self._turn_limits), others, self._turn_limits)

    def _is_like_exact(self, jacobians: Floats) -> bool:
        std = deviations(self.covariances)
        largest = LARGEST_GROWTH * np.maximum(std[0, SETTLED + 1], std[0, 0]) ** 2
        judged = (std**2 <= largest).all(axis=-1) & is_within(self.covariances, self._limits)
        change = relative(self._followed(jacobians, self._outage_limits) - self.covariances, std)
        return bool((abs(change[judged]) <= LARGEST_CHANGE).all())

    def _followed(self, jacobians: Floats, limits: Floats) -> Floats:
        """By phase, doubling and point: the predicted covariance after 0, 1, 2, 4, ... steps.

        Each phase begins where the one before was last within the `limits`.
        """
        # Half the points lose every sensor, and the others a random half of them.
        remains = np.random.default_rng(0).random((len(jacobians), len(self.rates))) < 0.5
        remains[np.arange(len(jacobians)) % 4 < 2] = False
        seeing, blind = (
            list(doubled(jacobians, self.noise, self.information(weights)))
            for weights in (self.rates, self.rates * remains)
        )
        phases, last = [], self.start
        for spans in (seeing, blind, seeing):
            phases.append([last, *(after_span(last, *span) for span in spans)])
            reached = np.array(phases[-1])
            ends = np.minimum.accumulate(is_within(reached, limits)).sum(axis=0) - 1
            last = reached[np.maximum(ends, 0), range(len(last))]
        return np.array(phases)

    def _is_apart(self, before: Floats) -> Pattern:
        """Where the states are independent enough for subtraction to keep their digits."""
        bits, std = self.model.precision.bits, deviations(before)
        after = informed(before, self.information(self.rates > 0))
        # A sample of several states leaves them as correlated as it is more precise than they were.
        mixed = self.rows * ((self.rows != 0).sum(axis=-1, keepdims=True) > 1)
        precision = ((abs(mixed) @ std[..., None]) ** 2).max(axis=(-2, -1), initial=1)
        least = independence(before)
        least[1] *= OUTAGE_ALLOWANCE
        least[2, 0] *= OUTAGE_ALLOWANCE
        least[::2] = np.min([least, independence(after), 1 / precision], axis=0)[::2]
        # Only at the start may a state be known exactly.
        least[:, 1:] *= (std[:, 1:] ** 2 > LEAST_VARIANCE[bits]).all(axis=-1)
        return np.asarray(least >= LEAST_INDEPENDENCE[bits])

    def _outlasts(self, floor: float, limits: Floats) -> bool:
        """Whether long runs come out right with this floor, if typical roundings all add up."""
        for doublings in range(DOUBLINGS, 4, -4):
            exact = self.covariances[0, doublings + 1]
            rounding = self.model.precision.roundoff / 2 * exact * np.eye(exact.shape[-1])
            noise = self.noise + rounding + floor * lack_of_independence(exact)
            span = [*doubled(self.jacobians, noise, self.information(self.rates))][doublings]
            change = relative(after_span(self.start, *span) - exact, deviations(exact))
            if not (abs(change[is_within(exact, limits)]) <= LARGEST_DRIFT).all():
                return False
        return True

    def information(self, weights: Floats) -> Floats:
        return np.asarray((self.rows * weights[..., None]).mT @ self.rows)

    def _cost(self, matrices: list[Exprs]) -> int:
        entries = [entry for matrix in matrices for entry in matrix.flat]
        nodes = ordered([*entries, *self.model.dynamics.defined.substep])
        return sum(bool(node.args) for node in nodes) + _operations(matrices)


def _operations(matrices: list[Exprs]) -> int:
    """The products and sums that take a covariance through a Jacobian with these factors."""
    products = sum(not (e.equals(0) or e.equals(1)) for matrix in matrices for e in matrix.flat)
    sums = sum(int(nonzero(matrix).sum()) - len(matrix) for matrix in matrices)
    return len(matrices[0]) * (products + sums)

"""Try a model's filter at design time, to find the short cuts that leave its covariance right.

At typical points, the trial follows the exact covariance from the start until it has settled,
through a long outage of all or some sensors, and through the recovery.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.expr import Expr
from rtobs.estimators.kalman.short_cuts import Pruning, ShortCuts
from rtobs.estimators.kalman.slopes import slopes
from rtobs.estimators.kalman.sparse_jacobian import Terms, exact_numbers, operations, trial_points
from rtobs.model.dynamics import sampled
from rtobs.model.model import Model

POINTS = 8
DOUBLINGS = 17  # Each phase lasts 131,072 steps.
SETTLED = 10  # After so many doublings, the standard deviations serve as the states' scales.
# The least eigenvalue of a correlation matrix. Rounding errors grow by its inverse.
LEAST_INDEPENDENCE = {32: 3e-5, 64: 1e-7}
LARGEST_CHANGE = 0.01  # Of a covariance, against the product of its two standard deviations.
LARGEST_GROWTH = 1e8  # Of a variance in an outage. Beyond it, the filter has lost that state.
THRESHOLDS = 10 ** -np.arange(2.5, 8.1, 0.5)
MOST_PRODUCTS = 6000  # Of a time step in the plain form, which is straight code.


def safe_short_cuts(model: Model, may_be_plain: bool, may_prune: bool) -> ShortCuts:
    with np.errstate(all="ignore"):
        try:
            pruning = _pruning(model) if may_prune and model.dynamics.substeps == 1 else None
            is_plain = may_be_plain and _suits_plain_form(model, pruning)
        except np.linalg.LinAlgError:
            return ShortCuts()
    return ShortCuts(covariance="plain" if is_plain else "factored", pruning=pruning)


@dataclass(frozen=True)
class _Trial:
    """The model, linearised at each of `points` for good. Arrays have a row for each point."""

    model: Model
    points: dict[Expr, Floats]
    jacobians: Floats
    rows: Floats
    """Of the sensors, in units of their noise."""

    @classmethod
    def at(cls, model: Model, points: dict[Expr, Floats]) -> "_Trial":
        jacobians = exact_numbers(model, points)
        rows = sampled(slopes(model.measures, model.x), points) / model.noise.sensor_std[:, None]
        defined = np.isfinite(jacobians).all(axis=(1, 2)) & np.isfinite(rows).all(axis=(1, 2))
        used = np.flatnonzero(defined)[:POINTS]
        if not len(used):
            raise np.linalg.LinAlgError("The model has no slopes at any typical point.")
        return cls(model, {k: v[used] for k, v in points.items()}, jacobians[used], rows[used])

    def covariances(self, jacobians: Floats) -> Floats:
        """By phase, doubling and point: the predicted covariance after 0, 1, 2, 4, ... steps."""
        model, count = self.model, len(jacobians)
        rates = 1 / np.array(model.sensor_every, float)
        # Half the points lose every sensor, and the others a random half of them.
        remains = np.random.default_rng(0).random((count, len(rates))) < 0.5
        remains[np.arange(count) % 4 < 2] = False
        seeing, blind = (
            list(_doubled(jacobians, model.noise.process_covariance(), self.information(weights)))
            for weights in (rates, rates * remains)
        )
        last = np.broadcast_to(np.diag(model.noise.initial_std**2), jacobians.shape)
        phases = []
        for spans in (seeing, blind, seeing):
            phases.append([last, *(q + f @ _informed(last, g) @ f.mT for f, q, g in spans)])
            last = phases[-1][-1]
        return np.array(phases)

    def information(self, weights: Floats) -> Floats:
        return np.asarray((self.rows * weights[..., None]).mT @ self.rows)


def _doubled(f: Floats, q: Floats, g: Floats) -> Iterator[tuple[Floats, Floats, Floats]]:
    """The transition, the noise and the information of 1, 2, 4, ... steps."""
    for _ in range(DOUBLINGS + 1):
        yield f, q, g
        kept = _inverse(np.eye(f.shape[-1]) + q @ g)
        f, q, g = f @ kept @ f, q + f @ kept @ q @ f.mT, g + f.mT @ g @ kept @ f


def _inverse(matrices: Floats) -> Floats:
    """NaN where an unstable point has overflowed, or has left nothing to invert."""
    is_regular = np.isfinite(np.linalg.slogdet(matrices)[1])[..., None, None]
    inverse = np.linalg.inv(np.where(is_regular, matrices, np.eye(matrices.shape[-1])))
    return np.where(is_regular, inverse, np.nan)


def _informed(covariance: Floats, information: Floats) -> Floats:
    return _inverse(np.eye(covariance.shape[-1]) + covariance @ information) @ covariance


def _deviations(covariances: Floats) -> Floats:
    return np.sqrt(np.diagonal(covariances, axis1=-2, axis2=-1))


def _relative(matrices: Floats, std: Floats) -> Floats:
    std = np.where(std == 0, 1.0, std)
    return np.asarray(matrices / std[..., :, None] / std[..., None, :])


def _pruning(model: Model) -> Pruning | None:
    """The cheapest Jacobian that passes, if it is cheaper than the exact one."""
    everywhere = trial_points(model)
    trial = _Trial.at(model, everywhere)
    exact = trial.covariances(trial.jacobians)
    std = _deviations(exact)
    settled = std[0, SETTLED + 1]
    if not (np.isfinite(std[0]).all() and (settled > 0).all()):
        return None
    scales = np.array([float(f"{scale:.3g}") for scale in np.median(settled, axis=0)])
    judged = (std**2 <= LARGEST_GROWTH * np.maximum(settled, std[0, 0]) ** 2).all(axis=-1)
    judged[2] &= judged[1, -1]

    def passes(jacobians: Floats) -> bool:
        change = _relative(trial.covariances(jacobians) - exact, std)
        return bool((abs(change[judged]) <= LARGEST_CHANGE).all())

    best, least = None, np.inf
    for series in (False,) if model.dynamics.flow.is_linear else (False, True):
        terms = Terms.of(model, series)
        values = terms.values(trial.points)
        importance = terms.importance(terms.values(everywhere), scales)
        if not series:
            least = operations(model, terms.matrix(importance >= 0))
        # One threshold stands for all that keep the same terms.
        for threshold in {(importance > t).sum(): float(t) for t in THRESHOLDS}.values():
            kept = importance > threshold
            if (cost := operations(model, terms.matrix(kept))) >= least:
                break
            if passes(terms.numbers(values, kept)):
                least = cost
                best = Pruning(series=series, threshold=threshold, scales=scales.tolist())
    return best


def _suits_plain_form(model: Model, pruning: Pruning | None) -> bool:
    trial, n = _Trial.at(model, trial_points(model, stretch=1.0)), len(model.x)
    entries = int(trial.jacobians.any(axis=0).sum())
    if pruning:
        entries = sum(not entry.equals(0) for entry in pruning.jacobian(model).flat)
    if n * entries > MOST_PRODUCTS:
        return False
    least = LEAST_INDEPENDENCE[model.precision.bits]
    before = trial.covariances(trial.jacobians)
    # No sample comes during the outage, and the first one after it is the recovery's.
    sampled_ = before[[0, 2]]
    after = _informed(sampled_, trial.information(np.ones(len(model.sensors))))
    both = np.concatenate([before, after])
    correlations = _relative(both, _deviations(both))
    correlations[..., range(n), range(n)] = np.where(_deviations(both) >= 0, 1.0, np.nan)
    # A sample of several states leaves them as correlated as it is more precise than they were.
    mixed = trial.rows * ((trial.rows != 0).sum(axis=-1, keepdims=True) > 1)
    precision = (abs(mixed) @ _deviations(sampled_)[..., None]) ** 2
    return bool(
        np.isfinite(correlations).all()
        and np.linalg.eigvalsh(correlations).min() >= least
        and precision.max(initial=0) * least <= 1
    )

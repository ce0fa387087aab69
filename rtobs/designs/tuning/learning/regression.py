"""Levenberg and Marquardt's descent, and the error that it would have on rows held out."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rtobs.base.floats import Floats
from rtobs.designs.tuning.learning.free_terms import FreeNetwork
from rtobs.designs.tuning.learning.predictor import Path
from rtobs.designs.tuning.learning.problem import LearningProblem, Setting
from rtobs.training.loss import Mask

_SMALLEST_GAIN = 1e-3
_TRIES = 8
_LONGEST_PARAMETER_STEP = 1.0
_WEAK = 1e-4  # A factor that leaves a prior next to no say.
_SHARED = 20.0  # The factor by which free networks widen the error of a parameter that they mimic.


@dataclass(frozen=True)
class Iterate:
    """`strengths` are those of the terms' priors. An infinite one holds its term as it is."""

    problem: LearningProblem
    position: Floats
    strengths: Floats
    setting: Setting
    path: Path

    def settled(self, memory: float, unrest: float | None = None) -> "Iterate":
        unrest = unrest or self.setting.unrest
        setting, path = self.problem.settled(self.position, self.path, memory, unrest)
        return replace(self, setting=setting, path=path)

    def refreshed(self, memory: float) -> "Iterate":
        """Settled, unless the new gains lose a path that the old ones held."""
        return point if np.isfinite((point := self.settled(memory)).score) else self

    def moved(self, position: Floats) -> "Iterate":
        return replace(self, position=position, path=self.problem.run(position, self.setting))

    @cached_property
    def residuals(self) -> Floats:
        return self.problem.residuals(self.path, self.setting)

    @cached_property
    def score(self) -> float:
        return self.problem.score(self.residuals, self.setting)

    @cached_property
    def jacobian(self) -> Floats:
        return self.problem.jacobian(self.position, self.path, self.setting)

    @cached_property
    def folds(self) -> NDArray[np.intp]:
        """Of each row of the `jacobian`."""
        return self.problem.rows.fold[np.nonzero(self.setting.weights)[0]]

    def descended(self, iterations: int, without: Iterable[int] = ()) -> "Iterate":
        """Fitted to all but these folds."""
        point, damping = self, 1e-3
        prior, moving = self._prior(self.strengths)
        metric = self.problem.prior(1.0)[np.ix_(moving, moving)]
        metric[: self.problem.free, : self.problem.free] = np.eye(self.problem.free)
        seen, present = ~np.isin(self.folds, [*without]), self.setting.weights > 0

        def cost(point: Iterate) -> float:
            residuals, numbers = point.residuals[present][seen], point.position[moving]
            return float(residuals @ residuals + numbers @ prior @ numbers)

        for _ in range(iterations * bool(moving.any() and np.isfinite(now := cost(self)))):
            jacobian = point.jacobian if seen.all() else point.jacobian[seen]
            normal = (jacobian.T @ jacobian)[np.ix_(moving, moving)] + prior
            slope = (point.residuals[present][seen] @ jacobian)[moving] + prior @ point.position[
                moving
            ]
            if not np.isfinite(normal).all():
                break
            for _ in range(_TRIES):
                step = np.zeros(len(moving))
                step[moving] = _solved(normal + damping * metric, -slope)
                step /= max(
                    abs(step[: self.problem.free]).max(initial=0) / _LONGEST_PARAMETER_STEP, 1
                )
                tried = point.moved(self.problem.allowed(point.position + step))
                if (then := cost(tried)) < now:
                    break
                damping *= 6
            else:
                break
            promised = -step[moving] @ (2 * slope + normal @ step[moving])
            is_faithful = now - then > 0.5 * promised
            is_done = now - then < _SMALLEST_GAIN * now * (1.0 if is_faithful else 0.1)
            point, now, damping = tried, then, damping / (5 if is_faithful else 1)
            if is_done:
                break
        return point

    @cached_property
    def held_out_score(self) -> float:
        return self.problem.score(self.held_out_residuals(), self.setting)

    def typical_held_out(self, strengths: Floats) -> float:
        """The mean logarithm of each block's error, which one that extrapolates cannot rule."""
        rows, squares = self.problem.rows, (self.held_out_residuals(strengths) ** 2).sum(axis=1)
        blocks = rows.log * (rows.fold.max() + 1) + rows.fold
        counts = np.bincount(blocks, np.count_nonzero(self.setting.weights, axis=1))
        sums = np.bincount(blocks, squares)[counts > 0] + 1e-300
        return float(np.average(np.log(sums), weights=counts[counts > 0]) / 2)

    def held_out_residuals(self, strengths: Floats | None = None) -> Floats:
        """Each fold is predicted after one Newton step to the fit without it."""
        prior, moving = self._prior(self.strengths if strengths is None else strengths)
        present, (blocks, normals, slopes) = self.setting.weights > 0, self._by_fold
        held, normal, slope = self.residuals[present], normals.sum(axis=0), slopes.sum(axis=0)
        if not (np.isfinite(held).all() and np.isfinite(normal).all()):
            return np.full(present.shape, np.inf)
        for (rows, jacobian), own, pull in zip(blocks, normals, slopes, strict=True):
            step = np.zeros(len(moving))
            step[moving] = _solved(
                (normal - own)[np.ix_(moving, moving)] + prior,
                (pull - slope)[moving] - prior @ self.position[moving],
            )
            held[rows] += jacobian @ step
        residuals = np.zeros(present.shape)
        residuals[present] = held
        return residuals

    def refits(self, groups: int, iterations: int) -> "Refits":
        """The rows of each group of folds, and a real fit to the others that starts here."""
        fold = self.problem.rows.fold
        parts = [fold % groups == group for group in range(min(groups, fold.max() + 1))]
        return [(rows, self.descended(iterations, np.unique(fold[rows]))) for rows in parts]

    def parameter_spreads(self) -> Floats:
        """Standard errors from how the folds disagree, so correlated errors are allowed for."""
        (prior, moving), (_, normals, slopes) = self._prior(self.strengths), self._by_fold
        normal, pulls = normals.sum(axis=0), slopes - slopes.mean(axis=0)
        steps = [
            _solved((normal - own)[np.ix_(moving, moving)] + prior, pull[moving])
            for own, pull in zip(normals, pulls, strict=True)
        ]
        return np.asarray(np.std(steps, axis=0) * (len(steps) - 1) ** 0.5)[: self.problem.free]

    def shared_parameters(self) -> Mask:
        """Those whose effect the networks can mimic, so that only the prior holds them."""
        is_network = [isinstance(term, FreeNetwork) for term in self.problem.terms]
        free, normal = self.problem.free, self._by_fold[1].sum(axis=0)

        def variances(of_networks: float) -> Floats:
            prior, moving = self._prior(self.strengths * np.where(is_network, of_networks, 1.0))
            prior[:free, :free] = _WEAK * self.problem.prior(0.0)[:free, :free]
            return np.diag(_solved(normal[np.ix_(moving, moving)] + prior, np.eye(len(prior))))

        return variances(_WEAK)[:free] > _SHARED**2 * variances(np.inf)[:free]

    @cached_property
    def _by_fold(self) -> tuple[list[tuple[Mask, Floats]], Floats, Floats]:
        residuals = self.residuals[self.setting.weights > 0]
        masks = [self.folds == fold for fold in np.unique(self.folds)]
        blocks = [(rows, self.jacobian[rows]) for rows in masks]
        normals = np.array([jacobian.T @ jacobian for _, jacobian in blocks])
        return blocks, normals, np.array([residuals[rows] @ jacobian for rows, jacobian in blocks])

    def _prior(self, strengths: Floats) -> tuple[Floats, Mask]:
        is_free = np.isfinite(strengths)
        moving = np.repeat([True, *is_free], np.diff(self.problem.edges, prepend=0))
        prior = self.problem.prior(np.where(is_free, strengths, 0.0))
        return prior[np.ix_(moving, moving)], moving


Refits = list[tuple[Mask, Iterate]]


def _solved(matrix: Floats, vector: Floats) -> Floats:
    try:
        return np.asarray(np.linalg.solve(matrix, vector), float)
    except np.linalg.LinAlgError:
        return np.zeros_like(vector)

"""What a fit of terms minimises: a predictor's errors, each weighed by its usual size."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag

from rtobs.base.floats import Floats
from rtobs.designs.tuning.learning.equations import Equations
from rtobs.designs.tuning.learning.free_terms import FreeNetwork, FreeTerm
from rtobs.designs.tuning.learning.predictor import Path, Predictor, Values
from rtobs.designs.tuning.learning.recursions import kalman_gains
from rtobs.designs.tuning.learning.rows import Rows
from rtobs.designs.tuning.search import PRIOR_SPREAD
from rtobs.designs.tuning.variables import Variables
from rtobs.model.model import Model
from rtobs.training.loss import Mask

OUTLIER = 5.0
"""Errors beyond this many times their RMS count only in proportion."""
_LONGEST_CORRELATION = 100.0
_MOST_DOUBT, _FIRST_ROWS = 1e4, 16
_PARAMETER_SAMPLES = 1000
"""A parameter's guess counts as it would beside this many independent samples."""
_DRIFT = 0.1
"""Moving a parameter by this share costs as much as a whole weight of a network beside it."""
_MOST_PRODUCTS = 6e8  # Of one set of normal equations. Rows are thinned to keep within it.
_FEWEST_PER_NUMBER = 4


@dataclass(frozen=True)
class Setting:
    """What stays fixed while the numbers move, so that their slopes are exact."""

    gains: Floats
    weights: Floats
    """Of each error, or 0. The weighted squares sum to about 1."""
    shares: Floats
    """Of the samples, by log and error."""
    offset: float
    """What makes a `Problem.score` the logarithm of the errors' size, in their own units."""
    unrest: float
    """The factor on the spec's noise of the disturbances."""


class LearningProblem:
    """A position has the parameters, in the coordinates of `Variables`, and each term's numbers."""

    def __init__(
        self,
        model: Model,
        variables: Variables,
        equations: Equations,
        rows: Rows,
        terms: Sequence[FreeTerm],
        predictor: Predictor | None = None,
        origin: Floats | float = 0.0,
    ) -> None:
        self.origin = origin
        self.model, self.variables, self.equations, self.rows = model, variables, equations, rows
        self.terms = terms
        space, sensors = model.state_space, len(model.measures)
        has_truth = np.isfinite(rows.given[:, -space.size :][:, space.errors]).any(axis=0)
        self.columns = [*range(sensors), *(sensors + np.flatnonzero(has_truth)).tolist()]
        self.predictor = predictor or Predictor(equations, terms, rows.given, self.columns)
        self.free = len(equations.p)
        self.edges = np.cumsum([self.free, *(term.size for term in terms)])
        self.size = int(self.edges[-1])

    def with_terms(
        self, terms: Sequence[FreeTerm], position: Floats, same_shapes: bool = True
    ) -> "LearningProblem":
        """The parameters at this `position` become the origin."""
        kept, origin = self.predictor if same_shapes else None, self.origin + position[: self.free]
        return LearningProblem(
            self.model, self.variables, self.equations, self.rows, terms, kept, origin
        )

    def on(self, rows: Rows) -> "LearningProblem":
        """The same, on other rows that have the same signals."""
        predictor = copy(self.predictor)
        predictor.given = rows.given
        return LearningProblem(
            self.model, self.variables, self.equations, rows, self.terms, predictor, self.origin
        )

    def part(self, term: int) -> slice:
        return slice(self.edges[term], self.edges[term + 1])

    def parameters(self, position: Floats) -> Floats:
        """A position of `variables`."""
        every = np.zeros(len(self.variables))
        every[self.variables.is_parameter] = self.origin + position[: self.free]
        return every

    def allowed(self, position: Floats) -> Floats:
        """With the parameters within their bounds."""
        low, high = self.variables.bounds()[self.variables.is_parameter].T - self.origin
        return np.concatenate([np.clip(position[: self.free], low, high), position[self.free :]])

    def values(self, position: Floats) -> Values:
        parameters = self.variables.values(self.parameters(position))[self.variables.is_parameter]
        return Values(parameters, self.terms, np.split(position, self.edges[:-1])[1:])

    def prior(self, strengths: Floats | float) -> Floats:
        """The precision, with a strength for each term."""
        pairs = list(zip(np.broadcast_to(strengths, len(self.terms)), self.terms, strict=True))
        beside = max((a for a, term in pairs if isinstance(term, FreeNetwork)), default=0.0)
        own = np.eye(self.free) * (1 / (PRIOR_SPREAD**2 * _PARAMETER_SAMPLES) + beside / _DRIFT**2)
        return np.asarray(block_diag(own, *(a * term.precision() for a, term in pairs)))

    def rough_path(self, position: Floats) -> Path:
        rough = self.rows.rough
        gains = np.zeros((*rough.shape, len(self.columns)))
        return self.predictor.run(self.values(position), np.c_[np.ones(len(rough)), rough], gains)

    def run(self, position: Floats, setting: Setting) -> Path:
        return self.predictor.run(self.values(position), self.rows.restart, setting.gains)

    def free_run(self, position: Floats, order: int = 1) -> Path:
        """With no correction. An `order` of -1 takes the logs' inputs from last to first."""
        gains = np.zeros((*self.rows.rough.shape, len(self.columns)))
        return self.predictor.run(self.values(position), self.rows.restart, gains, order)

    def settled(
        self, position: Floats, path: Path, memory: float, unrest: float = 1.0
    ) -> tuple[Setting, Path]:
        """The setting near this path, for a predictor that forgets over `memory` rows."""
        values, used = self.values(position), np.isfinite(path.errors)
        slopes, start = self.predictor.state_slopes(values, path), self._initial_variances
        process, followed = self._unexplained
        process = np.where(self.is_disturbance, unrest**2, 1.0) * process
        noise = np.where(followed > 0, followed, self._noise(path))[self.rows.log]
        growth, widest = np.exp(0.5 / memory), start + self.rows.rough.var(axis=0)
        if self._has_wrong_start:
            # Beside this `noise` it would linger, and the parameters would bend to explain it.
            ratios = (noise / self._floors**2)[:, : len(self.model.measures)]
            start = start * np.fmin(ratios.max(), _MOST_DOUBT)
        start = start + 1e-6 * widest  # What is known exactly could never be forgotten.
        gains, widening = kalman_gains(
            slopes, used, self.rows.is_first, start, process, noise, growth, widest
        )
        path = self.predictor.run(values, self.rows.restart, gains)
        scored = used & self._is_scored & self._is_kept(used)
        errors = np.where(scored, np.nan_to_num(path.errors), 0.0) / np.sqrt(widening)
        counts = self._by_log(scored)
        sizes = np.sqrt(self._by_log(errors**2) / np.maximum(counts, 1)) + 1e-3 * self._floors
        tamed = 1 / np.maximum(abs(errors) / (OUTLIER * sizes[self.rows.log]), 1)
        weights = scored * np.sqrt(tamed / widening / counts.sum()) / sizes[self.rows.log]
        shares = counts / counts.sum()
        offset = (shares * np.log(sizes)).sum() + np.log(widening[scored]).mean() / 2
        return Setting(gains, weights, shares, float(offset), unrest), path

    def residuals(self, path: Path, setting: Setting) -> Floats:
        """By row and error. A run that has left the numbers behind has infinite ones."""
        errors = np.where(np.isnan(path.errors) | (setting.weights == 0), 0.0, path.errors)
        return np.where(np.isfinite(path.x).all(), errors * setting.weights, np.inf)

    def jacobian(self, position: Floats, path: Path, setting: Setting) -> Floats:
        """Of the residuals that have a weight."""
        parts = self.predictor.sensitivities(
            self.values(position), path, self.rows.is_first, setting.gains
        )
        blocks = []
        for rows, slopes in parts:
            weights = setting.weights[rows]
            blocks.append(slopes[weights > 0] * weights[weights > 0, None])
        jacobian = np.concatenate(blocks)
        variables = self.variables
        jacobian[:, : self.free] *= variables.slopes(self.parameters(position))[
            variables.is_parameter
        ]
        return jacobian

    def score(self, residuals: Floats, setting: Setting) -> float:
        """The mean logarithm of each log's RMS errors, which can be compared across settings."""
        present = setting.shares > 0
        squares = self._by_log(residuals**2)[present] / setting.shares[present]
        score = float(setting.shares[present] @ np.log(squares + 1e-6) / 2 + setting.offset)
        return score if np.isfinite(score) else np.inf

    def errors(self, residuals: Floats, setting: Setting) -> dict[str, Floats]:
        """Of each signal by row, in its own unit, and NaN where it is not scored."""
        names = [*self.model.spec.sensors, *self.model.errors]
        return {
            names[j]: own / np.where(weights > 0, weights, np.nan)
            for j, own, weights in zip(self.columns, residuals.T, setting.weights.T, strict=True)
            if weights.any()
        }

    @cached_property
    def is_disturbance(self) -> Mask:
        """The states that only their noise moves and that have no truth, such as a load."""
        equations, size = self.equations, self.model.state_space.size
        is_driven = np.array(equations.reached_by([*equations.results, *equations.given])[:size])
        has_truth = np.isfinite(self.rows.given[:, -size:]).any(axis=0)
        return np.asarray(~(has_truth | is_driven) & (self._unexplained[0] > 0))

    def _by_log(self, values: Floats | Mask) -> Floats:
        return np.asarray(np.add.reduceat(values, np.flatnonzero(self.rows.is_first), dtype=float))

    def _is_kept(self, used: Mask) -> Mask:
        affordable = max(_MOST_PRODUCTS / self.size**2, _FEWEST_PER_NUMBER * self.size)
        draws = np.random.default_rng(0).random((len(used), 1))
        return np.asarray(draws * (used & self._is_scored).sum() < affordable)

    def _noise(self, path: Path) -> Floats:
        """By log, the white noise that would mislead a filter as much as these errors do."""
        errors = np.nan_to_num(path.errors)
        squares = self._by_log(errors**2) + 1e-300
        alike = np.clip(self._by_log(errors * np.roll(errors, 1, axis=0)) / squares, 0, 0.999)
        span = np.minimum((1 + alike) / (1 - alike), _LONGEST_CORRELATION)
        counts = np.maximum(self._by_log(np.isfinite(path.errors)), 1)
        return np.asarray(np.maximum(span * squares / counts, self._floors**2))

    @cached_property
    def _floors(self) -> Floats:
        noise = self.model.noise
        return np.concatenate([noise.sensor_std, 1e-4 * noise.initial_std + 1e-100])[self.columns]

    @cached_property
    def _is_scored(self) -> NDArray[np.bool_]:
        equations = self.equations
        reached = equations.reached_by([*equations.p, *equations.results])[len(equations.x) :]
        return np.array(reached)[self.columns]

    @cached_property
    def _has_wrong_start(self) -> bool:
        """Whether a log's first rows take a state further from its guess than `initial_std`."""
        rows, spread = self.rows, np.sqrt(self._initial_variances)
        for first in np.flatnonzero(rows.is_first):
            early = rows.rough[first : first + _FIRST_ROWS]
            if (abs(early - rows.restart[first, 1:]) > spread)[:, spread > 0].any():
                return True
        return False

    @cached_property
    def _initial_variances(self) -> Floats:
        space = self.model.state_space
        variances = space.spread(self.model.noise.initial_std**2)
        for stored, _ in space.rotations:
            variances[stored] = variances[stored].max() / 4
        return variances

    @cached_property
    def _unexplained(self) -> tuple[Floats, Floats]:
        """The process noise of the states that no term affects, and the noise of their truth.

        Such a state, a load for instance, follows its truth. The others get no process noise,
        because the terms are to explain how they move.
        """
        space, equations = self.model.state_space, self.equations
        reached = np.array(equations.reached_by(equations.results)[: space.size])[space.errors]
        process = np.where(reached, 0.0, np.diag(self.model.noise.process_covariance()))
        followed = np.r_[np.zeros(len(self.model.measures)), 1e-4 * process]
        return space.spread(process), followed[self.columns]

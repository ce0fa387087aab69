"""What every fit minimises, with its derivatives. A difference of 0.01 is about 1%."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import erf

from rtobs.base.floats import Floats
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.training.lockstep import Lanes

Mask = NDArray[np.bool_]
_TINY = 1e-100


def mean_log(sizes: ArrayLike) -> float:
    """The loss of errors of these sizes, which no unit affects."""
    loss = float(np.log(np.add(sizes, _TINY)).mean())
    return loss if np.isfinite(loss) else np.inf


def log_rms(parts: list[Floats], counts: Floats) -> tuple[float, Floats]:
    """The `mean_log` of each column's RMS, and the RMS. The parts become the loss's derivative.

    `counts` has each part's samples by column; other entries are 0. The parts' RMS values are
    averaged by these counts, so that one unlucky part does not decide the result.
    """
    squares = np.array([np.einsum("ij,ij->j", part, part) for part in parts])
    each, totals = np.sqrt(squares / np.maximum(counts, 1)) + _TINY, counts.sum(axis=0)
    scored = totals > 0
    rms = (each * counts).sum(axis=0) / np.where(scored, totals, np.nan)
    for part, own in zip(parts, each, strict=True):
        part *= np.where(scored, 1 / (scored.sum() * totals * rms * own), 0.0)
    return mean_log(rms[scored]) if scored.any() else 0.0, rms


def likelihood_loss(
    innovation: Floats, variance: Floats, thresholds: Floats, scored: Mask
) -> tuple[float, Floats, Floats, Floats]:
    """The negative log-likelihood per sample, and its derivatives by the first three arguments.

    The density is Gaussian up to each sensor's threshold, and exponential beyond it.
    """
    innovation, variance = (block[: len(scored)] for block in (innovation, variance))
    scored = scored & (variance != 0)
    counts = scored.sum(axis=0)
    total = max(int(counts.sum()), 1)
    variance = np.where(scored, variance, 1.0)
    std = np.sqrt(variance)
    size = np.where(scored, innovation, 0.0) / std
    pull = np.clip(size, -thresholds, thresholds)
    tails = 2 * np.exp(-0.5 * thresholds**2) / thresholds
    area = np.sqrt(2 * np.pi) * erf(thresholds / np.sqrt(2)) + tails
    loss = np.vdot(pull, size - 0.5 * pull) + np.log(std).sum() + counts @ np.log(area)
    by_threshold = abs(size - pull).sum(axis=0) - counts * tails / thresholds / area
    by_variance = 0.5 * (scored - pull * size) / variance
    return float(loss) / total, pull / std / total, by_variance / total, by_threshold / total


@dataclass(frozen=True)
class Score:
    rmse: dict[str, float]
    """Of each state that has truth."""
    innovation: dict[str, float]
    """The mean size of each sensor's innovations."""
    error_over_std: dict[str, float]
    """The RMS of the error over the estimator's own standard deviation, where it has one."""

    @property
    def measures(self) -> dict[str, float]:
        return self.rmse or self.innovation

    @property
    def loss(self) -> float:
        """The mean logarithm of the errors, or failing those of the innovations."""
        return mean_log([*self.measures.values()] or [1.0])


@dataclass(frozen=True)
class Batch:
    """Runs laid end to end, with NaN for the truth that is not scored."""

    model: Model
    restart: Floats
    """On each run's first row, 1, its initial state, and then its log's first inputs, if needed."""
    u: Floats
    """As `Log.timed` gives it."""
    y: Floats
    truth: Floats
    firsts: NDArray[np.intp]
    settled: Mask
    scores_sensor: Mask
    """Of the leading rows."""
    by_run: bool
    """Whether the runs' RMSEs are averaged, or their squares."""

    @property
    def runs(self) -> list[tuple[Floats, slice]]:
        """The initial state and the rows of each."""
        ends = zip(self.firsts, [*self.firsts[1:], len(self.u)], strict=True)
        initials = self.restart[:, 1 : 1 + self.model.state_space.size]
        return [(initials[first], slice(first, end)) for first, end in ends]

    @cached_property
    def lanes(self) -> Lanes | None:
        return Lanes.of([rows for _, rows in self.runs])

    @cached_property
    def in_lanes(self) -> list[Floats]:
        assert self.lanes
        return [*map(self.lanes.by_step, (self.restart, self.u, self.y))]

    @cached_property
    def truth_in_lanes(self) -> Floats:
        assert self.lanes
        return self.lanes.by_step(self.truth, np.nan)

    def log(self, rows: slice) -> Log:
        """Of one run."""
        inputs, u = len(self.model.inputs), self.u[rows]
        t = np.cumsum(seconds := u[:, inputs:].sum(axis=1))
        t -= seconds * (not self.model.inputs_act_before)
        return Log(t, u[:, :inputs], self.y[rows], self.truth[rows])

    @cached_property
    def scores_truth(self) -> Mask:
        return np.asarray(np.isfinite(self.model.state_space.difference(self.truth, self.truth)))

    @property
    def has_truth(self) -> bool:
        return bool(self._counts.any())

    def errors(self, x: Floats) -> Floats:
        """0 where they are not scored."""
        return self._spread(self._scored_errors(x))

    def loss(self, x: Floats) -> tuple[float, Floats]:
        """The mean logarithm of the RMSEs, and its derivative by `x`."""
        space, error = self.model.state_space, self._scored_errors(x)
        sizes = space.distances(error)
        slopes = sizes.copy() if space.rotations else sizes
        loss = log_rms(self._parts(slopes), self._counts)[0]
        if space.rotations:
            ratios = np.divide(slopes, sizes, out=np.zeros_like(sizes), where=sizes != 0)
            slopes = error * ratios[:, space.distance_of]
        return loss, space.by_value(x, self._spread(slopes))

    def loss_of_squares(self, squares: Floats) -> tuple[float, Floats, Floats]:
        """From each state's sum of squared errors: the loss, its derivative, and the RMSEs."""
        roots = np.sqrt(squares)
        slopes = roots[None].copy()
        loss, rmse = log_rms([slopes], self._counts.sum(axis=0, keepdims=True))
        return loss, slopes[0] / (2 * roots + _TINY), rmse

    def run_losses(self, x: Floats) -> Floats:
        """The loss of each run that is scored `by_run`; NaN for one with no truth."""
        parts = self._parts(self.model.state_space.distances(self._scored_errors(x)))
        pairs = zip(parts, self._counts, strict=True)
        return np.array([log_rms([a], n[None])[0] if n.any() else np.nan for a, n in pairs])

    def rmse(self, x: Floats) -> Floats:
        """Of each of `model.scored`; NaN for one with no truth."""
        with np.errstate(all="ignore"):
            sizes = self.model.state_space.distances(self._scored_errors(x))
            return log_rms(self._parts(sizes), self._counts)[1]

    def score(self, x: Floats, innovation: Floats, std: Floats | None = None) -> Score:
        states, ratios = self.model.scored, {}
        if std is not None:
            with np.errstate(all="ignore"):
                squares = _means(self.model.errors, (self.errors(x) / std) ** 2, self.scores_truth)
            ratios = {name: square**0.5 for name, square in squares.items()}
        sizes = abs(innovation[: len(self.scores_sensor)])
        rmse = zip(states, self.rmse(x).tolist(), self._counts.sum(axis=0), strict=True)
        return Score(
            {name: size for name, size, scored in rmse if scored},
            _means(self.model.sensors, sizes, self.scores_sensor),
            ratios,
        )

    @cached_property
    def _scored(self) -> tuple[NDArray[np.intp], Floats, Mask]:
        """The rows that have any truth, that truth, and the errors that it leaves unknown."""
        rows = np.flatnonzero(self.scores_truth.any(axis=1))
        return rows, self.truth[rows], ~self.scores_truth[rows]

    def _scored_errors(self, x: Floats) -> Floats:
        rows, truth, unknown = self._scored
        error = self.model.state_space.difference(x.take(rows, axis=0), truth)
        np.copyto(error, 0.0, where=unknown)
        return error

    def _spread(self, scored: Floats) -> Floats:
        every = np.zeros(self.scores_truth.shape)
        every[self._scored[0]] = scored
        return every

    @cached_property
    def _counts(self) -> Floats:
        known = np.sign(self.model.state_space.distances((~self._scored[2]).astype(float)))
        return np.array([part.sum(axis=0) for part in self._parts(known)])

    def _parts(self, scored: Floats) -> list[Floats]:
        edges = self._scored[0].searchsorted(self.firsts[1:])
        return np.split(scored, edges) if self.by_run else [scored]


def _means(names: list[str], values: Floats, scored: Mask) -> dict[str, float]:
    columns = zip(names, values.T, scored.T, strict=True)
    means = {name: float(v[kept].mean(dtype=float)) for name, v, kept in columns if kept.any()}
    return {name: mean for name, mean in means.items() if np.isfinite(mean)}

"""Minimise a loss over the variables, staying near the spec wherever the log has no preference."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.optimize import minimize

from rtobs.base.floats import Floats
from rtobs.designs.tuning.excerpts import affordable_rows
from rtobs.designs.tuning.filter_replay import FilterReplay
from rtobs.training.loss import Batch, Mask, likelihood_loss

ITERATIONS, ROUNDS = 40, 3
PRIOR_SPREAD = 3.0
"""How far, in natural logarithms, a guess is expected to be from the truth."""
TRUTH_PRIOR = 0.01
"""The share of the error that a variable must save to move by a factor of e."""
_ROUNDING = 1.0
_FAILED, _NUDGE = 1e30, 1e-5
_STRIDE, _MOST_STRIDES = np.log(3), 10
_SMALLEST_GAIN, _SMALLEST_COSTLY_GAIN = 1e-5, 5e-3
_COSTLY_VARIABLES = 16


@dataclass(frozen=True)
class Objective:
    """The innovations' likelihood, times `likelihood_weight`, plus the error if `by_truth`."""

    replay: FilterReplay
    batch: Batch
    by_truth: bool = False
    likelihood_weight: float = 1.0
    centre: Floats | float = 0.0
    """Where the variables stay if the data has no preference."""
    pinned: Mask | bool = False
    """The variables that keep the spec's values."""

    def bounds(self) -> Floats:
        return np.where(np.reshape(self.pinned, (-1, 1)), 0.0, self.replay.variables.bounds())

    @property
    def is_costly(self) -> bool:
        """With many variables or whole long logs, the last half per cent is not worth the wait."""
        share = len(self.batch.u) / affordable_rows(self.replay.model)
        is_large = self.replay.model.estimate_remembers
        is_large |= len(self.replay.variables) >= _COSTLY_VARIABLES
        return self.by_truth and is_large and share > 0.25

    def loss(self, position: Floats) -> float:
        """Without the prior."""
        return self._forward(position)[0]

    def value(self, position: Floats) -> float:
        return self.loss(position) + self._prior(position)[0]

    def value_and_gradient(self, position: Floats) -> tuple[float, Floats]:
        loss, backward = self._forward(position)
        if loss >= _FAILED:
            return _FAILED, np.zeros_like(position)
        gradient = backward() * self.replay.variables.slopes(position)
        # One infinite slope, such as a root's at 0, spoils every product that it enters.
        for index in np.flatnonzero(~np.isfinite(gradient)):
            nudged = self.loss(position + _NUDGE * (np.arange(len(position)) == index))
            gradient[index] = (nudged - loss) / _NUDGE if nudged < _FAILED else 0.0
        penalty, pull = self._prior(position)
        return loss + penalty, gradient + pull

    def least_gain(self) -> float:
        """What a new variable must earn to be more than chance."""
        return 0.005 if self.by_truth else 4 / max(int(self.batch.scores_sensor.sum()), 1)

    def _prior(self, position: Floats) -> tuple[float, Floats]:
        variables = self.replay.variables
        moved = (position - self.centre) * ~variables.is_seed
        if not self.by_truth:
            pull = moved / (PRIOR_SPREAD**2 * max(int(self.batch.scores_sensor.sum()), 1))
            return 0.5 * float(pull @ moved), pull
        # It grows only in proportion, so that a guess which is far off can still be left behind.
        distance = np.hypot(moved, _ROUNDING)
        return TRUTH_PRIOR * float((distance - _ROUNDING).sum()), TRUTH_PRIOR * moved / distance

    def _forward(self, position: Floats) -> tuple[float, Callable[[], Floats]]:
        replay, weight = self.replay, self.likelihood_weight
        values = replay.variables.values(position)
        with np.errstate(all="ignore"):
            x, innovation, variance = replay.run(values, self.batch)
            loss, by_innovation, by_variance, by_threshold = likelihood_loss(
                innovation, variance, replay.thresholds(values), self.batch.scores_sensor
            )
            error, by_x = self.batch.loss(x) if self.by_truth else (0.0, 0.0)

        def backward() -> Floats:
            seeds = by_x, weight * by_innovation, weight * by_variance
            return replay.gradient(*seeds, weight * by_threshold)

        total = weight * loss + error
        return (total if np.isfinite(total) else _FAILED), backward


def search(objective: Objective, start: Floats) -> Floats:
    """Alternate coarse scans, which cross plateaus and small bumps, with descents."""
    variables = objective.replay.variables
    is_noise = ~variables.is_parameter & ~variables.is_threshold
    together = [variables.is_process & ~variables.is_seed, is_noise & ~variables.is_seed]
    alone = list(np.eye(len(variables), dtype=bool)[~variables.is_threshold])
    if not (objective.by_truth or objective.batch.scores_sensor.any()):
        return start
    if objective.is_costly:
        alone = [one for one in alone if (one & is_noise & ~variables.is_seed).any()]
    position = descend(objective, _scan(objective, start, together))
    for _ in range(1 if objective.is_costly else ROUNDS):
        moved = _scan(objective, position, [*together, *alone])
        if (moved == position).all():
            break
        position = descend(objective, moved)
    best = objective.value(position)
    for index in np.flatnonzero(variables.is_seed & (position != 0)):
        without = np.where(np.arange(len(variables)) == index, 0.0, position)
        if objective.value(without) < best + objective.least_gain():
            position = without
    return position


def _scan(objective: Objective, position: Floats, groups: list[Mask]) -> Floats:
    """Move each group of variables by strides, for as long as the loss does not clearly rise."""
    bounds, best = objective.bounds(), objective.value(position)
    margin = objective.least_gain() / 4
    for group, direction in product(groups, (1, -1)):
        moved, stride = position, _STRIDE
        for _ in range(_MOST_STRIDES):
            previous, moved = moved, np.clip(moved + direction * stride * group, *bounds.T)
            if (moved == previous).all() or (value := objective.value(moved)) > best + margin:
                break
            if value < best - margin:
                position, best = moved, value
            elif direction < 0:
                break  # What is already too small to matter stays so.
            else:
                stride = 2 * _STRIDE
    return position


def descend(objective: Objective, start: Floats) -> Floats:
    """To the nearest minimum."""
    if np.all(objective.pinned):
        return start
    first = objective.value(start)

    def tamed(position: Floats) -> tuple[float, Floats]:
        # A diverging filter has a huge loss, from which a line search would back off to nothing.
        value, gradient = objective.value_and_gradient(position)
        excess = max(value - first, 0.0)
        return min(value - first, 0.0) + np.log1p(excess), gradient / (1 + excess)

    # Guesses far too small make the loss huge too; each round starts with fresh curvature.
    position, gain = start, _SMALLEST_COSTLY_GAIN if objective.is_costly else _SMALLEST_GAIN
    for _ in range(4):
        result = minimize(
            tamed,
            position,
            jac=True,
            method="L-BFGS-B",
            bounds=objective.bounds(),
            options={"maxiter": ITERATIONS, "maxfun": 2 * ITERATIONS, "maxcor": 20}
            | {"ftol": gain / 10, "gtol": _SMALLEST_GAIN},
        )
        if not result.fun < 0:
            break
        position, first = result.x, first + result.fun
        if result.fun > -10:
            break
    return position

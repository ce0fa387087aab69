"""Fit noise levels, Huber thresholds and parameters with an EKF. Every kind starts from this."""

from dataclasses import dataclass, replace

import numpy as np

from rtobs.base.floats import Floats
from rtobs.base.progress import progress
from rtobs.designs.tuning.excerpts import as_filter, with_restarts
from rtobs.designs.tuning.filter_replay import FilterReplay
from rtobs.designs.tuning.information import UNDETERMINED, spreads
from rtobs.designs.tuning.search import Objective, search
from rtobs.designs.tuning.smoother import Smoother
from rtobs.designs.tuning.variables import Variable, Variables
from rtobs.model.model import Model
from rtobs.training.data import Dataset
from rtobs.training.loss import Batch

LIKELIHOOD_WEIGHT = 0.05
"""Beside the truth. It settles what the error leaves open, such as the scale of all the noise."""
OUTLIER_THRESHOLD = 3.0


@dataclass(frozen=True)
class Tuned:
    variable: Variable
    value: float
    standard_error: float | None
    is_determined: bool


@dataclass(frozen=True)
class FilterFit:
    variables: Variables
    position: Floats
    tuned: list[Tuned]
    smoothed: list[Floats]
    """The smoother's states for each log."""
    held_loss: tuple[float, float]
    """The negative log-likelihood per held-out sample, before and after."""
    size_ratios: tuple[Floats, Floats]
    """Each sensor's innovations over their predicted size, before and after."""


def fit_filter(data: Dataset, is_shipped: bool) -> FilterFit:
    """Unless the filter itself `is_shipped`, it only measures the plant for another kind.

    The noise levels should then be the real ones, and outliers should not sway them.
    """
    spec = as_filter(data.model.spec)
    if not is_shipped:
        robust = {"loss": "huber", "huber_threshold": OUTLIER_THRESHOLD}
        spec = spec.changed(sensors={n: s.changed(**robust) for n, s in spec.sensors.items()})
    variables = Variables(spec, fixed_thresholds=not is_shipped)
    plain, own = data.batch(held=False, by_run=True), np.zeros(len(variables))
    with progress("Fitting noise levels and parameters"):
        replay, likeliest = _likeliest(variables, plain)
        held_out = data.batch(held=True, by_run=True)
        candidates, validation = [likeliest], held_out
        if plain.has_truth:
            closest = min(own, likeliest, key=Objective(replay, plain, True, 0.0).loss)
            starts = _smoothed(variables, closest, data)
            weight = LIKELIHOOD_WEIGHT if is_shipped else 1.0
            objective = Objective(replay, with_restarts(data, starts, False), True, weight)
            start = min(own, likeliest, key=objective.loss)
            centre = np.where(variables.is_parameter, likeliest, start)
            candidates.insert(0, search(replace(objective, centre=centre), start))
            validation = with_restarts(data, starts, True)
        by_truth = validation.has_truth and is_shipped
        check = Objective(replay, validation, by_truth, 0.0 if by_truth else 1.0)
        bar, candidates = check.loss(own), [*candidates, candidates[0] / 2]
        position = next((found for found in candidates if check.loss(found) <= bar), own)
        likelihood = Objective(replay, held_out)
        everything = data.batch()
        return FilterFit(
            variables,
            position,
            _tuned(variables, position, spreads(replay, position, plain)),
            _smoothed(variables, position, data),
            (likelihood.loss(own), likelihood.loss(position)),
            (_size_ratios(replay, own, everything), _size_ratios(replay, position, everything)),
        )


def _likeliest(variables: Variables, batch: Batch) -> tuple[FilterReplay, Floats]:
    """Fitted parameters may make the plant stiffer than the replay was built for."""
    replay, position = FilterReplay(variables), np.zeros(len(variables))
    for _ in range(4):
        position = search(Objective(replay, batch), position)
        moved = Model(variables.spec_at(position), free=[str(name) for name in replay.model.p])
        if moved.dynamics.substeps <= replay.model.dynamics.substeps:
            break
        replay = FilterReplay(variables, moved.spec)
    return replay, position


def _smoothed(variables: Variables, position: Floats, data: Dataset) -> list[Floats]:
    smoother = Smoother(Model(variables.spec_at(position)))
    return [smoother.states(data.logs[run.log], run.initial) for run in data.whole()]


def _tuned(variables: Variables, position: Floats, spread: Floats) -> list[Tuned]:
    rows = zip(
        variables.entries,
        variables.stored(position),
        spread,
        variables.slopes(position),
        strict=True,
    )
    tuned = []
    for variable, value, width, slope in rows:
        is_fixed = variables.fixed_thresholds and variable.key == "huber_threshold"
        if np.isfinite(width) and not is_fixed:
            # A parameter may be well known to be about zero.
            scale = max(slope, abs(variable.given)) if variable.table == "parameters" else slope
            is_determined = bool(width * slope < UNDETERMINED * scale)
            error = float(width * slope) if is_determined else None
            tuned.append(Tuned(variable, value, error, is_determined))
    return tuned


def _size_ratios(replay: FilterReplay, position: Floats, batch: Batch) -> Floats:
    _, innovation, variance = replay.run(replay.variables.values(position), batch)
    scored = batch.scores_sensor & (variance != 0)
    with np.errstate(all="ignore"):
        squares = np.sum(innovation**2 / variance, axis=0, where=scored)
        return np.asarray(np.sqrt(squares / scored.sum(axis=0)))

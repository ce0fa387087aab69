"""Fit noise levels, Huber thresholds and parameters with an EKF. Every kind starts from this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rtobs.base.floats import Floats
from rtobs.base.progress import progress
from rtobs.designs.tuning.filter_replay import FilterReplay
from rtobs.designs.tuning.information import UNDETERMINED, spreads
from rtobs.designs.tuning.knobs import Knob, Knobs
from rtobs.designs.tuning.recordings import Recordings, as_filter
from rtobs.designs.tuning.search import Objective, search
from rtobs.designs.tuning.smoother import Smoother
from rtobs.designs.tuning.trials import Trials, without_held_truth
from rtobs.model.model import Model

LIKELIHOOD_WEIGHT = 0.05
"""Beside the truth. It settles what the error leaves open, such as the scale of all the noise."""
OUTLIER_THRESHOLD = 3.0


@dataclass(frozen=True)
class Tuned:
    knob: Knob
    value: float
    standard_error: float | None
    is_determined: bool


@dataclass(frozen=True)
class FilterFit:
    knobs: Knobs
    position: Floats
    tuned: list[Tuned]
    smoothed: list[Floats]
    """The smoother's states for each log."""
    held_loss: tuple[float, float]
    """The negative log-likelihood per held-out sample, before and after."""
    size_ratios: tuple[Floats, Floats]
    """Each sensor's innovations over their predicted size, before and after."""


def fit_filter(model: Model, recordings: Recordings, is_shipped: bool) -> FilterFit:
    """Unless the filter itself `is_shipped`, it only measures the plant for another kind.

    The noise levels should then be the real ones, and outliers should not sway them.
    """
    spec = as_filter(model.spec)
    if not is_shipped:
        robust = {"loss": "huber", "huber_threshold": OUTLIER_THRESHOLD}
        spec = spec.changed(sensors={n: s.changed(**robust) for n, s in spec.sensors.items()})
    knobs = Knobs(spec, fixed_thresholds=not is_shipped)
    plain, own = recordings.trials(model, held=False), np.zeros(len(knobs))
    with progress("Fitting noise levels and parameters"):
        replay, likeliest = _likeliest(knobs, plain)
        candidates, judging = [likeliest], recordings.trials(model, held=True)
        if plain.has_truth:
            closest = min(own, likeliest, key=Objective(replay, plain, True, 0.0).loss)
            starts = references(recordings, _smoothed(knobs, closest, recordings))
            weight = LIKELIHOOD_WEIGHT if is_shipped else 1.0
            objective = Objective(replay, recordings.trials(model, starts, False), True, weight)
            start = min(own, likeliest, key=objective.loss)
            centre = np.where(knobs.is_parameter, likeliest, start)
            candidates.insert(0, search(replace(objective, centre=centre), start))
            judging = recordings.trials(model, starts, held=True)
        by_truth = judging.has_truth and is_shipped
        judge = Objective(replay, judging, by_truth, 0.0 if by_truth else 1.0)
        bar, candidates = judge.loss(own), [*candidates, candidates[0] / 2]
        position = next((found for found in candidates if judge.loss(found) <= bar), own)
        likelihood = Objective(replay, recordings.trials(model, held=True))
        everything = recordings.trials(model)
        return FilterFit(
            knobs,
            position,
            _tuned(knobs, position, spreads(replay, position, plain)),
            _smoothed(knobs, position, recordings),
            (likelihood.loss(own), likelihood.loss(position)),
            (_size_ratios(replay, own, everything), _size_ratios(replay, position, everything)),
        )


def references(recordings: Recordings, estimates: Sequence[Floats]) -> list[Floats]:
    """The best known state on each row, without a look at the held-out truth."""
    truths = (without_held_truth(log).truth for log in recordings.logs)
    return [np.where(np.isfinite(t), t, x) for t, x in zip(truths, estimates, strict=True)]


def _likeliest(knobs: Knobs, trials: Trials) -> tuple[FilterReplay, Floats]:
    """Fitted parameters may make the plant stiffer than the replay was built for."""
    replay, position = FilterReplay(knobs), np.zeros(len(knobs))
    for _ in range(4):
        position = search(Objective(replay, trials), position)
        moved = Model(knobs.spec_at(position), free=[str(name) for name in replay.model.p])
        if moved.dynamics.substeps <= replay.model.dynamics.substeps:
            break
        replay = FilterReplay(knobs, moved.spec)
    return replay, position


def _smoothed(knobs: Knobs, position: Floats, recordings: Recordings) -> list[Floats]:
    smoother = Smoother(Model(knobs.spec_at(position)))
    return list(map(smoother.states, recordings.logs, recordings.initials))


def _tuned(knobs: Knobs, position: Floats, spread: Floats) -> list[Tuned]:
    rows = zip(knobs.entries, knobs.stored(position), spread, knobs.slopes(position), strict=True)
    tuned = []
    for knob, value, width, slope in rows:
        is_fixed = knobs.fixed_thresholds and knob.key == "huber_threshold"
        if np.isfinite(width) and not is_fixed:
            # A parameter may be well known to be about zero.
            scale = max(slope, abs(knob.given)) if knob.table == "parameters" else slope
            is_determined = bool(width * slope < UNDETERMINED * scale)
            error = float(width * slope) if is_determined else None
            tuned.append(Tuned(knob, value, error, is_determined))
    return tuned


def _size_ratios(replay: FilterReplay, position: Floats, trials: Trials) -> Floats:
    _, innovation, variance = replay.run(replay.knobs.values(position), trials.rows)
    scored = trials.scores_sensor & (variance != 0)
    with np.errstate(all="ignore"):
        squares = np.sum(innovation**2 / variance, axis=0, where=scored)
        return np.asarray(np.sqrt(squares / scored.sum(axis=0)))

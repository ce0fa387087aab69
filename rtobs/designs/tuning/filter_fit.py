"""Fit noise levels, Huber thresholds and parameters with an EKF. Every kind starts from this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rtobs.base.floats import Floats
from rtobs.base.progress import progress
from rtobs.designs.design import Design
from rtobs.designs.smoother import Smoother
from rtobs.designs.tuning.excerpts import as_filter, sources_of, with_restarts, without_lost
from rtobs.designs.tuning.filter_replay import FilterReplay
from rtobs.designs.tuning.forecasts import forecast_objection
from rtobs.designs.tuning.glitches import glitch_notes, without_glitches
from rtobs.designs.tuning.information import independence, is_open, spreads
from rtobs.designs.tuning.restraint import moving_states, restrained, unexcited
from rtobs.designs.tuning.search import Objective, descend, search
from rtobs.designs.tuning.variables import Variable, Variables
from rtobs.designs.tuning.vectors import uneven_vectors
from rtobs.estimators.kalman.kinds import Ekf
from rtobs.model.model import Model
from rtobs.training.data import Dataset
from rtobs.training.loss import Batch, Mask

FOLDS = 3
_CLEARLY, _CLEARLY_MORE = 0.01, np.log(1.2)
LIKELIHOOD_WEIGHT = 0.05
"""Beside the truth. It settles what the error leaves open, such as the scale of all the noise.

It counts only as far as the innovations are independent. A model's slow errors look like a precise
sensor to the likelihood, which would have the filter follow them.
"""
OUTLIER_THRESHOLD = 3.0


@dataclass(frozen=True)
class Tuned:
    variable: Variable
    value: float
    standard_error: float | None
    """None if the logs leave the value open, at least on one side."""
    is_determined: bool
    """If not, the value is the spec's."""
    is_shared: bool = False
    """Whether a network can do its job, so that the logs determine only their joint effect."""


@dataclass(frozen=True)
class FilterFit:
    variables: Variables
    position: Floats
    tuned: list[Tuned]
    smoothed: list[Floats]
    """The smoother's states for each log."""
    validation: Batch
    """The held-out samples, with restarts if there is truth."""
    held_loss: tuple[float, float]
    """The negative log-likelihood per held-out sample, before and after."""
    size_ratios: tuple[Floats, Floats]
    """Each sensor's innovations over their predicted size, before and after."""
    notes: list[str]


def fit_filter(data: Dataset, is_shipped: bool, unseen: Dataset | None = None) -> FilterFit:
    """Unless the filter itself `is_shipped`, it only measures the plant for another kind.

    The noise levels should then be the real ones, and outliers should not sway them. `unseen` is
    `data` with the errors that its learned networks make on new rows.
    """
    spec = as_filter(data.model.spec)
    if not is_shipped:
        robust = {"loss": "huber", "huber_threshold": OUTLIER_THRESHOLD}
        spec = spec.changed(sensors={n: s.changed(**robust) for n, s in spec.sensors.items()})
    with progress("Fitting noise levels and parameters"):
        variables = Variables(spec, not is_shipped, uneven_vectors(spec, data))
        return _Fitting(variables, data, is_shipped).result(unseen)


class _Fitting:
    def __init__(self, variables: Variables, data: Dataset, is_shipped: bool) -> None:
        self.variables, self.is_shipped = variables, is_shipped
        self.own, self.notes = np.zeros(len(variables)), list[str]()
        self.given, plain = data, data.batch(held=False, by_run=True)
        replay, likeliest = _likeliest(variables, plain)
        if is_shipped:
            data, likeliest = without_glitches(replay, likeliest, data)
            plain = data.batch(held=False, by_run=True)
            self.notes += glitch_notes(self.given, data)
        self.data, self.plain, self.replay, self.likeliest = data, plain, replay, likeliest
        self.starts = _smoothed(variables, likeliest, data)
        self.moving = moving_states(replay, likeliest, plain, self.starts)
        self.pinned = unexcited(replay, likeliest, plain, self.moving.max(axis=0))
        # At rest, the truth rewards whatever switches the filter off.
        is_at_rest = self.pinned.any() and not self.moving.any()
        self.by_truth = plain.has_truth and not is_at_rest
        self.weight = LIKELIHOOD_WEIGHT if self.by_truth and is_shipped else 1.0
        self.rough = likeliest
        if self.by_truth:
            error = Objective(replay, plain, True, 0.0).loss
            if error(self.own) < error(likeliest):
                self.rough, self.starts = self.own, _smoothed(variables, self.own, data)

    def result(self, unseen: Dataset | None) -> FilterFit:
        variables, replay, data, own = self.variables, self.replay, self.data, self.own
        every = range(len(data.logs))
        objective, found = self._training(every), np.where(self.pinned, 0.0, self.likeliest)
        candidates = [found]
        if self.by_truth:
            objective, found = self._fitted_to_truth(objective, found)
        found, kept = restrained(objective, found, self.plain)
        found = self._share_that_carries_over(objective, found) * found
        if self.by_truth:
            candidates = [found, np.where(kept, 0.0, candidates[0]), found / 2]
        else:
            candidates = [found, found * variables.is_parameter]
        position = self._first_that_holds(candidates)
        if unseen:
            position = self._allowing_for(unseen, position)
        likelihood, everything = Objective(replay, data.batch(True, by_run=True)), data.batch()
        return FilterFit(
            variables,
            position,
            _tuned(variables, position, spreads(replay, position, self.plain, kept), kept),
            _smoothed(variables, position, data),
            self._batch(self.given, every, True, self.plain.has_truth),
            (likelihood.loss(own), likelihood.loss(position)),
            (_size_ratios(replay, own, everything), _size_ratios(replay, position, everything)),
            self.notes,
        )

    def _allowing_for(self, unseen: Dataset, position: Floats) -> Floats:
        """With each process noise raised to the likeliest on those logs."""
        pairs = zip(unseen.logs, self.data.logs, strict=True)
        logs = [replace(a, y=np.where(np.isnan(kept.y), np.nan, a.y)) for a, kept in pairs]
        batch = replace(unseen, logs=logs).batch(None, by_run=True)
        found = search(Objective(self.replay, batch, pinned=self.pinned), position)
        is_raised = self.variables.is_process & (found > position + _CLEARLY_MORE)
        though = " all the same," * (not position.any())
        self.notes += [
            f"The process noise is raised{though} for the networks' errors on rows left out. That"
            " can make the innovations of these logs slightly correlated."
        ] * bool(is_raised.any())
        return np.where(is_raised, found, position)

    def _fitted_to_truth(self, objective: Objective, likeliest: Floats) -> tuple[Objective, Floats]:
        start = found = min(self.own, likeliest, key=objective.loss)
        centre = np.where(self.variables.is_parameter, likeliest, start)
        for attempt in range(2):
            if self.is_shipped:
                weight = LIKELIHOOD_WEIGHT * independence(self.replay, found, self.plain)
                if attempt and self.weight - weight < LIKELIHOOD_WEIGHT / 4:
                    break
                self.weight = weight
            elif attempt:
                break
            objective = replace(objective, likelihood_weight=self.weight, centre=centre)
            found = search(objective, found)
        return objective, found

    def _batch(
        self, data: Dataset, logs: Sequence[int], held: bool | None, restarts: bool
    ) -> Batch:
        data, replay = Dataset(data.model, [data.logs[k] for k in logs]), self.replay
        if not restarts:
            return data.batch(held, by_run=True)
        batch = with_restarts(data, [self.starts[k] for k in logs], held)
        x = replay.run(replay.variables.values(self.rough), batch)[0]
        return without_lost(batch, x, len(logs))

    def _training(self, logs: Sequence[int]) -> Objective:
        batch = self._batch(self.data, logs, False, self.by_truth)
        by_truth = self.by_truth and batch.has_truth
        return Objective(self.replay, batch, by_truth, self.weight, pinned=self.pinned)

    def _check(self, logs: Sequence[int], held: bool | None) -> Objective:
        batch = self._batch(self.data, logs, held, self.by_truth)
        by_truth = self.by_truth and self.is_shipped and batch.has_truth
        return Objective(self.replay, batch, by_truth, 0.0 if by_truth else 1.0)

    def _share_that_carries_over(self, objective: Objective, position: Floats) -> float:
        """Of the way from the spec to the fit: the best on logs that a refit has not seen."""
        sources = sources_of(self.data.logs)
        folds, shares, changes = np.array(sources) % FOLDS, (1.0, 0.5, 0.0), []
        for fold in np.unique(folds):
            seen, unseen = (np.flatnonzero(a).tolist() for a in (folds != fold, folds == fold))
            # Logs at rest neither teach nor test anything.
            if position.any() and self.moving[seen].any() and self.moving[unseen].any():
                refit = replace(self._training(seen), centre=objective.centre, pinned=position == 0)
                # A descent that stops early would stay near the fit, which has seen these logs.
                start = (
                    np.where(refit.pinned, 0.0, refit.centre) if objective.is_costly else position
                )
                found, check = descend(refit, start), self._check(unseen, None)
                losses = np.array([check.loss(share * found) for share in shares])
                changes.append(losses - losses[-1])
        if not changes:
            return 1.0
        change = np.mean(changes, axis=0)
        best = int(np.argmax(change <= change.min() + _CLEARLY))
        measure = "the error" if self.by_truth and self.is_shipped else "the innovations' spread"
        outcome = ("", " Half the change does better there.", " The spec's values are kept.")
        self.notes.append(
            f"On whole logs left out of the fit, tuning takes {measure} to"
            f" {np.exp(min(change[0], 99)):.3g} of the spec's.{outcome[best]}"
        )
        return shares[best]

    def _first_that_holds(self, candidates: list[Floats]) -> Floats:
        """On the held-out samples. Failing all of them, the spec's own values."""
        check, objections = self._check(range(len(self.data.logs)), True), []
        bar = check.loss(self.own)
        for position in filter(np.any, candidates):
            if check.loss(position) > bar - check.least_gain() * (not self.by_truth):
                objections.append("the fitted ones do no better on held-out samples")
            elif self.by_truth:
                return position
            elif objection := forecast_objection(self.replay, position, self.data):
                objections.append(objection)
            else:
                if objections:
                    self.notes.append(f"The spec's noise levels are kept, since {objections[0]}.")
                return position
        what = "values" if self.variables.is_parameter.any() else "noise levels"
        self.notes += [f"The spec's {what} are kept, since {why}." for why in objections[:1]]
        return self.own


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
    smoother, states = Smoother(Design(spec=variables.spec_at(position), estimator=Ekf())), []
    for run in data.whole():
        smoother.reset(run.initial)
        states.append(smoother.run(data.logs[run.log]).x)
    return states


def _tuned(variables: Variables, position: Floats, spread: Floats, kept: Mask) -> list[Tuned]:
    is_loose = kept | is_open(variables, position, spread)
    is_fixed = variables.is_threshold & variables.fixed_thresholds
    values, errors = variables.stored(position), spread * variables.slopes(position)
    return [
        Tuned(
            variables.entries[i],
            values[i],
            None if is_loose[i] else float(errors[i]),
            bool(position[i] or not is_loose[i]),
        )
        for i in np.flatnonzero((kept | np.isfinite(spread)) & ~is_fixed)
    ]


def _size_ratios(replay: FilterReplay, position: Floats, batch: Batch) -> Floats:
    _, innovation, variance = replay.run(replay.variables.values(position), batch)
    scored = batch.scores_sensor & (variance != 0)
    with np.errstate(all="ignore"):
        squares = np.sum(innovation**2 / variance, axis=0, where=scored)
        return np.asarray(np.sqrt(squares / scored.sum(axis=0)))

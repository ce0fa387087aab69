"""Tune any kind on logs, and keep the result only if it holds on samples that it never saw."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from rtobs.base.errors import CheckFailed, InputError
from rtobs.designs.design import Design
from rtobs.designs.tuning.filter_fit import FilterFit, fit_filter, references
from rtobs.designs.tuning.judging import Score, score
from rtobs.designs.tuning.recordings import Recordings, as_filter
from rtobs.designs.tuning.trials import Trials, without_held_truth
from rtobs.logs.log import Log
from rtobs.model.model import Model

FILTERS = ("ekf", "mhe")
NEED_TRUTH = ("luenberger", "neural")

Build = Callable[[Model, Sequence[Log]], Design]


@dataclass(frozen=True)
class Fit:
    """A tuned design, and what its report needs. `before` is None if the spec's own fails."""

    design: Design
    before: Design | None
    score: Score
    score_before: Score | None
    filter: FilterFit | None
    recordings: Recordings

    @property
    def is_tuned(self) -> bool:
        return self.before is None or self.design.estimator is not self.before.estimator


class Tuner:
    """Holds what the kinds of one plant can share. `build` is a kind's own design step."""

    def __init__(self, model: Model, logs: Sequence[Log], build: Build) -> None:
        self.model, self.build = model, build
        self.notes = [note for log in logs for note in log.notes]
        try:
            self.can_filter = bool(Model(as_filter(model.spec)))
        except InputError:
            self.can_filter = False
            self.notes.append(
                "No EKF suits this model, so noise levels and parameters stay as given."
            )
        self.recordings = Recordings.of(model, logs, self.can_filter)
        self.notes += self.recordings.notes
        self._filter = cache(lambda is_shipped: fit_filter(model, self.recordings, is_shipped))

    def tune(self, model: Model) -> Fit:
        """`model` differs from the tuner's own at most in [estimator]."""
        kind, notes = model.spec.estimator.kind, list(self.notes)
        fitted = self._filter(kind in FILTERS) if self.can_filter else None
        logs, spec = self.recordings.logs, model.spec
        if fitted:
            spec = fitted.knobs.spec_at(fitted.position, spec)
            if kind in NEED_TRUTH and not any(np.isfinite(log.truth).any() for log in logs):
                logs = [replace(a, truth=x) for a, x in zip(logs, fitted.smoothed, strict=True)]
                notes.append("The logs have no truth, so a smoother's estimate stood in for it.")
        before = self._attempt(model, [])
        after = self._attempt(Model(spec, model.source), [*map(without_held_truth, logs)])
        if isinstance(before, CheckFailed):
            if isinstance(after, CheckFailed):
                raise after
            notes.append(f"The spec's own values give no design to compare with: {before}")
            return Fit(_noted(after, notes), None, self.score(after), None, fitted, self.recordings)
        chosen, own = before, self.score(before)
        best = own
        if isinstance(after, CheckFailed):
            notes.append(f"The spec's own values are kept, since the tuned ones fail: {after}")
        elif (tried := self.score(after)).loss <= own.loss or (kind in FILTERS and not own.rmse):
            # Without truth a filter has been judged by its likelihood, which also sees its spread.
            chosen, best = after, tried
        if chosen is after and spec == model.spec and after.to_json() == before.to_json():
            chosen = before
        if chosen is before and not isinstance(after, CheckFailed):
            notes.append("Tuning did no better on held-out samples, so the spec's values are kept.")
        return Fit(_noted(chosen, notes), before, best, own, fitted, self.recordings)

    def score(self, design: Design) -> Score:
        return score(design, self._judging)

    @cached_property
    def _judging(self) -> Trials:
        """The same for every kind, so that scores can be compared."""
        model, recordings = self.model, self.recordings
        plain = recordings.trials(model, held=True)
        if not (plain.has_truth and self.can_filter):
            return plain
        smoothed = self._filter(model.spec.estimator.kind in FILTERS).smoothed
        return recordings.trials(model, references(recordings, smoothed), held=True)

    def _attempt(self, model: Model, logs: Sequence[Log]) -> Design | CheckFailed:
        try:
            return self.build(model, logs)
        except CheckFailed as failure:
            return failure


def _noted(design: Design, notes: list[str]) -> Design:
    return design.changed(notes=[*notes, *design.notes])

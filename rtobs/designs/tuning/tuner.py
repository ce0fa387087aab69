"""Tune any kind on logs, and keep the result only if it does better, and harms no log."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from rtobs.base.errors import CheckFailed, InputError
from rtobs.codegen.expr import as_exprs
from rtobs.codegen.graph import numbers
from rtobs.designs.design import Design
from rtobs.designs.runtime import Estimates, Runtime
from rtobs.designs.tuning.excerpts import as_filter, excerpts, recordings
from rtobs.designs.tuning.filter_fit import FilterFit, Tuned, fit_filter
from rtobs.designs.tuning.learning.learner import Learned, learn
from rtobs.estimators.estimator import supporting_kind
from rtobs.frame.memory_store import BEFORE_FIELD
from rtobs.logs.log import Log
from rtobs.model.memories import primed
from rtobs.model.model import Model
from rtobs.training.data import Dataset
from rtobs.training.loss import Batch, Score

HARM = 0.1
"""How much worse one log may get, as a share of the mean error, for the sake of the others."""
# A whole log is one run from one start, and a filter's best estimates have wider innovations.
_LUCKY_START, _WIDER_INNOVATIONS = 0.01, 0.05

Build = Callable[[Model, Sequence[Log]], Design]


@dataclass(frozen=True)
class Fit:
    """A tuned design, and what its report needs. `before` is None if the spec's own fails."""

    design: Design
    before: Design | None
    score: Score
    score_before: Score | None
    filter: FilterFit | None
    data: Dataset
    learned: Learned | None = None
    is_tuned: bool = True
    """Whether the noise levels, and all else that is not `learned`, have left the spec's."""
    parameters: Sequence[Tuned] = ()
    """Those that were fitted, but not by the `filter`."""


class Tuner:
    """Holds what the kinds of one plant can share.

    `build` is a kind's own design step. It gets whole logs, and `Dataset` holds out the same
    samples there as here.
    """

    def __init__(self, model: Model, logs: Sequence[Log], build: Build) -> None:
        self.model, self.build = model, build
        self.whole = recordings(model, logs)
        self.notes = [note for log in self.whole.logs for note in log.notes]
        try:
            supporting_kind(Model(as_filter(model.spec)))
            self.can_filter = True
        except InputError:
            self.can_filter = False
            self.notes.append(
                "No EKF suits this model, so noise levels and parameters stay as given."
            )
        self.data = excerpts(self.whole, self.can_filter)
        if (rows := sum(map(len, self.data.logs))) < (total := sum(map(len, logs))):
            pieces = len(self.data.logs)
            self.notes.append(f"Tuned on {rows:,} of {total:,} rows, in {pieces} pieces.")
        self.learned = learn(self.data, self.can_filter)
        if self.learned:
            self.notes += self.learned.notes()
            self.model = Model(self.learned.settled(), model.source)
            self.whole, self.data = (replace(a, model=self.model) for a in (self.whole, self.data))
        unseen = self.learned.unseen if self.learned else ()
        self._unseen = replace(self.data, logs=unseen) if unseen else None
        self._filter = cache(lambda is_shipped: fit_filter(self.data, is_shipped, self._unseen))

    def tune(self, model: Model) -> Fit:
        """`model` differs from the tuner's own at most in [estimator]."""
        if not self.learned:
            return self._tune(model, model)
        taught = Model(self.learned.onto(model.spec), model.source)
        # An observer's design is costly, so it is compared only with that of the spec as given.
        is_filter = supporting_kind(model).supports.covariance
        fit = self._tune(taught, taught if is_filter else model)
        if is_filter or fit.is_tuned:
            fit = replace(fit, learned=self.learned, parameters=self.learned.parameters)
        if not is_filter:
            return fit
        given = self._attempt(model, [])
        before = None if isinstance(given, CheckFailed) else given
        scored = self.score(before) if before else None
        return replace(fit, before=before, score_before=scored)

    def _tune(self, model: Model, fallback: Model) -> Fit:
        supports, notes = supporting_kind(model).supports, list(self.notes)
        fitted = self._filter(supports.covariance) if self.can_filter else None
        data, spec = self.data, model.spec
        if fitted:
            notes += fitted.notes
            spec = fitted.variables.spec_at(fitted.position, spec)
            has_truth = any(np.isfinite(log.truth).any() for log in data.logs)
            if not (has_truth or supports.training_without_truth):
                pairs = zip(data.logs, fitted.smoothed, strict=True)
                data = replace(data, logs=[replace(log, truth=x) for log, x in pairs])
                notes.append("The logs have no truth, so a smoother's estimate stood in for it.")
        before = self._attempt(fallback, [])
        after = self._attempt(Model(spec, model.source), data.logs)
        if isinstance(before, CheckFailed):
            if isinstance(after, CheckFailed):
                raise after
            notes.append(f"The spec's own values give no design to compare with: {before}")
            return Fit(_noted(after, notes), None, self.score(after), None, fitted, self.data)
        own = self.score(before)
        if isinstance(after, CheckFailed):
            notes.append(f"The spec's own values are kept, since the tuned ones fail: {after}")
        elif spec != fallback.spec or after.to_json() != before.to_json():
            tried = self.score(after)
            # Without truth a filter was validated by its likelihood, which also sees its spread.
            if tried.loss > own.loss and (own.rmse or not supports.covariance):
                objection = "no better on held-out samples"
            elif not (objection := self._harm(before, after)):
                return Fit(_noted(after, notes), before, tried, own, fitted, self.data)
            notes.append(f"Tuning did {objection}, so the spec's values are kept.")
        return Fit(_noted(before, notes), before, own, own, fitted, self.data, is_tuned=False)

    def _harm(self, before: Design, after: Design) -> str:
        """What speaks against `after` on the whole of every log, run as a user would run it."""
        # On the rows that a network has learned, trusting the model always looks best.
        logs = self._unseen or self.whole
        batches = [logs.batch(None, [run]) for run in logs.whole()]
        old, new = ([score(design, a) for a in batches] for design in (before, after))
        changes = np.array([_changes(a, b, old) for a, b in zip(old, new, strict=True)])
        slack = _LUCKY_START if any(a.rmse for a in old) else _WIDER_INNOVATIONS
        if changes.mean() > slack:
            return "worse on the logs as a whole"
        if len(changes) > 1 and changes.max() > HARM + slack:
            return f"clearly worse on log {changes.argmax() + 1}"
        return ""

    def score(self, design: Design) -> Score:
        return score(design, self._validation)

    @cached_property
    def _validation(self) -> Batch:
        """The same for every kind, so that scores can be compared."""
        if not self.can_filter:
            return self.data.batch(held=True, by_run=True)
        return self._filter(supporting_kind(self.model).supports.covariance).validation

    def _attempt(self, model: Model, logs: Sequence[Log]) -> Design | CheckFailed:
        try:
            return self.build(model, logs)
        except CheckFailed as failure:
            return failure


def run_batch(design: Design, batch: Batch) -> Estimates:
    """A finished design, as it ships."""
    runtime, model, parts = Runtime(design), design.model, []
    for initial, rows in batch.runs:
        runtime.reset(initial)
        if model.estimate_remembers:
            origin = model.bind(u=batch.restart[rows.start, 1 + len(initial) :].tolist())
            runtime.state[BEFORE_FIELD] = numbers(as_exprs(primed(model.memories, origin)), {})
        parts.append(runtime.run(batch.log(rows), details=True))
    fields = zip(*(vars(part).values() for part in parts), strict=True)
    return Estimates(*(None if f[0] is None else np.concatenate(f) for f in fields))  # type: ignore[arg-type]


def score(design: Design, batch: Batch) -> Score:
    run = run_batch(design, batch)
    assert run.innovation is not None
    return batch.score(run.x.astype(float), run.innovation, run.std)


def _changes(old: Score, new: Score, every: Sequence[Score]) -> float:
    """One log's mean rise in error, as a share of the usual error over `every` log."""
    rises = []
    for name, size in old.measures.items():
        usual = np.mean([a.measures[name] for a in every if name in a.measures])
        rises.append((new.measures.get(name, np.inf) - size) / (usual or 1.0))
    return float(np.nan_to_num(np.mean(rises or [0.0]), nan=np.inf, posinf=np.inf))


def _noted(design: Design, notes: list[str]) -> Design:
    return design.changed(notes=[*notes, *design.notes])

"""The logs that tuning works on: whole if they are short, and otherwise their telling pieces."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import cast

import numpy as np

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.designs.design import Design
from rtobs.designs.runtime import Runtime
from rtobs.estimators.kalman.kinds import Ekf
from rtobs.frame.formula_start import default_start
from rtobs.frame.frame import absurd_size
from rtobs.logs.accuracy import SETTLING_SHARE
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.model.spec import EstimatorChoice, Spec
from rtobs.training.data import WINDOW_SHARE, Dataset, Excerpt, first_inputs
from rtobs.training.loss import Batch, Mask

MOST_ROWS = 200_000
FEWEST_SAMPLES = 24
FITTING_RESTARTS, VALIDATION_RESTARTS = (8, 52), 16
RECOVERY_SHARE = 0.5
"""Unscored in a validating restart: a narrow-band observer recovers slowly, and may be best."""
_PIECES, _TIME_CONSTANTS, _LOST = 4, 3, 5
_SMALL_MODEL_ROWS = 3_600_000


def recordings(model: Model, logs: Sequence[Log]) -> Dataset:
    """The whole logs, without what must not be tuned on."""
    samples = sum(int(np.isfinite(log.y).sum()) for log in logs)
    if model.formulas.values:  # Its samples are formulas, which only truth can judge.
        samples += sum(int(np.isfinite(log.truth).sum()) for log in logs)
    if samples < FEWEST_SAMPLES:
        raise InputError(
            f"The log has {samples} sensor sample(s), and tuning needs at least"
            f" {FEWEST_SAMPLES}. Record for longer, or design without --log."
        )
    return Dataset(model, [_usable(model, log, k) for k, log in enumerate(logs)])


def excerpts(whole: Dataset, can_filter: bool) -> Dataset:
    """Some of every log, as far as the budget goes."""
    model, total = whole.model, sum(map(len, whole.logs))
    budget = min(MOST_ROWS, affordable_rows(model) // 4)
    # A piece would lose what the filter remembers, so such logs take the restarts' share too.
    if total <= (affordable_rows(model) if model.estimate_remembers else budget):
        return whole
    pieces = []
    for log, run in zip(whole.logs, whole.whole(), strict=True):
        count = max(1, round(_PIECES * len(log) / total))
        length = max(budget * len(log) // total // count, FEWEST_SAMPLES)
        parts = max(count, -(-len(log) // length))
        chosen = [piece.rows for piece in whole.choose(run.cut(max(len(log) // parts, 1)), count)]
        firsts = [int(rows.start) for rows in chosen]
        initials = _states_at(model, log, firsts) if can_filter else [run.initial] * count
        for rows, initial in zip(chosen, initials, strict=True):
            pieces.append(replace(cast(Excerpt, log[rows]), initial=initial))
    return Dataset(model, pieces)


def sources_of(logs: Sequence[Log]) -> list[int]:
    """Which of the user's logs each is, or is a piece of."""
    return [log.source if isinstance(log, Excerpt) else k for k, log in enumerate(logs)]


def with_restarts(data: Dataset, estimates: Sequence[Floats], held: bool | None) -> Batch:
    """Each log whole, and restarts from the truth that is not held out, or else the estimates."""
    model, is_check, is_cold = data.model, held is not False, _driven_states(data)
    references = [
        np.where(np.isfinite(log.truth), log.truth, np.where(is_cold, default_start(model), x))
        for log, x in zip(data.training_logs, estimates, strict=True)
    ]
    share = RECOVERY_SHARE if is_check else SETTLING_SHARE
    if model.estimate_remembers and 4 * sum(map(len, data.logs)) > affordable_rows(model):
        window = WINDOW_SHARE / 4
        runs = data.restarts(references, VALIDATION_RESTARTS, int(is_check), share, window)
    else:
        # Short runs would reward following the model's slow errors, to be rid of the start sooner.
        affordable = affordable_rows(model) / max(map(len, data.logs)) * 2 / (1 + WINDOW_SHARE)
        count = VALIDATION_RESTARTS if is_check else int(np.clip(affordable, *FITTING_RESTARTS))
        runs = data.restarts(references, count, int(is_check), share, to_end=True)
    return data.batch(held, (), runs, by_run=True)


def without_lost(batch: Batch, x: Floats, whole: int) -> Batch:
    """With no truth in the restarts whose estimates `x` are far worse than the usual restart's.

    They have locked on to something wrong, and the few of them would outweigh all other runs.
    The first runs are `whole` logs.
    """
    with np.errstate(all="ignore"):
        losses = batch.run_losses(x)[whole:]
    if not np.isfinite(losses).any():
        return batch
    truth, bar = batch.truth.copy(), np.nanmedian(losses) + np.log(_LOST)
    for loss, (_, rows) in zip(losses, batch.runs[whole:], strict=True):
        if loss > bar:
            truth[rows] = np.nan
    return replace(batch, truth=truth)


def _driven_states(data: Dataset) -> Mask:
    """Those with no truth that decay by themselves, such as the current in an RC branch.

    They restart from the spec's guess, as after a real reset. A smoother hides the model's errors
    in them, so a restart from its estimate would reward the filter that hides them likewise.
    """
    dynamics = data.model.dynamics
    changes = dynamics.sampled_jacobians(dynamics.dt * dynamics.rates + dynamics.jumps)
    slowest = np.diagonal(changes, axis1=1, axis2=2).max(axis=0) if len(changes) else 0.0
    has_truth = np.any([np.isfinite(log.truth).any(axis=0) for log in data.logs], axis=0)
    return np.asarray((slowest * max(map(len, data.logs)) < -_TIME_CONSTANTS) & ~has_truth)


def affordable_rows(model: Model) -> int:
    """How many rows one evaluation of a loss may replay. It counts work, so designs repeat."""
    size = (model.state_space.error_size + len(model.sensors)) / 4
    motion = 1 if model.dynamics.flow.is_linear else 1 + model.dynamics.substeps
    return max(int(_SMALL_MODEL_ROWS / max(size**2.5, 1.0) / motion), 8000)


def as_filter(spec: Spec) -> Spec:
    return spec.changed(estimator=EstimatorChoice(kind="ekf", precision="float64"), controller=None)


def _usable(model: Model, log: Log, source: int) -> Excerpt:
    """Without the values that the design will ignore, which a float64 replay might not.

    Truth that only copies a sensor goes too: it would teach the estimator to copy that sensor.
    """
    absurd = absurd_size(model)
    u, y, truth = (np.where(abs(a) < absurd, a, np.nan) for a in (log.u, log.y, log.truth))
    notes = list(log.notes)
    for (name, state), (sensor, samples) in product(
        zip(model.states, truth.T, strict=True), zip(model.sensors, y.T, strict=True)
    ):
        both = np.isfinite(state) & np.isfinite(samples)
        if both.any() and np.ptp(state[both]) > 0 and (state[both] == samples[both]).all():
            state[:] = np.nan
            notes.append(f"The truth of {name} is a copy of {sensor}, so it is not used.")
    start, origin = default_start(model), first_inputs(Log(log.t, u, y, truth))
    return Excerpt(
        log.t, u, y, truth, tuple(notes), name=log.name, source=source, initial=start, origin=origin
    )


def _states_at(model: Model, log: Log, rows: Sequence[int]) -> list[Floats]:
    """Where the spec's own EKF has the state at each of these rising rows."""
    runtime = Runtime(Design(spec=as_filter(model.spec), estimator=Ekf()))
    states, done = [], 0
    for row in rows:
        state = default_start(model)
        for first in range(done, row + bool(row), MOST_ROWS):
            state = runtime.run(log[first : min(first + MOST_ROWS, row + 1)]).x[-1].copy()
        states.append(state)
        done = row + bool(row)
    return states

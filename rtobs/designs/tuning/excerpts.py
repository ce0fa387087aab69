"""The logs that tuning works on: whole if they are short, and otherwise evenly spread pieces."""

from collections.abc import Sequence

import numpy as np

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.designs.design import Design
from rtobs.designs.runtime import Runtime
from rtobs.estimators.kalman.kinds import Ekf
from rtobs.frame.frame import Frame
from rtobs.logs.accuracy import SETTLING_SHARE
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.model.spec import EstimatorChoice, Spec
from rtobs.training.data import WINDOW_SHARE, Dataset, Run
from rtobs.training.loss import Batch

MOST_ROWS = 120_000
FEWEST_SAMPLES = 24
FITTING_RESTARTS, VALIDATION_RESTARTS = (12, 128), 16
RECOVERY_SHARE = 0.5
"""Unscored in a validating restart: a narrow-band observer recovers slowly, and may be best."""
_PIECES, _CANDIDATES_PER_PIECE = 3, 12
_SMALL_MODEL_ROWS = 3_600_000


def excerpts(model: Model, logs: Sequence[Log], can_filter: bool) -> Dataset:
    samples = sum(int(np.isfinite(log.y).sum()) for log in logs)
    if samples < FEWEST_SAMPLES:
        raise InputError(
            f"The log has {samples} sensor sample(s), and tuning needs at least"
            f" {FEWEST_SAMPLES}. Record for longer, or design without --log."
        )
    budget, total = min(MOST_ROWS, affordable_rows(model) // 4), sum(map(len, logs))
    if total <= budget:
        return Dataset(model, [_usable(model, log) for log in logs])
    data, pieces, initials = Dataset(model, logs), list[Log](), list[Floats]()
    for k, log in enumerate(logs):
        count = max(1, round(_PIECES * len(log) / total))
        length = min(max(budget * len(log) // total // count, FEWEST_SAMPLES), len(log))
        places = np.linspace(0, len(log) - length, 1 + _CANDIDATES_PER_PIECE * count).astype(int)
        runs = data.choose([Run(k, slice(a, a + length), model.initial) for a in places], count)
        pieces += [_usable(model, log[run.rows]) for run in runs]
        firsts = [int(run.rows.start) for run in runs]
        initials += _states_at(model, log, firsts) if can_filter else [model.initial] * count
    return Dataset(model, pieces, initials)


def with_restarts(data: Dataset, estimates: Sequence[Floats], held: bool) -> Batch:
    """Each log whole, and restarts from the truth that is not held out, or else the estimates."""
    pairs = zip(data.training_logs, estimates, strict=True)
    references = [np.where(np.isfinite(log.truth), log.truth, x) for log, x in pairs]
    affordable = affordable_rows(data.model) / WINDOW_SHARE / max(map(len, data.logs))
    count = VALIDATION_RESTARTS if held else int(np.clip(affordable, *FITTING_RESTARTS))
    share = RECOVERY_SHARE if held else SETTLING_SHARE
    return data.batch(held, (), data.restarts(references, count, int(held), share), by_run=True)


def affordable_rows(model: Model) -> int:
    """How many rows one evaluation of a loss may replay. It counts work, so designs repeat."""
    size = (model.state_space.error_size + len(model.sensors)) / 4
    motion = 1 if model.dynamics.flow.is_linear else 1 + model.dynamics.substeps
    return max(int(_SMALL_MODEL_ROWS / max(size**2.5, 1.0) / motion), 8000)


def as_filter(spec: Spec) -> Spec:
    return spec.changed(estimator=EstimatorChoice(kind="ekf", precision="float64"), controller=None)


def _usable(model: Model, log: Log) -> Log:
    """Without the values that the design will ignore, which a float64 replay might not."""
    absurd = Frame(model, "").absurd
    u, y, truth = (np.where(abs(a) < absurd, a, np.nan) for a in (log.u, log.y, log.truth))
    return Log(log.t, u, y, truth, log.notes)


def _states_at(model: Model, log: Log, rows: Sequence[int]) -> list[Floats]:
    """Where the spec's own EKF has the state at each of these rising rows."""
    runtime = Runtime(Design(spec=as_filter(model.spec), estimator=Ekf()))
    states, done = [], 0
    for row in rows:
        state = model.initial
        for first in range(done, row + bool(row), MOST_ROWS):
            piece = _usable(model, log[first : min(first + MOST_ROWS, row + 1)])
            state = runtime.run(piece).x[-1].copy()
        states.append(state)
        done = row + bool(row)
    return states

"""The logs that tuning works on: whole if they are short, and otherwise evenly spread pieces."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.designs.design import Design
from rtobs.designs.runtime import Runtime
from rtobs.designs.tuning.trials import Trials
from rtobs.estimators.kalman.kinds import Ekf
from rtobs.frame.frame import Frame
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.model.spec import EstimatorChoice, Spec
from rtobs.training.restarts import WINDOW_SHARE, Restart, draw_restarts

MOST_ROWS = 120_000
FEWEST_SAMPLES = 24
FITTING_RESTARTS, JUDGING_RESTARTS = (12, 128), 16
_PIECES = 3
_SMALL_MODEL_ROWS = 3_600_000


@dataclass(frozen=True)
class Recordings:
    logs: list[Log]
    initials: list[Floats]
    notes: list[str]

    @classmethod
    def of(cls, model: Model, logs: Sequence[Log], can_filter: bool) -> "Recordings":
        samples = sum(int(np.isfinite(log.y).sum()) for log in logs)
        if samples < FEWEST_SAMPLES:
            raise InputError(
                f"The log has {samples} sensor sample(s), and tuning needs at least"
                f" {FEWEST_SAMPLES}. Record for longer, or design without --log."
            )
        budget, total = min(MOST_ROWS, affordable_rows(model) // 4), sum(map(len, logs))
        if total <= budget:
            return cls([_usable(model, log) for log in logs], [model.initial] * len(logs), [])
        pieces, initials = list[Log](), list[Floats]()
        for log in logs:
            count = max(1, round(_PIECES * len(log) / total))
            length = min(max(budget * len(log) // total // count, FEWEST_SAMPLES), len(log))
            firsts = np.linspace(0, len(log) - length, count).astype(int).tolist()
            pieces += [_usable(model, log[first : first + length]) for first in firsts]
            initials += _states_at(model, log, firsts) if can_filter else [model.initial] * count
        note = f"Tuned on {sum(map(len, pieces)):,} of {total:,} rows, in {len(pieces)} pieces."
        return cls(pieces, initials, [note])

    def whole_runs(self) -> list[Restart]:
        return [Restart(k, slice(None), initial) for k, initial in enumerate(self.initials)]

    def trials(
        self, model: Model, references: Sequence[Floats] = (), held: bool | None = None
    ) -> Trials:
        """Each log whole and, given `references` to start from, restarts inside them."""
        runs = self.whole_runs()
        if references:
            affordable = affordable_rows(model) / WINDOW_SHARE / max(map(len, self.logs))
            count = JUDGING_RESTARTS if held else int(np.clip(affordable, *FITTING_RESTARTS))
            runs += draw_restarts(model, references, count, seed=bool(held))
        return Trials.of(model, self.logs, runs, held)


def affordable_rows(model: Model) -> int:
    """How many rows one evaluation of a loss may replay. It counts work, so designs repeat."""
    size = (len(model.states) + len(model.sensors)) / 4
    motion = 1 if model.dynamics.flow.is_linear else 1 + model.dynamics.substeps
    return max(int(_SMALL_MODEL_ROWS / max(size**2.5, 1.0) / motion), 8000)


def as_filter(spec: Spec) -> Spec:
    return spec.changed(estimator=EstimatorChoice(kind="ekf", precision="float64"))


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
            state = (
                runtime.run(_usable(model, log[first : min(first + MOST_ROWS, row + 1)]))
                .x[-1]
                .copy()
            )
        states.append(state)
        done = row + bool(row)
    return states

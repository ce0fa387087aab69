"""The logs laid end to end, as the predictor reads them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rtobs.base.floats import Floats
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr
from rtobs.codegen.numba_printer import Compiled
from rtobs.codegen.precision import FLOAT64
from rtobs.codegen.program import Program
from rtobs.designs.design import Design
from rtobs.designs.runtime import Runtime
from rtobs.designs.tuning.excerpts import as_filter, sources_of
from rtobs.estimators.kalman.kinds import Ekf
from rtobs.logs.log import Log
from rtobs.model.ages import taken_rows
from rtobs.model.memories import Remembered, remembered
from rtobs.model.model import Model
from rtobs.training.data import BLOCKS, Dataset

FEWEST_LOGS_AS_FOLDS = 3
_COVERED = 0.6


@dataclass(frozen=True)
class Rows:
    given: Floats
    """The values of `Equations.given`."""
    rough: Floats
    """The states: the truth, or else an EKF's estimate with the spec's own values."""
    restart: Floats
    """On each log's first row, 1 and the best guess of its state."""
    log: NDArray[np.intp]
    fold: NDArray[np.intp]
    """The rows of one fold are held out together."""
    by_log: bool
    """Whether the folds are whole logs."""

    @classmethod
    def of(cls, data: Dataset, memories: Mapping[Expr, Remembered]) -> "Rows":
        model, spec = data.model, as_filter(data.model.spec)
        # The model is still wrong, and a gate would shut its sensors out.
        spec = spec.changed(sensors={n: s.changed(gate=False) for n, s in spec.sensors.items()})
        runtime = Runtime(Design(spec=spec, estimator=Ekf()))
        given, rough, lengths = [], [], [len(log) for log in data.logs]
        restart = np.zeros((sum(lengths), 1 + len(model.states)))
        for log, initial, first in zip(
            data.logs, data.initials, np.cumsum([0, *lengths]), strict=False
        ):
            guess = np.where(np.isfinite(log.truth[0]), log.truth[0], initial)
            runtime.reset(guess)
            rough.append(np.where(np.isfinite(log.truth), log.truth, runtime.run(log).x))
            restart[first] = np.r_[1, np.where(np.isfinite(guess), guess, rough[-1][0])]
            inputs = _with_memories(model, memories, _held(log.u))
            acting = [np.r_[inputs[1:], inputs[-1:]]] * model.inputs_act_before
            given.append(np.hstack([inputs, *acting, _samples(model, log), log.truth]))
        source = np.repeat(np.unique(sources_of(data.logs), return_inverse=True)[1], lengths)
        which = np.repeat(np.arange(len(lengths)), lengths)
        conditions = np.c_[np.vstack(given)[:, : len(model.inputs)], np.vstack(rough)]
        by_log = source.max() + 1 >= FEWEST_LOGS_AS_FOLDS and _overlap(conditions, source)
        blocks = np.concatenate([np.arange(length) * BLOCKS // length for length in lengths])
        fold = (source if by_log else blocks + 5 * which) % BLOCKS
        return cls(np.vstack(given), np.vstack(rough), restart, which, fold, bool(by_log))

    def repeated(self, givens: Sequence[Floats]) -> "Rows":
        """Once for each of these values of `given`, as further logs."""
        count, logs = len(givens), self.log[-1] + 1
        rough, restart = (np.tile(a, (count, 1)) for a in (self.rough, self.restart))
        log = np.concatenate([self.log + k * logs for k in range(count)])
        return Rows(np.vstack(givens), rough, restart, log, np.tile(self.fold, count), self.by_log)

    @property
    def is_first(self) -> NDArray[np.bool_]:
        return self.restart[:, 0] > 0


def _overlap(conditions: Floats, source: NDArray[np.intp]) -> bool:
    """Whether the others cover each log. If not, leaving it out would only test extrapolation."""
    for own in (source == k for k in range(source.max() + 1)):
        low, high = conditions[~own].min(axis=0), conditions[~own].max(axis=0)
        if ((conditions[own] >= low) & (conditions[own] <= high)).all(axis=1).mean() < _COVERED:
            return False
    return True


def _held(u: Floats) -> Floats:
    """A missing input keeps its last value."""
    last = np.maximum.accumulate(np.isfinite(u) * np.arange(len(u))[:, None], axis=0)
    return np.nan_to_num(np.take_along_axis(u, last, axis=0))


def _samples(model: Model, log: Log) -> Floats:
    """At the step when they were taken, and without those that are saturated."""
    y = np.full(log.y.shape, np.nan)
    for j, (column, late, name) in enumerate(zip(y.T, log.y.T, model.sensors, strict=True)):
        arrived = np.flatnonzero(~np.isnan(late))
        taken = taken_rows(model, j, log.timed(model), arrived)
        column[taken[taken >= 0]] = late[arrived[taken >= 0]]
        low, high = model.spec.sensors[name].range or (-np.inf, np.inf)
        column[(column <= low) | (column >= high)] = np.nan
    return y


def _with_memories(model: Model, memories: Mapping[Expr, Remembered], u: Floats) -> Floats:
    if not memories:
        return u
    program = Program("memories", FLOAT64)
    before = program.state("before", len(memories))

    def row(inputs: Array, values: Array) -> None:
        present = remembered(memories, before.read(), model.bind(u=inputs.read()))
        values.write([*present.values()])
        before.write(values.read())

    program.function("row", row, {"inputs": u.shape[1]}, {"values": len(memories)})
    compiled = Compiled(program)
    state = compiled.new_state()
    state["before"] = np.nan
    return np.hstack([u, compiled.run("row", state, len(u), u)[1][0]])

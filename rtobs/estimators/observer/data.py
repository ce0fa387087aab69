"""What an observer is trained on, and what it is judged on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.logs.accuracy import errors
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.model.simulation_settings import Outliers
from rtobs.simulation.randomness import draw_outliers
from rtobs.simulation.simulator import FIRST_TRAINING_RUN, Simulator
from rtobs.training.replay import Rows
from rtobs.training.restarts import draw_restarts

SIMULATED_ROWS = 200_000
MOST_RUNS = 400
HELD_OUT_SHARE = 0.2
FEWEST_ROWS, FEWEST_TRUTHS = 50, 20
_SEGMENTS, _RINGING, _JUMP_STDS = 8, 2, 3


@dataclass(frozen=True)
class Scored:
    """Rows to replay, whose truth is NaN wherever it does not count."""

    model: Model
    rows: Rows

    def mean_squares(self, x: Floats) -> Floats:
        """Of each state's error; NaN for one with no truth."""
        return np.where(self.counts > 0, self._errors(x)[1], np.nan)

    def loss(self, x: Floats) -> tuple[float, Floats]:
        """The mean logarithm of the RMSEs, which no unit affects, and its derivative by `x`."""
        error, squares = self._errors(x)
        scored = self.counts > 0
        error *= scored / (scored.sum() * np.maximum(self.counts, 1) * squares)
        return float(np.mean(np.log(squares[scored])) / 2), error

    @cached_property
    def counts(self) -> Floats:
        return np.asarray((~self._unscored).sum(axis=0))

    @cached_property
    def _unscored(self) -> NDArray[np.bool_]:
        return np.asarray(np.isnan(self.rows.truth))

    def _errors(self, x: Floats) -> tuple[Floats, Floats]:
        error = errors(self.model, x, self.rows.truth)
        np.copyto(error, 0.0, where=self._unscored)
        return error, np.einsum("ij,ij->j", error, error) / np.maximum(self.counts, 1) + 1e-300


def simulated_logs(model: Model, rows: int = SIMULATED_ROWS) -> list[Log]:
    simulator, logs = Simulator(model), list[Log]()
    length = min(max(simulator.rows, 4 * FEWEST_ROWS), rows // 5)
    while sum(map(len, logs)) < rows and len(logs) < MOST_RUNS:
        logs.append(simulator.run(FIRST_TRAINING_RUN + len(logs), length))
    return logs


def can_train_on(logs: Sequence[Log]) -> bool:
    return any(map(_is_usable, logs))


class Data:
    """The last fifth of each log's truth is held out. A start's `settling` rows are not scored."""

    def __init__(self, model: Model, logs: Sequence[Log], settling: int) -> None:
        self.model, self.settling, self.logs = model, settling, [*filter(_is_usable, logs)]
        if not self.logs:
            raise InputError(
                f"simulation: training needs runs of {FEWEST_ROWS} rows, but the plant escapes"
                " sooner. Add a [controller.law] that holds it."
            )
        known = [_rows_with_truth(log) for log in self.logs]
        self.cuts = [int(rows[int((1 - HELD_OUT_SHARE) * len(rows))]) for rows in known]
        self.starts = [max(0, int(rows[0]) - settling) for rows in known]
        self.rows = sum(self.cuts) - sum(self.starts)
        tails = [_scored_from(log, cut) for log, cut in zip(self.logs, self.cuts, strict=True)]
        self.held_out = Scored(model, Rows(model, tails))
        self.held_out_with_outliers = Scored(model, Rows(model, self._with_outliers(tails, 1)))

    def training(self, most_rows: int, reference: Floats, outliers: bool, shaken: bool) -> Scored:
        """Segments spread over the logs. Those inside a log start from `reference`, which has a
        row per held-out row. They are `shaken` off it by errors of `initial_std`, or else given
        longer to settle.
        """
        settling = self.settling * (1 if shaken else _RINGING)
        share = min(1.0, most_rows / self.rows)
        length = max(min(most_rows, self.rows) // _SEGMENTS, min(10 * settling, most_rows))
        pieces, places, owed = list[Log](), [], 0.5
        spans = zip(self.logs, self.starts, self.cuts, self.held_out.rows.firsts, strict=True)
        for log, first, cut, offset in spans:
            edges = np.linspace(first, cut, 1 + max(1, (cut - first) // length)).astype(int)
            for start, end in pairwise(edges):
                piece = log[start:end]
                known = _rows_with_truth(piece)
                owed += share * bool(len(known))
                if len(known) and (owed >= 1 or not pieces):
                    owed -= 1
                    pieces.append(_scored_from(piece, min(settling, known[len(known) // 4])))
                    places.append((start, reference[offset + start][None]))
        restarts = draw_restarts(self.model, [place for _, place in places], len(places))
        initials = [
            (drawn.initial if shaken else place[0]) if start else self.model.initial
            for (start, place), drawn in zip(places, restarts, strict=True)
        ]
        pieces = self._with_outliers(pieces, 0) if outliers else pieces
        return Scored(self.model, Rows(self.model, pieces, initials))

    def after_jumps(self, reference: Floats) -> Scored:
        """Segments that start just after a jump in the states that have process noise.

        To an observer, such a jump is a wrong start in those states alone.
        """
        model, length = self.model, _RINGING * self.settling
        drift = np.sqrt(length * np.diag(model.noise.process_covariance()))
        jumping = (model.noise.process_std > 0) | (not model.noise.process_std.any())
        sizes = _JUMP_STDS * jumping * np.maximum(model.noise.initial_std, drift)
        spans = zip(self.logs, self.cuts, self.held_out.rows.firsts, strict=True)
        places = []
        for log, cut, offset in spans:
            known = _rows_with_truth(log[:cut])
            # The reference must have settled from its own start.
            starts = known[known >= min(self.settling, known[len(known) // 4])]
            for start in starts[np.unique(starts // length, return_index=True)[1]]:
                places.append((log[start : min(start + length, cut)], reference[offset + start]))
        picks = [places[k] for k in np.linspace(0, len(places) - 1, _SEGMENTS).astype(int)]
        jumps = sizes * np.random.default_rng(0).standard_normal((len(picks), len(sizes)))
        initials = [x + jump for (_, x), jump in zip(picks, jumps, strict=True)]
        return Scored(model, Rows(model, [_scored_from(a, 0) for a, _ in picks], initials))

    def _with_outliers(self, logs: Sequence[Log], seed: int) -> list[Log]:
        rng, std = np.random.default_rng(seed), self.model.noise.sensor_std
        return [replace(a, y=a.y + std * draw_outliers(rng, Outliers(), *a.y.shape)) for a in logs]


def _is_usable(log: Log) -> bool:
    return len(log) >= FEWEST_ROWS and len(_rows_with_truth(log)) >= FEWEST_TRUTHS


def _rows_with_truth(log: Log) -> NDArray[np.intp]:
    return np.flatnonzero(np.isfinite(log.truth).any(axis=1))


def _scored_from(log: Log, row: int) -> Log:
    truth = np.where(np.isfinite(log.truth), log.truth, np.nan)
    truth[:row] = np.nan
    return replace(log, truth=truth)

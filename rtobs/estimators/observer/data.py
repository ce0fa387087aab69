"""What an observer is trained on, and what it is judged on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from rtobs.codegen.errors import InputError
from rtobs.codegen.precision import Floats
from rtobs.designs.accuracy import errors
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.simulation.randomness import draw_outliers
from rtobs.simulation.settings import Outliers
from rtobs.simulation.simulator import Simulator
from rtobs.training.replay import Rows

SIMULATED_ROWS = 200_000
FIRST_TRAINING_RUN = 1000
MOST_RUNS = 400
HELD_OUT_SHARE = 0.2
FEWEST_ROWS = 50
_SEGMENTS = 8


@dataclass(frozen=True)
class Scored:
    """Rows to replay, whose truth is NaN wherever it does not count."""

    model: Model
    rows: Rows

    def __post_init__(self) -> None:
        if np.isnan(self.rows.truth).all():
            raise InputError(
                "the logs have too few rows with ground truth to train on. Give a longer one."
            )

    def mean_squares(self, x: Floats) -> Floats:
        """Of each state's error; NaN for one with no truth."""
        return self._errors(x)[1]

    def loss(self, x: Floats) -> tuple[float, Floats]:
        """The mean logarithm of the RMSEs, which no unit affects, and its derivative by `x`."""
        error, squares = self._errors(x)
        scored = self.counts > 0
        error *= np.where(scored, 1 / (scored.sum() * self.counts * squares), 0)
        return float(np.mean(np.log(squares[scored])) / 2), error

    @cached_property
    def counts(self) -> Floats:
        return np.asarray((~self._unscored).sum(axis=0))

    @cached_property
    def _unscored(self) -> NDArray[np.bool_]:
        return np.isnan(self.rows.truth)

    def _errors(self, x: Floats) -> tuple[Floats, Floats]:
        error = errors(self.model, x, self.rows.truth)
        np.copyto(error, 0.0, where=self._unscored)
        return error, np.einsum("ij,ij->j", error, error) / self.counts + 1e-300


def simulated_logs(model: Model) -> list[Log]:
    simulator, logs = Simulator(model), list[Log]()
    length = min(max(simulator.rows, 4 * FEWEST_ROWS), SIMULATED_ROWS // 5)
    while sum(map(len, logs)) < SIMULATED_ROWS and len(logs) < MOST_RUNS:
        logs.append(simulator.run(FIRST_TRAINING_RUN + len(logs), length))
    return logs


class Data:
    """The end of each log is held out. A start's first `settling` rows are not scored."""

    def __init__(self, model: Model, logs: Sequence[Log], settling: int) -> None:
        self.model, self.settling = model, settling
        self.logs = [log for log in logs if len(log) >= FEWEST_ROWS]
        if not self.logs:
            raise InputError(
                f"training needs a log or a simulated run of {FEWEST_ROWS} rows or more."
            )
        self.cuts = [int((1 - HELD_OUT_SHARE) * len(log)) for log in self.logs]
        tails = [_scored_from(log, cut) for log, cut in zip(self.logs, self.cuts, strict=True)]
        self.held_out = Scored(model, Rows(model, tails))

    def training(self, most_rows: int, reference: Floats, outliers: bool = False) -> Scored:
        """Long logs are sampled in segments, which start from `reference`: a row per held-out row."""
        share, rng = min(1.0, most_rows / sum(self.cuts)), np.random.default_rng(0)
        length = max(most_rows // _SEGMENTS, min(4 * self.settling, most_rows))
        pieces, initials, owed = [], [], 0.5
        for log, cut, first in zip(self.logs, self.cuts, self.held_out.rows.firsts, strict=True):
            count = 1 if share == 1 else max(1, cut // length)
            for start, end in pairwise(np.linspace(0, cut, count + 1).astype(int)):
                owed += share
                if owed >= 1 or not pieces:
                    owed -= 1
                    piece = _scored_from(log[start:end], min(self.settling, (end - start) // 4))
                    if outliers:
                        wild = (
                            draw_outliers(rng, Outliers(), *piece.y.shape) * self.model.sensor_std
                        )
                        piece = replace(piece, y=piece.y + wild)
                    pieces.append(piece)
                    initials.append(reference[first + start] if start else self.model.initial)
        return Scored(self.model, Rows(self.model, pieces, initials))


def _scored_from(log: Log, row: int) -> Log:
    truth = np.where(np.isfinite(log.truth), log.truth, np.nan)
    truth[:row] = np.nan
    return replace(log, truth=truth)

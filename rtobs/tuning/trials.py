"""Runs over the logs, with the samples that a fit may see kept apart from those that judge it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from rtobs.codegen.precision import Floats
from rtobs.designs.accuracy import SETTLING_SHARE
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.training.replay import Rows
from rtobs.training.restarts import Restart

Mask = NDArray[np.bool_]

BLOCKS, HELD_EVERY = 12, 4
LIKELIHOOD_SETTLING_ROWS = 20
_ABSURD = 1e18


def held_out(column_values: Floats) -> Mask:
    """Every fourth of twelve blocks of each column's samples, so that all regimes are in both."""
    present = np.isfinite(column_values)
    blocks = (np.cumsum(present, axis=0) - 1) * BLOCKS // np.maximum(present.sum(axis=0), 1)
    return np.asarray(present & (blocks % HELD_EVERY == HELD_EVERY - 1))


def without_held_truth(log: Log) -> Log:
    return replace(log, truth=np.where(held_out(log.truth), np.nan, log.truth))


@dataclass(frozen=True)
class Trials:
    """Runs laid end to end, and which of their truth and sensor samples are scored."""

    rows: Rows
    scores_truth: Mask
    scores_sensor: Mask

    @classmethod
    def of(
        cls, model: Model, logs: Sequence[Log], runs: Sequence[Restart], held: bool | None
    ) -> "Trials":
        """Score the held-out samples, the others, or with None all."""

        def scored(values: Floats) -> Mask:
            usable = abs(values) < _ABSURD
            return usable if held is None else usable & (held_out(values) == held)

        masks = [(scored(log.truth), scored(log.y)) for log in logs]
        truth, sensor = [], []
        for run in runs:
            truth.append(masks[run.log][0][run.rows].copy())
            sensor.append(masks[run.log][1][run.rows].copy())
            settling = int(SETTLING_SHARE * len(truth[-1]))
            truth[-1][:settling] = False
            # The likelihood allows for the initial error, and a log's one transient is often early.
            sensor[-1][: min(settling, LIKELIHOOD_SETTLING_ROWS)] = False
        pieces = [logs[run.log][run.rows] for run in runs]
        rows = Rows(model, pieces, [run.initial for run in runs])
        return cls(rows, np.concatenate(truth), np.concatenate(sensor))

    @property
    def has_truth(self) -> bool:
        return bool(self.scores_truth.any())

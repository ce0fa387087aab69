"""Runs over the logs, with the samples that a fit may see kept apart from those that judge it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rtobs.base.floats import Floats
from rtobs.logs.accuracy import SETTLING_SHARE
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.training.replay import Rows
from rtobs.training.restarts import Restart

Mask = NDArray[np.bool_]

BLOCKS, HELD_EVERY = 12, 4
LIKELIHOOD_SETTLING_ROWS = 20
RECOVERY_SHARE = 0.5
"""Of a judged restart, unscored: a narrow-band observer recovers slowly, and may still be best."""


def held_out(column_values: Floats) -> Mask:
    """Every fourth of twelve blocks of each column's samples, so that all regimes are in both."""
    present = np.isfinite(column_values)
    blocks = (np.cumsum(present, axis=0) - 1) * BLOCKS // np.maximum(present.sum(axis=0), 1)
    return np.asarray(present & (blocks % HELD_EVERY == HELD_EVERY - 1))


def without_held_truth(log: Log) -> Log:
    return replace(log, truth=np.where(held_out(log.truth), np.nan, log.truth))


@dataclass(frozen=True)
class Trials:
    """Runs laid end to end, and which of their truth and sensor samples are scored.

    Sensors are scored only in the leading runs over whole logs, so that each sample counts once.
    """

    rows: Rows
    scores_truth: Mask
    scores_sensor: Mask

    @classmethod
    def of(
        cls, model: Model, logs: Sequence[Log], runs: Sequence[Restart], held: bool | None
    ) -> "Trials":
        """Score the held-out samples, the others, or with None all."""

        def scored(values: Floats) -> Mask:
            usable = np.isfinite(values)
            return usable if held is None else usable & (held_out(values) == held)

        masks = [(scored(log.truth), scored(log.y)) for log in logs]
        truth, sensor = [], []
        for number, run in enumerate(runs):
            share = RECOVERY_SHARE if held and number >= len(logs) else SETTLING_SHARE
            truth.append(masks[run.log][0][run.rows].copy())
            truth[-1][: int(share * len(truth[-1]))] = False
        for _, mask in masks:
            # The likelihood allows for the initial error, and a log's one transient is often early.
            mask[: min(int(SETTLING_SHARE * len(mask)), LIKELIHOOD_SETTLING_ROWS)] = False
            sensor.append(mask)
        pieces = [logs[run.log][run.rows] for run in runs]
        rows = Rows(model, pieces, [run.initial for run in runs])
        return cls(rows, np.concatenate(truth), np.concatenate(sensor))

    @property
    def has_truth(self) -> bool:
        return bool(self.truths)

    def by_run(self, values: Floats | Mask) -> Floats:
        return np.add.reduceat(values, self.rows.firsts, dtype=float)

    @cached_property
    def truths(self) -> dict[int, tuple[Floats, Floats, Floats]]:
        """By scored state: its truth, a weight of 1 or 0 for each row, and each run's count."""
        columns = enumerate(zip(self.rows.truth.T, self.scores_truth.T, strict=True))
        return {
            i: (np.where(kept, values, 0.0), kept.astype(float), self.by_run(kept))
            for i, (values, kept) in columns
            if kept.any()
        }

"""What an observer is trained on, and what it is validated on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.codegen.llvm_lockstep import LANES
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.model.simulation_settings import Outliers
from rtobs.simulation.randomness import draw_outliers
from rtobs.training.data import Dataset, Run, initial_errors, perturbed
from rtobs.training.loss import Batch

FEWEST_ROWS, FEWEST_TRUTHS = 50, 20
_SEGMENTS, _RINGING, _QUIET, _JUMP_STDS = 8, 2, 6, 3
_SHORTEST = 3.5  # Times the rows that a segment takes to settle.


def can_train_on(logs: Sequence[Log]) -> bool:
    return any(map(_is_usable, logs))


class ObserverData:
    """A start's `settling` rows are not scored."""

    def __init__(self, model: Model, logs: Sequence[Log], settling: int) -> None:
        self.model, self.settling = model, settling
        self.data = data = Dataset(model, [*filter(_is_usable, logs)])
        if not data.logs:
            raise InputError(
                f"simulation: training needs runs of {FEWEST_ROWS} rows, but the plant escapes"
                " sooner. Add a [controller.law] that holds it."
            )
        self._spans, whole = list[Run](), list[Run]()
        for run in data.whole():
            known = self._known(run)
            rows = slice(max(0, int(known[0]) - settling), int(known[-1]) + 1)
            self._spans.append(replace(run, rows=rows))
            # Resonators ring on long after the linear observer has settled.
            quiet = max(settling, min(_QUIET * settling, known[len(known) // 4]))
            whole.append(replace(run, settling=min(quiet, known[len(known) // 2])))
        self.rows: int = sum(span.rows.stop - span.rows.start for span in self._spans)
        self.held_out = data.batch(True, whole)
        self.held_out_with_outliers = self._with_outliers(self.held_out, 1)

    def training(
        self, most_rows: int, reference: Floats, outliers: bool, wrong_starts: bool
    ) -> Batch:
        """Segments spread over the logs. Those inside a log start from `reference`, which has a
        row per held-out row. They are off it by errors of `initial_std` if `wrong_starts`, or
        else given longer to settle.
        """
        settling = self.settling * (1 if wrong_starts else _RINGING)
        share = min(1.0, most_rows / self.rows)
        shortest = min(int(_SHORTEST * settling), most_rows)
        length = max(min(most_rows, self.rows) // (2 * LANES), shortest)
        pieces = [a for span in self._spans for a in span.cut(length) if len(self._known(a))]
        # Whole rounds of lanes take no longer than part of one.
        count = min(LANES * max(1, round(share * len(pieces) / LANES)), len(pieces))
        pieces, runs = self.data.choose(pieces, count), []
        errors = initial_errors(self.model, len(pieces), np.random.default_rng(0))
        for piece, error in zip(pieces, errors, strict=True):
            known, x = self._known(piece), self._start(piece, reference)
            x = perturbed(self.model, x, error) if wrong_starts else x
            initial = x if piece.rows.start else piece.initial
            runs.append(Run(piece.log, piece.rows, initial, min(settling, known[len(known) // 4])))
        batch = self.data.batch(False, runs)
        return self._with_outliers(batch, 0) if outliers else batch

    def after_jumps(self, reference: Floats) -> Batch:
        """Segments that start just after a jump in the states that have process noise.

        To an observer, such a jump is a wrong start in those states alone.
        """
        model, length = self.model, _RINGING * self.settling
        drift = np.sqrt(length * np.diag(model.noise.process_covariance()))
        jumping = (model.noise.process_std > 0) | (not model.noise.process_std.any())
        sizes = _JUMP_STDS * jumping * np.maximum(model.noise.initial_std, drift)
        pieces = []
        for run in self.data.whole():
            known = self._known(run)
            # The reference must have settled from its own start.
            starts = known[known >= min(self.settling, known[len(known) // 4])]
            for start in starts[np.unique(starts // length, return_index=True)[1]]:
                pieces.append(Run(run.log, slice(start, start + length), run.initial))
        jumps = sizes * np.random.default_rng(0).standard_normal((_SEGMENTS, len(sizes)))
        runs = [
            replace(piece, initial=model.state_space.retract(self._start(piece, reference), jump))
            for piece, jump in zip(self.data.choose(pieces, _SEGMENTS), jumps, strict=True)
        ]
        return self.data.batch(False, runs)

    def _known(self, run: Run) -> NDArray[np.intp]:
        return _rows_with_truth(self.data.training_logs[run.log][run.rows])

    def _start(self, run: Run, reference: Floats) -> Floats:
        return np.asarray(reference[self.held_out.firsts[run.log] + run.rows.start])

    def _with_outliers(self, batch: Batch, seed: int) -> Batch:
        outliers = draw_outliers(np.random.default_rng(seed), Outliers(), *batch.y.shape)
        y = self.model.sensor_space.retract(batch.y, self.model.noise.sensor_std * outliers)
        return replace(batch, y=y)


def _is_usable(log: Log) -> bool:
    return len(log) >= FEWEST_ROWS and len(_rows_with_truth(log)) >= FEWEST_TRUTHS


def _rows_with_truth(log: Log) -> NDArray[np.intp]:
    return np.flatnonzero(np.isfinite(log.truth).any(axis=1))

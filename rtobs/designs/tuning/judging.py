"""Score a finished design, as it ships, on trials."""

from dataclasses import dataclass

import numpy as np

from rtobs.base.floats import Floats
from rtobs.designs.design import Design
from rtobs.designs.runtime import Estimates, Runtime
from rtobs.designs.tuning.losses import truth_rmse
from rtobs.designs.tuning.trials import Mask, Trials
from rtobs.logs.accuracy import errors
from rtobs.logs.log import Log


@dataclass(frozen=True)
class Score:
    rmse: dict[str, float]
    """Of each state that has truth."""
    innovation: dict[str, float]
    """The mean size of each sensor's innovations."""
    error_over_std: dict[str, float]
    """The RMS of the error over the estimator's own standard deviation, where it has one."""

    @property
    def measures(self) -> dict[str, float]:
        return self.rmse or self.innovation

    @property
    def loss(self) -> float:
        """The mean logarithm of the errors, or failing those of the innovations."""
        sizes = np.nan_to_num([*self.measures.values()] or [1.0], nan=np.inf)
        return float(np.log(sizes + 1e-300).mean())


def run_trials(design: Design, trials: Trials) -> Estimates:
    runtime, rows, parts = Runtime(design), trials.rows, []
    laid_out = Log(np.zeros(len(rows.y)), rows.u, rows.y, rows.truth)
    for first, length in zip(rows.firsts, rows.lengths, strict=True):
        runtime.reset(rows.restart[first, 1:])
        parts.append(runtime.run(laid_out[first : first + length], details=True))
    fields = zip(*(vars(part).values() for part in parts), strict=True)
    return Estimates(*(None if f[0] is None else np.concatenate(f) for f in fields))  # type: ignore[arg-type]


def score(design: Design, trials: Trials) -> Score:
    model, run = design.model, run_trials(design, trials)
    assert run.innovation is not None
    x, ratios = run.x.astype(float), {}
    if run.std is not None:
        with np.errstate(all="ignore"):
            squares = (errors(model, x, trials.rows.truth) / run.std) ** 2
        ratios = {n: v**0.5 for n, v in _means(model.states, squares, trials.scores_truth).items()}
    sizes = _means(
        model.sensors, abs(run.innovation[: len(trials.scores_sensor)]), trials.scores_sensor
    )
    return Score(truth_rmse(model, x, trials), sizes, ratios)


def _means(names: list[str], values: Floats, scored: Mask) -> dict[str, float]:
    columns = zip(names, values.T, scored.T, strict=True)
    means = {name: float(v[kept].mean(dtype=float)) for name, v, kept in columns if kept.any()}
    return {name: mean for name, mean in means.items() if np.isfinite(mean)}

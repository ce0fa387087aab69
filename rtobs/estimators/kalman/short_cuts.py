"""What an EKF's design stores of the work that its trial found needless."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from rtobs.base.errors import InputError
from rtobs.base.records import Number, Record
from rtobs.codegen.expr import Exprs
from rtobs.estimators.kalman.equations import Motion
from rtobs.estimators.kalman.slopes import substep_jacobian
from rtobs.estimators.kalman.sparse_jacobian import Terms
from rtobs.model.model import Model
from rtobs.model.typical import trial_points

Form = Literal["factored", "plain", "floored"]
_UNFIT = "estimator.short_cuts: they do not fit the spec. Design again."
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Pruning(Record):
    """Which terms of the Jacobian to keep: those whose importance exceeds the threshold."""

    series: bool
    sheared: bool
    threshold: _Positive
    scales: list[_Positive]

    def matrices(self, model: Model) -> list[Exprs]:
        if len(self.scales) != len(model.errors) or model.dynamics.substeps > 1:
            raise InputError(_UNFIT)
        terms = Terms.of(model, self.series, self.sheared)
        importance = terms.importance(trial_points(model), np.array(self.scales))
        return terms.matrices(importance > self.threshold)


class Lagging(Record):
    """For a filter that runs behind. The matrices carry a correction on, by a step and by all."""

    samples_per_step: Annotated[int, Field(strict=True, ge=1)]
    over_step: list[list[Number]]
    over_lag: list[list[Number]]

    def check(self, model: Model) -> None:
        n, matrices = len(model.errors), (self.over_step, self.over_lag)
        if not any(model.sensor_delay) or any([*map(len, rows)] != [n] * n for rows in matrices):
            raise InputError(_UNFIT)


class ShortCuts(Record):
    covariance: Form = "factored"
    pruning: Pruning | None = None
    lagging: Lagging | None = None
    turns: Literal["exact", "rational"] = "exact"
    time_update: Literal["each step", "each round"] = "each step"

    @property
    def is_plain(self) -> bool:
        return self.covariance != "factored"

    @property
    def is_rational(self) -> bool:
        return self.turns == "rational"

    def motion(self, model: Model, swept: bool) -> Motion:
        if self.is_rational and (swept or model.dynamics.substeps > 1):
            raise InputError(_UNFIT)
        factors = self.pruning.matrices(model) if self.pruning else []
        if self.time_update == "each round" and not factors:
            factors = [substep_jacobian(model.dynamics.defined)]
        return Motion(model, swept, factors, self.is_rational)


NO_SHORT_CUTS = ShortCuts()

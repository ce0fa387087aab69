"""What an EKF's design stores of the work that its trial found needless."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from rtobs.base.errors import InputError
from rtobs.base.records import Record
from rtobs.codegen.expr import Exprs
from rtobs.estimators.kalman.equations import Motion
from rtobs.estimators.kalman.sparse_jacobian import Terms, trial_points
from rtobs.model.model import Model

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Pruning(Record):
    """Which terms of the Jacobian to keep: those whose importance exceeds the threshold."""

    series: bool
    sheared: bool
    threshold: _Positive
    scales: list[_Positive]

    def matrices(self, model: Model) -> list[Exprs]:
        if len(self.scales) != len(model.errors) or model.dynamics.substeps > 1:
            raise InputError("estimator.short_cuts: they do not fit the spec. Design again.")
        terms = Terms.of(model, self.series, self.sheared)
        importance = terms.importance(trial_points(model), np.array(self.scales))
        return terms.matrices(importance > self.threshold)


class ShortCuts(Record):
    covariance: Literal["factored", "plain"] = "factored"
    pruning: Pruning | None = None

    @property
    def is_plain(self) -> bool:
        return self.covariance == "plain"

    def motion(self, model: Model, swept: bool) -> Motion:
        return Motion(model, swept, self.pruning.matrices(model) if self.pruning else ())


NO_SHORT_CUTS = ShortCuts()

"""Errors against ground truth."""

import numpy as np

from rtobs.base.floats import Floats
from rtobs.model.model import Model

SETTLING_SHARE = 0.1


def errors(model: Model, x: Floats, truth: Floats) -> Floats:
    """Estimate less truth; NaN where there is no truth. A rotation's is the angle between them.

    The columns are `model.scored`.
    """
    return model.state_space.distances(model.state_space.difference(x, truth))


def rmse(model: Model, x: Floats, truth: Floats) -> dict[str, float]:
    """Of each state that has truth, leaving out the first tenth of the run while it settles."""
    start = int(SETTLING_SHARE * len(x))
    squares = errors(model, x[start:], truth[start:]) ** 2
    return {
        name: float(np.sqrt(np.nanmean(column)))
        for name, column in zip(model.scored, squares.T, strict=True)
        if not np.isnan(column).all()
    }

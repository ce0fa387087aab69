"""Which vectors the logs clearly show to have a noise of their own on some entry."""

import numpy as np

from rtobs.designs.tuning.filter_replay import FilterReplay
from rtobs.designs.tuning.information import spreads
from rtobs.designs.tuning.search import Objective, descend
from rtobs.designs.tuning.variables import Variables
from rtobs.model.entries import whole_name
from rtobs.model.spec import Spec
from rtobs.training.data import Dataset

LEAST_RATIO = 1.5
STANDARD_ERRORS = 4.0


def uneven_vectors(spec: Spec, data: Dataset) -> list[str]:
    """By the samples' likelihood, with every entry free. Truth alone rewards luck too easily."""
    vectors = [v.name for v in Variables(spec).entries if len(v.shares) > 1 and v.given]
    if not (vectors and spec.logged_sensors):
        return []
    variables, batch = Variables(spec, True, vectors), data.batch(held=False, by_run=True)
    replay = FilterReplay(variables)
    objective = Objective(replay, batch, pinned=variables.is_seed)
    position = descend(objective, np.zeros(len(variables)))
    spread = spreads(replay, position, batch)
    owners = np.array([whole_name(entry.name) for entry in variables.entries])

    def is_uneven(vector: str) -> bool:
        own = (owners == vector) & ~variables.is_threshold & ~variables.is_parameter
        gaps = abs(position[own, None] - position[own])
        doubt = STANDARD_ERRORS * np.hypot(spread[own, None], spread[own])
        return bool((gaps > np.maximum(doubt, np.log(LEAST_RATIO))).any())

    return [*filter(is_uneven, vectors)]

"""A user's own network, as an observer's."""

import numpy as np

from rtobs.base.errors import InputError
from rtobs.base.records import located
from rtobs.estimators.observer.forms import Layout
from rtobs.estimators.observer.settings import NeuralSettings
from rtobs.model.model import Model
from rtobs.networks.editing import rescaled, side_by_side
from rtobs.networks.importing import network_named
from rtobs.networks.network import Network


def own_network(model: Model, settings: NeuralSettings, layout: Layout) -> Network:
    """With the form's factors and the step folded into its weights."""
    given, n, m = settings.network, len(model.states), len(model.sensors)
    assert given is not None
    with located("estimator.network"):
        parts = given if isinstance(given, list) else [given]
        network = side_by_side([network_named(p, model.source, settings.activation) for p in parts])
        filters = max(network.input_size - m, 0) if settings.form == "filtered" else 0
        outputs = 1 if settings.form == "shared" else n + filters
        if (network.input_size, len(network.output)) != (m + filters, outputs):
            raise InputError(
                f"it maps {network.input_size} input(s) to {len(network.output)}, but this model"
                f" and form need {m + filters} mapped to {outputs}: the innovations of"
                f" {', '.join(model.sensors)}, to corrections of {', '.join(model.states)}."
            )
    after = np.diag(np.r_[layout.after, np.ones(filters)])
    if settings.form == "shared":
        if len(settings.multiples or []) != n:
            raise InputError(f"estimator.multiples: give {n} numbers, one for each state.")
        after = after @ np.reshape(settings.multiples or [], (n, 1))
    elif len(parts) > 1 and not filters:  # The paper lists its networks group by group.
        after = after[:, np.concatenate(layout.groups)]
    step = model.dt if settings.output == "rate" else 1.0
    return rescaled(network, layout.before, step * after).rounded(model.precision)

"""The paper's observers, as layouts of the one network. All are x' = f(x, u) + network(r).

linear       one network (Theorem 1)
chain        a network per state, times eps^(n-i), on r / eps^n (Theorem 3)
shared       the same with one network, times b[i] (Corollary 2)
mismatched   one for the plant's states and one, over eps, for the constant ones, on r / eps
             (Theorem 4)
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_continuous_are

from rtobs.base.errors import InputError, counted
from rtobs.base.floats import Floats
from rtobs.base.records import located
from rtobs.estimators.observer.linear_gain import require_observable
from rtobs.estimators.observer.settings import NeuralSettings
from rtobs.model.model import Model
from rtobs.model.structure import require_chain, require_linear
from rtobs.networks.editing import rescaled, side_by_side
from rtobs.networks.importing import network_named
from rtobs.networks.network import Network

_KEY = "estimator.form"


@dataclass(frozen=True)
class Layout:
    groups: list[list[int]]
    """The states that each network corrects."""
    before: float
    after: Floats
    """The paper's factors on the innovation, and on the correction of each state."""


def layout(model: Model, settings: NeuralSettings) -> Layout:
    """Refuses a model that is not of the form's class."""
    n, eps = model.state_space.error_size, settings.epsilon or 1.0
    states = [*range(n)]
    if settings.form in ("chain", "shared"):
        require_chain(model, _KEY)
        return Layout([[i] for i in states], eps ** (1 - n), eps ** (n - 2.0 - np.arange(n)))
    if settings.form != "filtered":
        require_linear(model, _KEY)
    if settings.form != "mismatched":
        return Layout([states], 1.0, np.ones(n))
    constant = is_constant(model)
    if constant.all() or not constant.any():
        raise InputError(f'{_KEY}: "mismatched" needs states that move, and some with rate = "0".')
    try:
        require_observable(model)
    except InputError as error:
        raise InputError(
            f"{_KEY}: the extended observability condition fails, so the uncertainty cannot be"
            f" told from the state. {error}"
        ) from None
    groups = [np.flatnonzero(part).tolist() for part in (~constant, constant)]
    return Layout(groups, 1 / eps, np.where(constant, 1 / eps, 1.0))


def is_constant(model: Model) -> np.typing.NDArray[np.bool_]:
    held = model.dynamics.held[0]
    return np.asarray(~np.hstack([held.of_state, held.of_terms]).any(axis=1))


def placed_gain(model: Model, shape: Layout, eps: float) -> Floats:
    """A gain per step that puts every pole left of -1 / eps, found in the paper's scaled errors."""
    scale = eps * shape.after
    rates = eps * model.dynamics.flow.of_state * scale / scale[:, None]
    sense = shape.before * model.sensing.of_state * scale
    n, m = len(rates), len(sense)
    try:
        spread = solve_continuous_are((rates + np.eye(n)).T, sense.T, np.eye(n), np.eye(m))
    except (np.linalg.LinAlgError, ValueError):
        raise InputError(
            "estimator.epsilon: the poles cannot be placed that far. Raise it."
        ) from None
    return np.asarray(model.dt * shape.before * shape.after[:, None] * spread @ sense.T)


def own_network(model: Model, settings: NeuralSettings, layout: Layout) -> Network:
    """With the form's factors and the step folded into its weights."""
    given, n, m = settings.network, model.state_space.error_size, len(model.sensors)
    assert given is not None
    with located("estimator.network"):
        parts = given if isinstance(given, list) else [given]
        network = side_by_side([network_named(p, model.source, settings.activation) for p in parts])
        filters = max(network.input_size - m, 0) if settings.form == "filtered" else 0
        outputs = 1 if settings.form == "shared" else n + filters
        if (network.input_size, len(network.output)) != (m + filters, outputs):
            raise InputError(
                f"it maps {counted(network.input_size, 'input')} to {len(network.output)}, but"
                f" this model and form need {m + filters} mapped to {outputs}: the innovations of"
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

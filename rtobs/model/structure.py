"""The shapes of model that the special observers and controllers are for."""

import numpy as np

from rtobs.base.errors import InputError
from rtobs.model.model import Model


def require_linear(model: Model, key: str) -> None:
    if not (model.dynamics.held[0].is_linear and model.sensing.is_linear):
        raise InputError(
            f"{key}: this needs a model that is linear in its states. Gather the rest in a state"
            ' with rate = "0", or remove the key.'
        )


def require_chain(model: Model, key: str) -> None:
    """x1' = x2, x2' = x3 and so on, give or take inputs, up to a constant; y = x1."""
    require_linear(model, key)
    n, rates = len(model.states), model.dynamics.flow.of_state
    is_chain = n > 1 and np.array_equal(rates, np.eye(n, k=1)) and not any(model.dynamics.discrete)
    if not (is_chain and np.array_equal(model.sensing.of_state, np.eye(1, n))):
        raise InputError(
            f"{key}: this needs a chain of integrators: each state's rate is the next state, plus"
            ' any inputs; the last has rate = "0"; and one sensor measures the first.'
        )

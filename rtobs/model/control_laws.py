"""Controllers that are formulas of the estimate: the user's own, and the rejecting law."""

import math

import numpy as np

from rtobs.base.errors import InputError
from rtobs.model.model import Model
from rtobs.model.structure import require_chain


def laws_of(model: Model) -> dict[str, str]:
    """Each driven input's formula. A network controller has none, since it comes from `design`."""
    settings = model.spec.controller
    if settings is None or settings.kind != "rejecting":
        return settings.law if settings else {}
    law = _rejecting(model, _input_gain(model))
    return {model.inputs[0]: law}


def _rejecting(model: Model, input_gain: float) -> str:
    """u = (rho sum of k[i] sat(rho^(n-i) x[i]) - sat(x[n+1])) / b."""
    settings, n = model.spec.controller, len(model.states) - 1
    assert settings
    gains, limits, rho = settings.gains or [], settings.limits or [], settings.rho or 1.0
    if (len(gains), len(limits)) != (n, n + 1):
        raise InputError(f"controller: this chain needs {n} gains and {n + 1} limits.")
    if not (np.roots([1, *(-k for k in reversed(gains))]).real < 0).all():
        raise InputError(
            "controller.gains: they do not stabilise the chain. They are negative: -25 and -10"
            " put both poles of a double integrator at -5."
        )
    if n * abs(math.log10(rho)) > 15:
        raise InputError("controller.rho: is too far from 1.")
    factors = [*(rho ** (n - 1 - i) for i in range(n)), 1.0]
    parts = zip([*(rho * k for k in gains), -1.0], factors, model.states, limits, strict=True)
    terms = (f"{k!r} * clip({f!r} * {x}, {-limit!r}, {limit!r})" for k, f, x, limit in parts)
    return f"({' + '.join(terms)}) / {input_gain!r}"


def _input_gain(model: Model) -> float:
    require_chain(model, "controller.kind")
    flow = model.dynamics.flow
    rows = np.flatnonzero(flow.of_terms.any(axis=1)).tolist()
    only_input = len(model.u) == len(flow.terms) == 1 and flow.terms[0] is model.u[0]
    if not only_input or rows != [len(model.states) - 2]:
        raise InputError(
            'controller.kind: "rejecting" needs one input, which adds to the same rate as the'
            " disturbance, and no other term."
        )
    return float(flow.of_terms[rows[0], 0])

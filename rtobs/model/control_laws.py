"""Controllers that are formulas of the estimate: the user's own, and the rejecting law."""

import math

import numpy as np

from rtobs.base.errors import InputError
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import Expr, as_expr, constant
from rtobs.model.coefficients import steady_nodes
from rtobs.model.linear import summands
from rtobs.model.model import Model
from rtobs.model.structure import require_chain
from rtobs.proofs.enclosure import value_range


def laws_of(model: Model) -> dict[str, str]:
    """Each driven input's formula. A network controller has none, since it comes from `design`."""
    settings = model.spec.controller
    if settings is None or settings.kind != "rejecting":
        return settings.law if settings else {}
    gain_ratio(model.adjustable)  # It refuses ranges that the law cannot follow.
    law = _rejecting(model, _input_gain(Model(model.spec) if model.is_adjustable else model))
    return {model.inputs[0]: law}


def gain_ratio(model: Model) -> Expr:
    """The factor on the rejecting law for the settable parameters' effect on the input's gain."""
    if not len(model.p):
        return constant(1)
    _input_gain(model)
    rates, row = model.dynamics.rates, len(model.states) - 2
    gain = jacobian(rates[row : row + 1], model.u)[0, 0]
    span, nominal = value_range(gain, model.dynamics.box), Model(model.spec)
    if not (span.is_finite and span.low * span.high > 0):
        raise InputError(
            "controller.kind: the law divides by the input's gain, which the settable parameters"
            " can make 0. Narrow their ranges."
        )
    return as_expr(_input_gain(nominal) / gain)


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


def _is_multiple(term: Expr, model: Model) -> bool:
    """Of the input, by nothing but parameters."""
    return [*summands(term, steady=steady_nodes([term], model.p))] == [model.u[0]]


def _input_gain(model: Model) -> float:
    require_chain(model, "controller.kind")
    flow = model.dynamics.flow
    rows = np.flatnonzero(flow.of_terms.any(axis=1)).tolist()
    only_input = len(model.u) == len(flow.terms) == 1 and _is_multiple(flow.terms[0], model)
    if not only_input or rows != [len(model.states) - 2]:
        raise InputError(
            'controller.kind: "rejecting" needs one input, which adds to the same rate as the'
            " disturbance, and no other term."
        )
    return float(flow.of_terms[rows[0], 0])

"""The spec's budget on the certified bounds."""

import numpy as np

from rtobs.base.errors import CheckFailed, InputError, suggest
from rtobs.base.floats import Floats
from rtobs.certificates.claim import Claim, at_most
from rtobs.model.entries import whole_name
from rtobs.model.model import Model


def budgeted_bounds(model: Model) -> Floats:
    """For each state; infinite where there is none. A vector's name stands for each entry."""
    limits = model.spec.budget.error_bounds
    for name in limits:
        if name not in {*model.states, *map(whole_name, model.states)}:
            hint = suggest(name, model.states)
            raise InputError(f"budget.error_bounds.{name}: is no state. {hint}")
    return np.array([limits.get(s, limits.get(whole_name(s), np.inf)) for s in model.states])


def require_within_budget(model: Model, claim: Claim | None) -> None:
    for name, limit in zip(model.states, budgeted_bounds(model), strict=True):
        if limit == np.inf:
            continue
        if claim is None or name not in claim.error_bounds:
            raise InputError(
                "budget.error_bounds: this estimator has no certified bounds. Use the kind"
                ' "luenberger" or "neural", or "ekf" or "mhe" with certify = true.'
            )
        if not claim.error_bounds[name] <= limit:
            least = at_most(claim.error_bounds[name], model.spec.states[name].unit)
            raise CheckFailed(
                f"budget.error_bounds.{name}: the certified bound is {least}, over the budget of"
                f" {limit:g}. Lower a noise_bound, sample more often, or raise the budget."
            )

"""Whether the sub-steps suffice away from the typical points: on logs, and at run time."""

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import BOOL, Expr, as_exprs, constant
from rtobs.codegen.graph import substitute, symbols_in
from rtobs.model.dynamics import sampled
from rtobs.model.model import Model
from rtobs.proofs.intervals import enclose

# Eigenvalue times sub-step: a little past what the sub-steps are chosen for, and short of 2.78,
# where a decay turns into growth.
_FLAGGED_TURN, _FLAGGED_DECAY = 0.6, 2.0
# Lower orders need shorter steps.
_CAUTION = {"exponential1": 10.0, "exponential2": 2.0, "exponential2c": 2.0}
_MARGIN = 1.5
_LOGGED_POINTS = 256
_WILD_SHARE = 0.001


def too_stiff(model: Model) -> Expr:
    """A condition of the states and inputs: a step from here needs more sub-steps.

    It is the constant false where the ranges rule that out. In place of eigenvalues it tests the
    diagonals of the Jacobian and of its square, which no change of units alters.
    """
    dynamics, verdict = model.dynamics, constant(False, BOOL)
    if dynamics.is_exact:
        return verdict
    slopes = substitute(
        jacobian(dynamics.defined.sampled_rates, model.x), model.bind(p=model.parameter_values)
    )
    h = model.dt / dynamics.substeps * _CAUTION.get(dynamics.method, 1.0)
    tests = dict[Expr, float]()
    for i, own in enumerate(np.diag(slopes)):
        loops = ops.dot(np.delete(slopes[i], i), np.delete(slopes[:, i], i))
        tests |= {own: _FLAGGED_TURN / h, -own: _FLAGGED_DECAY / h}
        tests |= {-loops: (_FLAGGED_TURN / h) ** 2, loops: (_FLAGGED_DECAY / h) ** 2}
    typical = sampled(as_exprs([*tests]), dynamics.samples).T
    suffices = dynamics.substeps >= dynamics.needed_substeps(dynamics.samples)
    rows = zip(tests.items(), typical, enclose(tests, dynamics.box), strict=True)
    for (size, limit), values, span in rows:
        ranged = all(dynamics.box[node].is_finite for node in symbols_in([size]))
        # The eigenvalues have the last word on the typical points.
        cleared = _MARGIN * values[np.isfinite(values)].max(initial=0) if suffices else 0.0
        if not (span.high <= max(limit, cleared) or (ranged and suffices)):
            verdict = verdict | (size > float(max(limit, cleared)))
    return verdict


def logged_substeps(model: Model, u: Floats, y: Floats, truth: Floats) -> int:
    """The sub-steps that these rows need. A state that they do not show is taken as typical."""
    known = dict(zip(model.u, u.T, strict=True))
    for node, column in [
        *zip(model.measures, y.T, strict=False),
        *zip(model.x, truth.T, strict=True),
    ]:
        if node in model.dynamics.samples and (seen := column[np.isfinite(column)]).size:
            known[node] = np.clip(column, *np.quantile(seen, [_WILD_SHARE, 1 - _WILD_SHARE]))
    known = {node: column for node, column in known.items() if np.isfinite(column).any()}
    extremes = [pick(column) for column in known.values() for pick in (np.nanargmin, np.nanargmax)]
    rows = np.r_[np.linspace(0, len(u) - 1, _LOGGED_POINTS), extremes].astype(int)
    points = {node: np.resize(v, len(rows)) for node, v in model.dynamics.samples.items()}
    for node, column in known.items():
        points[node] = np.where(np.isfinite(column[rows]), column[rows], points[node])
    return model.dynamics.substeps_at(points)


def substep_note(model: Model) -> str:
    """How many there are, and which signals could make them too few."""
    count, box = model.dynamics.substeps, model.dynamics.box
    note = f"Each step takes {count} Runge-Kutta sub-step{'s' * (count > 1)}."
    if (method := model.dynamics.method) != "rk4":
        note = (
            f"The linear part is stepped exactly, and the rest by {method} in {count}"
            f" sub-step{'s' * (count > 1)}."
        )
    telling = symbols_in([too_stiff(model)])
    if free := [str(n) for n in (*model.u, *model.x) if n in telling and not box[n].is_finite]:
        note += (
            f" Extreme values of {', '.join(free)} would need more, and such a step is flagged."
            " To allow for them, give a range, set substeps, or design with --log."
        )
    return note

"""Whether the sub-steps suffice away from the typical points, and how many a step needs."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import groupby

import numpy as np
from scipy.sparse.csgraph import breadth_first_order

from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import BOOL, INT, Expr, Exprs, Value, as_exprs, constant
from rtobs.codegen.graph import substitute, symbols_in
from rtobs.codegen.matrices import nonzero
from rtobs.codegen.program import Program
from rtobs.model.dynamics import LARGEST_DECAY, LARGEST_TURN, Dynamics, sampled
from rtobs.model.model import Model
from rtobs.model.pace import PACE, paced
from rtobs.model.spec import MOST_SUBSTEPS
from rtobs.model.typical import WILD_SHARE, multipliers, unsized_among
from rtobs.proofs.intervals import enclose

# Eigenvalue times sub-step: a little past what the sub-steps are chosen for, and short of 2.78,
# where a decay turns into growth.
_FLAGGED_TURN, _FLAGGED_DECAY = 0.6, 2.0
# Lower orders need shorter steps.
_CAUTION = {"exponential1": 10.0, "exponential2": 2.0, "exponential2c": 2.0}
_MARGIN = 1.5
_LOGGED_POINTS = 256
_MOST_VARYING = 64
_RADIX = 4


@dataclass(frozen=True)
class Mode:
    """A loop in the Jacobian through `order` states. No change of units alters its gain.

    It stands in for an eigenvalue of (weight * size) ** (1 / order), where that is positive.
    """

    size: Expr
    order: int
    decays: bool = False
    weight: float = 1.0

    def limit(self, h: float, turn: float, decay: float) -> float:
        return float(((decay if self.decays else turn) / h) ** self.order / self.weight)


def _modes(slopes: Exprs) -> list[Mode]:
    """Of each state alone, with its neighbours, and round each longer ring that can vary."""
    modes, links = [], nonzero(slopes) & ~np.eye(len(slopes), dtype=bool)
    for i, own in enumerate(np.diag(slopes)):
        loops = ops.dot(np.delete(slopes[i], i), np.delete(slopes[:, i], i))
        modes += [Mode(own, 1), Mode(-own, 1, True), Mode(-loops, 2), Mode(loops, 2, True)]
    for i, j in np.argwhere(links & ~links.T).tolist():
        before = breadth_first_order(links, j)[1] if not slopes[i, j].is_constant else None
        if before is None or before[i] < 0:
            continue
        ring, k = [(i, j)], i
        while k != j:
            ring.append((int(before[k]), k))
            k = int(before[k])
        gains = [slopes[link] for link in sorted(ring)]
        size = math.prod((gain for gain in gains if not gain.is_constant), start=constant(1))
        weight = math.prod(abs(gain.data) for gain in gains if gain.is_constant)
        modes.append(Mode(abs(size), len(ring), weight=weight))
    return [*dict.fromkeys(modes)]


def _slopes(dynamics: Dynamics) -> Exprs:
    return jacobian(dynamics.defined.sampled_rates, dynamics.x)


def _possible(dynamics: Dynamics, h: float) -> list[Mode]:
    """The modes that may be too fast for a sub-step of this length."""
    modes = _modes(_slopes(dynamics))
    spans = enclose([mode.size for mode in modes], dynamics.box)
    pairs = zip(modes, spans, strict=True)
    return [m for m, span in pairs if not span.high <= m.limit(h, LARGEST_TURN, LARGEST_DECAY)]


def too_stiff(model: Model) -> Expr:
    """A condition of the states and inputs: a step from here needs more sub-steps.

    It is the constant false where the ranges rule that out.
    """
    dynamics, verdict = model.dynamics, constant(False, BOOL)
    if dynamics.is_exact:
        return verdict
    modes = _modes(substitute(_slopes(dynamics), model.bind(p=model.parameter_values)))
    h = model.dt / dynamics.substeps * _CAUTION.get(dynamics.method, 1.0)
    sizes = as_exprs([mode.size for mode in modes])
    typical = sampled(sizes, dynamics.samples).T
    suffices = dynamics.substeps >= dynamics.needed_substeps(dynamics.samples)
    for mode, values, span in zip(modes, typical, enclose(sizes, dynamics.box), strict=True):
        ranged = all(dynamics.box[node].is_finite for node in symbols_in([mode.size]))
        # The eigenvalues have the last word on the typical points.
        cleared = _MARGIN * values[np.isfinite(values)].max(initial=0) if suffices else 0.0
        limit = float(max(mode.limit(h, _FLAGGED_TURN, _FLAGGED_DECAY), cleared))
        if not (span.high <= limit or (ranged and suffices)):
            verdict = verdict | (mode.size > limit)
    return verdict


def pacing_signals(dynamics: Dynamics) -> set[Expr]:
    """The held signals of no known bound that set how fast the states move, as a speed or a flow.

    Each scales a state's own decay, or multiplies a state in a loop.
    """
    if dynamics.is_exact or dynamics.method != "rk4":
        return set()
    states, slopes = set(dynamics.x), _slopes(dynamics)
    named = symbols_in(slopes.flat) - states - {*dynamics.parameters}
    if not (free := {node for node in named if not dynamics.box[node].is_finite}):
        return set()
    direct = symbols_in(np.diag(slopes)) | multipliers(slopes, states)
    return free & direct & symbols_in(mode.size for mode in _possible(dynamics, dynamics.dt))


def pacing_inputs(model: Model) -> list[str]:
    """Those behind `pacing_signals` of which the spec gives no size."""
    return unsized_among(model, pacing_signals(model.adjustable.dynamics))


def with_varying_substeps(model: Model) -> Model:
    """Where an input of unknown size sets the pace, unless the spec wants a fixed step."""
    spec = model.spec
    if spec.substeps or spec.varying_dt or spec.budget.latency_us or model.precision.is_fixed:
        return model
    if not pacing_inputs(model):
        return model
    most = min(MOST_SUBSTEPS, max(_MOST_VARYING, 4 * model.adjustable.dynamics.substeps))
    return model.changed(integrator="rk4", substeps=most, varying_substeps=True)


def substep_count(dynamics: Dynamics, most: int) -> Expr:
    """How many sub-steps a step from here needs, as a whole number up to `most`."""
    with np.errstate(all="ignore"):
        still = {node: 0 * dynamics.samples[node] for node in pacing_signals(dynamics)}
        least = max(1, math.ceil(dynamics.needed_substeps({**dynamics.samples, **still})))
    needed = constant(least - 1)
    modes = sorted(_possible(dynamics, dynamics.dt / least), key=lambda mode: mode.order)
    for order, group in groupby(modes, lambda mode: mode.order):
        shares = (m.size * (1 / m.limit(dynamics.dt, LARGEST_TURN, LARGEST_DECAY)) for m in group)
        largest = reduce(ops.maximum, shares, constant(0))
        needed = ops.maximum(needed, ops.power(largest, 1 / order))
    return ops.select(needed < most - 1, ops.floor(needed) + 1, float(most))


@contextmanager
def repeated(program: Program, count: Expr, most: int) -> Iterator[None]:
    """A loop of `count` turns. It is nested, so that few of the turns not taken cost anything."""
    turns, done = program.as_index(count), constant(0, INT)
    with ExitStack() as loops:
        for level in reversed(range(math.ceil(math.log(most, _RADIX) - 1e-9))):
            done = done + loops.enter_context(program.loop(_RADIX)) * _RADIX**level
            loops.enter_context(program.when(done < turns))
        yield


def varying_change(
    program: Program, dynamics: Dynamics, values: Mapping[Expr, Value], most: int
) -> Exprs:
    """As `Dynamics.change`, in as many sub-steps as this step needs."""
    count = substitute(as_exprs([substep_count(dynamics, most)]), values)[0]
    start, substep = substitute(dynamics.x, values), paced(dynamics, 1).substep
    moved, share = program.local("moved", len(start), initial=0.0), 1 / count
    with repeated(program, count, most):
        here = dict(zip(dynamics.x, start + moved.read(), strict=True))
        moved.write(moved.read() + substitute(substep, {**values, **here, PACE: share}))
    return as_exprs(moved.read() + substitute(dynamics.jumps, values))


def logged_substeps(model: Model, u: Floats, y: Floats, truth: Floats) -> int:
    """The sub-steps that these rows need. A state that they do not show is taken as typical."""
    known = dict(zip(model.u, u.T, strict=True))
    for node, column in [
        *zip(model.measures, y.T, strict=False),
        *zip(model.x, truth.T, strict=True),
    ]:
        if node in model.dynamics.samples and (seen := column[np.isfinite(column)]).size:
            known[node] = np.clip(column, *np.quantile(seen, [WILD_SHARE, 1 - WILD_SHARE]))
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
    if model.spec.varying_substeps:
        return (
            f"Each step takes as many Runge-Kutta sub-steps as it needs, up to {count}, and one"
            f" that needs more is flagged. For a quicker step of fixed length, give"
            f" {', '.join(pacing_inputs(model)) or 'the inputs'} a range."
        )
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

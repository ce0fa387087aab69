"""Choose how a design steps its model: the cheapest way that is accurate enough."""

from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any, get_args

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import Expr, as_exprs
from rtobs.codegen.graph import evaluate, ordered, symbols_in
from rtobs.model.coefficients import steady_nodes
from rtobs.model.dynamics import FINE_SUBSTEPS, Dynamics, sampled
from rtobs.model.exponential import Exponential
from rtobs.model.model import Model
from rtobs.model.typical import trial_points
from rtobs.proofs.intervals import enclose

NOISE_SHARE = 0.05  # Of a step's noise, so the error adds 0.25% to its variance.
SMALL_ERROR, LARGE_ERROR = 1e-3, 1e-2  # Of what the nonlinear terms do in a step.
SLOWEST_POLE = 0.02  # Times dt. A slower linear part is no burden to RK4.
# Of RK4's operations: the most where RK4 is accurate enough, and where it is not.
WORTHWHILE, COSTLIEST = 0.8, 2.0
_SUBSTEPS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32
_KERNEL_OPERATIONS = {"div": 8, "sqrt": 8} | dict.fromkeys(
    ("sin", "cos", "tan", "atan2", "exp", "log", "tanh", "pow", "interp", "interp2"), 20
)
_MOST_SETTINGS = 16


def with_integrator(model: Model, is_noisy: bool) -> Model:
    """With the choice written into its spec. Unless `is_noisy`, no noise hides an error."""
    spec, dynamics = model.spec, model.adjustable.dynamics
    if spec.substeps or spec.integrator == "rk4" or dynamics.is_exact or not dynamics.can_split:
        return model
    if not spec.integrator and dynamics.split.pace * model.dt < SLOWEST_POLE:
        return model
    with np.errstate(all="ignore"):
        found = next(_accurate(model, is_noisy), None)
    if found is None:
        return model
    return model.changed(integrator=found.method, substeps=found.substeps)


def _accurate(model: Model, is_noisy: bool) -> Iterator[Dynamics]:
    """Cheapest first."""
    given, asked = model.adjustable.dynamics.defined, model.spec.integrator
    methods = ["exponential4"] if _may_speed_up(given) else get_args(Exponential)
    methods = [asked] if asked else methods
    costs = {method: _operations(given.stepped_by(method, 1)) for method in methods}
    ceiling = np.inf if asked else COSTLIEST * _operations(given) * given.substeps
    ways = sorted((costs[m] * n, m, n) for m, n in product(methods, _SUBSTEPS))
    if ways[0][0] > ceiling:
        return
    is_accurate = _judge(model, given.samples, is_noisy)
    # A signal with no range may go far beyond its typical values, and a low order fails first.
    is_accurate_far_out = _judge(model, trial_points(model.adjustable), is_noisy)
    if not _is_tried(given) or is_accurate(given):
        ceiling *= WORTHWHILE / COSTLIEST
    for cost, method, substeps in ways:
        tried = given.stepped_by(method, substeps)
        is_trusted = asked or method == "exponential4"
        if cost <= ceiling and is_accurate(tried) and (is_trusted or is_accurate_far_out(tried)):
            yield tried


def _may_speed_up(given: Dynamics) -> bool:
    """Whether a signal with no range, such as a speed, steepens the nonlinear terms without end."""
    slopes = [*jacobian(given.split.rest(given.dt), given.x).flat]
    return any(
        not (span.is_finite or all(given.box[node].is_finite for node in symbols_in([slope])))
        for slope, span in zip(slopes, enclose(slopes, given.box), strict=True)
    )


def _is_tried(given: Dynamics) -> bool:
    return given.method == "rk4" and given.substeps <= _SUBSTEPS[-1]


def _judge(
    model: Model, samples: Mapping[Expr, Floats], is_noisy: bool
) -> Callable[[Dynamics], bool]:
    """The errors are root mean squares, for each state and set of parameters."""
    given, (points, count) = model.adjustable.dynamics.defined, _points(model, samples)
    fine = given.stepped_by("exponential4", FINE_SUBSTEPS)
    truth = _change(fine, points)
    usable = np.isfinite(truth).all(axis=1, keepdims=True)

    def size(values: Floats) -> Floats:
        squares = np.where(usable, values**2, 0.0).reshape(count, -1, len(given.x))
        return np.asarray(np.sqrt(squares.mean(axis=1)))

    effect = size(model.dt * sampled(given.split.rest(model.dt), points))
    allowed = small = SMALL_ERROR * effect
    usual = size(_change(given, points) - truth) if _is_tried(given) else small
    if is_noisy:
        spread = fine.spread(as_exprs(model.noise.process_std**2))
        noise = size(np.sqrt(sampled(np.diag(spread), points)))
        allowed = np.minimum(NOISE_SHARE * noise, LARGE_ERROR * effect)
    allowed = np.fmax(allowed, np.minimum(usual, small)) + 1e-9 * size(truth)
    return lambda tried: bool(
        usable.any() and (size(_change(tried, points) - truth) <= allowed).all()
    )


def _points(model: Model, samples: Mapping[Expr, Floats]) -> tuple[dict[Expr, Floats], int]:
    """The samples, once for the spec's parameters and once for each of some corners."""
    sets = np.array([model.settable.nominal, *model.settable.corners(_MOST_SETTINGS)])
    rows, p = len(samples[model.x[0]]), model.adjustable.p
    points = {node: np.tile(values, len(sets)) for node, values in samples.items()}
    return points | dict(zip(p, np.repeat(sets, rows, axis=0).T, strict=True)), len(sets)


def _change(dynamics: Dynamics, points: Mapping[Expr, Floats]) -> Floats:
    steady = [*steady_nodes(dynamics.glide, dynamics.parameters)]
    known: dict[Expr, Any] = {**points, **dict(zip(steady, evaluate(steady, points), strict=True))}
    start = np.column_stack([points[state] for state in dynamics.x])
    moved = np.zeros_like(start)
    for _ in range(dynamics.substeps):
        known |= dict(zip(dynamics.x, (start + moved).T, strict=True))
        moved += sampled(dynamics.glide, known)
    return moved


def _operations(dynamics: Dynamics) -> int:
    nodes = ordered(dynamics.glide, steady_nodes(dynamics.glide, dynamics.parameters))
    return sum(_KERNEL_OPERATIONS.get(node.op, 1) for node in nodes if node.args)

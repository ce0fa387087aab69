"""The points at which a design judges its model: over the ranges, or else where signals matter."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import Expr, Exprs, as_exprs, symbol
from rtobs.codegen.graph import symbols_in
from rtobs.model.dynamics import Dynamics, sampled
from rtobs.model.linear import summands
from rtobs.model.spec import Input, Spec, State, rotations_in

if TYPE_CHECKING:
    from rtobs.model.model import Model

SAMPLE_POINTS = 64
STRETCH = 10.0
HELD_STEPS = 200  # For which an invented input keeps its value.
# What an input of size 1 may do to the state that feels it most, in spreads of that state. The
# upper limit is the wider, since a state with no range may travel far beyond its initial_std.
_PLAUSIBLE, _LARGE = (1 / 30, 3000.0), 100.0
WILD_SHARE = 0.001  # Of a log's rows, at either end.
_DECADES = np.arange(1, 16)


def typical_values(signals: Mapping[str, State | Input]) -> dict[Expr, Floats]:
    """Seeded points over each range, or else about the initial value, which comes first."""
    rng, samples = np.random.default_rng(0), {}
    for name, signal in signals.items():
        low, high = span(signal)
        first = signal.nominal if isinstance(signal, State) else (low + high) / 2
        samples[symbol(name)] = np.r_[first, rng.uniform(low, high, SAMPLE_POINTS - 1)]
    states = {name: signal for name, signal in signals.items() if isinstance(signal, State)}
    for i in rotations_in(states):
        nodes, drawn = [*map(symbol, states)][i : i + 4], rng.normal(size=(4, SAMPLE_POINTS))
        drawn[:, 0] = [samples[node][0] or 1e-30 for node in nodes]
        samples |= dict(zip(nodes, drawn / np.linalg.norm(drawn, axis=0), strict=True))
    return samples


def trial_points(model: "Model") -> dict[Expr, Floats]:
    """The model's typical points, of which every other one is stretched where no range forbids."""
    points, dynamics = dict(model.dynamics.samples), model.dynamics
    turning = {node for stored, _ in dynamics.space.rotations for node in model.x[stored]}
    for node in (*model.x, *model.u):
        values, limits = points[node], dynamics.box[node]
        if node not in turning and np.isinf(limits.high):
            points[node] = values[0] + np.resize([1, STRETCH], len(values)) * (values - values[0])
    return points


def span(signal: State | Input) -> tuple[float, float]:
    if isinstance(signal, Input):
        return signal.typical or signal.range or (-1.0, 1.0)
    spread = 2 * signal.nominal_std
    return signal.range or (signal.nominal - spread, signal.nominal + spread)


def sized_inputs(spec: Spec, dynamics: Dynamics) -> dict[str, Input]:
    """With a `typical` span for each of unknown size that the equations show to be far from 1.

    It is the power of ten at which the input moves some state across that state's own span.
    """
    named, inputs = symbols_in(dynamics.equations), dict(spec.inputs)
    unknown = [n for n, line in inputs.items() if symbol(n) in named and is_unsized(line)]
    if not unknown:
        return inputs
    changes = as_exprs(np.where(dynamics.discrete, dynamics.jumps, spec.dt * dynamics.equations))
    points = {**dynamics.samples, **{p: dynamics.samples[p][:1] for p in dynamics.parameters}}
    spreads = np.array([np.ptp(span(state)) / 2 or np.inf for state in spec.states.values()])
    with np.errstate(all="ignore"):
        quiet = points | {symbol(name): 0 * points[symbol(name)] for name in unknown}
        own = [jacobian(changes[i : i + 1], dynamics.x[i : i + 1]) for i in range(len(changes))]
        decays = np.nan_to_num(np.median(abs(sampled(np.ravel(own), quiet)), axis=0), posinf=0)
        weights = 1 / np.maximum(decays, 1 / HELD_STEPS) / spreads
        sources = [symbols_in([change]) for change in changes]
        for name in unknown:
            rows = [symbol(name) in each for each in sources]
            size = _size(symbol(name), changes[rows], weights[rows], points) if any(rows) else 1
            if size != 1:
                inputs[name] = inputs[name].changed(typical=(-size, size))
                points[symbol(name)] = size * points[symbol(name)]
    return inputs


def logged_span(column: Floats) -> tuple[float, float] | None:
    """Without its wildest values, and a little wider. None if it shows no size."""
    if not (seen := column[np.isfinite(column)]).any():
        return None
    low, high = np.quantile(seen, [WILD_SHARE, 1 - WILD_SHARE])
    ends = [float(f"{end:.3g}") for end in (low - abs(low) / 50, high + abs(high) / 50)]
    return (ends[0], ends[1]) if ends[0] < ends[1] else None


def is_unsized(line: Input) -> bool:
    return not (line.range or line.typical)


def unsized_among(model: "Model", signals: Iterable[Expr]) -> list[str]:
    """The inputs behind these signals of which the spec gives no size."""
    named = model.scope.memories.sources(signals)
    lines = zip(model.u, model.spec.inputs.items(), strict=True)
    return [name for node, (name, line) in lines if node in named and is_unsized(line)]


def multipliers(slopes: Exprs, states: set[Expr]) -> set[Expr]:
    """The signals that multiply a state itself, in the equations that have these slopes."""
    terms = (term for entry in slopes.flat for term in summands(entry))
    return symbols_in(term for term in terms if states.isdisjoint(symbols_in([term])))


def regressors(model: "Model") -> list[str]:
    """The inputs of unknown size that scale a state in a sensor, and so its sample's precision."""
    return unsized_among(model, multipliers(jacobian(model.measures, model.x), set(model.x)))


def _size(node: Expr, changes: Exprs, weights: Floats, points: Mapping[Expr, Floats]) -> float:
    def effect(size: float) -> float:
        whole, half = (
            sampled(changes, {**points, node: s * points[node]}) for s in (size, size / 2)
        )
        moved = np.median(np.nan_to_num(abs(whole - half), nan=0), axis=0)
        return float(2 * np.max(moved * weights))

    if (at_one := effect(1.0)) > _PLAUSIBLE[1]:
        return next((float(s) for s in 10.0**-_DECADES if effect(s) <= _LARGE), 1.0)
    if 0 < at_one < _PLAUSIBLE[0]:
        return next((float(s) for s in 10.0**_DECADES if 1 <= effect(s) <= _PLAUSIBLE[1]), 1.0)
    return 1.0

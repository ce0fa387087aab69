"""How often runs with known truth break the assumptions of a certificate."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from rtobs.base.floats import Floats
from rtobs.certificates.claim import Claim
from rtobs.codegen.expr import Exprs
from rtobs.codegen.graph import symbols_in
from rtobs.logs.log import Log
from rtobs.model.dynamics import sampled
from rtobs.model.model import Model

_DIGITS = 1e-13  # Of a value, lost in the subtractions here.
_MOST_CAUSES = 4


def assumption_notes(model: Model, claim: Claim | None, runs: Sequence[Log], of: str) -> list[str]:
    """Nothing if they hold throughout. A row counts for whatever its truth allows to be judged."""
    known = symbols_in([*model.dynamics.equations, *model.measures]) <= {*model.x, *model.u}
    if not (claim and claim.disturbance_bounds and known and runs):
        return []
    with np.errstate(all="ignore"):
        found = [dict(_breaks(model, claim, run)) for run in runs]
    breaks = {cause: np.concatenate([each[cause] for each in found]) for cause in found[0]}
    broken = np.any([*breaks.values()], axis=0)
    if not broken.any():
        return []
    causes = sorted((c for c in breaks if breaks[c].any()), key=lambda c: -breaks[c].sum())
    listed = "; ".join(f"{c} ({_share(breaks[c])})" for c in causes[:_MOST_CAUSES])
    return [
        f"The certificate's assumptions fail on {_share(broken)} of the {len(broken):,} steps of"
        f" {of}: {listed}. The bounds may not hold after such a step. To cover those steps, raise"
        " the noise_bound or widen the range of the signal that is named."
    ]


def _share(rows: NDArray[np.bool_]) -> str:
    return f"{float(f'{100 * rows.mean():.2g}'):g}%"


def _breaks(model: Model, claim: Claim, run: Log) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    x, u, space = run.truth, run.u, model.state_space
    driving = np.roll(u, -1, axis=0) if model.inputs_act_before else u
    expected = _stepped(model, x, driving, claim.holds_terms)
    pushes = abs(space.difference(np.roll(x, -1, axis=0), expected)) - _DIGITS * abs(x)
    pushes[-1] = 0
    for name, push in zip(model.states, pushes.T, strict=True):
        yield f"{name} strays from the model's step", push > claim.disturbance_bounds[name]
    readings = _at(model, model.measures, x, u)
    for j, age in enumerate(model.sensor_delay):
        readings[:, j] = np.r_[np.full(age, np.nan), readings[:, j]][: len(run)]
    errors = abs(model.sensor_space.difference(run.y, readings)) - _DIGITS * abs(readings)
    rows = model.sensors, errors.T, model.noise.sensor_bound
    for name, error, bound in zip(*rows, strict=True):
        yield f"{name} is off by more than its bound", error > bound
    ranges = {name: state.range for name, state in model.spec.states.items()}
    ranges |= {name: entry.range for name, entry in model.spec.inputs.items()}
    periods = np.r_[space.periods, np.zeros(len(model.inputs))]
    for (name, ends), values, period in zip(ranges.items(), np.c_[x, u].T, periods, strict=True):
        if ends:
            above = (values - ends[0]) % period if period else values - ends[0]
            yield f"{name} leaves its range", (above < 0) | (above > ends[1] - ends[0])


def _stepped(model: Model, x: Floats, u: Floats, held: bool) -> Floats:
    dynamics = model.dynamics
    if held:
        return x + _at(model, dynamics.held[0].expressions(), x, u)
    moved = x
    for _ in range(dynamics.substeps):
        moved = moved + _at(model, dynamics.substep, moved, u)
    return moved + _at(model, dynamics.jumps, x, u)


def _at(model: Model, expressions: Exprs, x: Floats, u: Floats) -> Floats:
    return sampled(expressions, dict(zip((*model.x, *model.u), (*x.T, *u.T), strict=True)))

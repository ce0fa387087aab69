"""An observer's error under Gaussian noise: its typical size, and its likely bounds.

docs/theory/observer-proofs.md has the proof of the bounds.
"""

import math
from dataclasses import replace

import numpy as np

from rtobs.base.floats import Floats
from rtobs.base.records import require_shape
from rtobs.certificates.claim import RISK
from rtobs.certificates.sectors import rests_at_zero
from rtobs.estimators.observer.certificate import Spread
from rtobs.estimators.observer.error_system import NoiseBudget, noise_columns
from rtobs.estimators.observer.guarantee import Guarantee, require
from rtobs.estimators.observer.tight import cycle_of
from rtobs.proofs.dissipation import Step
from rtobs.proofs.exact import Exact, is_positive_definite, root_up
from rtobs.proofs.lyapunov import find_spreads
from rtobs.proofs.recursion import periodic_sums
from rtobs.proofs.rounding import SLACK

_ODD = ("hardtanh", "tanh", "fal")
_USUAL_STDS, _LINEARISATIONS = 2.5, 6
_MOST_NEURONS, _LONGEST_CYCLE = 64, 1000


def gaussian_steps(proved: Guarantee) -> list[Step]:
    """Exact steps whose inputs are independent, with unit variance."""
    noise, n = proved.plant.model.noise, proved.plant.model.state_space.error_size
    units = NoiseBudget(process=np.ones(n), sensor=noise.sensor_std, output=np.zeros(proved.size))
    steps, covariance = proved.exact_steps(units), noise.process_covariance()
    stds = np.sqrt(np.diag(covariance))
    scale = np.where(stds > 0, stds, 1)
    # A little more noise than there is, which also keeps the ellipsoid from being flat.
    root = np.linalg.cholesky(covariance / np.outer(scale, scale) + 1e-9 * np.eye(n))
    floor = 1e-3 * proved.certificate.process_bound
    process, sensors = noise_columns(proved.plant, steps[0])
    mixing = np.diag(1.0 * (np.arange(steps[0].inputs.stop) < steps[0].inputs.start))
    mixing[process, process] = np.where(stds > 0, stds, floor)[:, None] * root
    mixing[sensors, sensors] = np.eye(len(noise.sensor_std))
    mixed = {
        key: replace(step, following=step.following @ mixing, arguments=step.arguments @ mixing)
        for key, step in {id(step): step for step in steps}.items()
    }
    return [mixed[id(step)] for step in steps]


def typical_error(proved: Guarantee, steps: list[Step]) -> Floats | None:
    """Root mean square, with each channel at its middle slope over its usual arguments."""
    cycle, n, inputs = cycle_of(steps, proved.network), proved.size, steps[0].inputs
    reach = np.zeros(cycle.arguments.shape[:2])
    with np.errstate(all="ignore"):
        for _ in range(_LINEARISATIONS if cycle.saturates.any() else 1):
            rows = np.array([step.centred for step in cycle.held(cycle.middle_slopes(reach))])
            added = rows[..., inputs] @ rows[..., inputs].mT
            before = np.roll(periodic_sums(rows[:, :n, :n], added[:, :n, :n]), 1, axis=0)
            after = rows[..., :n] @ before @ rows[..., :n].mT + added
            variances = np.diagonal(after, axis1=1, axis2=2)
            reach = _USUAL_STDS * np.sqrt(variances[:, n:])
        sizes = np.sqrt(variances[:, :n].mean(axis=0))
    return sizes if np.isfinite(sizes).all() else None


def has_likely_bounds(proved: Guarantee) -> bool:
    """Whether the error is an odd function of the noise, with slopes that hold everywhere."""
    plant, network = proved.plant, proved.network
    return (
        not (plant.channels or plant.unknown.any() or plant.model.delayed)
        and not (plant.assumed.has_periodic_sensor or plant.model.noise.varies)
        and proved.certificate.reach is None
        and rests_at_zero(network)
        and all(layer.activation.startswith(_ODD) for layer in network.layers)
    )


def find_likely(proved: Guarantee) -> list[Spread] | None:
    """Numbers that have passed the exact check, where the method applies and finds any."""
    small = sum(proved.network.widths) <= _MOST_NEURONS and len(proved.phases) <= _LONGEST_CYCLE
    if not (small and has_likely_bounds(proved)):
        return None
    steps = gaussian_steps(proved)
    try:
        found = find_spreads(cycle_of(steps, proved.network).steps)
    except np.linalg.LinAlgError:
        return None
    spreads = [Spread(matrix=m, proof=p) for m, p in zip(*found or ((), ()), strict=True)]
    return spreads if spreads and _hold(spreads, steps) else None


def likely_bounds(proved: Guarantee, steps: list[Step]) -> Floats | None:
    if (spreads := proved.certificate.likely) is None:
        return None
    for spread in spreads:
        require_shape("certificate.likely.matrix", spread.matrix, proved.size, proved.size)
    holds = has_likely_bounds(proved) and len(spreads) == len(steps) and _hold(spreads, steps)
    require(holds, "noise may spread the error further than its likely bounds say")
    gain = max(spread.proof.inputs.max() for spread in spreads)
    squares = np.max([np.diag(Exact(s.matrix).inverse().floats()) for s in spreads], axis=0)
    return np.array([root_up(SLACK * 2 * math.log(2 / RISK) * gain * s) for s in squares])


def _hold(spreads: list[Spread], steps: list[Step]) -> bool:
    return all(
        spread.proof.growth <= 1
        and np.array_equal(spread.matrix, spread.matrix.T)
        and is_positive_definite(Exact(spread.matrix))
        and spread.proof.holds(step, spreads[k - 1].matrix, spread.matrix)
        for k, (spread, step) in enumerate(zip(spreads, steps, strict=True))
    )

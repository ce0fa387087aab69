"""Search for an observer's certificate."""

import math

import numpy as np

from rtobs.certificates.dissipation import Step
from rtobs.certificates.lyapunov import find_cycle, find_growth, slowest_decay
from rtobs.codegen.errors import CheckFailed
from rtobs.codegen.precision import Floats
from rtobs.estimators.observer.certificate import MOST_MISSED, Certificate, Phase
from rtobs.estimators.observer.error_system import Bounds, error_system
from rtobs.estimators.observer.guarantee import LEVEL_OVER_SETTLED, Guarantee, total_bounds
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.rounding_budget import rounding_budget
from rtobs.estimators.schedule import LARGEST_DEBT
from rtobs.model.model import NOISE_BOUND_STDS, Model
from rtobs.networks.network import Network

# Of the decay with every channel mid-sector. Half of it gives a linear observer's tightest bounds.
_SHARES_OF_DECAY = (0.5, 0.25, 0.1, 0.03, 0.005)
_MISSES_MAY_WIDEN_BOUNDS = 10.0
_ROUNDING_HEADROOM = 3.0


def process_bound(model: Model) -> Floats:
    covariance = model.dynamics.noise_covariance(
        model.process_std, linear_part=model.dynamics.flow.is_linear
    )
    # A state with no noise at all would make the bounds' ellipsoid flat.
    least = 1e-9 * np.where(model.initial_std > 0, model.initial_std, 1.0)
    return np.asarray(np.maximum(NOISE_BOUND_STDS * np.sqrt(np.diag(covariance)), least))


def regular_steps(
    plant: ObservedPlant, network: Network, bounds: Bounds | None = None
) -> list[Step]:
    bounds = bounds or total_bounds(plant, len(network.output), process_bound(plant.model), None)
    patterns, phases = np.unique(plant.cycle, axis=0, return_inverse=True)
    steps = [error_system(plant, network, bounds, due).step for due in patterns]
    return [steps[pattern] for pattern in phases]


def certify(
    plant: ObservedPlant, network: Network, proven: type[Guarantee] = Guarantee
) -> Certificate | None:
    """A certificate that has passed the exact check, if one is found."""
    network = network.rounded(plant.model.precision)
    decay = slowest_decay(regular_steps(plant, network))
    for share in _SHARES_OF_DECAY if decay > 0 else ():
        growth = math.exp(-2 * share * min(decay, 1.0))
        if found := _attempt(proven, plant, network, growth, None):
            return _with_rounding(found, growth).certificate
    return None


def _with_rounding(ideal: Guarantee, growth: float) -> Guarantee:
    """The allowance and the errors bound each other, so try a few that are ever more generous."""
    plant, latest = ideal.plant, ideal
    for _ in range(3 if plant.is_bounded else 0):
        allowance = rounding_budget(plant, ideal.network, latest.peaks.scaled(_ROUNDING_HEADROOM))
        if not all(np.isfinite(bound).all() for _, bound in allowance):
            break
        found = _attempt(type(ideal), plant, ideal.network, growth, allowance)
        if found is None:
            break
        if found.rounding_is_covered:
            return found
        latest = found
    return ideal


def _attempt(
    proven: type[Guarantee],
    plant: ObservedPlant,
    network: Network,
    growth: float,
    rounding: Bounds | None,
) -> Guarantee | None:
    """Checked in all but its rounding allowance."""
    model, process = plant.model, process_bound(plant.model) + plant.unknown
    bounds = total_bounds(plant, len(network.output), process, rounding)
    found = find_cycle(regular_steps(plant, network, bounds), growth)
    if found is None:
        return None
    matrices, proofs = found
    level = LEVEL_OVER_SETTLED * float(proofs[0].supply) / (1 - growth)
    any_samples, phases = error_system(plant, network, bounds, None).step, []
    for k, regular in enumerate(proofs):
        irregular = find_growth(any_samples, matrices[k - 1], matrices[k], level)
        if irregular is None:
            return None
        phases.append(Phase(matrix=matrices[k], regular=regular, irregular=irregular))
    draft = Certificate(
        by_size=plant.by_size,
        process_bound=process,
        initial_error=NOISE_BOUND_STDS * model.initial_std,
        rounding=rounding,
        phases=phases,
    )
    try:
        guarantee = _largest_region(proven(plant, network, draft))
        if guarantee:
            guarantee.check_steps()
    except CheckFailed:
        return None
    return guarantee


def _largest_region(draft: Guarantee) -> Guarantee | None:
    """Allow as many misses, and as much initial error, as angles leave room for."""
    penalty, certificate = draft.least_penalty, draft.certificate
    if penalty > LARGEST_DEBT:
        return None
    widening = 2 * math.log(_MISSES_MAY_WIDEN_BOUNDS) / (penalty * draft.repayment)
    missed = min(max(1, int(widening)), MOST_MISSED, LARGEST_DEBT // penalty)
    choices = [(max(1, missed // 2**k), 2.0**-k) for k in range(11)] + [
        (0, 4.0**-k) for k in range(6)
    ]
    for allowed, share in choices:
        initial_error = share * certificate.initial_error
        found = draft.with_region(
            penalty=penalty, missed_in_a_row=allowed, initial_error=initial_error
        )
        if found.angles_stay_unwrapped:
            return found.with_region(alarm=found.alarm)
    return None

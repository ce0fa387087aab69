"""Search for an observer's certificate."""

import math
from dataclasses import dataclass, replace

import numpy as np

from rtobs.base.errors import CheckFailed
from rtobs.base.floats import Floats
from rtobs.certificates.assumptions import initial_bound
from rtobs.estimators.observer.certificate import MOST_MISSED, Certificate, Phase, StartUp
from rtobs.estimators.observer.error_system import ErrorSystem, NoiseBudget, error_system
from rtobs.estimators.observer.guarantee import LEVEL_OVER_SETTLED, Guarantee, total_bounds
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.quantisation import FixedGuarantee, extents_within
from rtobs.frame.schedule import LARGEST_DEBT
from rtobs.networks.network import Network
from rtobs.proofs.dissipation import Step
from rtobs.proofs.lyapunov import find_cycle, find_growths, growths_to_try

_LEAST_REACH, _MOST_REACHES = 1e-3, 16
_MANY_STATES = 32
_MISSES_MAY_WIDEN_BOUNDS = 10.0
_ROUNDING_HEADROOM, _FIXED_HEADROOM = 3.0, 1.25


def regular_loops(
    plant: ObservedPlant,
    network: Network,
    bounds: NoiseBudget | None = None,
    reach: Floats | None = None,
) -> list[ErrorSystem]:
    bounds = bounds or total_bounds(plant, network, plant.disturbance - plant.unknown, None)
    patterns, phases = np.unique(plant.cycle, axis=0, return_inverse=True)
    loops = [error_system(plant, network, bounds, due, reach=reach) for due in patterns]
    return [loops[pattern] for pattern in phases]


def regular_steps(
    plant: ObservedPlant,
    network: Network,
    bounds: NoiseBudget | None = None,
    reach: Floats | None = None,
) -> list[Step]:
    return [loop.step for loop in regular_loops(plant, network, bounds, reach)]


def certify(
    plant: ObservedPlant,
    network: Network,
    proven: type[Guarantee] = Guarantee,
    start: StartUp | None = None,
) -> Certificate | None:
    """A certificate with global sectors that has passed the exact check, if one is found."""
    network = network.rounded(plant.model.precision)
    found = _CertificateSearch(plant, network, proven, start=start).fastest()
    return _with_rounding(found) if found else None


def certify_locally(plant: ObservedPlant, network: Network) -> Certificate | None:
    """With local sectors, for as large a region as can be found.

    A longer reach holds more, but widens the sectors, until they have no proof.
    """
    network = network.rounded(plant.model.precision)
    nearly_linear = _CertificateSearch(
        plant, network, Guarantee, np.full(sum(network.widths), _LEAST_REACH)
    )
    probe = next(filter(None, map(nearly_linear.draft, nearly_linear.growths())), None)
    if probe is None or not network.layers:
        return None
    least = probe.with_region(initial_error=0 * probe.certificate.initial_error).neuron_peaks
    least = np.maximum(least, _LEAST_REACH)
    most = 4 * np.maximum(probe.neuron_peaks, least)
    count = min(_MOST_REACHES, 2 + int(2.5 * np.log(most / least).max()))
    best: Guarantee | None = None
    for reach in np.geomspace(most, 1.2 * least, count):
        found = _CertificateSearch(plant, network, Guarantee, reach).fastest()
        if best and not (found and _region(found) >= _region(best)):
            break
        best = found
        if found and _region(found) == sum(probe.certificate.initial_error):
            break
    return _with_rounding(best) if best else None


def _region(guarantee: Guarantee) -> float:
    return float(sum(guarantee.certificate.initial_error))


@dataclass(frozen=True)
class _CertificateSearch:
    plant: ObservedPlant
    network: Network
    proven: type[Guarantee]
    reach: Floats | None = None
    start: StartUp | None = None
    hasty: bool = False

    def growths(self) -> list[float]:
        return growths_to_try(regular_steps(self.plant, self.network, reach=self.reach))

    def fastest(self) -> Guarantee | None:
        """With many states, a slower rate is taken before the solver spends seconds on each."""
        searches = [replace(self, hasty=True)] * (len(self.network.output) > _MANY_STATES) + [self]
        found = (search.attempt(growth) for search in searches for growth in self.growths())
        return next(filter(None, found), None)

    def attempt(self, growth: float, rounding: NoiseBudget | None = None) -> Guarantee | None:
        """Checked in all but its rounding allowance."""
        try:
            draft = self.draft(growth, rounding)
            guarantee = _largest_region(draft) if draft else None
            if guarantee:
                guarantee.check_steps()
        except CheckFailed:
            return None
        return guarantee

    def draft(self, growth: float, rounding: NoiseBudget | None = None) -> Guarantee | None:
        plant, network = self.plant, self.network
        process = plant.disturbance
        bounds = total_bounds(plant, network, process, rounding)
        steps = regular_steps(plant, network, bounds, self.reach)
        found = find_cycle(steps, growth, evenly=bool(plant.model.delayed), hasty=self.hasty)
        if found is None:
            return None
        matrices, proofs = found
        level = LEVEL_OVER_SETTLED * float(proofs[0].supply) / (1 - proofs[0].growth)
        any_samples = error_system(plant, network, bounds, None, reach=self.reach).step
        others = find_growths(any_samples, matrices, level)
        if others is None:
            return None
        phases = [
            Phase(matrix=matrix, regular=regular, irregular=irregular)
            for matrix, regular, irregular in zip(matrices, proofs, others, strict=True)
        ]
        certificate = Certificate(
            by_size=plant.by_size,
            kinks=plant.kinks,
            process_bound=process,
            initial_error=initial_bound(plant.model),
            rounding=rounding,
            reach=self.reach,
            phases=phases,
            start=self.start,
        )
        return self.proven(plant, network, certificate)


def _with_rounding(ideal: Guarantee) -> Certificate | None:
    """The allowance and the errors bound each other, so try a few that are ever more generous.

    Fixed point has no certificate without one, since its scales must hold the largest errors.
    """
    plant, stored, is_fixed = ideal.plant, ideal.certificate, ideal.plant.model.precision.is_fixed
    latest = ideal = FixedGuarantee(plant, ideal.network, stored) if is_fixed else ideal
    search = _CertificateSearch(plant, ideal.network, type(ideal), stored.reach, stored.start)
    for _ in range(3 + is_fixed if plant.is_bounded else 0):
        peaks = latest.peaks.scaled(_FIXED_HEADROOM if is_fixed else _ROUNDING_HEADROOM)
        extents = extents_within(plant, peaks) if is_fixed else None
        if extents is not None and not extents.max() < plant.largest:
            break
        allowance = ideal.with_region(extents=extents).rounding_within(peaks)
        if is_fixed:  # A stored design must still verify if the compiler rounds a little otherwise.
            allowance = allowance.changed(**{k: 1.5 * bound for k, bound in allowance})
        if not all(np.isfinite(bound).all() for _, bound in allowance):
            break
        found = search.attempt(max(phase.regular.growth for phase in ideal.phases), allowance)
        if found is None:
            break
        latest = found.with_region(extents=extents)
        if latest.rounding_is_covered:
            return latest.certificate
    return None if is_fixed else _with_holding(ideal, search)


def _with_holding(ideal: Guarantee, search: _CertificateSearch) -> Certificate:
    """Where rounding has no useful bound, the differential equation can still be covered."""
    if ideal.plant.is_bounded and 0 < ideal.holding.process.max() < np.inf:
        growth = max(phase.regular.growth for phase in ideal.phases)
        if found := search.attempt(growth, ideal.holding):
            return found.certificate.changed(only_holding=True)
    return ideal.certificate


def _largest_region(draft: Guarantee) -> Guarantee | None:
    """Allow as many misses, and as much initial error, as angles and reach leave room for."""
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
        if found.angles_stay_unwrapped and found.neurons_stay_in_reach:
            return found.with_region(alarm=found.alarm)
    return None

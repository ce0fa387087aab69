"""The figures that follow from an observer's checked certificate."""

import math
from typing import NamedTuple

import numpy as np

from rtobs.base.floats import Floats
from rtobs.certificates.figures import ObserverFigures, Transient
from rtobs.certificates.wide_ranges import rounding_stands_apart
from rtobs.estimators.observer.gaussian import gaussian_steps, likely_bounds, typical_error
from rtobs.estimators.observer.guarantee import LEVEL_OVER_SETTLED, Guarantee, total_bounds
from rtobs.estimators.observer.produced import produced_errors
from rtobs.estimators.observer.tight import tight_bounds
from rtobs.proofs.rounding import SLACK


class WorstErrors(NamedTuple):
    settled: Floats
    transient: Floats
    reach: Floats | None = None
    with_rounding: Floats | None = None


def worst_case(proved: Guarantee) -> WorstErrors:
    """Rounding is stated apart where only the far ends of wide ranges make it matter."""
    plant, model, stored = proved.plant, proved.plant.model, proved.certificate
    if model.delayed:  # Some inputs of a step are then past errors, which no number bounds.
        return WorstErrors(proved.errors(proved.settled), proved.errors(proved.initial))
    whole = WorstErrors(*tight_bounds(proved, proved.exact_steps()))
    if stored.rounding is None or stored.only_holding or model.precision.is_fixed:
        return whole
    # This is within the allowance, which has been checked, so the ellipsoid holds for it too.
    held = proved.holding
    steps = proved.exact_steps(total_bounds(plant, proved.network, stored.process_bound, held))
    exact = WorstErrors(*tight_bounds(proved, steps), whole.settled)
    return exact if rounding_stands_apart(model, exact.settled, whole.settled) else whole


def figures_of(proved: Guarantee) -> ObserverFigures:
    plant, stored, sensing = proved.plant, proved.certificate, proved.plant.sensing
    is_local, start, worst = stored.reach is not None, stored.initial_error, worst_case(proved)
    ranged, known = stored.rounding is not None, not (plant.model.delayed or plant.unknown.any())
    steps, largest = gaussian_steps(proved), proved.errors(max(proved.initial, proved.settled))
    widening = SLACK * math.sqrt(LEVEL_OVER_SETTLED * proved.debt_factor)
    produced = None if worst.reach is None or not known else produced_errors(proved, worst.reach)
    return ObserverFigures(
        plant.assumed,
        stored.process_bound,
        start if plant.assumed.has_periodic_sensor or ranged or is_local else None,
        ranged and worst.with_rounding is None and not stored.only_holding,
        plant.without_range,
        first_error=start,
        peak=np.minimum(largest, SLACK * (worst.settled + worst.transient)),
        typical=typical_error(proved, steps) if known else None,
        error=Transient(proved.decay_rate, worst.settled, start, worst.transient),
        missed_in_a_row=stored.missed_in_a_row,
        penalty=stored.penalty,
        with_misses=widening * proved.errors(proved.settled),
        peak_with_misses=proved.errors(proved.peak),
        holds_terms=not (ranged or plant.model.dynamics.is_exact),
        produced=produced,
        likely=likely_bounds(proved, steps),
        with_rounding=worst.with_rounding,
        largest=plant.largest,
        rounds_sensors=not np.array_equal(sensing.exact.of_state, sensing.stored.of_state)
        or not np.array_equal(sensing.exact.of_terms, sensing.stored.of_terms),
        region=proved.errors(proved.peak) if is_local else None,
    )

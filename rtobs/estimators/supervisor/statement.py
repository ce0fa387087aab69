"""The guarantee in words."""

import math
from collections.abc import Callable, Iterable
from itertools import compress

from rtobs.base.floats import Floats
from rtobs.certificates.claim import Claim, at_least, at_most
from rtobs.estimators.supervisor.guarantee import LimitBounds, SupervisorGuarantee
from rtobs.estimators.supervisor.plant import SupervisedPlant
from rtobs.estimators.supervisor.roundoff import without_range
from rtobs.estimators.supervisor.stored import Misses


def claim(
    plant: SupervisedPlant, proved: SupervisorGuarantee, misses: Misses, has_jumps: bool
) -> Claim:
    model, scheduled = plant.model, proved.on_schedule
    conclusions = [
        "Whatever the inner estimator, its loss, constraints or network compute, the effect of the"
        f" first error dies out at {_rate(plant, scheduled)} or faster if no due sample is missed.",
        f"The error's bounds then tend to: {_errors(plant, scheduled)}."
        + _modulo_turns(plant, model.state_space.wraps),
    ]
    if lossy := proved.with_misses:
        conclusions.append(
            f"With missed samples, while TOO_MANY_MISSED stays clear, the rate is"
            f" {_rate(plant, lossy)} and the bounds are: {_errors(plant, lossy)}."
        )
    if not has_jumps:
        conclusions.append("Without noise, disturbance and rounding, the error tends to zero.")
    # What is proved of a first error is proved for the start of the cycle only.
    when = "any later step" if plant.period == 1 else f"any later multiple of {plant.period} steps"
    conclusions.append(
        "While TOO_MANY_MISSED is set the inner estimate passes unsupervised, and nothing is"
        f" claimed. After a break of the assumptions the claim starts afresh at {when}, with the"
        " observer's error for that step as the first error."
    )
    where = (
        "from a nearby first estimate" if proved.start is not None else "from any first estimate"
    )
    return Claim(
        headline=f"the supervised estimate converges {where}",
        regional=proved.start is not None or any(side.is_finite for side in plant.box.values()),
        assumptions=[
            *_of_the_plant(plant),
            *_of_the_samples(plant, misses),
            *_of_the_start(plant, proved),
            _of_the_arithmetic(plant, proved),
        ],
        conclusions=conclusions,
        decay_rate=-math.log(scheduled.decay) / model.dt * (1 - 1e-6),
        error_bounds=dict(zip(model.states, scheduled.error.tolist(), strict=True)),
    )


def _of_the_plant(plant: SupervisedPlant) -> Iterable[str]:
    dynamics, spec = plant.model.dynamics, plant.model.spec
    step = "the model's step"
    if not dynamics.discrete.all():
        method = "zero-order hold" if dynamics.flow.is_linear else f"{dynamics.substeps} x RK4"
        step = f"the model's discrete step ({method}, with its stored coefficients)"
    yield (
        f"Each step, the true state differs from {step} by at most:"
        f" {_per_state(plant, plant.noise_bound(None), at_least)}. Disturbances, errors of the"
        " model and of its discretisation, and errors of the inputs must all fit within that."
    )
    held = [
        f"{name} in [{entry.range[0]!r}, {entry.range[1]!r}]"
        for (name, entry), side in zip(
            (spec.states | spec.inputs).items(), plant.box.values(), strict=True
        )
        if entry.range and side.is_finite
    ]
    held += [
        f"{name} within its bounds"
        for name, state in spec.states.items()
        if state.bounds and not state.angle
    ]
    if held:
        yield f"The true states and the inputs stay in range: {', '.join(held)}."


def _of_the_samples(plant: SupervisedPlant, misses: Misses) -> Iterable[str]:
    model = plant.model
    rows = zip(
        model.spec.sensors.items(),
        model.noise.sensor_bound,
        model.sensor_every,
        model.sensor_delay,
        strict=True,
    )
    for (name, sensor), bound, every, age in rows:
        when = "every step" if every == 1 else f"every {every} steps from the first"
        late = f", {age} step(s) old" if age else ""
        yield f"{name} is due {when}{late}, and off by at most {at_least(bound, sensor.unit)}."
    if misses.limit:
        costs = ", ".join(
            f"{n} {cost}" for n, cost in zip(model.sensors, misses.costs, strict=True)
        )
        yield (
            f"A missed sample adds to a debt ({costs}), each step repays 1, and the debt stays at"
            f" or below {misses.limit}; TOO_MANY_MISSED is set otherwise."
        )
    else:
        yield "No due sample is missed; TOO_MANY_MISSED is set otherwise."
    yield (
        "Each step calls correct once, and then predict once. Samples off the schedule reach only"
        " the inner estimator, and may have any error."
    )


def _of_the_start(plant: SupervisedPlant, proved: SupervisorGuarantee) -> Iterable[str]:
    if proved.start is None:
        return
    yield (
        f"The first error is at most: {_per_state(plant, proved.start, at_least)}. No angle's"
        f" innovation then reaches half a turn.{_modulo_turns(plant, plant.wraps)}"
    )
    confined = plant.model.state_space.wraps > plant.wraps
    for name in compress(plant.model.states, confined):
        yield f"The first estimate of {name} must be in the same turn as its range."


def _modulo_turns(plant: SupervisedPlant, chosen: Iterable[bool]) -> str:
    names = ", ".join(compress(plant.model.states, chosen))
    return f" Errors of {names} count modulo whole turns." if names else ""


def _of_the_arithmetic(plant: SupervisedPlant, proved: SupervisorGuarantee) -> str:
    precision = plant.model.precision.name
    if proved.covers_rounding:
        needs = "the first estimate is within the ranges"
        if proved.start is not None:
            needs = "samples and first estimates of angles are within two turns of zero"
        return (
            f"Rounding in {precision} and the errors of the maths kernels are covered, if {needs}."
        )
    free = without_range(plant)
    cause = f"give a range to {', '.join(free)}" if free else "narrow the ranges or use float64"
    return (
        f"Rounding in {precision} is not covered: the claim is for exact arithmetic with the gains"
        f" as shipped, and values that do not overflow. To cover it, {cause}."
    )


def _rate(plant: SupervisedPlant, outcome: LimitBounds) -> str:
    return at_least(-math.log(outcome.decay) / plant.model.dt * (1 - 1e-6), "per second")


def _errors(plant: SupervisedPlant, outcome: LimitBounds) -> str:
    return _per_state(plant, outcome.error, at_most)


def _per_state(plant: SupervisedPlant, values: Floats, printed: Callable[[float, str], str]) -> str:
    states = zip(plant.model.spec.states.items(), values, strict=True)
    return ", ".join(f"{name} {printed(value, state.unit)}" for (name, state), value in states)

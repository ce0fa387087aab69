"""A checked guarantee, in plain words."""

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from rtobs.base.floats import Floats
from rtobs.certificates.claim import Claim, at_least, at_most
from rtobs.estimators.observer.guarantee import LEVEL_OVER_SETTLED, Guarantee
from rtobs.model.spec import Sensor, State


def claim(guarantee: Guarantee) -> Claim:
    plant, certificate, model = guarantee.plant, guarantee.certificate, guarantee.plant.model
    states, rate = model.spec.states, at_least(guarantee.decay_rate)
    settled, missed = guarantee.errors(guarantee.settled), certificate.missed_in_a_row
    ranged = [f"{s} in [{r.low:.15g}, {r.high:.15g}]" for s, r in plant.box.items() if r.is_finite]
    is_local = certificate.reach is not None
    start_matters = any(model.sensor_space.wraps) or certificate.rounding is not None or is_local
    initial = listed(states, certificate.initial_error, at_least)
    assumptions = [
        f"correct and predict alternate, once every {model.dt:g} s, with the inputs that really"
        " act.",
        f"Each step, the plant ends within these of what {_reference(guarantee)} predicts:"
        f" {listed(states, certificate.process_bound, at_least)}.",
        f"Each sample is within these of {_measured(guarantee)}:"
        f" {listed(model.spec.sensors, model.noise.sensor_bound, at_least)}.",
    ]
    if ranged:
        assumptions.append(
            f"These hold at all times, for the model's prediction too: {', '.join(ranged)}."
        )
    if not certificate.rounding:
        assumptions.append(
            f"Inputs, estimates and innovations stay below {plant.largest:g} in size."
        )
    if start_matters:
        assumptions.append(f"The initial error is within: {initial}.")
    assumptions.append(_schedule(guarantee))
    if any(model.sensor_space.wraps) or any(model.state_space.wraps):
        assumptions.append(
            "Angles count up to whole turns. Their samples and initial estimates are within one"
            " turn of 0."
        )
    widening = math.sqrt(LEVEL_OVER_SETTLED * guarantee.debt_factor)
    conclusions = [
        f"With every sample on schedule, the error ends within: {listed(states, settled, at_most)}."
        " These are worst cases; typical errors are far smaller.",
        f"{'The' if start_matters else 'Any'} initial error dies out at least as fast as"
        f" exp(-{rate} t). From within {'that' if start_matters else initial}, it adds at most that"
        f" factor times: {listed(states, guarantee.errors(guarantee.initial), at_most)}.",
        "With samples missed as allowed, it still dies out, but at no stated rate. Both sets of"
        f" bounds, without that factor, are then at most {at_most(widening)} times as wide.",
        _arithmetic(guarantee),
    ]
    if is_local:
        conclusions.append(
            "The neurons' sectors are local. The error never leaves the region in which they hold,"
            f" which lies within: {listed(states, guarantee.errors(guarantee.peak), at_most)}."
            " Nothing is claimed from a larger initial error, or after a larger disturbance."
        )
    return Claim(
        headline=f"the error decays at {rate}/s or faster{', within a region' * is_local};"
        f" {missed} missed sample(s) in a row allowed",
        regional=bool(ranged) or start_matters,
        assumptions=assumptions,
        conclusions=conclusions,
        decay_rate=guarantee.decay_rate,
        error_bounds=dict(zip(states, settled.tolist(), strict=False)),
        missed_in_a_row=missed,
    )


def listed(
    entries: Mapping[str, State | Sensor], bounds: Floats, printed: Callable[[float, str], str]
) -> str:
    pairs: Iterable[tuple[tuple[str, State | Sensor], float]] = zip(
        entries.items(), bounds, strict=False
    )
    return ", ".join(f"{name} {printed(bound, entry.unit)}" for (name, entry), bound in pairs)


def _reference(guarantee: Guarantee) -> str:
    if guarantee.certificate.rounding:
        return "the model"
    held = not guarantee.plant.model.dynamics.flow.is_linear
    return "the stored discrete model" + ", which holds its nonlinear terms over the step," * held


def _measured(guarantee: Guarantee) -> str:
    sensing = guarantee.plant.sensing
    exact = all(
        np.array_equal(getattr(sensing.exact, key), getattr(sensing.stored, key))
        for key in ("of_state", "of_terms")
    )
    if exact or guarantee.certificate.rounding:
        return "the truth"
    return "its equation at the true state, with the coefficients as stored"


def _schedule(guarantee: Guarantee) -> str:
    model, certificate = guarantee.plant.model, guarantee.certificate
    slow = [
        f"{n} every {k} steps"
        for n, k in zip(model.sensors, model.sensor_every, strict=True)
        if k > 1
    ]
    due = (
        f"Samples are due from the first step on: {', '.join(slow)}. One that is off its"
        " schedule counts as missed. "
        if slow
        else ""
    )
    return (
        f"{due}At most {certificate.missed_in_a_row} step(s) in a row miss a sample, and each is"
        f" made up for by {certificate.penalty} complete steps. TOO_MANY_MISSED is set otherwise."
    )


def _arithmetic(guarantee: Guarantee) -> str:
    precision = guarantee.plant.model.precision.name
    if guarantee.certificate.rounding:
        return (
            f"This covers the generated code: its {precision} rounding and its discretisation,"
            " given the documented errors of the maths kernels."
        )
    reason = (
        "no useful bound on it was found for these ranges"
        if guarantee.plant.is_bounded
        else "it grows with the state; give every state and input a range to cover it"
    )
    return (
        f"This covers the stored {precision} coefficients, in exact arithmetic. Rounding at run"
        f" time is not covered: {reason}."
    )

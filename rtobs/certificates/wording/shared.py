"""What the certificates of an observer and of a supervised filter both say."""

import math
from collections.abc import Iterator

from rtobs.base.errors import counted
from rtobs.base.floats import Floats
from rtobs.certificates.claim import Claim, at_least, at_most
from rtobs.certificates.figures import Figures, ObserverFigures, SupervisorFigures
from rtobs.certificates.wording.phrases import allowed, by_state, promised, within
from rtobs.model.direct_sensors import direct_sensors
from rtobs.model.model import Model

_MOST_IN_HEADLINE = 6


def claim_of(
    figures: ObserverFigures | SupervisorFigures,
    headline: Iterator[str],
    assumptions: Iterator[str],
    conclusions: Iterator[str],
) -> Claim:
    model = figures.assumed.model
    ranged = any(side.is_finite for side in figures.assumed.box.values())
    return Claim(
        headline=" ".join(headline),
        regional=ranged or figures.start is not None,
        assumptions=[*assumptions],
        conclusions=[*conclusions],
        decay_rate=figures.error.rate,
        only_convergence=[*_too_wide(figures, model)],
        covers_rounding=figures.covers_rounding,
        error_bounds=named(model, figures.error.settled),
        typical_errors=named(model, figures.typical),
        peak_bounds=named(model, figures.peak),
        disturbance_bounds=named(model, figures.disturbance),
    )


def named(model: Model, values: Floats | None) -> dict[str, float]:
    return {} if values is None else dict(zip(model.states, values.tolist(), strict=False))


def _too_wide(figures: ObserverFigures | SupervisorFigures, model: Model) -> dict[str, str]:
    """The states whose bound says nothing new, with what it exceeds."""
    found, rows = {}, (model.spec.states.items(), model.state_space.periods, figures.error.settled)
    for (name, state), period, bound in zip(*rows, strict=False):
        turn = period or (math.tau if state.unit == "rad" and not state.range else math.inf)
        if any(ends and bound > ends[1] - ends[0] for ends in (state.range, state.bounds)):
            found[name] = "its range"
        elif bound > turn / 2:
            found[name] = "half a turn"
    return found


def bounds_in_brief(figures: ObserverFigures | SupervisorFigures, model: Model) -> Iterator[str]:
    too_wide, useful, useless = _too_wide(figures, model), [], []
    for i, (name, state) in enumerate(model.spec.states.items()):
        bound = at_most(figures.error.settled[i], state.unit)
        usual = "" if figures.typical is None else f" (typically {figures.typical[i]:.2g})"
        if name in too_wide:
            useless.append(f"{name}, whose bound of {bound}{usual} exceeds {too_wide[name]}")
        else:
            useful.append(f"{name} {bound}{usual}")
    if useful:
        yield f"At worst, the error settles within: {_first_few(useful, ', ')}."
    if useless:
        yield f"Only convergence is shown for {_first_few(useless, ', and ')}."
    if figures.with_rounding is not None:
        yield "These bounds leave out rounding, which can add much more far out in the ranges."


def _first_few(entries: list[str], between: str) -> str:
    more = len(entries) - _MOST_IN_HEADLINE
    return between.join(entries[:_MOST_IN_HEADLINE]) + f" and {more} more" * (more > 0)


def assumptions(figures: Figures, model: Model, step: str, after_late_start: str) -> Iterator[str]:
    assumed = figures.assumed
    yield f"You call correct and then predict, once every {model.dt:g} s."
    yield (
        f"In each step, the true state departs from {step} by at most:"
        f" {allowed(model, figures.disturbance)}. This must cover all disturbances and all errors"
        " of that step, for the inputs that you pass in."
    )
    timing = zip(model.noise.sensor_bound, model.sensor_every, model.sensor_delay, strict=True)
    for (name, sensor), (bound, every, age) in zip(model.spec.sensors.items(), timing, strict=True):
        when = "on every step" if every == 1 else f"every {every} steps, starting with the first"
        late = f" Each sample is {counted(age, 'step')} old." if age else ""
        yield f"{name} is due {when}, and is off by at most {at_least(bound, sensor.unit)}.{late}"
    if ranged := [within(s, r.low, r.high) for s, r in assumed.box.items() if r.is_finite]:
        yield f"The true states and the inputs stay in their ranges: {', '.join(ranged)}."
    if (settable := model.settable).names:
        ranges = ", ".join(map(within, settable.names, settable.low, settable.high))
        yield (
            "The true plant has the parameters that you last set, as"
            f" {model.precision.name} holds them. They may be any of: {ranges}. The effect of a"
            " wrong value must fit within the limits above."
        )
        if any(model.sensor_delay):
            yield "With a late sensor, to change them during a run counts as a broken assumption."
    if sampled := ", ".join(model.states[i] for i in direct_sensors(model)):
        yield (
            f"These states start from their first sample, unless you give init a value: {sampled}."
            " The initial error is that of this start. If such a sample comes after the first"
            f" step, nothing is claimed before it, and {after_late_start}."
        )
    if figures.start is not None:
        yield f"The initial error is within: {allowed(model, figures.start)}."
        if assumed.periodic:
            yield _turns(assumed.periodic)
        for name in assumed.confined:
            yield f"The first estimate of {name} must be in the same turn as its range."


def _turns(angles: list[str]) -> str:
    return f"Whole turns do not count in the error of {', '.join(angles)}."


def settles(figures: ObserverFigures | SupervisorFigures, model: Model) -> str:
    turning = figures.assumed.periodic + figures.assumed.confined
    usual = "Typical errors are far smaller."
    if figures.typical is not None:
        typical = by_state(model, figures.typical, lambda x, unit: f"{x:.3g} {unit}".rstrip())
        usual = f"The typical RMS error, modelled from the spec's noise, is: {typical}."
    return (
        "If every sample is on schedule, the error settles within:"
        f" {promised(model, figures.error.settled)}.{f' {_turns(turning)}' if turning else ''}"
        f" These are worst cases. {usual}"
    )


def peaks(figures: Figures, model: Model) -> str:
    return (
        f"If the error starts within {allowed(model, figures.first_error)}, and every sample is on"
        f" schedule, it never exceeds: {promised(model, figures.peak)}."
    )


def arithmetic(figures: Figures, model: Model) -> str:
    precision = model.precision.name
    if figures.covers_rounding:
        return (
            f"The proof covers the generated code with its {precision} rounding. It relies on the"
            " documented errors of the maths functions."
        )
    remedy = "No useful bound on it was found for these ranges"
    if figures.with_rounding is not None:
        remedy = (
            "It grows with the states. With it, the error anywhere in these wide ranges settles"
            f" within: {promised(model, figures.with_rounding)}"
        )
    elif model.delayed:
        remedy = "It has no bound in a model with delays"
    elif figures.without_range:
        remedy = f"To cover it, give a range to {', '.join(figures.without_range)}"
    return (
        f"The proof is for the stored {precision} coefficients, in exact arithmetic and without"
        f" overflow. Rounding at run time is not covered. {remedy}."
    )

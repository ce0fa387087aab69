"""The figures of an observer's or a supervisor's certificate, in plain words."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rtobs.base.floats import Floats
from rtobs.certificates.claim import RISK, Claim, at_least, at_most
from rtobs.certificates.figures import Figures, ObserverFigures, Regional, SupervisorFigures
from rtobs.model.direct_sensors import direct_sensors
from rtobs.model.model import Model

_MOST_IN_HEADLINE = 6
_NEARLY_SETTLED = 0.1


def claim(figures: ObserverFigures | SupervisorFigures) -> Claim:
    model, missed = figures.assumed.model, None
    values = {
        "error_bounds": figures.error.settled,
        "typical_errors": figures.typical,
        "peak_bounds": figures.peak,
        "disturbance_bounds": figures.disturbance,
    }
    if isinstance(figures, ObserverFigures):
        headline, missed = _observer_headline(figures, model), figures.missed_in_a_row
        assumptions = [*_observer_assumes(figures, model)]
        conclusions = [*_observer_concludes(figures, model)]
        values |= {
            "produced_errors": figures.produced,
            "likely_bounds": figures.likely,
            "transient_bounds": figures.error.transient,
            "missed_bounds": figures.with_misses if missed else None,
        }
    else:
        first = "any" if figures.start is None else "a nearby"
        headline = f"the supervised estimate converges from {first} first estimate"
        headline = "; ".join([headline, *_bounds_in_brief(figures, model)])
        assumptions = [*_supervisor_assumes(figures, model)]
        conclusions = [*_supervisor_concludes(figures, model)]
        values["missed_bounds"] = figures.with_misses.settled if figures.with_misses else None
    ranged = any(side.is_finite for side in figures.assumed.box.values())
    is_held_nearby = isinstance(figures, ObserverFigures) and isinstance(
        figures.controlled, Regional
    )
    by_state: dict[str, Any] = {
        key: dict(zip(model.states, row.tolist(), strict=False))
        for key, row in values.items()
        if row is not None
    }
    return Claim(
        headline=headline,
        regional=ranged or figures.start is not None or is_held_nearby,
        assumptions=assumptions,
        conclusions=conclusions,
        decay_rate=figures.error.rate,
        only_convergence=[*_too_wide(figures, model)],
        missed_in_a_row=missed,
        covers_rounding=figures.covers_rounding,
        holds_terms=isinstance(figures, ObserverFigures) and figures.holds_terms,
        **by_state,
    )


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


def _bounds_in_brief(figures: ObserverFigures | SupervisorFigures, model: Model) -> Iterator[str]:
    too_wide, useful, useless = _too_wide(figures, model), [], []
    for i, (name, state) in enumerate(model.spec.states.items()):
        bound = at_most(figures.error.settled[i], state.unit)
        usual = "" if figures.typical is None else f" (typically {figures.typical[i]:.2g})"
        if name in too_wide:
            useless.append(f"{name}, whose bound of {bound}{usual} exceeds {too_wide[name]}")
        else:
            useful.append(f"{name} {bound}{usual}")
    if useful:
        yield f"the error ends within {_first_few(useful, ', ')}"
    if useless:
        yield f"only convergence is shown for {_first_few(useless, ', and ')}"
    if figures.with_rounding is not None:
        yield "rounding is left out, and far out in the wide ranges it can add much more"


def _first_few(entries: list[str], between: str) -> str:
    more = len(entries) - _MOST_IN_HEADLINE
    return between.join(entries[:_MOST_IN_HEADLINE]) + f" and {more} more" * (more > 0)


def unknown_terms(model: Model, bounds: Floats) -> str:
    pairs = zip(model.states, bounds, strict=True)
    return ", ".join(f"{name} = {bound:.3g}" for name, bound in pairs if bound)


def _listed(model: Model, bounds: Floats, printed: Callable[[float, str], str] = at_most) -> str:
    pairs = zip(model.spec.states.items(), bounds, strict=False)
    return ", ".join(f"{name} {printed(bound, state.unit)}" for (name, state), bound in pairs)


def _about(value: float, unit: str) -> str:
    return f"{value:.3g} {unit}".rstrip()


def _every_kind_assumes(figures: Figures, model: Model, step: str) -> Iterator[str]:
    assumed = figures.assumed
    yield f"correct and predict alternate, once every {model.dt:g} s."
    yield (
        f"Each step, the true state differs from {step} by at most:"
        f" {_listed(model, figures.disturbance, at_least)}. Disturbances and all errors of that"
        " step, at the inputs as given, must fit within this."
    )
    timing = zip(model.noise.sensor_bound, model.sensor_every, model.sensor_delay, strict=True)
    for (name, sensor), (bound, every, age) in zip(model.spec.sensors.items(), timing, strict=True):
        when = "every step" if every == 1 else f"every {every} steps from the first"
        late = f", {age} step(s) old" if age else ""
        yield f"{name} is due {when}{late}, and off by at most {at_least(bound, sensor.unit)}."
    ranged = [
        f"{s} in [{r.low:.15g}, {r.high:.15g}]" for s, r in assumed.box.items() if r.is_finite
    ]
    if ranged:
        yield f"The true states and the inputs stay in range: {', '.join(ranged)}."
    if sampled := ", ".join(model.states[i] for i in direct_sensors(model)):
        # A supervisor's first error is proved for the start of its cycle only.
        is_observer = isinstance(figures, ObserverFigures)
        then = "the claim starts afresh there" if is_observer else "it counts as a break (below)"
        yield (
            f"Unless init is given a start for it, each of {sampled} starts from its first sample,"
            " and the initial error is that of this start. If such a sample comes after the first"
            f" step, nothing is claimed before it, and {then}."
        )
    if figures.start is not None:
        yield f"The initial error is within: {_listed(model, figures.start, at_least)}."
        if assumed.periodic:
            yield f"Errors of {', '.join(assumed.periodic)} count modulo whole turns."
        for name in assumed.confined:
            yield f"The first estimate of {name} must be in the same turn as its range."


def _settles(figures: Figures, model: Model, settled: Floats) -> str:
    turning = ", ".join(figures.assumed.periodic + figures.assumed.confined)
    modulo = f" Errors of {turning} count modulo whole turns." if turning else ""
    usual = "These are worst cases; typical errors are far smaller."
    if figures.typical is not None:
        usual = (
            "These are worst cases. The typical error, modelled as the root mean square under the"
            f" spec's noise, is: {_listed(model, figures.typical, _about)}."
        )
    return (
        f"With every sample on schedule, the error ends within: {_listed(model, settled)}.{modulo}"
        f" {usual}"
    )


def _peaks(figures: Figures, model: Model) -> str:
    return (
        f"From within {_listed(model, figures.first_error, at_least)}, the error on schedule never"
        f" exceeds: {_listed(model, figures.peak)}."
    )


def _arithmetic(figures: Figures, model: Model) -> str:
    precision = model.precision.name
    if figures.covers_rounding:
        return (
            f"This covers the generated code with its {precision} rounding, given the documented"
            " errors of the maths kernels."
        )
    remedy = "No useful bound on it was found for these ranges"
    if figures.with_rounding is not None:
        remedy = (
            "It grows with the states, and with it the error anywhere in these wide ranges ends"
            f" within: {_listed(model, figures.with_rounding)}"
        )
    elif model.delayed:
        remedy = "It has no bound in a model with delays"
    elif figures.without_range:
        remedy = f"To cover it, give a range to {', '.join(figures.without_range)}"
    return (
        f"This covers the stored {precision} coefficients, in exact arithmetic and without"
        f" overflow. Rounding at run time is not covered. {remedy}."
    )


def _observer_headline(figures: ObserverFigures, model: Model) -> str:
    if figures.learning:
        parts = ["the error is ultimately bounded, and so are the weights"]
        return "; ".join([*parts, *_bounds_in_brief(figures, model), *_held(figures, model)])
    where = "" if figures.region is None else ", within a region"
    parts = [
        f"the error decays at {at_least(figures.error.rate)}/s or faster{where}",
        *_bounds_in_brief(figures, model),
        *_held(figures, model),
        f"{figures.missed_in_a_row} missed sample(s) in a row allowed",
    ]
    if loop := figures.controlled:
        rate = at_least(loop.rate)
        parts.append(f"with none missed, the controlled state decays at {rate}/s or faster")
        if isinstance(loop, Regional):
            parts[-1] += (
                f" from within {_listed(model, loop.start, at_least)}, once the observer has run"
                f" for {at_most(loop.wait)} s from an initial error within"
                f" {_listed(model, figures.first_error, at_least)}"
            )
    return "; ".join(parts)


def _held(figures: ObserverFigures, model: Model) -> Iterator[str]:
    if figures.holds_terms:
        missing = ", ".join(figures.without_range)
        remedy = f"give a range to {missing}" if missing else "narrow the ranges, or shorten dt"
        remedy = "raise the states' noise_bound" if model.delayed else remedy
        yield (
            "this is for the model with its nonlinear terms held over each step (to cover the"
            f" differential equation, {remedy})"
        )


def _observer_assumes(figures: ObserverFigures, model: Model) -> Iterator[str]:
    assumed, step = figures.assumed, "the model's exact step"
    if figures.holds_terms:
        step = "the stored discrete model's step, which holds its nonlinear terms,"
    elif figures.with_rounding is not None:
        step += " (with its coefficients as stored, for the bounds that leave rounding out)"
    elif not figures.covers_rounding:
        step += ", with its coefficients as stored,"
    yield from _every_kind_assumes(figures, model, step)
    yield "The inputs given are those that really act."
    if (settable := model.settable).names:
        limits = zip(settable.names, settable.low, settable.high, strict=True)
        ranges = ", ".join(f"{name} in [{low:.15g}, {high:.15g}]" for name, low, high in limits)
        yield (
            f"The true plant has the parameters that were last set, which may be any of: {ranges}."
            " The effect of a wrong value must fit within the allowances above."
        )
    if any(side.is_finite for side in assumed.box.values()):
        yield "The model's prediction from the true state stays in range too, all through the step."
    if not figures.covers_rounding:
        yield f"Inputs, estimates and innovations stay below {figures.largest:g} in size."
        if figures.rounds_sensors:
            yield "A sample's error counts from its equation with the coefficients as stored."
    yield (
        f"At most {figures.missed_in_a_row} step(s) in a row miss a sample or have one that is not"
        f" due, and each is made up for by {figures.penalty} complete steps. TOO_MANY_MISSED is"
        " set otherwise."
    )
    if assumed.has_periodic_sensor or assumed.periodic:
        yield (
            "Where angles count up to whole turns, their samples and initial estimates are within"
            " one turn of 0."
        )
    if figures.controlled:
        yield (
            "For the controller: each step's input is its command for that step's estimate, and"
            " every sample is on schedule. The allowance for missed samples is the observer's"
            " alone. The bounds on the state are for the instants of the steps."
        )
        is_clipped = any(assumed.box[node].is_finite for node in model.u)
        if is_clipped and not isinstance(figures.controlled, Regional):
            yield "No command needs clipping to its range; OUT_OF_RANGE is set if one does."
    if learning := figures.learning:
        sizes = unknown_terms(model, learning.unknown)
        yield f"The allowances per step include the unknown terms, sized for {sizes}."
        if model.delayed:
            yield (
                f"Each delay is what the model says, up to {learning.delay:g} s, however fast it"
                " varies. Between steps, a delayed state is interpolated linearly, and held over"
                " the step. Before the start, the plant was within the initial error of the"
                " initial estimate."
            )


def _observer_concludes(figures: ObserverFigures, model: Model) -> Iterator[str]:
    error = figures.error
    yield _settles(figures, model, error.settled)
    if figures.produced is not None:
        yield (
            "No true bound is below the errors that a search within the assumptions produced:"
            f" {_listed(model, figures.produced, at_least)}."
        )
    if figures.likely is not None:
        yield (
            "If the noise is instead Gaussian and white, at the spec's levels, then in the end each"
            f" of these is exceeded in a step with a probability of at most {RISK:g}:"
            f" {_listed(model, figures.likely)}. That leaves out rounding, outliers, load steps"
            " and missed samples."
        )
    excess = (error.transient / (_NEARLY_SETTLED * error.settled))[: len(model.states)]
    settling = math.log(max(1.0, np.max(excess))) / error.rate
    yield (
        f"{'Any' if figures.start is None else 'The'} initial error dies out at least as fast as"
        f" exp(-{at_least(error.rate)} t). {_peaks(figures, model)} It is within"
        f" {_NEARLY_SETTLED:.0%} of its final bounds after {at_most(settling, 's')} at the latest."
    )
    if figures.missed_in_a_row:
        yield (
            "With samples missed as allowed, it still dies out, but at no stated rate. The error"
            f" then never exceeds {_listed(model, figures.peak_with_misses)}, and ends within:"
            f" {_listed(model, figures.with_misses)}."
        )
    yield _arithmetic(figures, model)
    if figures.region is not None:
        yield (
            "The neurons' sectors are local. The error never leaves the region in which they hold,"
            f" which lies within: {_listed(model, figures.region)}."
            " Nothing is claimed from a larger initial error, or after a larger disturbance."
        )
    if other := figures.other_steps:
        yield (
            "The paper's continuous-time LMI holds too, with its sign corrected. It says nothing"
            " about a fixed step, noise or missed samples."
            if other.continuous
            else "No solution of the paper's continuous-time LMI was found for this network."
        )
        if other.longest:
            yield (
                f"The largest certified dt is {at_least(other.longest, 's')}: at that step, with"
                " the correction scaled in proportion, the initial error still dies out."
            )
    if isinstance(loop := figures.controlled, Regional):
        yield (
            f"The controller may take over once the observer has run for {at_most(loop.wait)} s,"
            f" from an initial error within {_listed(model, figures.first_error, at_least)} and"
            " with every sample on schedule, or as soon as the error stays within:"
            f" {_listed(model, loop.errors, at_least)}. From a state within"
            f" {_listed(model, loop.start, at_least)} at that time, and while no sample is missed,"
            " the state never exceeds:"
            f" {_listed(model, loop.transient)}. It ends within: {_listed(model, loop.settled)}."
            f" The rest is at most exp(-{at_least(loop.rate)} t) times that peak. Clipping is"
            " covered, but the controller's own rounding is not."
        )
    elif loop:
        yield (
            "Under the controller, with every sample on schedule, the state ends within:"
            f" {_listed(model, loop.settled)}. The rest dies out at least as fast as"
            f" exp(-{at_least(loop.rate)} t). From a state within"
            f" {_listed(model, loop.start, at_least)}, and an initial error within"
            f" {_listed(model, figures.first_error, at_least)}, it is at most"
            f" that factor times: {_listed(model, loop.transient)}. The controller's own rounding"
            " is not covered."
        )
    elif model.spec.controller and not figures.learning:
        yield "The rejecting law's loop is not certified; these bounds hold for any input."
    if learning := figures.learning:
        yield (
            f"Whatever the samples, each weight stays within {learning.weight:g} and each learned"
            " term within its bound, and the figures above hold for any such term. That is"
            " ultimate boundedness: neither the error nor the weights are claimed to converge."
        )


def _supervisor_assumes(figures: SupervisorFigures, model: Model) -> Iterator[str]:
    dynamics, step = model.dynamics, "the model's step"
    if not dynamics.discrete.all():
        steps = f"{dynamics.substeps} x {dynamics.method.replace('rk', 'RK')}"
        method = "zero-order hold" if dynamics.is_exact else steps
        step = f"the model's discrete step ({method}, with its stored coefficients)"
    yield from _every_kind_assumes(figures, model, step)
    if bounded := ", ".join(map(str, figures.assumed.constraints)):
        yield f"These true states stay within their bounds: {bounded}."
    if figures.debt_limit:
        costs = ", ".join(map("{} {}".format, model.sensors, figures.costs))
        yield (
            f"A missed sample adds to a debt ({costs}), each step repays 1, and the debt stays at"
            f" or below {figures.debt_limit}; TOO_MANY_MISSED is set otherwise."
        )
    else:
        yield "No due sample is missed; TOO_MANY_MISSED is set otherwise."
    yield "Samples off the schedule reach only the inner estimator, and may have any error."
    if figures.covers_rounding or figures.with_rounding is not None:
        yield (
            "For the cover of rounding, the first estimate is within the ranges."
            if figures.start is None
            else "Samples and first estimates of angles are within two turns of zero."
        )


def _supervisor_concludes(figures: SupervisorFigures, model: Model) -> Iterator[str]:
    yield (
        "Whatever the inner estimator, its loss, constraints or network compute, the effect of the"
        f" first error dies out at {at_least(figures.error.rate, 'per second')} or faster if no due"
        " sample is missed."
    )
    yield _settles(figures, model, figures.error.settled)
    yield _peaks(figures, model)
    if lossy := figures.with_misses:
        yield (
            "With missed samples, while TOO_MANY_MISSED stays clear, the rate is"
            f" {at_least(lossy.rate, 'per second')} and the bounds are:"
            f" {_listed(model, lossy.settled)}."
        )
    if not figures.has_jumps:
        yield "Without noise, disturbance and rounding, the error tends to zero."
    yield _arithmetic(figures, model)
    # What is proved of a first error is proved for the start of the cycle only.
    when = "step" if figures.cycle == 1 else f"multiple of {figures.cycle} steps"
    yield (
        "While TOO_MANY_MISSED is set the inner estimate passes unsupervised, and nothing is"
        f" claimed. After a break of the assumptions the claim starts afresh at any later {when},"
        " with the observer's error for that step as the first error. The bound that the error"
        " never exceeds does not, since the supervisor's radius may have grown."
    )

"""The certificate of a linear, neural or adaptive observer, in words."""

import math
from collections.abc import Iterator

import numpy as np

from rtobs.base.errors import counted
from rtobs.certificates.claim import RISK, Claim, at_least, at_most
from rtobs.certificates.figures import ObserverFigures, OtherSteps, Regional
from rtobs.certificates.wording import controller, shared
from rtobs.certificates.wording.phrases import allowed, promised, unknown_terms
from rtobs.model.model import Model

_NEARLY_SETTLED = 0.1


def claim(figures: ObserverFigures) -> Claim:
    model, missed = figures.assumed.model, figures.missed_in_a_row
    common = shared.claim_of(
        figures, _headline(figures, model), _assumes(figures, model), _concludes(figures, model)
    )
    return common.changed(
        regional=common.regional or isinstance(figures.controlled, Regional),
        missed_in_a_row=missed,
        holds_terms=figures.holds_terms,
        produced_errors=shared.named(model, figures.produced),
        likely_bounds=shared.named(model, figures.likely),
        transient_bounds=shared.named(model, figures.error.transient),
        missed_bounds=shared.named(model, figures.with_misses if missed else None),
    )


def _headline(figures: ObserverFigures, model: Model) -> Iterator[str]:
    if figures.learning:
        yield "The error is ultimately bounded, and the learned weights stay bounded."
    else:
        where = "" if figures.region is None else ", within a region"
        yield f"The initial error decays at {at_least(figures.error.rate)}/s or faster{where}."
    yield from shared.bounds_in_brief(figures, model)
    if figures.holds_terms:
        missing = ", ".join(figures.without_range)
        remedy = f"give a range to {missing}" if missing else "narrow the ranges, or shorten dt"
        remedy = "raise the states' noise_bound" if model.delayed else remedy
        yield (
            "This is for the model with its nonlinear terms held over each step. To cover the"
            f" differential equation, {remedy}."
        )
    if figures.learning:
        return
    if missed := figures.missed_in_a_row:
        yield f"Wider bounds cover an occasional gap of up to {counted(missed, 'sample')}."
    else:
        yield "No sample may be missed."
    if figures.controlled:
        yield controller.headline(figures.controlled, figures, model)


def _assumes(figures: ObserverFigures, model: Model) -> Iterator[str]:
    assumed, step = figures.assumed, "the model's exact step"
    if figures.holds_terms:
        step = "the stored discrete model's step (which holds its nonlinear terms)"
    elif figures.with_rounding is not None:
        step += " (with its coefficients as stored, for the bounds that leave out rounding)"
    elif not figures.covers_rounding:
        step += " (with its coefficients as stored)"
    yield from shared.assumptions(figures, model, step, "the claim starts afresh there")
    yield "The inputs that you pass in are those that really act."
    if any(side.is_finite for side in assumed.box.values()):
        yield "The model's prediction from the true state stays in range too, all through the step."
    if not figures.covers_rounding:
        yield f"Inputs, estimates and innovations stay below {figures.largest:g} in size."
        if figures.rounds_sensors:
            yield "A sample's error is measured from its equation with the coefficients as stored."
    if missed := figures.missed_in_a_row:
        yield (
            f"A sample is missing or off its schedule on at most {counted(missed, 'step')} in a"
            f" row, and it takes {counted(figures.penalty, 'regular step')} to make up for each."
            " Otherwise TOO_MANY_MISSED is set."
        )
    else:
        yield "No sample is missing or off its schedule. Otherwise TOO_MANY_MISSED is set."
    if assumed.has_periodic_sensor or assumed.periodic:
        yield "For angles that wrap, the samples and initial estimates are within one turn of 0."
    if figures.controlled:
        yield from controller.assumes(figures.controlled, figures, model)
    if learning := figures.learning:
        sizes = unknown_terms(model, learning.unknown)
        yield f"The limits on each step include the unknown terms, with the sizes {sizes}."
        if model.delayed:
            yield (
                f"Each delay is what the model says, up to {learning.delay:g} s, however fast it"
                " varies. A delayed state is interpolated linearly between steps, and held over"
                " the step. Before the start, the plant was within the initial error of the"
                " initial estimate."
            )


def _concludes(figures: ObserverFigures, model: Model) -> Iterator[str]:
    error = figures.error
    yield shared.settles(figures, model)
    if figures.produced is not None:
        yield (
            "A search within these assumptions produced the following errors, so no true bound is"
            f" smaller: {allowed(model, figures.produced)}."
        )
    if figures.likely is not None:
        yield (
            "If the noise is instead Gaussian and white, at the spec's levels, these bounds apply"
            f" in the long run, when no initial error is left: {promised(model, figures.likely)}."
            f" In any one step, each is exceeded with a probability of at most {RISK:g}. They leave"
            " out rounding, outliers, load steps and missed samples."
        )
    excess = (error.transient / (_NEARLY_SETTLED * error.settled))[: len(model.states)]
    settling = math.log(max(1.0, np.max(excess))) / error.rate
    yield (
        f"{'Any' if figures.start is None else 'The'} initial error dies out at least as fast as"
        f" exp(-{at_least(error.rate)} t). {shared.peaks(figures, model)} It is then within"
        f" {_NEARLY_SETTLED:.0%} of its final bounds after {at_most(settling, 's')} at the latest."
    )
    if figures.missed_in_a_row:
        yield (
            "If samples are missed as allowed, that initial error still dies out, but at no stated"
            f" rate. The error then never exceeds: {promised(model, figures.peak_with_misses)}."
            f" It settles within: {promised(model, figures.with_misses)}."
        )
    yield shared.arithmetic(figures, model)
    if figures.region is not None:
        yield (
            "The proof covers the network only in a region, which the error never leaves. That"
            f" region lies within: {promised(model, figures.region)}. Nothing is claimed from a"
            " larger initial error, or after a larger disturbance."
        )
    if figures.other_steps:
        yield from _other_steps(figures.other_steps)
    if figures.controlled:
        yield controller.concludes(figures.controlled, figures, model)
    elif model.spec.controller and not figures.learning:
        yield "The controller's loop is not certified, but these bounds hold for any input."
    if learning := figures.learning:
        yield (
            f"Whatever the samples, each weight stays within {learning.weight:g} and each learned"
            " term stays within its bound. The figures above hold for any such term. Neither the"
            " error nor the weights are claimed to converge."
        )


def _other_steps(other: OtherSteps) -> Iterator[str]:
    yield (
        "The continuous-time LMI of Chen et al. holds too, with its sign corrected. It says nothing"
        " about a fixed step, noise or missed samples."
        if other.continuous
        else "No solution of the continuous-time LMI of Chen et al. was found for this network."
    )
    if other.longest:
        yield (
            f"The largest certified dt is {at_least(other.longest, 's')}. At that step, with the"
            " correction scaled in proportion, the initial error still dies out."
        )

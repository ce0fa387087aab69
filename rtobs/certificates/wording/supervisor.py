"""The certificate of an EKF or an MHE under its supervising observer, in words."""

from collections.abc import Iterator

from rtobs.certificates.claim import Claim, at_least
from rtobs.certificates.figures import SupervisorFigures
from rtobs.certificates.wording import shared
from rtobs.certificates.wording.phrases import promised
from rtobs.model.model import Model


def claim(figures: SupervisorFigures) -> Claim:
    model, lossy = figures.assumed.model, figures.with_misses
    return shared.claim_of(
        figures, _headline(figures, model), _assumes(figures, model), _concludes(figures, model)
    ).changed(missed_bounds=shared.named(model, lossy.settled if lossy else None))


def _headline(figures: SupervisorFigures, model: Model) -> Iterator[str]:
    first = "any" if figures.start is None else "a nearby"
    yield f"An observer supervises the estimate, which converges from {first} first estimate."
    yield from shared.bounds_in_brief(figures, model)


def _assumes(figures: SupervisorFigures, model: Model) -> Iterator[str]:
    dynamics, step = model.dynamics, "the model's step"
    if not dynamics.discrete.all():
        steps = f"{dynamics.substeps} x {dynamics.method.replace('rk', 'RK')}"
        method = "zero-order hold" if dynamics.is_exact else steps
        step = f"the model's discrete step ({method}, with its stored coefficients)"
    # The first error is proved for the start of the cycle only.
    yield from shared.assumptions(figures, model, step, "it counts as a broken assumption")
    if bounded := ", ".join(map(str, figures.assumed.constraints)):
        yield f"These true states stay within their bounds: {bounded}."
    if figures.debt_limit:
        costs = ", ".join(map("{} for {}".format, figures.costs, model.sensors))
        yield (
            f"Few samples are missed. Each miss adds to a count ({costs}), each step takes 1 off"
            f" it, and it stays at or below {figures.debt_limit}. Otherwise TOO_MANY_MISSED is set."
        )
    else:
        yield "No sample that is due is missed. Otherwise TOO_MANY_MISSED is set."
    yield "A sample that is off its schedule may have any error, because only the filter uses it."
    if figures.covers_rounding or figures.with_rounding is not None:
        yield (
            "For rounding to be covered, the first estimate is within the ranges."
            if figures.start is None
            else "Samples and first estimates of angles are within two turns of zero."
        )


def _concludes(figures: SupervisorFigures, model: Model) -> Iterator[str]:
    yield (
        "If no sample that is due is missed, the initial error decays at"
        f" {at_least(figures.error.rate)}/s or faster. This holds whatever the filter computes,"
        " with any loss, constraints or network."
    )
    yield shared.settles(figures, model)
    yield shared.peaks(figures, model)
    if lossy := figures.with_misses:
        yield (
            "If samples are missed but TOO_MANY_MISSED stays clear, the initial error decays at"
            f" {at_least(lossy.rate)}/s or faster, and the error settles within:"
            f" {promised(model, lossy.settled)}."
        )
    if not figures.has_jumps:
        yield "Without noise, disturbances and rounding, the error tends to zero."
    yield shared.arithmetic(figures, model)
    when = "step" if figures.cycle == 1 else f"multiple of {figures.cycle} steps"
    yield (
        "While TOO_MANY_MISSED is set, the filter's estimate passes unsupervised and nothing is"
        f" claimed. After a broken assumption, the claim starts afresh at any later {when}, with"
        " the observer's error for that step as the initial error. The bound that the error never"
        " exceeds does not start afresh, because the supervisor may have loosened its hold."
    )

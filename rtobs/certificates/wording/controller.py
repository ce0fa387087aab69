"""What an observer's certificate adds about its network controller."""

from collections.abc import Iterator

from rtobs.certificates.claim import at_least, at_most
from rtobs.certificates.figures import Figures, Regional, Transient
from rtobs.certificates.wording.phrases import allowed, promised
from rtobs.model.model import Model


def headline(loop: Transient, figures: Figures, model: Model) -> str:
    rate = at_least(loop.rate)
    text = f"If no sample is missed, the controlled state decays at {rate}/s or faster."
    if isinstance(loop, Regional):
        text += (
            f" It must start from within {allowed(model, loop.start)},"
            f" {_after_waiting(loop, figures, model)}."
        )
    return text


def _after_waiting(loop: Regional, figures: Figures, model: Model) -> str:
    return (
        f"once the observer has run for {at_most(loop.wait)} s from an initial error within"
        f" {allowed(model, figures.first_error)}"
    )


def assumes(loop: Transient, figures: Figures, model: Model) -> Iterator[str]:
    yield (
        "For the controller's bounds, you apply its command for each step's estimate in that same"
        " step, and every sample is on schedule. Only the observer's bounds allow missed samples."
        " The bounds on the state are for the instants of the steps."
    )
    is_clipped = any(figures.assumed.box[node].is_finite for node in model.u)
    if is_clipped and not isinstance(loop, Regional):
        yield "No command needs clipping to its range. Otherwise OUT_OF_RANGE is set."


def concludes(loop: Transient, figures: Figures, model: Model) -> str:
    start, peak = allowed(model, loop.start), promised(model, loop.transient)
    settled, decay = promised(model, loop.settled), f"exp(-{at_least(loop.rate)} t)"
    if isinstance(loop, Regional):
        return (
            f"The controller may take over {_after_waiting(loop, figures, model)}, with every"
            " sample on schedule. It may also do so as soon as the error stays within:"
            f" {allowed(model, loop.errors)}. The state must then be within: {start}. From there,"
            f" and while no sample is missed, the state never exceeds: {peak}. It settles within:"
            f" {settled}. Any excess over that is at most {decay} times the peak. Clipping is"
            " covered, but the controller's own rounding is not."
        )
    return (
        "Under the controller, if every sample is on schedule, the state settles within:"
        f" {settled}. Any excess over that dies out at least as fast as {decay}. If the state"
        f" starts within {start}, and the error within {allowed(model, figures.first_error)}, the"
        f" excess is at most that factor times: {peak}. The controller's own rounding is not"
        " covered."
    )

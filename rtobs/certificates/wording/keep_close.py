"""A network controller's distance from its reference model, in words."""

from collections.abc import Iterator

from rtobs.certificates.claim import Claim, at_most
from rtobs.certificates.figures import Gain, KeepCloseFigures


def claim(figures: KeepCloseFigures) -> Claim:
    outputs = figures.outputs
    name = max(outputs, key=lambda name: outputs[name].gamma.value)
    largest = ", which has the largest" if len(outputs) > 1 else ""
    return Claim(
        headline="The distance from the reference model is bounded. Its L2 gain gamma is at most"
        f" {at_most(outputs[name].gamma.value)} for {name}{largest}.",
        regional=True,
        assumptions=[*_assumes(figures)],
        conclusions=[*_concludes(figures)],
        error_bounds={name: output.envelope for name, output in outputs.items()},
    )


def _assumes(figures: KeepCloseFigures) -> Iterator[str]:
    yield (
        "The plant follows the spec's equations, with their constants and their values at rest"
        " worked out in double precision."
    )
    if held := figures.held:
        yield (
            f"The generated {held.precision} code reads the true states every {held.dt} s. Its"
            " command acts at once, and is held over the step. Its rounding, which is at most"
            f" {at_most(held.rounding)}, is covered."
        )
        yield "The references are constant over each step."
    else:
        trim = ""
        if figures.trimmed is not None:
            trim = (
                " Its offset from the ideal law at rest, which is at most"
                f" {at_most(figures.trimmed)}, is subtracted."
            )
        yield (
            f"The network acts in continuous time and exact arithmetic.{trim} To cover the"
            " firmware's step and rounding, set hold = true under [controller]."
        )
    yield from (f"{name} stays within {ends}." for name, ends in figures.ranges.items())
    yield from (f"{name} {text}." for name, text in figures.uncertainties.items())
    starts = [f"{name} within {ends}" for name, ends in figures.starts.items()]
    where = f"{', '.join(starts)}, and any other state at 0" if starts else "every state at 0"
    yield f"The plant and the reference model start together, with {where}."


def _concludes(figures: KeepCloseFigures) -> Iterator[str]:
    for name, output in figures.outputs.items():
        yield (
            f"{name} is never more than {at_most(output.envelope, output.unit)} from its value in"
            " the reference model."
        )
        yield (
            "From rest and up to any time T, that difference has an L2 norm of at most"
            f" {_times_norm(output.gamma)} (gamma), and a peak of at most"
            f" {_times_norm(output.sigma)} (sigma). Here ||r|| is the L2 norm of the references."
        )
    reaches = ", ".join(f"|{name}| <= {at_most(reach)}" for name, reach in figures.reach.items())
    yield f"Both loops stay within the ranges that the proof relies on: {reaches}."


def _times_norm(gain: Gain) -> str:
    floor = f" + {at_most(gain.floor)} sqrt(T)" if gain.floor else ""
    return f"{at_most(gain.value)} ||r||{floor}"

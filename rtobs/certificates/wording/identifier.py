"""The certificate of an online identifier, in words."""

from rtobs.certificates.claim import Claim, at_most
from rtobs.certificates.figures import IdentifierFigures


def claim(figures: IdentifierFigures) -> Claim:
    output, hidden = at_most(figures.output_weight), f"{figures.hidden_weight:g}"
    errors = ", ".join(f"{name} {at_most(bound, unit)}" for name, bound, unit in figures.errors)
    return Claim(
        headline=f"The output weights stay within {output}, and the hidden ones within {hidden}.",
        regional=False,
        assumptions=["Only the library's own functions change the state."],
        conclusions=[
            f"Whatever the samples, no output weight exceeds {output} in size, and no hidden weight"
            f" exceeds {hidden}. This is with each range scaled to [-1, 1], and includes"
            f" {figures.precision} rounding.",
            "Just after learning from a sample, the network is off that sample by at most:"
            f" {errors}. A gain above the present {figures.gain:g} shrinks this, down to rounding.",
            "The network learns from each value, unless that value or an argument is missing,"
            " learning is frozen, or the step sets OUT_OF_RANGE or (for an outlier)"
            " LARGE_INNOVATION.",
            "Nothing is claimed about the error anywhere else, or about a loop that uses the"
            " network.",
        ],
    )

"""What a checked certificate says, in words and in figures."""

from decimal import ROUND_CEILING, ROUND_FLOOR, Context

from rtobs.base.records import Record

RISK = 1e-9


class Claim(Record):
    """Made only by a successful check, and never stored."""

    headline: str
    regional: bool
    assumptions: list[str]
    conclusions: list[str]
    decay_rate: float | None = None
    """Per second."""
    error_bounds: dict[str, float] = {}
    """Per state, in its unit, once the initial error has died out."""
    only_convergence: list[str] = []
    """The states whose bound exceeds their range, or half a turn."""
    produced_errors: dict[str, float] = {}
    """The largest that a search within the assumptions produced. No true bound is smaller."""
    typical_errors: dict[str, float] = {}
    """Root mean square, modelled from the spec's noise."""
    likely_bounds: dict[str, float] = {}
    """Under Gaussian noise, each is exceeded in a step with a probability of at most `RISK`."""
    peak_bounds: dict[str, float] = {}
    """At every step on schedule, from the stated initial error."""
    transient_bounds: dict[str, float] = {}
    """The error is at most error_bounds + exp(-decay_rate t) times these."""
    missed_bounds: dict[str, float] = {}
    """As `error_bounds`, with samples missed as allowed."""
    disturbance_bounds: dict[str, float] = {}
    """How far the truth is assumed to stray from the model in a step."""
    holds_terms: bool = False
    """Whether that model holds its nonlinear terms over the step, unlike the spec's equations."""
    missed_in_a_row: int | None = None
    covers_rounding: bool | None = None


def at_most(bound: float, unit: str = "") -> str:
    """Three digits, rounded up, so that the printed bound is true as well."""
    return _printed(bound, unit, ROUND_CEILING)


def at_least(bound: float, unit: str = "") -> str:
    return _printed(bound, unit, ROUND_FLOOR)


def _printed(number: float, unit: str, rounding: str) -> str:
    rounded = Context(3, rounding).create_decimal(repr(float(number)))
    return f"{float(rounded):g} {unit}".rstrip()

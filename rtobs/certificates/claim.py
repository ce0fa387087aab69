"""What a checked certificate says, in words and in figures."""

from decimal import ROUND_CEILING, ROUND_FLOOR, Context

from rtobs.base.records import Record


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

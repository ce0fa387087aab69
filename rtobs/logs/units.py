"""Convert the unit that a column states into the spec's, with Pint."""

import math
import re
from functools import cache
from itertools import product
from typing import Any

_UNSTATED = {"", "-", "--", "n/a"}
_LONGEST = 40
# What engineers mean by symbols that Pint lacks, or gives to something else, such as g to the gram.
_CUSTOMARY = {
    "c": "degC",
    "f": "degF",
    "k": "K",
    "v": "V",
    "mv": "mV",
    "a": "A",
    "ma": "mA",
    "g": "standard_gravity",
    "mg": "millistandard_gravity",
    "dps": "(deg/s)",
    "mdps": "(millidegree/s)",
    "kmh": "(km/h)",
    "nm": "(N*m)",
    "mnm": "(mN*m)",
    "rev": "turn",
    "r": "turn",
    "degc": "degC",
    "degf": "degF",
    "pct": "percent",
}
_SPELLINGS = (
    (r"\N{DEGREE CELSIUS}", "degC"),
    (
        r"(?i)(?:\N{DEGREE SIGN}|\N{MASCULINE ORDINAL INDICATOR}|\ufffd|deg(?:rees?)?) ?([CF])\b",
        r"deg\1",
    ),
    (r"\N{MASCULINE ORDINAL INDICATOR}", "deg"),
    (r"(?<=[^\W\d])(-?\d)|\*\*(-?\d)", r"^\1\2"),
    (r"(?<=[^\W\d])[-.](?=[^\W\d])", "*"),
)
# Pint evaluates arithmetic, so a header such as 9^9^9^9 must never reach it.
_ARITHMETIC = re.compile(r"(?<!\^)(?<!\^-)(?!^1(/|$))\d|\d\s*(\^|\*\s*\*)")


class Unrelated(ValueError):
    """One of the two is no unit, or they measure different things."""


def conversion(stated: str, own: str) -> tuple[float, float]:
    """The scale and the offset. Raises `ValueError` with the reason if there are none."""
    if {stated, own} & _UNSTATED or stated.replace(" ", "") == own.replace(" ", ""):
        return 1.0, 0.0
    is_alike = stated.casefold() == own.casefold()
    pairs = product(_readings(stated), _readings(own))
    for theirs, ours in ((a, b) for a, b in pairs if a.dimensionality == b.dimensionality):
        quantity = _registry().Quantity
        # To Pint a radian is a plain number, so it would take 1 Hz for 1 rad/s.
        if quantity(1, theirs).to_root_units().units != quantity(1, ours).to_root_units().units:
            raise ValueError("only one of them says what is counted")
        zero, one = (quantity(value, theirs).m_as(ours) for value in (0.0, 1.0))
        scale = float(f"{one - zero:.{12 if zero else 15}g}")
        if is_alike and scale != 1:
            raise ValueError("they differ only in their capitals")
        if 0 < scale < math.inf:
            return scale, float(f"{zero:.15g}")
    if is_alike:
        return 1.0, 0.0
    raise Unrelated("no conversion between them is known")


def is_unit(text: str) -> bool:
    return bool(_readings(text))


def _readings(text: str) -> list[Any]:
    """The units that the text could mean, Pint's own reading first."""
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    if len(text) > _LONGEST or _ARITHMETIC.search(text):
        return []
    words = re.compile(r"[^\W\d]+")
    customary = words.sub(lambda word: _CUSTOMARY.get(word[0].lower(), word[0]), text)
    # Lower case would turn mega into milli.
    lowered = words.sub(lambda word: word[0] if word[0][0] == "M" else word[0].lower(), text)
    magnetic = re.sub(r"^(m?)(G|Gs|[Gg]auss)$", r"\1si_gauss", text)
    units = map(_parse, dict.fromkeys((text, customary, magnetic, lowered)))
    return [unit for unit in units if unit is not None]


def _parse(text: str) -> Any:
    registry = _registry()
    try:
        unit = registry.parse_units(text)
        registry.Quantity(1, unit).to_root_units()
    except Exception:  # Its parser raises errors of many kinds.
        return None
    return unit


@cache
def _registry() -> Any:
    import pint  # It starts slowly, and most logs never need it.

    registry: Any = pint.UnitRegistry()
    registry.define("si_gauss = 1e-4 * tesla")
    return registry

"""Activations: how each is computed, and the slopes that certificates may assume of it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator

from rtobs.base.errors import suggest
from rtobs.codegen import ops
from rtobs.codegen.expr import Expr


@dataclass(frozen=True)
class Activation:
    """Every chord's slope lies in `sector`, and the slope has a single peak."""

    build: Callable[[Expr], Expr]
    sector: tuple[float, float]
    slope_at_zero: float
    at_zero: float = 0.0


def _leaky_relu(leak: float) -> Activation:
    mean, half = (1 + leak) / 2, (1 - leak) / 2
    # Widened, since the two coefficients are rounded, perhaps to float32.
    sector = max(0.0, leak - 2.0**-22), 1 + 2.0**-22
    return Activation(lambda s: mean * s + half * abs(s), sector, mean)


def _fal(power: float) -> Activation:
    """Han's function with delta = 1: s up to 1, and a signed power of |s| from there on."""
    return Activation(lambda s: s * ops.power(ops.maximum(abs(s), 1.0), power - 1), (0, 1), 1)


_FAMILIES = {"leaky_relu": _leaky_relu, "fal": _fal}


class _Catalogue(dict[str, Activation]):
    def __missing__(self, name: str) -> Activation:
        """A family's member, such as `leaky_relu(0.2)`."""
        match = re.fullmatch(r"(\w+)\(\s*(\d*\.?\d+(?:e-?\d+)?)\s*\)", name)
        if not match or match[1] not in _FAMILIES:
            raise ValueError(f"unknown activation {name!r}. {suggest(name, self)}")
        if not 0 < float(match[2]) < 1:
            raise ValueError(f"the number in activation {name!r} must be between 0 and 1")
        return _FAMILIES[match[1]](float(match[2]))


# An absolute value is one instruction and a comparison is four. The next layer absorbs the 0.5.
ACTIVATIONS = _Catalogue(
    hardtanh=Activation(lambda s: 0.5 * (abs(s + 1) - abs(s - 1)), (0, 1), 1),
    relu=Activation(lambda s: 0.5 * (s + abs(s)), (0, 1), 0.5),
    leaky_relu=_leaky_relu(0.01),
    tanh=Activation(ops.tanh, (0, 1), 1),
    sigmoid=Activation(ops.sigmoid, (0, 0.25), 0.25, at_zero=0.5),
    fal=_fal(0.5),
)


def _known(name: str) -> str:
    ACTIVATIONS[name]
    return name


ActivationName = Annotated[str, AfterValidator(_known)]

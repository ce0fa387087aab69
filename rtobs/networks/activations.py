"""Activations: how each is computed, and the sector that certificates may assume of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator

from rtobs.codegen import ops
from rtobs.codegen.errors import suggest
from rtobs.codegen.expr import Expr
from rtobs.codegen.kernels.catalogue import KERNELS


@dataclass(frozen=True)
class Activation:
    """`sector` (a, b) promises that the result lies between a s and b s.

    As computed, it is within `rounding` (1 + |s|) units of roundoff of a function that keeps that
    promise and has no slope above 1.
    """

    build: Callable[[Expr], Expr]
    sector: tuple[float, float] | None
    slope_at_zero: float
    rounding: float = 0.0


# An absolute value is one instruction and a comparison is four. The next layer absorbs the 0.5.
ACTIVATIONS = {
    "hardtanh": Activation(lambda s: 0.5 * (abs(s + 1) - abs(s - 1)), (0, 1), 1, rounding=3),
    "relu": Activation(lambda s: 0.5 * (s + abs(s)), (0, 1), 0.5),
    "tanh": Activation(ops.tanh, (0, 1), 1, rounding=KERNELS["tanh"].relative),
    "sigmoid": Activation(ops.sigmoid, None, 0.25),
}


def _known(name: str) -> str:
    if name not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}. {suggest(name, ACTIVATIONS)}")
    return name


ActivationName = Annotated[str, AfterValidator(_known)]

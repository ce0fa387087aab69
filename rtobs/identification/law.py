"""The numbers of an identifier, and the bounds that they guarantee.

Arguments and values are scaled so that their ranges become [-1, 1]. With xa = (x, 1),
s = (tanh(N xa), 1) and e = y - M's, one update is

    M = min(1, R / |M|) M,      M += k s e' / (1 + k |s|^2)
    N += rate min(1, k) ((1 - tanh^2) * (M e)) xa' / (1 + |xa|^2 |M|^2)

where N moves at the start of the next update, and a neuron stays put rather than leave its ball.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from rtobs.base.errors import CheckFailed
from rtobs.base.floats import Floats
from rtobs.base.records import Count, Numbers, Range, Record
from rtobs.certificates.claim import Claim
from rtobs.certificates.figures import IdentifierFigures
from rtobs.certificates.wording.identifier import claim
from rtobs.codegen.precision import Precision
from rtobs.codegen.program import Label

REACH = 2.0
"""Samples are learned from up to this far out, where the range ends at 1."""
HIDDEN_RADIUS = 16.0
MOST_SIGNALS = 64


def _power_of_two(count: int) -> int:
    if count & (count - 1):
        raise ValueError("must be 0 or a power of two, such as 64")
    return count


def _moderate(ends: tuple[float, float]) -> tuple[float, float]:
    size = max(map(abs, ends))
    if not (size < 1e15 and ends[1] - ends[0] > max(1e-15, 1e-5 * size)):
        raise ValueError("the range is too narrow or too far from zero; shift or rescale it")
    return ends


Gain = Annotated[float, Field(strict=True, ge=1e-6, le=1e9)]
Ranges = Annotated[
    list[Annotated[Range, AfterValidator(_moderate)]], Field(min_length=1, max_length=MOST_SIGNALS)
]


class LawSettings(Record):
    hidden: Annotated[Count, Field(le=256)] = 16
    gain: Gain = 1000.0
    rate: Annotated[float, Field(strict=True, ge=0, le=100)] = 1.0
    radius: Annotated[float, Field(strict=True, ge=1, le=1000)] = 8.0
    replay: Annotated[Count, Field(le=4096), AfterValidator(_power_of_two)] = 64
    replay_gain: Gain = 1.0
    seed: Count = 0


class Law(LawSettings):
    arguments: Ranges
    values: Ranges
    first_layer: Numbers
    """N at the start: a row per neuron, ending in its bias."""

    @model_validator(mode="after")
    def _shape_agrees(self) -> Self:
        shape = self.hidden, len(self.arguments) + 1
        if self.first_layer.shape != shape and (self.hidden or self.first_layer.size):
            raise ValueError(f"first_layer must have the shape {shape}")
        return self

    @classmethod
    def drawn(cls, settings: LawSettings, arguments: object, values: object) -> "Law":
        """Each neuron starts with its steep part across a random point of the box."""
        own = {key: value for key, value in settings if key in LawSettings.model_fields}
        empty = {"arguments": arguments, "values": values, "hidden": 0, "first_layer": []}
        law, rng = cls.parse(own | empty), np.random.default_rng(settings.seed)
        shape = settings.hidden, len(law.arguments)
        slopes = rng.standard_normal(shape)
        slopes *= 1.5 / np.linalg.norm(slopes, axis=1, keepdims=True)
        biases = (slopes * rng.uniform(-1, 1, shape)).sum(axis=1)
        layer = np.round(np.column_stack([slopes, biases]) * 256) / 256
        return law.changed(hidden=settings.hidden, first_layer=layer)

    def weight_bound(self, precision: Precision) -> float:
        """An update adds at most y^2 to the squared length of a column of M.

        For with c = k / (1 + k |s|^2) and a = M's, it adds 2c(y - a)a + c^2 |s|^2 (y - a)^2, and
        c |s|^2 < 1 makes that at most c (y^2 - a^2), while |s| >= 1 makes c < 1.
        """
        outputs = len(self.values)
        rounding = 24 * ((self.hidden + 1) * outputs + 16) * precision.roundoff
        return math.sqrt(self.radius**2 + outputs * REACH**2) * (1 + rounding)

    def error_bounds(self, precision: Precision) -> Floats:
        """Of each value at the sample just learned, which is (y - M's) / (1 + k |s|^2) off."""
        k, n, unit = self.gain, self.hidden, precision.roundoff
        length = min(max(1.0, k**-0.5), math.sqrt(n + 1))  # Where |s| / (1 + k |s|^2) peaks.
        exact = REACH / (1 + k) + self.weight_bound(precision) * length / (1 + k * length**2)
        largest = (self.radius + REACH * math.sqrt(len(self.values))) * math.sqrt(n + 1)
        scaled = 1.001 * exact + (4 * n + 32) * unit * largest
        middle, half = centred(self.values)
        return np.asarray(half * scaled + 8 * unit * (abs(middle) + half * (REACH + scaled)))

    def claim(self, precision: Precision, values: Sequence[Label]) -> Claim:
        if not (abs(self.first_layer) <= HIDDEN_RADIUS).all():
            raise CheckFailed(f"A hidden weight starts beyond its bound of {HIDDEN_RADIUS:g}.")
        pairs = zip(values, self.error_bounds(precision), strict=True)
        errors = [(label.name, bound, label.doc) for label, bound in pairs]
        bound = self.weight_bound(precision)
        return claim(IdentifierFigures(bound, HIDDEN_RADIUS, errors, self.gain, precision.name))


def centred(ranges: Sequence[tuple[float, float]]) -> tuple[Floats, Floats]:
    """The middle of each range, and half its width."""
    low, high = np.array(ranges).T
    return (low + high) / 2, (high - low) / 2

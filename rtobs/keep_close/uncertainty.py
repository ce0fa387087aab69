"""Uncertain blocks w = Delta(v), and the constraints that every member of each set obeys.

Each constraint is hard: it holds up to every final time, also under the weight exp(decay t).
docs/theory/keep-close.md derives them.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rtobs.base.records import Number, Positive, Range, Record
from rtobs.codegen import ops
from rtobs.codegen.expr import Expr, Value, symbol
from rtobs.keep_close.system import Obstacle, System
from rtobs.model.language import Formula
from rtobs.proofs.quadratic import LinearSignal, Product, Scalar

DELTAS_PER_BLOCK = 3
_DELAY_CORNER = Fraction(7, 2)  # At least the root of 12.
_WIRTINGER = Fraction(63662, 100000)  # At least 2 / pi.


class Realisation:
    """Gives the blocks' members their filters and their delay lines."""

    def __init__(self, time: Expr, bandwidth: float) -> None:
        self.time, self.bandwidth = time, bandwidth
        self.rates: dict[Expr, Expr] = {}
        self.delays: dict[Expr, tuple[Expr, float, Expr]] = {}

    def lag(self, signal: Expr, pole: Value) -> Expr:
        """1 / (s + pole) of the signal."""
        state = symbol(f"lag {len(self.rates)}")
        self.rates[state] = signal - pole * state
        return state

    def delayed(self, signal: Expr, longest: float, share: Expr) -> Expr:
        late = symbol(f"late {len(self.delays)}")
        self.delays[late] = signal, longest, share
        return late


class UncertainBlock(Record):
    input: Formula

    @property
    def gain(self) -> float:
        """The reference model takes w = gain v."""
        return 1.0

    @property
    def peak_gain(self) -> float:
        """|w| never exceeds this times the largest |v|."""
        return 1.0

    @property
    def fastest_decay(self) -> float:
        return math.inf

    @property
    def extreme_gains(self) -> tuple[float, float]:
        """The least and the most that a member's slope can be; a simulation's step must suit."""
        return 1.0, 1.0

    def constrain(self, system: System, v: LinearSignal, reach: float) -> LinearSignal:
        """Return w - gain v as a channel, and add what it obeys while |v| <= reach."""
        raise NotImplementedError

    def member(
        self, realisation: Realisation, v: Expr, deltas: Sequence[Expr], reach: float
    ) -> Expr:
        """w for some member of the set, chosen by normalised parameters in [0, 1]."""
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError


class _Ranged(UncertainBlock):
    range: Range
    nominal: Number | None = None

    @model_validator(mode="after")
    def _nominal_in_range(self) -> Self:
        if not self.range[0] <= self.gain <= self.range[1]:
            raise ValueError("nominal must lie within range")
        return self

    @property
    def gain(self) -> float:
        return sum(self.range) / 2 if self.nominal is None else self.nominal

    @property
    def peak_gain(self) -> float:
        return max(map(abs, self.range))

    @property
    def extreme_gains(self) -> tuple[float, float]:
        return self.range

    def _centred(
        self, system: System, v: LinearSignal
    ) -> tuple[LinearSignal, LinearSignal, LinearSignal]:
        """w less the middle of the range times v, its bound, and w - gain v."""
        low, high = map(Fraction, self.range)
        bound = v * ((high - low) / 2)
        channel = system.channel(bound)
        return channel, bound, channel + v * ((low + high) / 2 - Fraction(self.gain))

    def _between(self, share: Value) -> Value:
        return self.range[0] + (self.range[1] - self.range[0]) * share


class Sector(_Ranged):
    """w / v stays in `range`, and may vary in any way."""

    kind: Literal["sector"] = "sector"

    def constrain(self, system: System, v: LinearSignal, reach: float) -> LinearSignal:
        channel, bound, deviation = self._centred(system, v)
        system.bound_gain([channel], [bound])
        return deviation

    def member(
        self, realisation: Realisation, v: Expr, deltas: Sequence[Expr], reach: float
    ) -> Expr:
        wave = ops.sin(
            4 * realisation.bandwidth * deltas[1] * realisation.time + math.tau * deltas[2]
        )
        return v * self._between(ops.clip(16 * deltas[0] - 7.5 + 4 * wave, 0, 1))

    def describe(self) -> str:
        return f"is {self.input} times a gain that varies in any way within {list(self.range)}"


class Slope(_Ranged):
    """w is a fixed function of v that is 0 at 0, with every slope in `range`."""

    kind: Literal["slope"] = "slope"

    def constrain(self, system: System, v: LinearSignal, reach: float) -> LinearSignal:
        channel, bound, deviation = self._centred(system, v)
        _monotone(system, bound - channel, bound + channel)
        return deviation

    def member(
        self, realisation: Realisation, v: Expr, deltas: Sequence[Expr], reach: float
    ) -> Expr:
        knee = deltas[2] * deltas[2] * (reach if math.isfinite(reach) else 1.0)
        inner = ops.clip(v, -knee, knee)
        return inner * self._between(deltas[0]) + (v - inner) * self._between(deltas[1])

    def describe(self) -> str:
        return f"is a fixed function of {self.input}, 0 at 0, with slopes within {list(self.range)}"


class UncertainParameter(_Ranged):
    """w is v times an unknown constant in `range`."""

    kind: Literal["parameter"] = "parameter"

    def constrain(self, system: System, v: LinearSignal, reach: float) -> LinearSignal:
        # A constant commutes with filters, so the filtered pair keeps the ratio too.
        channel, bound, deviation = self._centred(system, v)
        small, large = system.bank(channel), system.bank(bound)
        system.bound_gain(small, large)
        if len(small) > 1:
            system.supply.append(Product(large, system.inequalities.skew(len(small)), small))
        return deviation

    def member(
        self, realisation: Realisation, v: Expr, deltas: Sequence[Expr], reach: float
    ) -> Expr:
        return v * self._between(deltas[0])

    def describe(self) -> str:
        return f"is {self.input} times a constant within {list(self.range)}"


class Saturation(UncertainBlock):
    """w is v clipped to `limits`. The reference model does not clip."""

    kind: Literal["saturation"] = "saturation"
    limits: Range

    @model_validator(mode="after")
    def _around_zero(self) -> Self:
        if not self.limits[0] < 0 < self.limits[1]:
            raise ValueError("limits must lie on both sides of 0; measure the input from its trim")
        return self

    @property
    def extreme_gains(self) -> tuple[float, float]:
        return 0.0, 1.0

    def constrain(self, system: System, v: LinearSignal, reach: float) -> LinearSignal:
        limit = min(-self.limits[0], self.limits[1])
        if reach <= limit:
            return LinearSignal()
        # The share that is cut off is largest at the end of the input's range.
        share = 1 - Fraction(limit) / Fraction(reach) if math.isfinite(reach) else Fraction(1)
        channel = system.channel(v * (share / 2))
        cut = channel + v * (share / 2)
        system.bound_gain([channel], [v * (share / 2)])
        _monotone(system, v - cut, cut)
        return cut * -1

    def member(
        self, realisation: Realisation, v: Expr, deltas: Sequence[Expr], reach: float
    ) -> Expr:
        return ops.clip(v, *self.limits)

    def describe(self) -> str:
        return f"is {self.input} clipped to {list(self.limits)}"


class UnmodelledDynamics(UncertainBlock):
    """w = Delta(s) v, where |Delta(s)| <= size |s / (s + corner)| wherever Re s >= -decay.

    Without a `corner` the bound is `size`. A gain alone says nothing of peaks, hence the `decay`.
    """

    kind: Literal["dynamics"] = "dynamics"
    size: Positive
    decay: Positive
    corner: Positive | None = None

    @model_validator(mode="after")
    def _corner_is_faster(self) -> Self:
        if self.corner is not None and self.corner <= self.decay:
            raise ValueError("corner must be above decay")
        return self

    @property
    def gain(self) -> float:
        return 0.0

    @property
    def peak_gain(self) -> float:
        return math.inf

    @property
    def fastest_decay(self) -> float:
        return 2 * self.decay

    @property
    def extreme_gains(self) -> tuple[float, float]:
        return -self.size, self.size

    def constrain(self, system: System, v: LinearSignal, reach: float) -> LinearSignal:
        if system.decay > self.fastest_decay:
            raise Obstacle("the proof decays faster than the unmodelled dynamics.")
        return _contraction(
            system, (v - system.lag(v, self.corner) if self.corner else v) * self.size
        )

    def member(
        self, realisation: Realisation, v: Expr, deltas: Sequence[Expr], reach: float
    ) -> Expr:
        shaped = v - self.corner * realisation.lag(v, self.corner) if self.corner else v
        pole = realisation.bandwidth * ops.exp(6 * deltas[1] - 4.5)
        all_pass = 2 * pole * realisation.lag(shaped, pole + self.decay) - shaped
        return self.size * ops.clip(4 * deltas[0] - 2, -1, 1) * all_pass

    def describe(self) -> str:
        bound = f"{self.size}" + (f" |s / (s + {self.corner})|" if self.corner else "")
        return (
            f"is {self.input} through a linear system that starts at rest, with a gain of at most"
            f" {bound} wherever Re s >= -{self.decay}"
        )


class Delay(UncertainBlock):
    """w is v, late by a constant time of up to `longest`; v is 0 before the start."""

    kind: Literal["delay"] = "delay"
    longest: Positive

    @property
    def fastest_decay(self) -> float:
        return 0.4 / self.longest

    def constrain(self, system: System, v: LinearSignal, reach: float) -> LinearSignal:
        growth, corner = _growth(system, self.longest / 2), _DELAY_CORNER / Fraction(self.longest)
        deviation = _contraction(system, (v - system.lag(v, corner)) * (_DELAY_CORNER * growth))
        system.bound_gain([v + deviation], [v * growth])
        return deviation

    def member(
        self, realisation: Realisation, v: Expr, deltas: Sequence[Expr], reach: float
    ) -> Expr:
        return realisation.delayed(v, self.longest, deltas[0])

    def describe(self) -> str:
        return f"is {self.input}, late by a constant time of up to {self.longest} s (0 until then)"


Uncertainty = Annotated[
    Sector | Slope | UncertainParameter | Saturation | UnmodelledDynamics | Delay,
    Field(discriminator="kind"),
]


def constrain_hold(
    system: System, ages: list[LinearSignal], rates: list[LinearSignal], step: float
) -> None:
    """`ages` are signals less their last samples, and `rates` those signals' derivatives."""
    system.bound_gain(
        ages, [rate * (_WIRTINGER * Fraction(step) * _growth(system, step)) for rate in rates]
    )
    ahead = [rate * 2 + age * system.decay for rate, age in zip(rates, ages, strict=True)]
    system.supply.append(Product(ages, system.inequalities.positive(len(ages)), ahead))


def _growth(system: System, time: Scalar) -> Fraction:
    """At least exp(decay time)."""
    exponent = Fraction(system.decay) * Fraction(time)
    if exponent > 0.5:
        raise Obstacle("the proof decays too fast for the delay or the step.")
    return 1 / (1 - exponent)


def _contraction(system: System, bound: LinearSignal) -> LinearSignal:
    """The output of a linear, time-invariant system of gain 1, which commutes with filters."""
    channel = system.channel(bound)
    system.bound_gain(system.bank(channel), system.bank(bound))
    return channel


def _monotone(system: System, p: LinearSignal, q: LinearSignal) -> None:
    """Zames and Falb's constraints for a static pair that rises together, through (0, 0)."""
    system.bound_sign(p, q)
    if system.pole is not None:
        pole = Fraction(system.pole) + Fraction(system.decay)
        system.bound_sign(q, p - system.lag(p, pole, system.pole))
        system.bound_sign(p, q - system.lag(q, pole, system.pole))

"""One step of a linear system closed by sector-bounded channels, and the inequality it obeys.

With V = e'Pe, a `StepProof` shows that V+ <= growth V + sum(inputs) for all inputs within 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from rtobs.base.floats import Floats
from rtobs.base.records import NonNegative, Numbers, Record
from rtobs.proofs.exact import Exact, is_positive_definite
from rtobs.proofs.rounding import SLACK


@dataclass(frozen=True)
class Step:
    """Rows over z = (e, w, inputs): `following` gives the next e, and `arguments` gives xi.

    Channel j is any w[j] between low[j] xi[j] and high[j] xi[j], and xi[j] uses only earlier
    channels. The rows are arrays while searching, and `Exact` for the proof.
    """

    following: Any
    arguments: Any
    low: Floats
    high: Floats

    @property
    def states(self) -> int:
        return int(self.following.shape[0])

    @property
    def channels(self) -> slice:
        return slice(self.states, self.states + len(self.low))

    @property
    def inputs(self) -> slice:
        return slice(self.channels.stop, self.following.shape[1])

    @cached_property
    def centred(self) -> Floats:
        """(e+, xi) from (e, d, inputs), where w = middle xi + radius d and so |d| <= |xi|."""
        change = np.eye(self.following.shape[1])
        driven = np.diag((self.high + self.low) / 2) @ self.arguments
        loop = np.eye(len(self.low)) - driven[:, self.channels]
        driven[:, self.channels] = np.diag((self.high - self.low) / 2)
        change[self.channels] = np.linalg.solve(loop, driven)
        return np.asarray(np.vstack([self.following, self.arguments]) @ change)

    def about_middle(self) -> "Step":
        """An exact step, with each channel less the middle of its sector times its argument.

        Bounds on the channels then keep the signs of their linear parts. The new ends are rounded.
        """
        middle, axes = (self.high + self.low) / 2, np.eye(self.following.shape[1])
        change = (axes - (axes[:, self.channels] * middle) @ self.arguments).inverse()
        ends = self.low - middle, self.high - middle
        return Step(self.following @ change, self.arguments @ change, *ends)


class StepProof(Record):
    growth: NonNegative
    sectors: Numbers
    inputs: Numbers

    @property
    def supply(self) -> Fraction:
        return sum(map(Fraction, self.inputs.tolist()), Fraction(0))

    def holds(self, step: Step, before: Floats, after: Floats) -> bool:
        """Exactly, for an exact step, with P = `before` now and P = `after` one step later."""
        multipliers = (self.sectors, step.channels), (self.inputs, step.inputs)
        if any(m.shape != (at.stop - at.start,) or (m < 0).any() for m, at in multipliers):
            return False
        return is_positive_definite(self.slack(step, before, after, Exact))

    def slack(
        self, step: Step, before: Floats, after: Floats, matrix: Callable[[Floats], Any]
    ) -> Any:
        """The quadratic form over z that must be positive."""
        z = np.eye(step.following.shape[1])
        e, w, inputs = (matrix(z[at]) for at in (slice(step.states), step.channels, step.inputs))
        above = w - np.diag(step.low) @ step.arguments
        below = np.diag(step.high) @ step.arguments - w
        spent = step.following.T @ (after @ step.following) + above.T @ (
            np.diag(self.sectors) @ below
        )
        allowed = e.T @ (before @ e) * self.growth + inputs.T @ (np.diag(self.inputs) @ inputs)
        return allowed - spent


def largest_values(
    step: Step, rows: Exact, of_state: Callable[[Exact], Floats], input_size: float = 1.0
) -> Floats:
    """Bounds on |rows @ z| in an exact step, given `of_state`, which bounds rows over e alone."""
    state_part = np.eye(step.following.shape[1])[:, : step.states]
    gains = np.maximum(abs(step.low), abs(step.high))
    sizes = np.r_[
        np.zeros(step.channels.stop), np.full(step.inputs.stop - step.inputs.start, input_size)
    ]
    arguments, direct = abs(step.arguments.floats()), of_state(step.arguments @ state_part)
    for j, gain in enumerate(gains):
        sizes[step.states + j] = gain * (direct[j] + arguments[j] @ sizes)
    return np.asarray(SLACK * (of_state(rows @ state_part) + abs(rows.floats()) @ sizes))

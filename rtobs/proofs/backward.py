"""Bounds on each signal of a cycle of steps, by following a linear form back through time.

docs/theory/observer-proofs.md has the proof.

The signals are s = (e, xi). Any multipliers give a true bound,
so `follow` needs no trust: `Trace.of` recomputes what they leave over, with its rounding error.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rtobs.base.floats import Floats
from rtobs.proofs.dissipation import Step
from rtobs.proofs.lyapunov import slowest_decay
from rtobs.proofs.rounding import SLACK

_TIME_CONSTANTS = 9
_MOST_ENTRIES, _MOST_WORK = 6_000_000, 40_000_000  # Of one trace, and of all that are tried.
_MOST_TRACES, _MOST_SWEEPS = 12, 40
_WORTHWHILE = 0.997
_ULP, _UNDERFLOW = 2.0**-52, 1e-300
_TANH_ERROR = 256 * _ULP


@dataclass(frozen=True)
class Bounds:
    """At step k, |s| <= settled + decay^k transient. Each has a row for each step of the cycle."""

    settled: Floats
    transient: Floats
    decay: float
    first: Floats
    """On e at step 0."""


@dataclass(frozen=True)
class Cycle:
    """Steps in floats, each entry the nearest to the true one.

    A channel in `clipped` is w = clip(xi, -1, 1), and one in `smooth` is w = tanh(xi).
    """

    steps: Sequence[Step]
    clipped: NDArray[np.bool_]
    smooth: NDArray[np.bool_]

    @cached_property
    def following(self) -> Floats:
        return np.array([step.following for step in self.steps])

    @cached_property
    def arguments(self) -> Floats:
        return np.array([step.arguments for step in self.steps])

    @cached_property
    def signals(self) -> Floats:
        """The rows of s over z."""
        state = np.broadcast_to(np.eye(*self.following.shape[1:]), self.following.shape)
        return np.concatenate([state, self.arguments], axis=1)

    @property
    def saturates(self) -> NDArray[np.bool_]:
        return self.clipped | self.smooth

    def corners(self, reach: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """Two points (xi, w) which, with their negatives, span each graph where |xi| <= reach."""
        step, flat = self.steps[0], self.saturates
        top = np.where(self.smooth, np.tanh(reach), np.minimum(reach, 1))
        steep = np.where(flat, top, reach), np.where(flat, top, step.high * reach)
        return *steep, reach, np.where(flat, top, step.low * reach)

    def middle_slopes(self, reach: Floats) -> Floats:
        """Those of the line that lies closest to each graph."""
        xi, w, far_xi, far_w = self.corners(np.maximum(reach, _UNDERFLOW))
        return (w + far_w) / (xi + far_xi)

    def held(self, slopes: Floats) -> list[Step]:
        """The linear steps in which each channel keeps to one slope."""
        return [replace(s, low=own, high=own) for s, own in zip(self.steps, slopes, strict=True)]

    def horizon(self, slopes: Floats) -> int:
        """Long enough for an error to be forgotten, if that is not too much work."""
        held = self.held(slopes)
        wanted = _TIME_CONSTANTS / max(slowest_decay(held), 1e-9) + len(held) + held[0].states
        return int(min(wanted + 2, _MOST_ENTRIES // self.signals.size))

    def phases(self, horizon: int) -> NDArray[np.intp]:
        """Of the step that lies j steps before one of each phase."""
        return (np.arange(len(self.steps)) - np.arange(horizon)[:, None]) % len(self.steps)

    def follow(self, slopes: Floats, horizon: int) -> tuple[Floats, Floats]:
        """Lambda and mu, by step back, phase and signal, for mu = slopes t_w."""
        rows = self.signals
        n, w, phases = self.steps[0].states, self.steps[0].channels, self.phases(horizon)
        loop = np.linalg.inv(np.eye(slopes.shape[1]) - self.arguments[..., w] * slopes[:, None])
        gain, seen = slopes[..., None] * loop, self.arguments[..., :n]
        moves = self.following[..., :n] + self.following[..., w] @ gain @ seen
        products, span = np.empty((*phases.shape, n, n)), len(self.steps)
        products[0] = np.eye(n)
        for j in range(1, min(span + 1, horizon)):
            products[j] = products[j - 1] @ moves[phases[j]]
        while span + 1 < horizon:
            count = min(span, horizon - span - 1)
            products[span + 1 : span + 1 + count] = products[span] @ products[1 : 1 + count]
            span *= 2
        lam = (rows[..., :n] + rows[..., w] @ gain @ seen) @ products
        carried = lam[:-1] @ self.following[..., w][phases[1:]]
        return lam, np.concatenate([rows[None, ..., w], carried]) @ gain[phases]

    def forms(self, lam: Floats, mu: Floats) -> Floats:
        """t: the row, or the last lambda times F, plus mu X."""
        phases = self.phases(len(lam))
        carried = np.concatenate([self.signals[None], lam[:-1] @ self.following[phases[1:]]])
        return np.asarray(carried + mu @ self.arguments[phases])


@dataclass(frozen=True)
class BackwardTrace:
    """One inequality for each signal and phase, true for whatever bounds are known already."""

    cycle: Cycle
    noise: Floats
    lam: Floats
    mu: Floats
    weights: Floats
    """t_w."""
    leftover: Floats
    """Bounds on the weights that rounding leaves on e and on w."""

    @classmethod
    def of(cls, cycle: Cycle, lam: Floats, mu: Floats) -> Self:
        step, forms = cycle.steps[0], cycle.forms(lam, mu)
        sizes = [
            replace(s, following=abs(s.following), arguments=abs(s.arguments)) for s in cycle.steps
        ]
        slip = replace(cycle, steps=sizes).forms(abs(lam), abs(mu))
        slip *= (step.channels.stop + 8) * _ULP
        slip[..., : step.states] += abs(forms[..., : step.states] - lam)
        noise = (abs(forms[..., step.inputs]) + slip[..., step.inputs]).sum(axis=(0, 3))
        weights, leftover = forms[..., step.channels], slip[..., : step.channels.stop]
        return cls(cycle, noise, abs(lam), mu, weights.copy(), leftover.copy())

    @cached_property
    def _spill(self) -> Floats:
        """What rounding adds per unit of each signal's size, here and in a channel's cost."""
        step, spill = self.cycle.steps[0], self.leftover.copy()
        steepest = np.maximum(np.maximum(abs(step.low), abs(step.high)), self.cycle.saturates)
        spill[..., step.channels] += _TANH_ERROR * abs(self.weights)
        spill[..., step.channels] *= steepest
        spill[..., step.channels] += _TANH_ERROR * abs(self.mu)
        return spill

    @cached_property
    def _sensitivity(self) -> Floats:
        """How fast the cost of each step can grow with the bound on each signal."""
        step, flat, rises = self.cycle.steps[0], self.cycle.saturates, self._spill.copy()
        ends = np.where(flat, 0, step.low), np.where(flat, 1, step.high)
        rises[..., step.channels] += np.maximum(*(abs(self.weights * s - self.mu) for s in ends))
        return rises

    def settled(self, known: Floats) -> Floats:
        n, past = self.lam.shape[-1], known[self.cycle.phases(len(self.lam))]
        xi, w, far_xi, far_w = self.cycle.corners(past[:, :, None, n:])
        b, m = self.weights, self.mu
        channels = np.maximum(abs(b * w - m * xi), abs(b * far_w - m * far_xi)).sum(axis=(0, 3))
        spilt = (self._spill @ past[..., None]).sum(axis=(0, 3))
        tail = (self.lam[-1] @ past[-1, :, :n, None])[..., 0]
        return np.asarray(SLACK**2 * (self.noise + channels + spilt + tail) + _UNDERFLOW)

    def transient(self, known: Bounds) -> Floats:
        n, past = self.lam.shape[-1], known.transient[self.cycle.phases(len(self.lam))]
        older = (known.decay ** -np.arange(len(self.lam), dtype=float))[:, None, None]
        carried = (older * (self._sensitivity @ past[..., None])[..., 0]).sum(axis=0)
        tail = older[-1] * (self.lam[-1] @ past[-1, :, :n, None])[..., 0]
        early = (older * (self.lam @ known.first)).max(axis=0)
        return np.asarray(SLACK**2 * (carried + np.maximum(tail, early)) + _UNDERFLOW)

    def shrink(self, known: Bounds) -> Bounds:
        """Apply the inequalities until they gain no more. The same object if they gain nothing."""
        for _ in range(min(_MOST_SWEEPS, 2 + _MOST_WORK // 8 // self.leftover.size)):
            settled = self.settled(known.settled)
            if not (better := settled < _WORTHWHILE * known.settled).any():
                break
            transient = self.transient(known)
            better &= transient < 1e200
            known = replace(
                known,
                settled=np.where(better, settled, known.settled),
                transient=np.where(better, transient, known.transient),
            )
        return known


def tighten(cycle: Cycle, known: Bounds) -> Bounds:
    """Each trace takes the middle slopes for the bounds that the last one has left."""
    work, n = 0, cycle.steps[0].states
    with np.errstate(all="ignore"):
        for _ in range(_MOST_TRACES):
            slopes = cycle.middle_slopes(known.settled[:, n:])
            if (horizon := cycle.horizon(slopes)) <= len(cycle.steps):
                return known
            before = known.settled
            known = BackwardTrace.of(cycle, *cycle.follow(slopes, horizon)).shrink(known)
            work += horizon * cycle.signals.size
            gained = (known.settled < 0.98 * before).any()
            if work > _MOST_WORK / 4 or not (gained and cycle.saturates.any()):
                break
    return known

"""Bounds on each signal of a cycle of steps, by following a linear form back through time.

docs/theory/observer-proofs.md has the proof.

The signals are s = (e, xi). Any multipliers give a true bound,
so `follow` needs no trust: they are rounded to integers, and what they leave over is computed
exactly. From there on every term is positive, so `SLACK` covers the rounding of the sums.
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
_WORD_BITS, _LARGEST_POWER = 61, 300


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
        """Whole cycles: enough for an error to be forgotten, if that is not too much work."""
        held = self.held(slopes)
        wanted = _TIME_CONSTANTS / max(slowest_decay(held), 1e-9) + len(held) + held[0].states
        cycles = min(wanted / len(held) + 2, _MOST_ENTRIES // self.signals.size / len(held))
        return int(cycles) * len(held)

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


def _power_above(sizes: Floats) -> Floats:
    tame = np.clip(np.nan_to_num(sizes), 2.0**-_LARGEST_POWER, 2.0**_LARGEST_POWER)
    return np.asarray(np.ldexp(1.0, np.frexp(tame)[1]))


def _times(factors: Floats, matrices: Floats) -> Floats:
    """factors @ matrices, with the cycles' rows stacked into a few large products."""
    cycles, *places, rows, inner = factors.shape
    stacked = np.moveaxis(factors, 0, 2).reshape(*places, -1, inner) @ matrices
    return np.moveaxis(stacked.reshape(*places, cycles, rows, -1), 2, 0)


def _left_over(
    cycle: Cycle, slopes: Floats, lam: Floats, mu: Floats, sizes: Floats
) -> tuple[Floats, Floats]:
    """Bounds on the sizes of (t_e - lambda, t_w, t_n, slopes t_w - mu), and on those of lambda.

    Each is (the last lambda, mu, lambda) times one matrix for each phase. Both factors are scaled
    by powers of two, to suit the signals' `sizes`, and rounded to whole numbers. With the second
    in two halves, no sum of products reaches 2^53, so doubles hold each exactly.
    """
    (length, n, width), w, signals = cycle.following.shape, cycle.steps[0].channels, len(sizes)
    # The arguments' rows come twice: for mu, and for a trace that starts from an argument.
    rows = np.concatenate([cycle.following, cycle.signals, cycle.arguments], axis=1)
    rows = np.concatenate([rows, rows[..., w] * slopes[:, None]], axis=2)
    rows[:, 2 * n : n + signals, width:] -= np.eye(signals - n)
    bits = (_WORD_BITS - len(rows[0]).bit_length()) // 2
    scales = _power_above(sizes)
    own = np.r_[scales[:n], scales, scales[n:]]
    rows /= own[:, None]
    columns = _power_above(abs(rows).max(axis=(0, 1))) / 2**bits
    whole = np.clip(np.rint(rows / columns), -(2**bits), 2**bits)
    missed = abs(rows - whole * columns) + 2 * _ULP * abs(rows)

    given = np.concatenate([lam, mu], axis=-1) * scales
    largest = _power_above(np.fmax(np.fmax.reduce(abs(given), axis=(0, 3)), scales))
    units = np.minimum(largest / 2**bits, scales)[..., None]
    given = np.clip(np.rint(np.nan_to_num(given / units)), -(2**bits), 2**bits)
    factors = np.zeros((*lam.shape[:3], len(own)))
    factors[1:, ..., :n] = given[:-1, ..., :n]
    factors[..., n : n + signals] = given * np.repeat([-1, 1], [n, signals - n])
    start = np.eye(signals) * (scales[:, None] / units)
    factors[0, ..., n : 2 * n] += start[..., :n]
    factors[0, ..., n + signals :] = start[..., n:]

    factors, phases = factors.reshape(-1, length, *factors.shape[1:]), cycle.phases(length)
    high = np.rint(whole / 2 ** (bits // 2)) * 2 ** (bits // 2)
    exact = abs(_times(factors, high[phases]) + _times(factors, (whole - high)[phases])) * columns
    left = (exact + _times(abs(factors), missed[phases])) * units + _UNDERFLOW
    return left.reshape(len(lam), *left.shape[2:]), abs(given[..., :n]) * units / scales[:n]


@dataclass(frozen=True)
class Costs:
    """Sums over the steps back, by those steps' place in the cycle, and by phase and signal."""

    signals: Floats
    """Per unit of each signal's size."""
    channels: Floats
    """Per unit of each channel's distance from the line of its slope."""

    def of(self, signals: Floats, channels: Floats) -> Floats:
        by_place = self.signals @ signals[..., None] + self.channels @ channels[..., None]
        return np.asarray(by_place.sum(axis=(0, 3)))


@dataclass(frozen=True)
class BackwardTrace:
    """One inequality for each signal and phase, true for whatever bounds are known already."""

    cycle: Cycle
    slopes: Floats
    noise: Floats
    costs: Costs
    older: Costs
    """With a step that lies j back counted decay^-j times, as are `early` and `older_tail`."""
    tail: Floats
    older_tail: Floats
    early: Floats

    @classmethod
    def of(cls, cycle: Cycle, slopes: Floats, lam: Floats, mu: Floats, known: Bounds) -> Self:
        """It is for bounds with the `decay` and the `first` of those `known`."""
        step, length = cycle.steps[0], len(cycle.steps)
        left, lam = _left_over(cycle, slopes, lam, mu, known.settled.max(axis=0))
        ages = np.cumprod([1.0, *[1 / known.decay] * (len(lam) - 1)])[:, None, None, None]

        def costs(weights: Floats) -> Costs:
            sums = weights.reshape(-1, length, *weights.shape[1:]).sum(axis=0)
            own = sums[..., : step.states], sums[..., step.inputs.stop :]
            return Costs(np.concatenate(own, axis=-1), sums[..., step.channels])

        noise, early = left[..., step.inputs].sum(axis=(0, 3)), (ages * lam) @ known.first
        ends = lam[-1], ages[-1] * lam[-1], early.max(axis=0)
        return cls(cycle, slopes, noise, costs(left), costs(ages * left), *ends)

    def settled(self, known: Floats) -> Floats:
        n, phases = self.tail.shape[-1], self.cycle.phases(len(known))
        xi, w, far_xi, far_w = self.cycle.corners(known[:, n:])
        lines, graphs = self.slopes * np.array([xi, far_xi]), np.array([w, far_w])
        gaps = (abs(graphs - lines) + _TANH_ERROR * (abs(graphs) + abs(lines))).max(axis=0)
        carried = self.costs.of(known[phases], gaps[phases])
        tail = (self.tail @ known[phases[-1], :n, None])[..., 0]
        return np.asarray(SLACK**3 * (self.noise + carried + tail) + _UNDERFLOW)

    def transient(self, known: Floats) -> Floats:
        step, flat = self.cycle.steps[0], self.cycle.saturates
        n, phases = step.states, self.cycle.phases(len(known))
        ends = np.where(flat, 0, step.low), np.where(flat, 1, step.high)
        rises = np.maximum(*(abs(end - self.slopes) for end in ends)) * known[:, n:]
        carried = self.older.of(known[phases], rises[phases])
        tail = (self.older_tail @ known[phases[-1], :n, None])[..., 0]
        return np.asarray(SLACK**3 * (carried + np.maximum(tail, self.early)) + _UNDERFLOW)

    def shrink(self, known: Bounds) -> Bounds:
        """Apply the inequalities until they gain no more. The same object if they gain nothing."""
        for _ in range(min(_MOST_SWEEPS, 2 + _MOST_WORK // 8 // self.costs.signals.size)):
            settled = self.settled(known.settled)
            if not (better := settled < _WORTHWHILE * known.settled).any():
                break
            transient = self.transient(known.transient)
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
            trace = BackwardTrace.of(cycle, slopes, *cycle.follow(slopes, horizon), known)
            known = trace.shrink(known)
            work += horizon * cycle.signals.size
            gained = (known.settled < 0.98 * before).any()
            if work > _MOST_WORK / 4 or not (gained and cycle.saturates.any()):
                break
    return known

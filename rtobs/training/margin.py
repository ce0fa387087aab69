"""A penalty that steers training towards weights that have a certificate.

The certificate's inequality has a frequency form: the poles lie inside a circle of radius
exp(-decay), and on that circle the loop through the channels, scaled by a diagonal matrix, has a
gain below 1. A cycle of several steps is treated as one large time-invariant system.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import eig
from scipy.linalg.lapack import zpotrf

from rtobs.base.floats import Floats
from rtobs.certificates.loop import NetworkLoop, wiring, wiring_places
from rtobs.networks.network import Network
from rtobs.training.loss import Mask

LARGEST_GAIN = 0.98
LARGEST_CYCLIC_SIZE = 160
_WEIGHT = 20.0


class Margin:
    """For networks of one shape. It has no effect on cycles too long to afford it."""

    def __init__(
        self,
        close: Callable[[Network], Sequence[NetworkLoop]],
        push: Floats,
        network: Network,
        decay: float,
        errors: Floats,
    ) -> None:
        """`close` gives a cycle's steps, in which `push` times the result adds to the state.

        `errors` are the typical sizes of the plant's states, which come first.
        """
        self.decay, self.places, n = decay, wiring_places(network), len(push)
        systems = close(network.with_matrices([0 * matrix for matrix in network.matrices]))
        step, steps = systems[0].step, len(systems)
        size = step.channels.stop
        self.active = steps == 1 or steps * size <= LARGEST_CYCLIC_SIZE
        systems = systems if self.active else []
        # The rows (e+, xi) over (e, w) are base + spread @ wiring @ feed.
        self.bases = [np.vstack([s.step.following, s.step.arguments])[:, :size] for s in systems]
        self.feeds = [system.feed[:, :size] for system in systems]
        self.spread = np.hstack(
            [np.eye(size, n) @ push, np.eye(size)[:, size - sum(network.widths) :]]
        )
        self.is_state = np.tile(np.arange(size) < n, len(systems))
        self.middle = np.tile(np.r_[np.ones(n), (step.high + step.low) / 2], len(systems))
        self.radius = np.tile((step.high - step.low) / 2, len(systems))
        sizes = np.ravel([abs(base[n:, : len(errors)]) @ errors for base in self.bases])
        self.first_scales = -np.log(np.where(sizes > 0, sizes, 1.0))
        """They free the plant's channels of their units. Neurons have none."""
        blocks = np.arange(len(systems) * size).reshape(-1, size)
        self.blocks = [
            np.ix_(own, np.r_[blocks[k - 1, :n], own[n:]]) for k, own in enumerate(blocks)
        ]
        points = 64 if len(self.radius) <= 32 else 32
        angles = np.r_[0, np.geomspace(min(decay, 0.1 / steps), np.pi / steps, points - 1)]
        self.points, self.largest_gain = np.exp(-decay + 1j * angles), LARGEST_GAIN

    def allowing(self, largest_gain: float) -> Self:
        other = copy(self)
        other.largest_gain = largest_gain
        return other

    def __call__(self, network: Network, log_scales: Floats) -> tuple[float, list[Floats], Floats]:
        """The penalty, and its derivatives by the matrices and by the channels' scales."""
        wires, rows = wiring(network), np.zeros((len(self.is_state),) * 2)
        for block, base, feed in zip(self.blocks, self.bases, self.feeds, strict=True):
            rows[block] = base + self.spread @ wires @ feed
        closed = _Closed.of(rows, self.is_state, self.middle)
        slowness, by_poles = self._poles(closed) if self.active else (0.0, rows)
        excess, by_gain, by_scales = (
            self._gain(closed, log_scales) if len(self.radius) else (0.0, rows * 0, log_scales)
        )
        by_rows, by_wires = by_poles + by_gain, 0 * wires
        for block, feed in zip(self.blocks, self.feeds, strict=True):
            by_wires += self.spread.T @ by_rows[block] @ feed.T
        return (
            _WEIGHT * (slowness + excess),
            [_WEIGHT * by_wires[p] for p in self.places],
            _WEIGHT * by_scales,
        )

    def _poles(self, closed: "_Closed") -> tuple[float, Floats]:
        states = self.is_state
        poles, left, right = eig(closed.rows[states][:, states], left=True)
        lags = 1.2 + np.log(np.maximum(abs(poles), 1e-300)) / self.decay
        slow = lags > 0
        poles, left, right, lags = poles[slow], left.T[slow].conj(), right[:, slow], lags[slow]
        weights = 2 * lags / (1 + lags**2) / self.decay / (np.sum(left * right.T, axis=1) * poles)
        by_closed = np.zeros(closed.rows.shape)
        by_closed[np.ix_(states, states)] = ((right * weights) @ left).real.T
        return float(np.log1p(lags**2).sum()), closed.pull_back(by_closed)

    def _gain(self, closed: "_Closed", log_scales: Floats) -> tuple[float, Floats, Floats]:
        states, channels, scales = self.is_state, ~self.is_state, np.exp(log_scales)
        units = np.ones((2, len(states)))
        units[:, channels] = scales, self.radius / scales
        units = np.outer(*units)
        rows = closed.rows * units
        (a, b), (c, d) = ((r[:, states], r[:, channels]) for r in (rows[states], rows[channels]))
        response = np.linalg.inv(self.points[:, None, None] * np.eye(len(a)) - a)
        moved = response @ b
        loop = c @ moved + d
        room = self.largest_gain**2 * np.eye(len(d)) - loop.conj().mT @ loop
        # Only a frequency that is over the limit has a slope, and this test is the quickest.
        over = [zpotrf(each)[1] != 0 for each in room]
        response, moved, loop = response[over], moved[over], loop[over]
        room, vectors = np.linalg.eigh(room[over])
        squares = self.largest_gain**2 - np.minimum(room, 0)
        excess = np.log(squares / self.largest_gain**2) / 2
        count = (excess > 0).sum(axis=1).max(initial=0)
        vectors, weights = vectors[..., :count], (2 * excess / squares)[:, None, :count]
        pulls = (loop @ vectors).conj() * weights
        before, after = np.zeros((2, len(loop), len(states), count), complex)
        before[:, states], before[:, channels] = moved @ vectors, vectors
        after[:, states], after[:, channels] = response.mT @ (c.T @ pulls), pulls
        by_rows = np.tensordot(after, before, ((0, 2), (0, 2))).real
        shares = by_rows * rows
        by_scales = (shares.sum(axis=1) - shares.sum(axis=0))[channels]
        return float(np.sum(excess**2)), closed.pull_back(by_rows * units), by_scales


@dataclass(frozen=True)
class _Closed:
    """The rows with each channel at the middle of its sector. They act on what it is off that."""

    rows: Floats
    feedback: Floats
    """For each column, the slope by which its own row feeds it; 0 for a state."""

    @classmethod
    def of(cls, rows: Floats, is_state: Mask, middle: Floats) -> Self:
        feedback = middle * ~is_state
        closed = np.linalg.solve(np.eye(len(rows)) - rows * feedback, rows)
        return cls(np.asarray(closed, float), feedback)

    def pull_back(self, by_closed: Floats) -> Floats:
        same = np.eye(len(self.rows))
        left, right = same + self.rows * self.feedback, same + self.feedback[:, None] * self.rows
        return np.asarray(left.T @ by_closed @ right.T)

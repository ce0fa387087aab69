"""A penalty that steers training towards weights that have a certificate.

The certificate's inequality has a frequency form: the poles lie inside a circle of radius
exp(-decay), and on that circle the loop through the channels, scaled by a diagonal matrix, has a
gain below 1. A cycle of several steps is treated as one large time-invariant system.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg import eig

from rtobs.base.floats import Floats
from rtobs.certificates.loop import NetworkLoop, wiring, wiring_places
from rtobs.networks.network import Network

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
        self.points = np.exp(-decay + 1j * angles)

    def __call__(self, network: Network, log_scales: Floats) -> tuple[float, list[Floats], Floats]:
        """The penalty, and its derivatives by the matrices and by the channels' scales."""
        wires, rows = wiring(network), np.zeros((len(self.is_state),) * 2)
        for block, base, feed in zip(self.blocks, self.bases, self.feeds, strict=True):
            rows[block] = base + self.spread @ wires @ feed
        slowness, by_poles = self._poles(rows) if self.active else (0.0, rows)
        excess, by_gain, by_scales = (
            self._gain(rows, log_scales) if len(self.radius) else (0.0, rows * 0, log_scales)
        )
        by_rows, by_wires = by_poles + by_gain, 0 * wires
        for block, feed in zip(self.blocks, self.feeds, strict=True):
            by_wires += self.spread.T @ by_rows[block] @ feed.T
        return (
            _WEIGHT * (slowness + excess),
            [_WEIGHT * by_wires[p] for p in self.places],
            _WEIGHT * by_scales,
        )

    def _poles(self, rows: Floats) -> tuple[float, Floats]:
        states, channels = self.is_state, ~self.is_state
        closed = rows * self.middle
        solved = np.linalg.inv(np.eye(channels.sum()) - closed[np.ix_(channels, channels)])
        into, out_of = np.eye(len(rows))[:, states], np.eye(len(rows))[states]
        into[channels] = solved @ closed[np.ix_(channels, states)]
        out_of[:, channels] = closed[np.ix_(states, channels)] @ solved
        poles, left, right = eig(closed[states] @ into, left=True)
        penalty, slope = 0.0, np.zeros_like(rows)
        for pole, u, v in zip(poles, left.T.conj(), right.T, strict=True):
            lag = 1.2 + np.log(max(abs(pole), 1e-300)) / self.decay
            if lag > 0:
                penalty += np.log1p(lag**2)
                change = np.outer(u @ out_of, self.middle * (into @ v)) / (u @ v * pole)
                slope += 2 * lag / (1 + lag**2) / self.decay * change.real
        return penalty, slope

    def _gain(self, rows: Floats, log_scales: Floats) -> tuple[float, Floats, Floats]:
        channels, scales = ~self.is_state, np.exp(log_scales)
        closing = np.where(self.is_state, 1 / self.points[:, None], self.middle)
        entering = np.eye(len(rows))[:, channels] * self.radius / scales
        response = np.linalg.inv(np.eye(len(rows)) - rows * closing[:, None, :])
        signals = response @ (rows @ entering)
        loop = scales[:, None] * signals[:, channels]
        squares, vectors = np.linalg.eigh(loop.conj().mT @ loop)
        over = squares[:, -1] > LARGEST_GAIN**2  # The other frequencies have no slope.
        closing, response, signals, loop = closing[over], response[over], signals[over], loop[over]
        squares, vectors = np.maximum(squares[over], LARGEST_GAIN**2), vectors[over]
        excess = np.log(squares / LARGEST_GAIN**2) / 2
        by_loop = (loop @ (vectors * (2 * excess / squares)[:, None, :]) @ vectors.conj().mT).conj()
        back = (scales[:, None] * response[:, channels]).mT @ by_loop
        by_rows = (back @ (closing[:, :, None] * signals + entering).mT).real.sum(axis=0)
        shares = (by_loop * loop).real.sum(axis=0)
        return float(np.sum(excess**2)), by_rows, shares.sum(axis=1) - shares.sum(axis=0)

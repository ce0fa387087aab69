"""Linear filter states that resonate with periodic disturbances.

A plain observer with gain L has the estimate x0 and the innovation r0. Resonators z+ = F z + G r0
listen to it, and the estimate is x0 + H z. That is stable for any H, and its error is linear in
H, which makes it easy to train. Since r0 = r + C A H z, it is also one linear network on (r, z).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rtobs.base.floats import Floats
from rtobs.estimators.observer.training import LINEAR_EVALUATIONS, Candidate, Trained, Trainer
from rtobs.networks.network import Network
from rtobs.training.starts import typical_result

_FEWEST_BLOCKS, _TIME_CONSTANTS, _DAMPING = 8, 120, 1 / 6
_PEAK_DEVIATIONS = 5.0
_NEIGHBOURS = 5
_TINY = 1e-30
MOST_RESONATORS = 4
WORTHWHILE_GAIN = 0.02
_PER_RESONATOR = 50
_RESONANT_DECAY_SHARE = 0.2  # Slower ones fit exact sinusoids better, and everything else worse.


@dataclass(frozen=True)
class Resonators:
    """The vector holds L, and then each resonator's log decay, log frequency and columns of H."""

    move: Floats
    sense: Floats
    sigma: Floats
    """Of the innovations."""
    gain_units: Floats
    error_units: Floats
    sensors: tuple[int, ...] = ()
    """The one that each resonator listens to."""

    def extended(self, vector: Floats, sensor: int, angle: float) -> tuple["Resonators", Floats]:
        """With one more, at `angle` radians per step, that has no effect yet."""
        added = np.r_[np.log(angle * _DAMPING), 4 * np.log(angle), np.zeros(2 * len(self.move))]
        return replace(self, sensors=(*self.sensors, sensor)), np.r_[vector, added]

    def silenced(self, vector: Floats, gain: Floats) -> Floats:
        """The same resonators with no effect, around this part of a vector."""
        own = vector[len(gain) :].reshape(len(self.sensors), -1).copy()
        own[:, 2:] = 0
        return np.concatenate([gain, own.ravel()])

    def network(self, vector: Floats) -> Network:
        return Network(output=self._output(vector[None])[0])

    def pull_back(self, vector: Floats, by_matrices: Sequence[Floats]) -> Floats:
        """By a complex step, which has no cancellation."""
        changes = self._output(vector + 1j * _TINY * np.eye(len(vector))).imag / _TINY
        return np.asarray(np.tensordot(changes, by_matrices[0], 2))

    def _output(self, vectors: Any) -> Any:
        (n, m), count, size = self.gain_units.shape, len(vectors), 2 * len(self.sensors)
        gain = vectors[:, : n * m].reshape(count, n, m) * self.gain_units
        f, g, h = (
            np.zeros((count, *s), vectors.dtype) for s in ((size, size), (size, m), (n, size))
        )
        own = vectors[:, n * m :].reshape(count, len(self.sensors), 2 + 2 * n)
        for k, sensor in enumerate(self.sensors):
            decay, angle = np.exp(own[:, k, 0]), np.exp(own[:, k, 1] / 4)
            pair, cos, sin = slice(2 * k, 2 * k + 2), np.cos(angle), np.sin(angle)
            f[:, pair, pair] = (np.exp(-decay) * np.array([[cos, sin], [-sin, cos]])).T
            g[:, 2 * k, sensor] = 2 * np.sqrt(decay) / self.sigma[sensor]
            h[:, :, pair] = own[:, k, 2:].reshape(count, n, 2) * self.error_units[:, None]
        by_innovation = np.concatenate([gain + h @ g, g], axis=1)
        by_filter = np.concatenate([h @ f - self.move @ h, f - np.eye(size)], axis=1)
        heard = by_innovation @ self.sense @ self.move @ h
        return np.concatenate([by_innovation, by_filter + heard], axis=2)


def peaks(residuals: Floats, decay: float) -> list[tuple[int, float, bool]]:
    """The spectrum's peaks, highest first: sensor, angle per step, and if it is more than chance.

    `residuals` are in standard deviations, and `decay` is the observer's, per step.
    """
    length = max(8, int(min(_TIME_CONSTANTS / decay, len(residuals) / _FEWEST_BLOCKS)))
    blocks = np.nan_to_num(residuals[: len(residuals) // length * length]).clip(-4, 4)
    blocks = blocks.reshape(-1, length, residuals.shape[1]) * np.hanning(length)[:, None]
    power = np.mean(abs(np.fft.rfft(blocks, axis=1)) ** 2, axis=0)[1:] + _TINY
    # The observer shapes the spectrum too, but broadly, so a peak is judged by its neighbours.
    nearby = np.pad(power, ((_NEIGHBOURS, _NEIGHBOURS), (0, 0)), "symmetric")
    floor = np.quantile(sliding_window_view(nearby, 2 * _NEIGHBOURS + 1, axis=0), 0.35, axis=-1)
    # Far above the observer's bandwidth, a resonator has little to gain.
    heights = (power / floor)[: max(2, int(10 * decay * length / np.pi))]
    around = np.pad(heights, ((1, 1), (0, 0)))
    places = np.argwhere((heights > around[:-2]) & (heights >= around[2:])).tolist()
    chance = 1 + _PEAK_DEVIATIONS / np.sqrt(len(blocks))
    return [
        (sensor, 2 * np.pi * (index + 1) / length, bool(heights[index, sensor] > chance))
        for index, sensor in sorted(places, key=lambda place: -heights[place[0], place[1]])
    ]


def resonant(trainer: Trainer, linear: Trained, count: int | None) -> list[Candidate]:
    """Observers with ever more resonators: `count`, or as many as the innovations call for."""
    plant, gain = trainer.plant, linear.network.output
    sigma, decay = trainer.innovation_std(linear.network), trainer.decay(linear.network)
    family = Resonators(
        np.eye(len(gain)) + plant.change.middle(),
        plant.sensing.middle(),
        sigma,
        np.outer(typical_result(gain, sigma), 1 / sigma),
        0.5 * np.nan_to_num(linear.rmse),
    )
    plain = np.divide(gain, family.gain_units, out=0 * gain, where=family.gain_units > 0).ravel()
    lines = peaks(trainer.residuals(linear.network) / sigma, decay)
    if count is None:
        clear = [line for line in lines[:MOST_RESONATORS] if line[2] and len(plant.cycle) == 1]
        # Beside clear peaks, a doubtful one is worth a trial: the held-out rows judge it.
        lines = [*clear, *(line for line in lines if clear and line not in clear)]
        lines = lines[: min(len(clear) + 1, MOST_RESONATORS)]
    start, found = plain, list[Candidate]()
    # Each size starts afresh: a resonator trained to cover two peaks does not let go of either.
    for size, (sensor, angle, _) in enumerate(
        islice(cycle(lines), len(lines) if count is None else count), 1
    ):
        family, start = family.extended(start, sensor, angle)
        if count in (None, size):
            fit = trainer.fit(family, start, _RESONANT_DECAY_SHARE * decay)
            rows = trainer.rows_for(family.network(start)) // 2
            mixture = trainer.mixture(rows, plain=linear.network)
            point = fit.descend(
                fit.start(start), mixture, LINEAR_EVALUATIONS + _PER_RESONATOR * size
            )
            silent = family.silenced(point.vector, plain)
            found.append(Candidate(trainer, fit.retreats(point, silent)))
        if count is None and found[-1].loss > linear.loss - WORTHWHILE_GAIN:
            break
    return found

"""Minimise a network's loss, near the set of weights that can be certified."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from rtobs.base.floats import Floats
from rtobs.networks.network import Network
from rtobs.training.descent import descend
from rtobs.training.margin import Margin
from rtobs.training.weights import Family

DIVERGED = 1e3
_STEP_UNIT = 0.25  # BFGS's first step has length 1, which is far in natural units.
_RETREATS = (1.0, 0.98, 0.94, 0.85, 0.7, 0.5, 0.25, 0.0)
_CHANNELS_AT_FULL_EFFORT = 40

Loss = Callable[[Network], tuple[float, list[Floats]]]
"""A value, and its derivative by each of the network's matrices."""
Mixture = Sequence[tuple[float, Loss]]


@dataclass(frozen=True)
class Point:
    vector: Floats
    log_scales: Floats
    """Of the margin's channels."""
    value: float = DIVERGED


@dataclass(frozen=True)
class NetworkFit:
    family: Family
    margin: Margin

    def start(self, vector: Floats) -> Point:
        """With the scales that suit these weights best."""
        network, scales = self.family.network(vector), self.margin.first_scales
        if len(scales):
            scales = minimize(
                lambda s: self.margin(network, s)[::2],
                scales,
                jac=True,
                method="L-BFGS-B",
                options={"maxiter": 20},
            ).x
        return Point(vector, scales)

    def descend(
        self, point: Point, mixture: Mixture, evaluations: int, patient: bool = False
    ) -> Point:
        def objective(scaled: Floats) -> tuple[float, Floats]:
            vector, scales = np.split(_STEP_UNIT * scaled, [len(point.vector)])
            value, slope = self._objective(vector, scales, mixture)
            return value, _STEP_UNIT * slope

        # The margin's cost grows with the cube of the number of channels.
        share = min(1.0, _CHANNELS_AT_FULL_EFFORT / max(len(point.log_scales), 1)) ** 2
        start = np.r_[point.vector, point.log_scales] / _STEP_UNIT
        best, lowest = descend(objective, start, max(int(share * evaluations), 12), patient)
        vector, scales = np.split(_STEP_UNIT * best, [len(point.vector)])
        return Point(vector, scales, lowest)

    def retreats(self, point: Point, safe: Floats) -> Iterator[Network]:
        """The point's network and then, in case it has no certificate, ones ever nearer `safe`."""
        return (self.family.network(safe + share * (point.vector - safe)) for share in _RETREATS)

    def _objective(self, vector: Floats, scales: Floats, mixture: Mixture) -> tuple[float, Floats]:
        diverged = DIVERGED, np.zeros(len(vector) + len(scales))
        with np.errstate(all="ignore"):
            try:
                network = self.family.network(vector)
                value, slopes, by_scales = self.margin(network, scales)
            except (np.linalg.LinAlgError, ValueError):
                return diverged
            for share, loss in mixture:
                part, by_matrices = loss(network)
                value += share * part
                slopes = [a + share * b for a, b in zip(slopes, by_matrices, strict=True)]
            slope = np.r_[self.family.pull_back(vector, slopes), by_scales]
        return (value, slope) if np.isfinite([value, *slope]).all() else diverged

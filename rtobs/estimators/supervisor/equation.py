"""An enclosed equation in plain floats, for design."""

import numpy as np

from rtobs.base.floats import Floats
from rtobs.estimators.supervisor.slopes import Slopes


class Equation:
    """The step or a sensor, in floats: centre @ e + sum of axes @ d e[state] + noise."""

    def __init__(self, slopes: Slopes, noise: Floats, is_step: bool) -> None:
        height, size = slopes.centre.shape
        self.centre = slopes.centre + np.eye(size) if is_step else slopes.centre
        self.states = [ellipsoid.state for ellipsoid in slopes.ellipsoids]
        self.axes = [ellipsoid.axes(height).floats() for ellipsoid in slopes.ellipsoids]
        self.noise, self.is_step = noise, is_step

    def spread(self, sizes: Floats) -> Floats:
        """The noise's covariance, with each ellipsoid's share for errors of these squared sizes."""
        shares = (size * axes @ axes.T for size, axes in zip(sizes, self.axes, strict=False))
        return np.asarray(sum(shares, np.diag(self.noise**2)))

    def covariance(self, of_error: Floats) -> Floats:
        """Roughly that of the equations' errors, given the state's."""
        spread = self.spread(np.diag(of_error)[self.states])
        return np.asarray(self.centre @ of_error @ self.centre.T + spread)

    def charge(self, multipliers: Floats) -> Floats:
        diagonal = np.zeros(self.centre.shape[1])
        diagonal[self.states[: len(multipliers)]] = multipliers
        return np.diag(diagonal)

"""How the observer's error responds, with each slope mid-range: what the learning is scaled by."""

import math

import numpy as np

from rtobs.base.floats import Floats
from rtobs.estimators.adaptive.learning import Rates
from rtobs.estimators.adaptive.plant import AdaptivePlant


class Response:
    def __init__(self, plant: AdaptivePlant, gain: Floats) -> None:
        self.plant, self.gain, model = plant, gain, plant.model
        n, self.sense = len(gain), plant.sensing.middle()
        self.move = np.eye(n) + plant.running.middle()
        self.loop = self.move @ (np.eye(n) - gain / model.sensor_every @ self.sense)
        start = np.diag(model.state_space.scale**2)
        gathered = self._summed(start)
        self.energy = self._seen(gathered)
        """Of each sensor's innovation, from a typical initial error."""
        weights = 1 / model.noise.sensor_std**2
        lateness = self._seen(self._summed(gathered)) @ weights / (self.energy @ weights + 1e-300)
        self.steps = max(1.0, 2 * float(lateness))
        """About its time constant."""

    def error_root(self) -> Floats:
        """A Cholesky factor of the error's covariance."""
        plant, model = self.plant, self.plant.model
        noise = self.move @ self.gain * model.noise.sensor_std
        process = model.noise.process_covariance() + plant.pushes @ plant.pushes.T
        spread = self._summed(process + noise @ noise.T)
        floor = 1e-6 * np.where(np.diag(spread) > 0, np.diag(spread), 1.0)
        return np.asarray(np.linalg.cholesky(spread + np.diag(floor)))

    def visibility_root(self) -> Floats:
        """A diagonal scaling in which each state that shows in the sensors shows as much."""
        sense = self.sense / self.plant.model.noise.sensor_std[:, None]
        shown = np.diag(self._summed(sense.T @ sense, self.loop.T)) / self.steps
        sizes = np.linalg.norm(self.error_root(), axis=1)
        return np.diag(np.divide(1, np.sqrt(abs(shown)), out=sizes, where=shown > 0))

    def rates(self, memories: tuple[float, float], hindsight: bool) -> Rates:
        """For the constant weights and the others to remember that many time constants."""
        model = self.plant.model
        kept = np.clip(1 - np.diag(self.sense @ self.gain), 1e-4, 1)
        variances = model.noise.sensor_std**2 / kept
        steady = self.sense @ np.linalg.solve(np.eye(len(self.loop)) - self.loop, self.plant.pushes)
        information = (steady**2 / (variances * model.sensor_every)[:, None]).sum(axis=0)
        drift = 1 / (np.outer(information, (self.steps * np.array(memories)) ** 2) + 1.0)
        return Rates(
            variances=variances,
            unsettled=np.minimum(self.energy, 1e30),
            settling=np.array(math.exp(-1 / self.steps)),
            drift=drift,
            hindsight=np.array(float(hindsight)),
        )

    def _seen(self, covariance: Floats) -> Floats:
        return np.asarray(np.maximum(np.diag(self.sense @ covariance @ self.sense.T), 0))

    def _summed(self, covariance: Floats, loop: Floats | None = None) -> Floats:
        """Over all later steps, by doubling, which keeps its accuracy at any scaling."""
        power = self.loop if loop is None else loop
        for _ in range(40):
            power, covariance = power @ power, covariance + power @ covariance @ power.T
        return covariance

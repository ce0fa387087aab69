"""The gain nearest to a given one that satisfies the delay-robust LMI. It is only a candidate.

With z = (e, slope channels, echoes), the error follows e+ = (G - L H) z. For Y = P L the inequality

    e+' P e+  <=  (1 - b - mu) e' P e  -  sector terms  +  multipliers times squared echoes

is linear in P, Y and the multipliers, and so is asking that the echoes' part be at most b e' P e
for any past e. It is solved in delta form, in coordinates where P is near the identity.
"""

from collections.abc import Iterator

import cvxpy as cp
import numpy as np

from rtobs.base.floats import Floats
from rtobs.estimators.adaptive.plant import AdaptivePlant
from rtobs.estimators.adaptive.response import Response
from rtobs.estimators.observer.error_system import NoiseBudget, error_system
from rtobs.networks.network import Network
from rtobs.proofs.solver import solve

_LARGEST_CONDITION = 1e4
_MARGINS = (0.1, 0.5, 2.0)


def robust_gains(plant: AdaptivePlant, wanted: Floats) -> Iterator[Floats]:
    """With ever more margin, since a gain on the edge has no useful bounds."""
    response = Response(plant, wanted)
    for root in (response.error_root(), response.visibility_root()):
        inequality = _Inequality(response, root)
        for margin in _MARGINS:
            found = [inequality.nearest(b, margin) for b in inequality.echo_shares]
            if not (gains := [pair for pair in found if pair]):
                break
            yield min(gains, key=lambda pair: pair[0])[1]


class _Inequality:
    """Over z in which e = root @ z[:n], and every channel and echo is of about e's size."""

    def __init__(self, response: Response, root: Floats) -> None:
        plant, wanted = response.plant, response.gain
        self.plant, self.root, (n, m) = plant, root, wanted.shape
        none = NoiseBudget(process=np.zeros(n), sensor=np.zeros(m), output=np.zeros(n))
        system = error_system(plant, Network(output=0 * wanted), none, np.ones(m, bool))
        step, inverse = system.step, np.linalg.inv(root)
        size = step.inputs.start + len(plant.echoes)
        z, states = np.eye(step.following.shape[1])[:, :size], [e.state for e in plant.echoes]
        z[:n, :n] = root
        for j, argument in enumerate(step.arguments):
            z[n + j, n + j] = np.linalg.norm(argument @ z) or 1.0
        lengths = np.linalg.norm(root[states], axis=1, keepdims=True)
        z[step.inputs.start : size] *= lengths / plant.delayed_scale[states, None]
        self.e, self.echoes = np.eye(size)[:n], np.eye(size)[step.inputs.start :]
        self.looks = root[states] / lengths
        unit = 1 / np.diag(z)[step.channels, None]
        self.channels, self.arguments = unit * z[step.channels], unit * (step.arguments @ z)
        moved, seen = inverse @ system.predicted @ z - self.e, system.innovations @ z
        self.h = min(1.0, max(1 / response.steps, float(np.linalg.norm(moved[:, n:]))))
        sigma = np.linalg.norm(seen, axis=1) + 1e-300
        self.moved, self.seen = moved / self.h, seen / sigma[:, None]
        # A sensor that reports on every k-th step acts like one with a k-th of the gain.
        self.gain_unit = self.h / sigma * plant.model.sensor_every
        self.target = inverse @ wanted / self.gain_unit
        echo = float(np.linalg.norm(self.moved @ self.echoes.T))
        self.echo_shares = [0.3 * echo, echo, 3 * echo] if plant.echoes else [0.0]

    def nearest(self, b: float, margin: float) -> tuple[float, Floats] | None:
        """The distance from the wanted gain, and the gain. Both rates are in units of h."""
        e, (n, m), echoes = self.e, self.target.shape, self.plant.echoes
        p, y = cp.Variable((n, n), symmetric=True), cp.Variable((n, m))
        pf = p @ self.moved - y @ self.seen
        spent = e.T @ pf + pf.T @ e + (b + margin) * e.T @ p @ e
        constraints = [p >> np.eye(n), p << _LARGEST_CONDITION * np.eye(n)]
        if len(self.channels):
            multipliers = cp.diag(cp.Variable(len(self.channels), nonneg=True))
            sector = self.channels.T @ multipliers @ (self.arguments - self.channels)
            spent += sector + sector.T
        lengths = dict.fromkeys(echo.length for echo in echoes)
        for length in lengths:
            own = [echo.length is length for echo in echoes]
            multipliers = cp.diag(cp.Variable(sum(own), nonneg=True))
            spent -= self.echoes[own].T @ multipliers @ self.echoes[own]
            looks = self.looks[own]
            constraints.append(looks.T @ multipliers @ looks << b / len(lengths) * p)
        whole = cp.bmat([[spent, np.sqrt(self.h) * pf.T], [np.sqrt(self.h) * pf, -p]])
        distance = cp.norm(y - p @ self.target, "fro") + 0.01 * cp.trace(p)
        if not solve(distance, [*constraints, (whole + whole.T) / 2 << 0]):
            return None
        matrix, product, least = (np.asarray(each.value) for each in (p, y, distance))
        return float(least), self.root @ np.linalg.solve(matrix, product) * self.gain_unit

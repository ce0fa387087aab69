"""The gain nearest to a given one that satisfies the delay-robust LMI. It is only a candidate.

With z = (e, slope channels, delay paths), the error is e+ = (G - L H) z. With Y = P (L - wanted),

    e+' P e+  <=  (1 - b - mu) e' P e  -  sector terms  +  multipliers times squared delayed errors

is linear in P, Y and the multipliers, and so is asking that the paths' part be at most b e' P e
for any past e. It is solved in delta form, in coordinates where P is near the identity.
"""

from collections.abc import Iterator

import numpy as np

from rtobs.base.floats import Floats
from rtobs.estimators.adaptive.plant import AdaptivePlant
from rtobs.estimators.adaptive.response import Response
from rtobs.estimators.observer.error_system import NoiseBudget, error_system
from rtobs.networks.network import Network
from rtobs.proofs.lmi import Term, Unknowns, bounded, find_interior, inequality, minimise

_LARGEST_CONDITION, _LARGEST_UNKNOWN = 1e4, 1e8
_MARGINS = (0.1, 0.5, 2.0)


def robust_gains(plant: AdaptivePlant, wanted: Floats) -> Iterator[Floats]:
    """With ever more margin, since a gain on the edge has no useful bounds."""
    response = Response(plant, wanted)
    for root in (response.error_root(), response.visibility_root()):
        problem = _GainProblem(response, root)
        for margin in _MARGINS:
            found = [problem.nearest(b, margin) for b in problem.delay_shares]
            if not (gains := [pair for pair in found if pair]):
                break
            yield min(gains, key=lambda pair: pair[0])[1]


class _GainProblem:
    """Over z in which e = root @ z[:n], and every channel and path is of about e's size."""

    def __init__(self, response: Response, root: Floats) -> None:
        plant, wanted = response.plant, response.gain
        self.plant, self.root, (n, m) = plant, root, wanted.shape
        none = NoiseBudget(process=np.zeros(n), sensor=np.zeros(m), output=np.zeros(n))
        system = error_system(plant, Network(output=0 * wanted), none, np.ones(m, bool))
        step, inverse = system.step, np.linalg.inv(root)
        size = step.inputs.start + len(plant.delay_paths)
        z, states = np.eye(step.following.shape[1])[:, :size], [e.state for e in plant.delay_paths]
        z[:n, :n] = root
        for j, argument in enumerate(step.arguments):
            z[n + j, n + j] = np.linalg.norm(argument @ z) or 1.0
        lengths = np.linalg.norm(root[states], axis=1, keepdims=True)
        z[step.inputs.start : size] *= lengths / plant.delayed_scale[states, None]
        self.e, self.paths = np.eye(size)[:n], np.eye(size)[step.inputs.start :]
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
        gain = float(np.linalg.norm(self.moved @ self.paths.T))
        self.delay_shares = [0.3 * gain, gain, 3 * gain] if plant.delay_paths else [0.0]

    def nearest(self, b: float, margin: float) -> tuple[float, Floats] | None:
        """The distance from the wanted gain, and the gain. Both rates are in units of h."""
        (n, m), paths, unknowns = self.target.shape, self.plant.delay_paths, Unknowns()
        p, y, distance = unknowns.symmetric(n), unknowns.vector(n * m), unknowns.vector(1)
        sectors, delays = unknowns.vector(len(self.channels)), unknowns.vector(len(paths))
        z, schur = np.hsplit(np.eye(self.e.shape[1] + n), [self.e.shape[1]])
        e, channels, eye, arrow = z @ self.e.T, z @ self.channels.T, np.eye(n), np.eye(n * m + 1)
        both, closed = e + np.sqrt(self.h) * schur, z @ (self.moved - self.target @ self.seen).T
        decrease: list[Term] = [
            (-2.0, both, p, closed),
            (2.0, both, y.reshape(n, m), z @ self.seen.T),
            (-b - margin, e, p),
            (1.0, schur, p),
            (2.0, channels, sectors, channels - z @ self.arguments.T),
            (1.0, z @ self.paths.T, delays),
        ]
        norm = 2.0, arrow[:, 1:], y[:, None], arrow[:, :1]
        required = [
            inequality(*decrease),
            inequality((1.0, eye, p), constant=-eye),
            inequality((-1 / _LARGEST_CONDITION, eye, p), constant=eye),
            inequality((1.0, arrow, distance.repeat(len(arrow))), norm),  # |Y| < distance
            bounded(np.r_[distance, sectors, delays], _LARGEST_UNKNOWN),
        ]
        lengths = dict.fromkeys(path.length for path in paths)
        for length in lengths:
            own = [path.length is length for path in paths]
            required.append(
                inequality((b / len(lengths), eye, p), (-1, self.looks[own].T, delays[own]))
            )
        cost, guess = np.zeros(unknowns.size), np.ones(unknowns.size)
        cost[distance], cost[p], guess[p], guess[y] = 100, eye, 2 * eye, 0
        if (interior := find_interior(required, guess)) is None:
            return None
        x = minimise(cost, required, interior, 1e-3)
        gain = self.target + np.linalg.solve(x[p], x[y].reshape(n, m))
        return float(cost @ x), self.root @ gain * self.gain_unit

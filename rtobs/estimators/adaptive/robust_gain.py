"""The gain nearest to a given one that satisfies the delay-robust LMI. It is only a candidate.

With z = (e, slope channels, echoes), the error follows e+ = (G - L H) z. For Y = P L the inequality

    e+' P e+  <=  (1 - b - mu) e' P e  -  sector terms  +  multipliers times squared echoes

is linear in P, Y and the multipliers, and so is asking that the echoes' part be at most b e' P e
for any past e. It is solved in delta form, in coordinates that whiten the given gain's error.
"""

from collections.abc import Iterator

import cvxpy as cp
import numpy as np

from rtobs.certificates.solver import solve
from rtobs.codegen.precision import Floats
from rtobs.estimators.adaptive.plant import AdaptivePlant
from rtobs.estimators.adaptive.response import Response
from rtobs.estimators.observer.error_system import Bounds, error_system
from rtobs.networks.network import Network

_LARGEST_CONDITION = 1e4


def robust_gains(plant: AdaptivePlant, wanted: Floats) -> Iterator[Floats]:
    """With ever more margin, since a gain on the edge has no useful bounds."""
    model, (n, m) = plant.model, wanted.shape
    none = Bounds(process=np.zeros(n), sensor=np.zeros(m), output=np.zeros(n))
    system = error_system(plant, Network(output=0 * wanted), none, np.ones(m, bool))
    response, step = Response(plant, wanted), system.step
    root, size = response.error_root(), step.inputs.start + len(plant.echoes)
    inverse, z = np.linalg.inv(root), np.eye(step.following.shape[1])[:, :size]
    z[:n, :n] = root
    for j, argument in enumerate(step.arguments):
        z[n + j, n + j] = np.linalg.norm(argument @ z) or 1.0
    echoes = np.eye(size)[step.inputs.start :]
    looks = root[[echo.state for echo in plant.echoes]]
    lengths = np.linalg.norm(looks, axis=1)
    z[step.inputs.start : size] *= (lengths / [plant.delayed_scale[e.state] for e in plant.echoes])[
        :, None
    ]
    e, looks = np.eye(size)[:n], looks / lengths[:, None]
    moved, seen = inverse @ system.predicted @ z - e, system.innovations @ z
    sigma, every = np.linalg.norm(seen, axis=1) + 1e-300, np.array(model.sensor_every)
    h = min(1.0, max(1 / response.steps, float(np.linalg.norm(moved[:, n:]))))
    target = inverse @ wanted * sigma / every / h
    channels, arguments = z[step.channels], step.arguments @ z
    unit = 1 / np.diag(z)[step.channels, None]
    above, below = unit * channels, unit * (arguments - channels)
    echo_size = float(np.linalg.norm(moved @ echoes.T)) / h

    for margin in (0.03, 0.3, 1.0):
        found = []
        for b in (0.3 * echo_size, echo_size, 3 * echo_size) if plant.echoes else (0.0,):
            p, y = cp.Variable((n, n), symmetric=True), cp.Variable((n, m))
            pf = p @ moved / h - y @ (seen / sigma[:, None])
            spent = e.T @ pf + pf.T @ e + (b + margin) * e.T @ p @ e
            constraints = [p >> np.eye(n), p << _LARGEST_CONDITION * np.eye(n)]
            if len(above):
                sector = above.T @ cp.diag(cp.Variable(len(above), nonneg=True)) @ below
                spent += sector + sector.T
            groups = list(dict.fromkeys(echo.length for echo in plant.echoes))
            for length in groups:
                own = [echo.length is length for echo in plant.echoes]
                weights = cp.diag(cp.Variable(sum(own), nonneg=True))
                spent -= echoes[own].T @ weights @ echoes[own]
                constraints.append(looks[own].T @ weights @ looks[own] << b / len(groups) * p)
            whole = cp.bmat([[spent, np.sqrt(h) * pf.T], [np.sqrt(h) * pf, -p]])
            distance = cp.norm(y - p @ target, "fro") + 0.01 * cp.trace(p)
            if solve(distance, [*constraints, (whole + whole.T) / 2 << 0]):
                gain = root @ np.linalg.solve(p.value, y.value) * h / sigma * every
                found.append((float(distance.value), gain))
        if not found:
            return
        yield min(found, key=lambda pair: pair[0])[1]

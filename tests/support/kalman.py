"""Random linear plants, and textbook filters and smoothers to hold the generated ones against."""

import casadi
import numpy as np

from rtobs.designs.designer import build
from rtobs.designs.runtime import Runtime
from rtobs.logs.log import Log
from rtobs.model.model import Model


def runtime(spec, **estimator):
    spec = spec | {"estimator": spec.get("estimator", {}) | estimator}
    return Runtime(build(Model.from_dict(spec)))


def textbook(spec, **estimator):
    """For samples that defy the model on purpose: no gate, and no start from the first of them."""
    states = {name: {"initial": 0.0} | state for name, state in spec["states"].items()}
    sensors = {name: sensor | {"gate": False} for name, sensor in spec["sensors"].items()}
    return runtime(spec | {"states": states, "sensors": sensors}, **estimator)


def log_of(u, y, states):
    return Log(np.arange(len(y), dtype=float), u, y, np.full((len(y), states), np.nan))


def _sum(weights, names):
    return " + ".join(f"({w!r}) * {n}" for w, n in zip(weights.tolist(), names, strict=True) if w)


class LinearPlant:
    """x+ = A x + B u + w and y = C x + D u + v, with independent noises and one input."""

    def __init__(self, a, b, c, d, q, r, delays=None):
        self.a, self.b, self.c, self.d, self.q, self.r = map(np.array, (a, b, c, d, q, r))
        self.n, self.m = len(self.a), len(self.c)
        self.delays = delays or [0] * self.m
        self.p0, self.noise = np.eye(self.n), np.diag(self.q**2)

    @classmethod
    def random(cls, seed, n, m, delays=None):
        """The last state is a constant, and the first has no noise of its own."""
        rng = np.random.default_rng(seed)
        a = rng.standard_normal((n, n))
        a[:-1, :-1] *= 0.95 / abs(np.linalg.eigvals(a[:-1, :-1])).max()
        a[-1] = np.eye(n)[-1]
        b, q = rng.standard_normal(n), rng.uniform(0.05, 0.3, n)
        b[-1] = q[0] = q[-1] = 0
        c, d = rng.standard_normal((m, n)), rng.standard_normal(m)
        return cls(a, b, c, d, q, rng.uniform(0.05, 0.3, m), delays)

    def spec(self, precision="float64", **state_keys):
        names = [f"x{i}" for i in range(self.n)]
        rows = zip(names, np.c_[self.a, self.b], self.q.tolist(), strict=True)
        states = {
            name: {"next": _sum(row, [*names, "u"]), "noise_std": q} | state_keys.get(name, {})
            for name, row, q in rows
        }
        rows = zip(np.c_[self.c, self.d], self.r.tolist(), self.delays, strict=True)
        sensors = {
            f"y{j}": {"measures": _sum(row, [*names, "u"]), "noise_std": r, "delay": delay}
            for j, (row, r, delay) in enumerate(rows)
        }
        states = {name: {"initial": 0.0} | state for name, state in states.items()}
        spec = {"name": "linear", "dt": 1.0, "inputs": {"u": {}}, "states": states}
        return spec | {"sensors": sensors, "estimator": {"precision": precision}}

    def simulate(self, seed, rows, missing=0.3):
        rng = np.random.default_rng(seed)
        x, u, y = rng.standard_normal(self.n), rng.standard_normal((rows, 1)), []
        for k in range(rows):
            y.append(self.c @ x + self.d * u[k] + self.r * rng.standard_normal(self.m))
            x = self.a @ x + self.b * u[k] + self.q * rng.standard_normal(self.n)
        y = np.where(rng.random((rows, self.m)) < missing, np.nan, y)
        for j, delay in enumerate(self.delays):
            y[:, j] = np.r_[np.full(delay, np.nan), y[: rows - delay, j]]
        return log_of(u, y, self.n)

    def on_time(self, log):
        """Each sample in the row at which it was taken."""
        y = np.full_like(log.y, np.nan)
        for j, delay in enumerate(self.delays):
            y[: max(0, len(y) - delay), j] = log.y[delay:, j]
        return y

    def kalman(self, log):
        """The means and covariances before each row's samples, then those after."""
        x, p, rows = np.zeros(self.n), self.p0, []
        for u, y in zip(log.u, self.on_time(log), strict=True):
            seen, before = ~np.isnan(y), (x, p)
            c = self.c[seen]
            gain = p @ c.T @ np.linalg.inv(c @ p @ c.T + np.diag(self.r[seen] ** 2))
            x, p = x + gain @ (y - self.c @ x - self.d * u)[seen], p - gain @ c @ p
            rows.append((*before, x, p))
            x, p = self.a @ x + self.b * u, self.a @ p @ self.a.T + self.noise
        return [np.array(part) for part in zip(*rows, strict=True)]

    def filtered(self, log):
        """Each row's estimate and standard deviations, from the samples that had arrived."""
        rows = [[part[-1] for part in self.kalman(log[: k + 1])[2:]] for k in range(len(log))]
        return np.array([x for x, _ in rows]), np.array([np.diag(p) ** 0.5 for _, p in rows])

    def smoothed(self, log):
        return self.hindsight(log)[0]

    def hindsight(self, log):
        """Rauch, Tung and Striebel's means and standard deviations."""
        predicted, spread, x, p = self.kalman(log)
        for k in reversed(range(len(log) - 1)):
            gain = np.linalg.solve(spread[k + 1], self.a @ p[k]).T
            x[k] += gain @ (x[k + 1] - predicted[k + 1])
            p[k] += gain @ (p[k + 1] - spread[k + 1]) @ gain.T
        return x, np.einsum("kii->ki", p) ** 0.5

    def optimum(self, log, horizon, bounds=None, noise_bounds=None, discount=1, prior=None):
        """IPOPT's states for the last window of the log, under the Kalman filter's prior."""
        first = max(0, len(log) - 1 - horizon)
        mean, spread = prior or (part[first] for part in self.kalman(log)[:2])
        problem, y = casadi.Opti(), self.on_time(log)
        x = problem.variable(self.n, len(log) - first)
        cost = (
            casadi.bilin(np.linalg.inv(spread), x[:, 0] - mean)
            / 2
            * discount ** (len(log) - 1 - first)
        )
        for k, row in enumerate(range(first, len(log))):
            for j in np.flatnonzero(~np.isnan(y[row])):
                error = (y[row, j] - self.c[[j]] @ x[:, k] - self.d[j] * log.u[row, 0]) / self.r[j]
                cost += error**2 / 2 * discount ** (len(log) - 1 - row)
            for i, (low, high) in (bounds or {}).items():
                problem.subject_to(problem.bounded(low, x[i, k], high))
            if k:
                w = x[:, k] - self.a @ x[:, k - 1] - self.b * log.u[row - 1, 0]
                for i in np.flatnonzero(np.diag(self.noise) == 0):
                    problem.subject_to(w[i] == 0)
                cost += (
                    casadi.bilin(np.linalg.pinv(self.noise), w)
                    / 2
                    * discount ** (len(log) - 1 - row)
                )
                for i, limit in (noise_bounds or {}).items():
                    problem.subject_to(problem.bounded(-limit, w[i], limit))
        problem.minimize(cost)
        options = {"print_level": 0, "sb": "yes", "tol": 1e-10}
        problem.solver("ipopt", {"print_time": False}, options)
        return np.reshape(problem.solve().value(x), (self.n, -1)).T


def cart(density=0.25, dt=0.1, sensor_std=0.2, **keys):
    """A continuous double integrator with a position sensor: its spec, and its exact steps."""
    plant = LinearPlant([[1, dt], [0, 1]], [dt**2 / 2, dt], [[1, 0]], [0], [0, 0], [sensor_std])
    plant.noise = density * np.array([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]])
    states = {"p": {"rate": "v", "initial": 0.0}, "v": {"rate": "u", "noise_std": density**0.5}}
    return plant, {
        "name": "cart",
        "dt": dt,
        "inputs": {"u": {}},
        "states": {name: state | keys.get(name, {}) for name, state in states.items()},
        "sensors": {"y": {"measures": "p", "noise_std": sensor_std}},
    }


def corrected(estimator, log):
    """Each row's estimate, status and smoothed window."""
    rows = []
    for u, y in zip(log.u, log.y, strict=True):
        x, status = estimator.correct(u, y), estimator.status
        window = estimator.call("window")[0].reshape(-1, len(x))
        rows.append((x, status, window[~np.isnan(window[:, 0])]))
        estimator.predict(u)
    return rows

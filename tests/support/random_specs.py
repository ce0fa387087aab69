"""Seeded random specs in any units, and a textbook float64 filter to check ours against."""

import numpy as np
from scipy.linalg import expm

from rtobs.logs.log import Log
from rtobs.model.model import Model

DT = 0.02
SHAPES = {"sin": np.sin, "tanh": np.tanh}


class RandomPlant:
    """x' = A x + B u + N shape(x) and y = C x + D u, with slow sensors and quiet states."""

    def __init__(self, seed, most_states=5):
        self.rng = rng = np.random.default_rng(seed)
        n, m, k = rng.integers(2, most_states + 1), rng.integers(1, 4), rng.integers(1, 3)
        sparse = rng.normal(size=(n, n)) * (rng.random((n, n)) < 0.5) + np.eye(n, k=1)
        self.a = sparse - (np.linalg.eigvals(sparse).real.max() + 0.5) * np.eye(n)
        self.bends = np.diag(rng.uniform(-0.2, 0.2, n)) * (seed % 2)
        self.shape = rng.choice(list(SHAPES))
        self.b, self.c, self.d = (rng.normal(size=size) for size in ((n, k), (m, n), (m, k)))
        self.q = rng.uniform(0.05, 0.3, n) * np.r_[rng.random(n - 1) < 0.6, 1]
        self.r, self.spread = rng.uniform(0.02, 0.2, m), rng.uniform(0.2, 1, n)
        self.start, self.every = rng.normal(size=n), np.r_[1, rng.integers(1, 4, m - 1)]

    def units(self, decades=0):
        """Factors on the states, the inputs and the sensors, some of them the most extreme."""
        powers = [-decades, decades, *self.rng.uniform(-decades, decades, 2)]
        return [10.0 ** self.rng.choice(powers, len(of)) for of in (self.a, self.b.T, self.c)]

    def model(self, units, state_keys=None, **estimator):
        sx, su, sy = (factors.tolist() for factors in units)
        x = [f"(x{i} / {s!r})" for i, s in enumerate(sx)]
        u = [f"(u{i} / {s!r})" for i, s in enumerate(su)]
        terms = [*x, *u, *(f"{self.shape}{name}" for name in x)]

        def formula(scale, weights):
            pairs = zip(weights.tolist(), terms, strict=False)
            return f"{scale!r} * ({' + '.join(f'{w!r} * {term}' for w, term in pairs if w)})"

        states = {
            f"x{i}": {
                "rate": formula(s, np.c_[self.a, self.b, self.bends][i]),
                "noise_std": s * self.q[i],
                "initial": s * self.start[i],
                "initial_std": s * self.spread[i],
            }
            | (state_keys(s) if state_keys else {})
            for i, s in enumerate(sx)
        }
        sensors = {
            f"y{j}": {
                "measures": formula(s, np.c_[self.c, self.d][j]),
                "noise_std": s * self.r[j],
                "period": DT * self.every[j],
            }
            for j, s in enumerate(sy)
        }
        inputs = {f"u{i}": {"range": [-s, s]} for i, s in enumerate(su)}
        tables = {"inputs": inputs, "states": states, "sensors": sensors, "estimator": estimator}
        return Model.from_dict({"name": "random", "dt": DT, **tables})

    def step(self, x, u):
        if not self.bends.any():
            rates = np.c_[self.a, self.b]
            exact = expm(DT * np.vstack([rates, np.zeros((len(u), len(x) + len(u)))]))
            return exact[: len(x)] @ np.r_[x, u]
        slopes = [0 * x]
        for fraction in (0, 0.5, 0.5, 1):
            at = x + fraction * DT * slopes[-1]
            slopes.append(self.a @ at + self.b @ u + self.bends @ SHAPES[self.shape](at))
        return x + DT / 6 * (np.array([0, 1, 2, 2, 1]) @ slopes)

    def noise(self):
        n, density = len(self.a), np.diag(self.q**2)
        if self.bends.any():
            return density * DT
        blocks = expm(DT * np.block([[-self.a, density], [0 * self.a, self.a.T]]))
        return blocks[n:, n:].T @ blocks[:n, n:]

    def log(self, rows):
        rng, (n, k) = self.rng, self.b.shape
        u, x = np.repeat(rng.uniform(-1, 1, (rows // 10, k)), 10, 0), np.zeros((rows, n))
        x[0] = self.start + self.spread * rng.normal(size=n)
        for row, push in enumerate(rng.multivariate_normal(np.zeros(n), self.noise(), rows - 1)):
            x[row + 1] = self.step(x[row], u[row]) + push
        y = x @ self.c.T + u @ self.d.T + self.r * rng.normal(size=(rows, len(self.r)))
        y[np.arange(rows)[:, None] % self.every > 0] = np.nan
        return Log(DT * np.arange(rows), u, y, x)

    def filtered(self, log):
        """Each row's estimate, and its standard deviations."""
        x, p, noise, rows = self.start, np.diag(self.spread**2), self.noise(), []
        for u, y in zip(log.u, log.y, strict=True):
            c, r = self.c[seen := np.isfinite(y)], np.diag(self.r[seen] ** 2)
            gain = np.linalg.solve(c @ p @ c.T + r, c @ p).T
            x, p = x + gain @ (y[seen] - c @ x - self.d[seen] @ u), p - gain @ c @ p
            rows.append((x, np.sqrt(np.diag(p))))
            move = np.array([self.step(x + 1e-20j * e, u).imag * 1e20 for e in np.eye(len(x))]).T
            x, p = self.step(x, u), move @ p @ move.T + noise
        return np.swapaxes(rows, 0, 1)


def rescaled(log, units):
    sx, su, sy = units
    return Log(log.t, log.u * su, log.y * sy, log.truth * sx)

"""The enclosed equations in plain floats, and the multipliers that solve their periodic LMI."""

import numpy as np

from rtobs.base.floats import Floats
from rtobs.estimators.supervisor.slopes import Slopes
from rtobs.proofs.barrier import Indices
from rtobs.proofs.lmi import Unknowns, find_interior, inequality, minimise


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


def find_multipliers(
    cycle: list[Equation], loss: float, nominal: list[Floats]
) -> list[Floats] | None:
    """For each stage. They make P the largest multiple of the inverse of the `nominal` covariances.

    A linear sensor only adds a constant to P, so it has no unknowns and no inequality of its own.
    """
    ends = [i for i, equation in enumerate(cycle) if equation.is_step or equation.states]
    starts = [0, *(end + 1 for end in ends[:-1])]
    problem = _Problem([np.linalg.cholesky(nominal[start]).astype(float) for start in starts], loss)
    unknowns = {}
    for place, (start, end) in enumerate(zip(starts, ends, strict=True)):
        stds = np.sqrt(np.diag(nominal[end]))[cycle[end].states]
        unknowns[end] = problem.add(place, cycle[start:end], cycle[end], stds), stds
    found = problem.solve()
    if found is None:
        return None
    multipliers = {end: found[values] / stds**2 for end, (values, stds) in unknowns.items()}
    return [multipliers.get(index, np.zeros(0)) for index in range(len(cycle))]


class _Problem(Unknowns):
    """Each P is in the coordinates of its root, where the nominal one is I."""

    def __init__(self, roots: list[Floats], loss: float) -> None:
        self.roots, self.loss, self.identity = roots, loss, np.eye(len(roots[0]))
        self.least = self.vector(1)
        self.weights = [self.symmetric(len(root)) for root in roots]
        floor = -1, self.identity, self.least.repeat(len(self.identity))
        self.inequalities = [inequality((1, np.eye(1), self.least))]
        self.inequalities += [inequality((1, self.identity, p), floor) for p in self.weights]

    def add(self, place: int, linear: list[Equation], equation: Equation, stds: Floats) -> Indices:
        """Linear sensors and then the equation. Return its multipliers, times `stds` squared."""
        size, root, following = len(self.identity), self.roots[place], (place + 1) % len(self.roots)
        before, after = self.weights[place], self.weights[following]
        rows = np.reshape([sensor.centre @ root / sensor.noise for sensor in linear], (-1, size))
        known, back = rows.T @ rows, np.linalg.inv(self.roots[following])
        values, charged = self.vector(len(stds)), root[equation.states].T / stds
        axes = [axes * std for axes, std in zip(equation.axes, stds, strict=True)]
        entering = np.hstack([*axes, np.diag(equation.noise)])
        each = np.repeat(values, [part.shape[1] for part in axes]).astype(np.intp)
        if equation.is_step:
            image, kept = back @ np.hstack([equation.centre @ root, entering]), 1 - self.loss
            error, spread, noise = np.hsplit(np.eye(image.shape[1]), [size, size + len(each)])
            constant = kept * error @ known @ error.T + noise @ noise.T
            terms = [(kept, error, before), (-1, error @ charged, values), (1, spread, each)]
            self.inequalities.append(inequality(*terms, (-1, image.T, after), constant=constant))
            return values
        # The best gain is implied: a sample adds `learnt` c'c to P, as far as its noise allows.
        learnt, unit = self.vector(1), np.linalg.norm(entering)
        spread, noise = np.hsplit(np.eye(entering.shape[1]), [len(each)])
        left = [(1.0, np.eye(size), before), (-1, charged, values)]
        added = (1, (equation.centre @ root).T / unit, learnt)
        self.inequalities += [
            inequality(
                (1, spread, each), (-1, entering.T / unit, learnt), constant=noise @ noise.T
            ),
            inequality(*left, added, (-1, (back @ root).T, after), constant=known),
            inequality(*left, constant=known),
            inequality((1, np.eye(1), learnt)),
        ]
        return values

    def solve(self) -> Floats | None:
        cost, guess = np.zeros(self.size), np.full(self.size, 0.1 * self.loss)
        cost[self.least], guess[np.array(self.weights)] = -1, self.identity / 4
        interior = find_interior(self.inequalities, guess)
        # A loose tolerance stays near the centre, which also serves the directions that are easy.
        return None if interior is None else minimise(cost, self.inequalities, interior, 0.3)

"""Solve the periodic LMI, for the sake of its multipliers."""

from itertools import count

import numpy as np

from rtobs.base.floats import Floats
from rtobs.estimators.supervisor.equation import Equation
from rtobs.proofs.barrier import Indices, Inequality, find_interior, minimise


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


class _Problem:
    """Each P is in the coordinates of its root, where the nominal one is I."""

    def __init__(self, roots: list[Floats], loss: float) -> None:
        self.roots, self.loss, self.size, self._counter = roots, loss, len(roots[0]), count()
        self.least, upper = self._unknowns(1), np.triu_indices(self.size)
        self.weights = np.zeros((len(roots), self.size, self.size), np.intp)
        self.inequalities = [Inequality.of(np.zeros((1, 1)), (1, np.eye(1), self.least))]
        identity = np.eye(self.size)
        for weight in self.weights:
            weight[upper] = weight.T[upper] = self._unknowns(len(upper[0]))
            floor = (-1, identity, self.least.repeat(self.size))
            self.inequalities.append(Inequality.of(0 * identity, (1, identity, weight), floor))

    def add(self, place: int, linear: list[Equation], equation: Equation, stds: Floats) -> Indices:
        """Linear sensors and then the equation. Return its multipliers, times `stds` squared."""
        size, root, following = self.size, self.roots[place], (place + 1) % len(self.roots)
        before, after = self.weights[place], self.weights[following]
        rows = np.reshape([sensor.centre @ root / sensor.noise for sensor in linear], (-1, size))
        known, back = rows.T @ rows, np.linalg.inv(self.roots[following])
        values, charged = self._unknowns(len(stds)), root[equation.states].T / stds
        axes = [axes * std for axes, std in zip(equation.axes, stds, strict=True)]
        entering = np.hstack([*axes, np.diag(equation.noise)])
        each = np.repeat(values, [part.shape[1] for part in axes]).astype(np.intp)
        if equation.is_step:
            image, kept = back @ np.hstack([equation.centre @ root, entering]), 1 - self.loss
            error, spread, noise = np.hsplit(np.eye(image.shape[1]), [size, size + len(each)])
            constant = kept * error @ known @ error.T + noise @ noise.T
            terms = [(kept, error, before), (-1, error @ charged, values), (1, spread, each)]
            self.inequalities.append(Inequality.of(constant, *terms, (-1, image.T, after)))
            return values
        # The best gain is implied: a sample adds `learnt` c'c to P, as far as its noise allows.
        learnt, unit = self._unknowns(1), np.linalg.norm(entering)
        spread, noise = np.hsplit(np.eye(entering.shape[1]), [len(each)])
        left = [(1.0, np.eye(size), before), (-1, charged, values)]
        added = (1, (equation.centre @ root).T / unit, learnt)
        self.inequalities += [
            Inequality.of(noise @ noise.T, (1, spread, each), (-1, entering.T / unit, learnt)),
            Inequality.of(known, *left, added, (-1, (back @ root).T, after)),
            Inequality.of(known, *left),
            Inequality.of(np.zeros((1, 1)), (1, np.eye(1), learnt)),
        ]
        return values

    def solve(self) -> Floats | None:
        cost = np.zeros(next(self._counter))
        guess = np.full_like(cost, 0.1 * self.loss)
        cost[self.least], guess[self.weights] = -1, np.eye(self.size) / 4
        interior = find_interior(self.inequalities, guess)
        # A loose tolerance stays near the centre, which also serves the directions that are easy.
        return None if interior is None else minimise(cost, self.inequalities, interior, 0.3)

    def _unknowns(self, length: int) -> Indices:
        return np.fromiter(self._counter, np.intp, length)

"""Linear matrix inequalities: how one is written, and which solver gets it.

The barrier method goes first, and CVXPY is asked only where that breaks down. A result is strictly
feasible in doubles, and only a candidate until `exact` has checked it.
"""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.linalg import khatri_rao

from rtobs.base.floats import Floats
from rtobs.proofs.barrier import Indices, Inequality, follow_path, is_interior
from rtobs.proofs.dense_unknown import DenseInequality

Term = tuple[float | Floats, Floats, Indices] | tuple[float | Floats, Floats, Indices, Floats]
"""(w, L, V) is L (w x[V]) L', and (w, L, V, R) is the symmetric part of L (w x[V]) R'.

V is a matrix of indices, or a vector of them that stands for a diagonal matrix.
"""

_FEWEST_DENSE_ENTRIES = 200
_RESOLUTION = 1e-6  # CVXPY cannot find a margin or a gain in cost that is smaller.
_MOST_CVXPY_ENTRIES = 2500  # Of all inequalities together. Its time grows with their cube.


class Unknowns:
    """Hands out indices into x."""

    size = 0

    def vector(self, length: int) -> Indices:
        self.size += length
        return np.arange(self.size - length, self.size)

    def symmetric(self, size: int, diagonal: bool = True) -> Indices:
        indices, upper = np.zeros((size, size), np.intp), np.triu_indices(size, int(not diagonal))
        indices[upper] = indices.T[upper] = self.vector(len(upper[0]))
        return indices


def inequality(*terms: Term, constant: Floats | float = 0.0) -> Inequality:
    """The constant plus the terms is positive definite."""
    largest = max((term[2] for term in terms), key=lambda indices: (indices.ndim, indices.size))
    entries, basis, start, head = [], [], 0, 0
    for weight, left, indices, *right in sorted(terms, key=lambda term: term[2] is not largest):
        weights = np.broadcast_to(weight, indices.shape) / (1 + len(right))
        kept = np.nonzero(weights)
        i, j = start + kept[0], start + kept[-1] + left.shape[1] * len(right)
        for rows, columns in [(i, j), (j, i)][: 1 + len(right)]:
            entries.append((rows, columns, indices[kept], weights[kept]))
            head += len(i) * (indices is largest and indices.ndim == 2)
        basis += [left, *right]
        start += sum(side.shape[1] for side in (left, *right))
    rows, columns, variables, weights = map(np.concatenate, zip(*entries, strict=True))
    constant = constant + np.zeros((len(basis[0]),) * 2)
    parts = constant, np.hstack(basis), rows, columns, variables, weights
    return Inequality(*parts) if head < _FEWEST_DENSE_ENTRIES else DenseInequality(*parts, head)


def bounded(variables: Indices, limit: float) -> Inequality:
    """Each is positive, and their sum is below the limit."""
    size = len(variables)
    axes = np.eye(size + 1)
    total = -1 / limit, np.repeat(axes[:, -1:], size, axis=1), variables
    return inequality((1.0, axes[:, :size], variables), total, constant=np.diag(axes[-1]))


def find_interior(inequalities: Sequence[Inequality], guess: Floats) -> Floats | None:
    """A strictly feasible x, if one is found. It works best where they keep x near 1."""
    lowest = min(np.linalg.eigvalsh(f.constant + f.linear(guess))[0] for f in inequalities)
    if lowest > 0:
        return guess
    loose, slack = [f.loosened(len(guess)) for f in inequalities], np.r_[0 * guess, 1]
    x, least = follow_path(slack, loose, np.r_[guess, 1e-3 - 2 * lowest], None)
    if x[-1] < 0:
        return x[:-1]
    if least > -_RESOLUTION:  # No failure: the duality gap shows that there is no room.
        return None
    floor = inequality((1.0, np.eye(1), np.array([len(guess)])), constant=1.0)
    second = solve_with_cvxpy(slack, [*loose, floor])
    return second[:-1] if second is not None and is_interior(inequalities, second[:-1]) else None


def minimise(
    cost: Floats, inequalities: Sequence[Inequality], interior: Floats, tolerance: float = 0.02
) -> Floats:
    """A strictly feasible x whose cost is within `tolerance` of the least, relative to itself.

    The inequalities should bound x, and the least cost should not be far below 1 in size. If both
    solvers fail, this is the cheapest point that was reached.
    """
    x, least = follow_path(cost, inequalities, interior, tolerance)
    if least == -np.inf:  # Long steps can jam against the boundary before they find the path.
        x, least = follow_path(cost, inequalities, interior, tolerance, stride=0.5)
    failed = cost @ x - least > tolerance * abs(cost @ x) + _RESOLUTION
    if not failed or (edge := solve_with_cvxpy(cost, inequalities)) is None:
        return x
    # CVXPY ends on the boundary, so the tolerance is spent on a move towards the inside.
    share = tolerance / 2 * abs(cost @ edge) / (abs(cost @ (interior - edge)) + _RESOLUTION)
    moved = (edge + min(share * 4**k, 1) * (interior - edge) for k in range(8))
    return next((y for y in moved if cost @ y < cost @ x and is_interior(inequalities, y)), x)


def solve_with_cvxpy(cost: Floats, inequalities: Sequence[Inequality]) -> Floats | None:
    """Clarabel's optimum, which may break the inequalities slightly. None if they are too large."""
    if sum(f.constant.size for f in inequalities) > _MOST_CVXPY_ENTRIES:
        return None
    import cvxpy as cp  # It takes a second to import.

    x, constraints = cp.Variable(len(cost)), []
    for f in inequalities:
        used, summing = f.gather
        slopes = sparse.csr_array(khatri_rao(f.basis[:, f.rows], f.basis[:, f.columns]) @ summing.T)
        constraints.append(f.constant + cp.reshape(slopes @ x[used], f.constant.shape, "C") >> 0)
    with warnings.catch_warnings(action="ignore"):  # "May be inaccurate" is for callers to judge.
        try:
            cp.Problem(cp.Minimize(cost @ x), constraints).solve(cp.CLARABEL)
        except cp.SolverError:
            return None
    return None if x.value is None else np.asarray(x.value)

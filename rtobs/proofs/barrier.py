"""A barrier method for matrix inequalities of the form constant + R Z(x) R' > 0, with Z sparse.

General solvers factor a matrix with a row per entry of the inequality, which takes minutes from
a few dozen states or neurons on. Here Newton's system has a row per variable, and comes from one
product R' F^-1 R. Every iterate is strictly feasible, so the result has room for an exact check.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.optimize import brentq
from scipy.sparse.linalg import splu

from rtobs.base.floats import Floats

Indices = NDArray[np.intp]
_NEWTON_STEPS, _STAGES, _SHARPENING = 50, 14, 8.0


@dataclass(frozen=True)
class Inequality:
    """Z(x) is the sum over k of weights[k] x[variables[k]] at (rows[k], columns[k])."""

    constant: Floats
    basis: Floats
    rows: Indices
    columns: Indices
    variables: Indices
    weights: Floats

    def linear(self, x: Floats) -> Floats:
        values, size = self.weights * x[self.variables], self.basis.shape[1]
        if len(values) < 2 * size:  # Z is nearly diagonal.
            left, right = self._columns
            return np.asarray((left * values) @ right.T)
        middle = np.zeros((size, size))
        middle[self.rows, self.columns] = values
        return np.asarray(self.basis @ middle @ self.basis.T)

    @cached_property
    def _columns(self) -> tuple[Floats, Floats]:
        return self.basis[:, self.rows], self.basis[:, self.columns]

    def loosened(self, slack: int) -> "Inequality":
        """With x[slack] times the identity added."""
        size = len(self.constant)
        places = self.basis.shape[1] + np.arange(size)
        return replace(
            self,
            basis=np.hstack([self.basis, np.eye(size)]),
            rows=np.r_[self.rows, places],
            columns=np.r_[self.columns, places],
            variables=np.r_[self.variables, np.full(size, slack)],
            weights=np.r_[self.weights, np.ones(size)],
        )

    def curvature(self, inner: Floats) -> Floats:
        """The barrier's Hessian in the variables that appear, given R' F^-1 R."""
        pairs, summing = inner[self.columns][:, self.rows], self.gather[1]
        return np.asarray(summing @ (summing @ (pairs * pairs.T)).T)

    @cached_property
    def gather(self) -> tuple[Indices, Any]:
        """The variables that appear, and the matrix that sums Z's entries into them."""
        used, slots = np.unique(self.variables, return_inverse=True)
        summing = sparse.csr_array((self.weights, (slots, np.arange(len(slots)))))
        return used, summing.toarray() if len(slots) < 200 else summing


def is_interior(inequalities: Sequence[Inequality], x: Floats) -> bool:
    try:
        for inequality in inequalities:
            np.linalg.cholesky(inequality.constant + inequality.linear(x))
    except np.linalg.LinAlgError:
        return False
    return True


def follow_path(
    cost: Floats,
    inequalities: Sequence[Inequality],
    x: Floats,
    tolerance: float | None,
    stride: float = 0.9,
) -> tuple[Floats, float]:
    """The last point, and the lower bound on the cost that the last centred point gave.

    It stops at a relative gap of `tolerance` or, with none, once the cost's sign is known. A step
    goes at most the share `stride` of the way to the boundary.
    """
    order = sum(len(inequality.constant) for inequality in inequalities)
    gap, least = max(abs(float(cost @ x)), 1.0), -np.inf
    for _ in range(_STAGES):
        for _ in range(_NEWTON_STEPS):
            try:
                moved, decrement = _newton(cost * order / gap, inequalities, x, stride)
            except (np.linalg.LinAlgError, RuntimeError, ValueError):
                return x, least  # Doubles can resolve no more.
            if not is_interior(inequalities, moved):
                return x, least
            x = moved
            if tolerance is None and cost @ x < 0:
                return x, least
            if decrement < 0.25:
                least = float(cost @ x) - gap
                break
        if gap < (tolerance or 0.5) * abs(cost @ x):
            break
        gap /= _SHARPENING
    return x, least


def _newton(
    cost: Floats, inequalities: Sequence[Inequality], x: Floats, stride: float
) -> tuple[Floats, float]:
    gradient, blocks, whiteners = cost.copy(), [], []
    for f in inequalities:
        factor = np.linalg.cholesky(f.constant + f.linear(x))
        whiteners.append(
            solve_triangular(factor, np.eye(len(factor)), lower=True, check_finite=False)
        )
        half = whiteners[-1] @ f.basis
        inner, (used, summing) = half.T @ half, f.gather
        gradient[used] -= summing @ inner[f.rows, f.columns]
        blocks.append((used, f.curvature(inner)))
    step = -_solve(blocks, gradient)
    changes = zip(whiteners, inequalities, strict=True)
    rates = np.concatenate([np.linalg.eigvalsh(w @ f.linear(step) @ w.T) for w, f in changes])
    slope, longest = cost @ step, stride / max(-rates.min(), 1e-3)

    def along(length: float) -> float:
        return float(slope - np.sum(rates / (1 + length * rates)))

    length = (
        longest if along(longest) <= 0 else brentq(along, 0, longest, xtol=1e-3 * min(longest, 1))
    )
    return x + length * step, float(-gradient @ step)


def _solve(blocks: list[tuple[Indices, Floats]], right: Floats) -> Floats:
    size = len(right)
    if size > 300 and sum(block.size for _, block in blocks) < size**2 / 4:  # A long cycle.
        rows = np.concatenate([np.repeat(used, len(used)) for used, _ in blocks])
        columns = np.concatenate([np.tile(used, len(used)) for used, _ in blocks])
        entries = np.concatenate([block.ravel() for _, block in blocks])
        matrix = sparse.csc_array((entries, (rows, columns)), shape=(size, size))
        return np.asarray(splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0).solve(right))
    hessian = np.zeros((size, size))
    for used, block in blocks:
        run = slice(used[0], used[-1] + 1)  # A slice is several times faster than indices.
        hessian[(run, run) if run.stop - run.start == len(used) else np.ix_(used, used)] += block
    hessian[np.diag_indices(size)] *= 1 + 1e-14
    # Transposed, it lies as LAPACK wants it, and need not be copied.
    factor = cho_factor(hessian.T, lower=True, overwrite_a=True, check_finite=False)
    return np.asarray(cho_solve(factor, right, check_finite=False))

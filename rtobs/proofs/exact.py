"""Rational matrices, and a proof of definiteness that trusts no solver and no rounding."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np
from flint import fmpq, fmpq_mat, fmpz_mat
from numpy.typing import ArrayLike
from scipy.linalg import solve_triangular

from rtobs.base.floats import Floats


class Exact:
    """A matrix of rationals that mixes with NumPy arrays, whose floats it takes as they are.

    One formula in `@`, `+`, `-`, scalar `*` and `.T` then serves NumPy and the proof.
    Beware products of two plain arrays: they round before they get here.
    """

    __array_ufunc__ = None

    def __init__(self, values: ArrayLike | Exact | fmpq_mat) -> None:
        if isinstance(values, Exact):
            values = values.matrix
        if not isinstance(values, fmpq_mat):
            array = np.asarray(values, dtype=np.float64)
            values = fmpq_mat(*array.shape)
            for i, j in np.argwhere(array).tolist():
                values[i, j] = _rational(array[i, j])
        self.matrix: Any = values

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.nrows(), self.matrix.ncols()

    @property
    def T(self) -> Exact:
        return Exact(self.matrix.transpose())

    def __getitem__(self, index: tuple[int, int]) -> Fraction:
        entry = self.matrix[index]
        return Fraction(int(entry.p), int(entry.q))

    def __matmul__(self, other: Any) -> Exact:
        return Exact(self.matrix * Exact(other).matrix)

    def __rmatmul__(self, other: Any) -> Exact:
        return Exact(other) @ self

    def __add__(self, other: Any) -> Exact:
        return Exact(self.matrix + Exact(other).matrix)

    def __sub__(self, other: Any) -> Exact:
        return Exact(self.matrix - Exact(other).matrix)

    def __rsub__(self, other: Any) -> Exact:
        return Exact(other) - self

    def __neg__(self) -> Exact:
        return Exact(-self.matrix)

    def __mul__(self, number: float | Fraction) -> Exact:
        return Exact(self.matrix * _rational(number))

    __radd__, __rmul__ = __add__, __mul__

    def inverse(self) -> Exact:
        return Exact(self.matrix.inv())

    def row_products(self, other: Exact) -> Floats:
        """The floats nearest to the diagonal of self @ other.T."""
        rows = zip(self.matrix.tolist(), other.matrix.tolist(), strict=True)
        totals = [sum((a * b for a, b in zip(*pair, strict=True)), fmpq()) for pair in rows]
        return np.array([int(total.p) / int(total.q) for total in totals])

    def floats(self) -> Floats:
        """The nearest floats."""
        return np.array([int(v.p) / int(v.q) for v in self.matrix.entries()]).reshape(self.shape)


def _rational(number: float | Fraction) -> Any:
    return fmpq(*number.as_integer_ratio())


def is_positive_definite(matrix: Exact) -> bool:
    """True only with a proof that z' M z > 0 for every z other than zero.

    A float Cholesky factor suggests X; X M X' is then found strictly diagonally dominant, with a
    positive diagonal, in integers. That also shows X to be invertible.
    """
    symmetric, size = matrix + matrix.T, matrix.shape[0]
    try:
        with np.errstate(all="ignore"):
            factor = np.linalg.cholesky(symmetric.floats())
            guess = solve_triangular(factor, np.eye(size), lower=True)
            shift = 2.0 ** (60 - np.floor(np.log2(np.abs(guess).max(axis=0).min())))
            whole = fmpz_mat([[int(entry) for entry in row] for row in guess * shift])
    except (np.linalg.LinAlgError, OverflowError, ValueError):
        return False
    rows = (whole * symmetric.matrix.numer_denom()[0] * whole.transpose()).tolist()
    return all(2 * row[i] > sum(abs(entry) for entry in row) for i, row in enumerate(rows))


def round_up(number: Fraction) -> float:
    """A float that is at least the number."""
    try:
        return math.nextafter(float(number), math.inf)
    except OverflowError:
        return math.inf


def root_up(number: Fraction | float) -> float:
    """A float that is at least the number's square root."""
    return math.nextafter(math.sqrt(math.nextafter(number, math.inf)), math.inf)

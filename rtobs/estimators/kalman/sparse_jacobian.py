"""A step's Jacobian as a sum of terms, of which a filter keeps only those that matter.

A state that only integrates others, as a position does, can take half of its step before the rest
and half after. The Jacobian is then shear @ middle @ shear, whose factors are much the sparser.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import expm

from rtobs.base.floats import Floats
from rtobs.codegen.expr import Expr, Exprs, as_exprs, constant
from rtobs.codegen.graph import substitute
from rtobs.codegen.matrices import Pattern, nonzero, product
from rtobs.estimators.kalman.identities import without_mirrored_sines
from rtobs.estimators.kalman.slopes import error_slopes, substep_jacobian
from rtobs.model.dynamics import Dynamics, sampled
from rtobs.model.linear import LinearForm
from rtobs.model.model import Model

# A signal with no range is also tried this many times as far from its nominal value as is typical.
ONE = constant(1)
_Term: TypeAlias = tuple[int, int, float, Expr, bool]


@dataclass(frozen=True)
class Terms:
    """The middle factor: the identity, plus weights[k] * factors[k] at (rows[k], columns[k]).

    A term is `direct` if the model's equations state that very link. The others only say how
    links combine within one step, so a filter without them is still right to first order.
    """

    shear: Floats
    rows: NDArray[np.intp]
    columns: NDArray[np.intp]
    weights: Floats
    factors: Exprs
    direct: Pattern

    @classmethod
    def of(cls, model: Model, series: bool, sheared: bool) -> "Terms":
        """The integrator's own slopes, or a `series` in the rates' slopes halfway through."""
        dynamics = model.dynamics.defined
        rates = without_mirrored_sines(dynamics.rates)[dynamics.space.errors]
        stated = error_slopes(rates, dynamics)
        jumps = error_slopes(dynamics.jumps[dynamics.space.errors], dynamics)
        shear = np.eye(len(stated)) + sheared * model.dt / 2 * _integrations(stated, jumps)
        if series:
            parts = [*_entries(jumps, nonzero(jumps)), *_series(dynamics, stated, shear)]
        else:
            direct = nonzero(stated + jumps) & (np.eye(len(shear)) == shear)
            for _, turning in dynamics.space.rotations:
                direct[turning] = True
            back = as_exprs(np.linalg.inv(shear))
            middle = product(back, product(substep_jacobian(dynamics) + jumps, back))
            parts = [*_entries(less_identity(middle), direct)]
        rows, columns, weights, factors, kept = zip(*parts, strict=True) if parts else ((),) * 5
        places = np.array(rows, int), np.array(columns, int)
        return cls(shear, *places, np.array(weights), as_exprs(factors), np.array(kept, bool))

    def values(self, points: dict[Expr, Floats]) -> Floats:
        """Of each term, with a row for each point."""
        return self.weights * sampled(self.factors, points)

    def importance(self, points: dict[Expr, Floats], scales: Floats) -> Floats:
        """The most that a typical error of one state adds to another, against that one's own."""
        largest = np.nan_to_num(abs(self.values(points)), posinf=0).max(axis=0)
        return np.where(self.direct, np.inf, largest * scales[self.columns] / scales[self.rows])

    def numbers(self, values: Floats, kept: Pattern) -> Floats:
        """The whole Jacobian at each point."""
        middle = np.tile(np.eye(len(self.shear)), (len(values), 1, 1))
        for i, j, value in zip(self.rows[kept], self.columns[kept], values.T[kept], strict=True):
            middle[:, i, j] += value
        return np.asarray(self.shear @ middle @ self.shear)

    def matrices(self, kept: Pattern) -> list[Exprs]:
        """The Jacobian's factors."""
        middle = as_exprs(np.eye(len(self.shear)))
        varies = [not factor.is_constant for factor in self.factors]
        for k in sorted(np.flatnonzero(kept).tolist(), key=varies.__getitem__):
            middle[self.rows[k], self.columns[k]] += float(self.weights[k]) * self.factors[k]
        is_sheared = (self.shear != np.eye(len(middle))).any()
        return [as_exprs(self.shear), middle, as_exprs(self.shear)] if is_sheared else [middle]


def _integrations(rates: Exprs, jumps: Exprs) -> Floats:
    """The slopes of the states whose rates are fixed multiples of states not of that sort."""
    is_fixed = [all(slope.is_constant for slope in row) and nonzero(row).any() for row in rates]
    chosen = np.zeros(rates.shape)
    for i in np.flatnonzero(np.array(is_fixed) & ~nonzero(np.diag(rates))):
        sources = nonzero(rates[i])
        is_apart = not (chosen[:, i].any() or chosen[sources].any())
        if is_apart and not (nonzero(jumps[sources]).any() or nonzero(jumps[:, i]).any()):
            chosen[i] = [slope.data for slope in rates[i]]
    return chosen


def less_identity(matrix: Exprs) -> Exprs:
    result = matrix.copy()
    for i, entry in enumerate(np.diag(matrix)):
        has_one = entry.op == "add" and entry.args[1] is ONE
        result[i, i] = entry.args[0] if has_one else entry - 1
    return result


def _entries(matrix: Exprs, direct: Pattern, weight: float = 1.0) -> Iterator[_Term]:
    for (i, j), entry in np.ndenumerate(matrix):
        if not entry.equals(0):
            yield i, j, weight, entry, bool(direct[i, j])


def _series(dynamics: Dynamics, slopes: Exprs, shear: Floats) -> Iterator[_Term]:
    """exp(h A) between the shears: exact in A's constant part, and of second order in the rest."""
    h, n, back = dynamics.dt, len(slopes), np.linalg.inv(shear)
    halfway = dict(zip(dynamics.x, dynamics.x + 0.5 * h * dynamics.rates, strict=True))
    form = LinearForm.of(substitute(slopes, halfway).flat, as_exprs([ONE]))
    fixed = form.of_state.reshape(n, n)
    half, whole = expm(h / 2 * fixed), expm(h * fixed)
    parts = [(ONE, fixed * (shear == np.eye(n)), back @ whole @ back - np.eye(n))]
    for factor, weights in zip(form.terms, form.of_terms.T.reshape(-1, n, n), strict=True):
        spread = h / 6 * (whole @ weights + 4 * half @ weights @ half + weights @ whole)
        parts.append((factor, weights, back @ spread @ back))
    for factor, weights, spread in parts:
        for i, j in np.argwhere(spread).tolist():
            yield i, j, spread[i, j], factor, bool(weights[i, j])
    varying = as_exprs(form.of_terms @ form.terms).reshape(n, n)
    yield from _entries(product(varying, varying), np.zeros((n, n), bool), h * h / 2)

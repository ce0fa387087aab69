"""A step's Jacobian as a sum of terms, of which a filter keeps only those that matter."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import expm

from rtobs.base.floats import Floats
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import Expr, Exprs, as_exprs, constant
from rtobs.codegen.graph import ordered, substitute
from rtobs.codegen.matrices import Pattern, nonzero
from rtobs.estimators.kalman.identities import without_mirrored_sines
from rtobs.estimators.kalman.slopes import slopes
from rtobs.model.dynamics import sampled
from rtobs.model.linear import LinearForm
from rtobs.model.model import Model

# A signal with no range is also tried this many times as far from its nominal value as is typical.
STRETCH = 10.0


@dataclass(frozen=True)
class Terms:
    """The identity, plus weights[k] * factors[k] at each (rows[k], columns[k]).

    A term is `direct` if the model's equations state that very link. The others only say how
    links combine within one step, so a filter without them is still right to first order.
    """

    size: int
    rows: NDArray[np.intp]
    columns: NDArray[np.intp]
    weights: Floats
    factors: Exprs
    direct: Pattern

    @classmethod
    def of(cls, model: Model, series: bool) -> "Terms":
        """The integrator's own slopes, or a `series` in the rates' slopes halfway through."""
        dynamics = model.dynamics.defined
        exact = dynamics.jumps if series else dynamics.substep + dynamics.jumps
        stated = nonzero(jacobian(dynamics.rates + dynamics.jumps, model.x))
        parts = [
            (i, j, 1.0, entry, bool(stated[i, j]))
            for (i, j), entry in np.ndenumerate(slopes(exact, model.x))
            if not entry.equals(0)
        ]
        parts += _series(model) if series else ()
        rows, columns, weights, factors, direct = zip(*parts, strict=True) if parts else ((),) * 5
        places = np.array(rows, int), np.array(columns, int)
        return cls(len(model.x), *places, np.array(weights), as_exprs(factors), np.array(direct))

    def values(self, points: dict[Expr, Floats]) -> Floats:
        """Of each term, with a row for each point."""
        return self.weights * sampled(self.factors, points)

    def importance(self, values: Floats, scales: Floats) -> Floats:
        """The most that a typical error of one state adds to another, against that one's own."""
        largest = np.where(np.isfinite(values), abs(values), 0.0).max(axis=0)
        return np.where(self.direct, np.inf, largest * scales[self.columns] / scales[self.rows])

    def numbers(self, values: Floats, kept: Pattern) -> Floats:
        matrices = np.tile(np.eye(self.size), (len(values), 1, 1))
        for i, j, value in zip(self.rows[kept], self.columns[kept], values.T[kept], strict=True):
            matrices[:, i, j] += value
        return matrices

    def matrix(self, kept: Pattern) -> Exprs:
        matrix = as_exprs(np.eye(self.size))
        varies = [not factor.is_constant for factor in self.factors]
        for k in sorted(np.flatnonzero(kept).tolist(), key=varies.__getitem__):
            matrix[self.rows[k], self.columns[k]] += float(self.weights[k]) * self.factors[k]
        return matrix


def trial_points(model: Model, stretch: float = STRETCH) -> dict[Expr, Floats]:
    """The model's typical points, of which every other one is stretched where no range forbids."""
    points = dict(model.dynamics.samples)
    ranges = [s.range for s in model.spec.states.values()]
    ranges += [u.range for u in model.spec.inputs.values()]
    for node, limits in zip([*model.x, *model.u], ranges, strict=True):
        values = points[node]
        factor = np.where(np.arange(len(values)) % 2 & (limits is None), stretch, 1.0)
        points[node] = values[0] + factor * (values - values[0])
    return points


def exact_numbers(model: Model, points: dict[Expr, Floats]) -> Floats:
    """The whole step's Jacobian at each point, with every sub-step taken there."""
    dynamics, x = model.dynamics.defined, model.x
    substep = np.eye(len(x)) + sampled(jacobian(dynamics.substep, x), points)
    whole = np.linalg.matrix_power(substep, dynamics.substeps)
    return np.asarray(whole + sampled(jacobian(dynamics.jumps, x), points))


def operations(model: Model, matrix: Exprs) -> int:
    """Roughly what a time step costs with this Jacobian."""
    entries = [entry for entry in matrix.flat if not entry.equals(0)]
    nodes = ordered([*entries, *model.dynamics.defined.substep])
    return len(nodes) + 2 * len(matrix) * len(entries)


def _series(model: Model) -> Iterator[tuple[int, int, float, Expr, bool]]:
    """exp(h A) less the identity: exact in A's constant part, and of second order in the rest."""
    x, h, n = model.x, model.dt, len(model.x)
    rates = without_mirrored_sines(model.dynamics.defined.rates)
    halfway = dict(zip(x, x + 0.5 * h * model.dynamics.defined.rates, strict=True))
    form = LinearForm.of(substitute(slopes(rates, x), halfway).flat, as_exprs([constant(1)]))
    fixed = form.of_state.reshape(n, n)
    half, whole = expm(h / 2 * fixed), expm(h * fixed)
    parts = [(constant(1), fixed, whole - np.eye(n))]
    for factor, weights in zip(form.terms, form.of_terms.T.reshape(-1, n, n), strict=True):
        spread = h / 6 * (whole @ weights + 4 * half @ weights @ half + weights @ whole)
        parts.append((factor, weights, spread))
    for factor, weights, spread in parts:
        for i, j in np.argwhere(spread).tolist():
            yield i, j, spread[i, j], factor, bool(weights[i, j])
    varying = as_exprs(form.of_terms @ form.terms).reshape(n, n)
    for (i, j), entry in np.ndenumerate(varying @ varying):
        if not entry.equals(0):
            yield i, j, h * h / 2, entry, False

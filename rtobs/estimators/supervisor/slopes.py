"""A convex set that holds every Jacobian: a centre, and an ellipsoid about each varying column.

A column's entries vary together, so (cos, sin) gives a disc and not a square. Being convex, the
set also holds the Jacobian averaged along a segment, which maps a difference of states to the
difference of their images.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rtobs.base.errors import CheckFailed, InputError
from rtobs.base.floats import Floats
from rtobs.base.records import Count, Numbers, Record, require_shape
from rtobs.estimators.supervisor.jacobian import Jacobian
from rtobs.proofs.exact import Exact, root_up
from rtobs.proofs.intervals import Interval

UP = 1 + 1e-12
"""Covers the rounding of a few thousand float operations on numbers that are not negative."""
_STEADY = 1e-9
_FITTING_PASSES = 60


class Ellipsoid(Record):
    """|whitener @ (column - centre)[rows]| <= 1 for the slopes by one state."""

    state: Count
    rows: list[Count]
    whitener: Numbers

    def axes(self, height: int) -> Exact:
        """B, such that the column less its centre is B d with |d| <= 1."""
        return np.eye(height)[:, self.rows] @ Exact(self.whitener).inverse()


@dataclass(frozen=True)
class Deviation:
    """Entry by entry, how far a Jacobian may be from the centre."""

    whole: Floats
    outside: Floats
    """The part that no ellipsoid holds: the last digits of constants."""


class Slopes(Record):
    centre: Numbers
    ellipsoids: list[Ellipsoid] = []

    @classmethod
    def around(cls, jacobian: Jacobian) -> Self:
        centres, ellipsoids = [], []
        for state, cells in enumerate(jacobian.columns):
            low, high = cells.low.min(axis=1), cells.high.max(axis=1)
            centre = (low + high) / 2
            rows = np.flatnonzero(high - low > _STEADY * np.abs(centre) + 1e-100).tolist()
            # A centre that is only the grid's asymmetry would cost the target a multiplication.
            centres.append(np.where(np.abs(centre) < _STEADY * (high - low) + 1e-100, 0.0, centre))
            if rows:
                offsets, widths = _about(cells, centres[-1], rows)
                whitener = _fit(offsets, widths)
                whitener /= _radius(whitener, offsets, widths) * (1 + 1e-6)
                ellipsoids.append(Ellipsoid(state=state, rows=rows, whitener=whitener))
        return cls(centre=np.column_stack(centres), ellipsoids=ellipsoids)

    def require_fits(self, height: int, size: int) -> None:
        require_shape("supervisor: a centre", self.centre, height, size)
        states = [ellipsoid.state for ellipsoid in self.ellipsoids]
        for ellipsoid in self.ellipsoids:
            rows = ellipsoid.rows
            require_shape("supervisor: a whitener", ellipsoid.whitener, len(rows), len(rows))
            if not (_are_distinct_below(rows, height) and _are_distinct_below(states, size)):
                raise InputError("supervisor: an ellipsoid names rows or a state wrongly.")

    def check(self, jacobian: Jacobian) -> Deviation:
        """Prove that every cell of the Jacobian is inside."""
        gaps = [
            np.maximum(cells.high.max(axis=1) - centre, centre - cells.low.min(axis=1))
            for cells, centre in zip(jacobian.columns, self.centre.T, strict=True)
        ]
        whole = np.column_stack(gaps) * UP
        outside = whole.copy()
        for ellipsoid in self.ellipsoids:
            state, rows = ellipsoid.state, ellipsoid.rows
            cells = _about(jacobian.columns[state], self.centre[:, state], rows)
            invertible = Exact(ellipsoid.whitener).matrix.det() != 0
            if not (invertible and _radius(ellipsoid.whitener, *cells) <= 1):
                raise CheckFailed(
                    f"The certificate is not valid: the slope of {jacobian.keys[rows[0]]} by"
                    f" {jacobian.plant.model.states[state]} leaves its stored enclosure."
                )
            outside[rows, state] = 0
        return Deviation(whole, outside)


def _are_distinct_below(indices: list[int], count: int) -> bool:
    return len(set(indices)) == len(indices) > 0 and max(indices) < count


def _about(cells: Interval, centre: Floats, rows: list[int]) -> tuple[Floats, Floats]:
    """Each cell's middle less the centre, and half-widths that also cover the rounding to come."""
    low, high, centre = cells.low[rows], cells.high[rows], centre[rows, None]
    rounding = 1e-13 * (np.abs(low) + np.abs(high) + np.abs(centre))
    return (low + high) / 2 - centre, (high - low) / 2 + rounding


def _radius(whitener: Floats, offsets: Floats, widths: Floats) -> float:
    corners = np.abs(whitener @ offsets) + np.abs(whitener) @ widths
    return root_up(float((corners**2).sum(axis=0).max()) * UP)


def _fit(offsets: Floats, widths: Floats) -> Floats:
    """Nearly the ellipsoid of least volume, up to its size, by reweighting the outermost cells."""
    rank, count = offsets.shape
    scale = (np.abs(offsets) + widths).max(axis=1)
    points, weights = offsets / scale[:, None], np.full(count, 1 / count)
    thickness = np.diag(10 * (widths.max(axis=1) / scale) ** 2 + 1e-8)
    for _ in range(_FITTING_PASSES if rank > 1 else 1):
        whitener = np.linalg.inv(np.linalg.cholesky((points * weights) @ points.T + thickness))
        weights = weights * ((whitener @ points) ** 2).sum(axis=0) + 1e-30
        weights /= weights.sum()
    return np.asarray(whitener / scale)

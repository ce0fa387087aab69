"""Boxes around Jacobians, and a sector around the residual: searched for once, then rechecked."""

from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from rtobs.base.errors import CheckFailed
from rtobs.base.floats import Floats
from rtobs.base.records import require_shape
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import Expr, Exprs, symbol
from rtobs.codegen.graph import ordered, substitute, symbols_in
from rtobs.keep_close.controller import Controller
from rtobs.keep_close.sector import PADDING, Enclosure, find_sector, sample_points, sector_ratios
from rtobs.keep_close.system import Obstacle
from rtobs.networks.bounds import enclose_network
from rtobs.proofs.affine import Affine, ball, distance
from rtobs.proofs.branching import Bounding, Partition, refine
from rtobs.proofs.enclosure import may_jump, value_range
from rtobs.proofs.intervals import Interval, enclose

_SAMPLES, _PIECES = 1024, 16
_TOLERANCE = 0.1  # Of the width that samples show; branching stops there.
_WORK, _BATCH_WORK = 2e7, 1e6  # In entries of affine forms.


class Enclosures:
    """With `stored`, each is rechecked on its own cells. Without, it is searched for."""

    def __init__(self, controller: Controller, stored: Mapping[str, Enclosure] | None) -> None:
        self.controller, self.loop, self._stored = controller, controller.loop, stored
        self.found: dict[str, Enclosure] = {}

    def slopes(
        self,
        key: str,
        rows: Mapping[str, Expr],
        by: Exprs,
        box: Mapping[Expr, Interval],
        from_rest: bool = False,
    ) -> Enclosure:
        """The Jacobian of the rows, each under its place in the spec, over the box.

        With `from_rest`, only its average on the way from 0 to each point, which is a sector.
        """
        if key in self.found:
            return self.found[key]
        for place, row in rows.items():
            if may_jump([row], by, box) or np.isnan(value_range(row, box).magnitude):
                raise Obstacle(
                    f"{place}: may jump or be undefined within the ranges, so no slope bounds it."
                    " Write corners with min, max, abs or clip, narrow the ranges, or describe the"
                    " term under [uncertainty]."
                )
        entries = jacobian(rows.values(), by)
        used = sorted(symbols_in(entries.flat), key=str)
        cut = [node for node in used if box[node].is_finite and box[node].low < box[node].high]

        if from_rest:
            pieces = [symbol(f"share {k}") for k in range(_PIECES)]
            box = {
                **box,
                **{t: Interval(k / _PIECES, (k + 1) / _PIECES) for k, t in enumerate(pieces)},
            }
            total = sum(substitute(entries, {node: t * node for node in by}) for t in pieces)
            fixed = [entry.is_constant for entry in entries.flat]
            entries = np.where(np.reshape(fixed, entries.shape), entries, total / _PIECES)

        def bound(low: Floats, high: Floats) -> Floats:
            cells = {node: Interval(low[:, k], high[:, k]) for k, node in enumerate(cut)}
            spans = enclose(entries.flat, {**box, **cells})
            ends = [[np.broadcast_to(end, len(low)) for end in span] for span in spans]
            return np.transpose(ends).reshape(len(low), 2, *entries.shape)

        sides = Interval.stacked(box[node] for node in cut)
        budget = int(_WORK / 20 / len(ordered(entries.flat)))
        widths = np.array([np.nan_to_num(box[node].magnitude, posinf=1.0) or 1.0 for node in by])
        return self._box(key, list(rows), Bounding(bound), sides, widths, budget)

    @cached_property
    def network(self) -> Enclosure:
        """The network's Jacobian by its inputs."""
        inputs = self.loop.inputs

        def slopes(low: Floats, high: Floats) -> Affine:
            points = Affine.of_boxes(low, high)
            return enclose_network(self.controller.network, points, np.eye(len(inputs))).slopes

        return self._affine_box("network", slopes, inputs)

    @cached_property
    def residual(self) -> list[Enclosure]:
        """|residual - its value at rest - centre s| <= radius |s| for each, the tightest first."""
        loop = self.loop
        laws = {f"ideal.{u}": law for u, law in zip(loop.u, loop.law, strict=True)}
        self.slopes("law", laws, loop.domain, loop.box)  # It refuses jumps.
        box = self._affine_box(
            "residual", lambda low, high: self.controller.forms(low, high, True)[2], loop.domain
        )
        sector = self._sector(box)
        return [box] if sector is None else [sector, box]

    def _work(self, columns: int) -> float:
        """Per cell."""
        widths = self.controller.network.widths
        terms = columns + 2 * sum(widths[:-1]) + 10
        return (columns + 1) * (terms * max(widths, default=1) + 4 * len(ordered(self.loop.law)))

    def _affine_box(
        self, key: str, slopes: Callable[[Floats, Floats], Affine], by: Exprs
    ) -> Enclosure:
        def bound(low: Floats, high: Floats) -> Floats:
            return np.transpose(slopes(low, high).range, (2, 0, 3, 1))

        work, sides = self._work(len(by)), self.loop.bounds(by)
        bounding = Bounding(bound, max(1, int(_BATCH_WORK / work)))
        places = [f"controller ({u})" for u in self.loop.u]
        return self._box(key, places, bounding, sides, sides.magnitude, int(_WORK / work))

    def _box(
        self,
        key: str,
        places: list[str],
        bounding: Bounding,
        sides: Interval,
        widths: Floats,
        budget: int,
    ) -> Enclosure:
        """`bounding` gives the axes (cell, low or high, row, column)."""
        if self._stored is None:
            partition, bounds = _tighten(bounding, sides, widths, budget)
        else:
            partition = self._lookup(key, (len(places), len(widths))).partition
            bounds = bounding(*partition.cells(sides))
        span = Interval(bounds[:, 0].min(axis=0), bounds[:, 1].max(axis=0))
        for place, finite in zip(places, np.isfinite(span.magnitude).all(axis=1), strict=True):
            if not finite:
                raise Obstacle(
                    f"{place}: has no finite slope within the ranges. Narrow them, or smooth the"
                    " term, as in hypot(x, y, 0.1) for hypot(x, y)."
                )
        if self._stored is None:
            centre, radius = ball(span)
            found = Enclosure(centre=centre, radius=PADDING * radius, partition=partition)
        elif not (distance(span, (found := self._stored[key]).centre) <= found.radius).all():
            raise CheckFailed(f"the stored enclosure {key!r} does not hold.")
        return self.found.setdefault(key, found)

    def _sector(self, box: Enclosure) -> Enclosure | None:
        sides, work = self.loop.bounds(self.loop.domain), self._work(len(self.loop.domain))
        batch = max(1, int(_BATCH_WORK / work))
        if self._stored is not None:
            if "sector" not in self._stored:
                return None
            found = self._lookup("sector", box.centre.shape)
            ratios = Bounding(sector_ratios(self.controller, found), batch)
            if not (ratios(*found.partition.cells(sides))[:, 0] <= 1).all():
                raise CheckFailed("the stored sector of the residual does not hold.")
            return found
        sector = find_sector(self.controller, box, batch, int(2 * _WORK / work))
        return sector and self.found.setdefault("sector", sector)

    def _lookup(self, key: str, shape: tuple[int, ...]) -> Enclosure:
        if self._stored is None or key not in self._stored:
            raise CheckFailed(f"the certificate lacks the enclosure {key!r}.")
        found = self._stored[key]
        for part in (found.centre, found.radius):
            require_shape(f"enclosures.{key}", part, *shape)
        if (found.radius < 0).any():
            raise CheckFailed(f"the stored enclosure {key!r} has a negative radius.")
        return found


def _tighten(
    bounding: Bounding, sides: Interval, widths: Floats, budget: int
) -> tuple[Partition, Floats]:
    """Branch until the enclosure is little wider than what single points show."""
    points = sample_points(sides, min(_SAMPLES, budget // 4 + 16) if len(sides.low) else 1)
    seen = np.nan_to_num(bounding(points, points), posinf=0, neginf=0)
    inner = [seen[:, 0].min(axis=0), seen[:, 1].max(axis=0)]
    spans = (inner[1] - inner[0]) * widths
    scale = np.maximum(spans, 0.2 * spans.max(axis=1, keepdims=True)) / widths + 1e-12

    def excess(bounds: Floats) -> Floats:
        inner[:] = np.fmin(inner[0], bounds[:, 1].min(0)), np.fmax(inner[1], bounds[:, 0].max(0))
        beyond = np.maximum(inner[0] - bounds[:, 0], bounds[:, 1] - inner[1])
        return np.asarray((beyond / scale).max(axis=(1, 2)) - _TOLERANCE / 2)

    return refine(
        bounding, excess, lambda b: ((b[:, 1] - b[:, 0]) / scale).sum(axis=(1, 2)), sides, budget
    )

"""A sector around the residual: fitted to samples, then proven cell by cell."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import linprog

from rtobs.base.floats import Floats
from rtobs.base.records import Numbers, Record
from rtobs.keep_close.controller import Controller
from rtobs.proofs.affine import Affine, ball, distance
from rtobs.proofs.branching import Bounding, Partition, refine
from rtobs.proofs.intervals import Interval

PADDING = 1.001  # Room for another machine's last bits.
_SAMPLES = 2048
_WIDENINGS = (1, 2, 4, 8)


class Enclosure(Record):
    centre: Numbers
    radius: Numbers
    partition: Partition = Partition()


def sample_points(sides: Interval, count: int, seed: int = 0) -> Floats:
    """Over the box, with extra weight on its faces, its axes and the way to the origin."""
    rng, shape = np.random.default_rng(seed), (count, len(sides.low))
    points = sides.low + (sides.high - sides.low) * rng.uniform(-0.15, 1.15, shape).clip(0, 1)
    if shape[1] and (sides.low < 0).all() and (sides.high > 0).all():
        kept = rng.random(shape) < rng.choice([0.3, 1.0], (count, 1))
        kept[np.arange(count), rng.integers(shape[1], size=count)] = True
        points *= kept * np.where(rng.random((count, 1)) < 0.25, rng.random((count, 1)), 1)
    return np.asarray(points)


def find_sector(
    controller: Controller, box: Enclosure, batch: int, budget: int
) -> Enclosure | None:
    """One that is tighter than the Jacobian's `box`. A wider guess takes fewer cells to prove."""
    sides, fitted = controller.loop.bounds(controller.loop.domain), _fit_sector(controller, batch)
    if fitted is None:
        return None

    def size(sector: Enclosure) -> float:
        own, other = ((abs(e.centre) + e.radius) @ sides.magnitude for e in (sector, box))
        return float(np.mean(own / other))

    best = box
    # Halving each axis a few times must fit the budget, or a second try is no better.
    for widening in _WIDENINGS[: None if 8 ** len(sides.low) < budget else 1]:
        guess = fitted.changed(radius=widening * fitted.radius)
        if not size(guess) < size(best):
            break
        partition, bounds = refine(
            Bounding(sector_ratios(controller, guess), batch),
            lambda bounds: bounds[:, 0].max(axis=1) - 1,
            lambda bounds: bounds[:, 1].sum(axis=1),
            sides,
            budget,
        )
        radius = PADDING * guess.radius * np.maximum(bounds[:, 0].max(axis=0), 1)[:, None]
        if size(found := guess.changed(radius=radius, partition=partition)) < size(best):
            best = found
    return None if best is box else best


def _fit_sector(controller: Controller, batch: int) -> Enclosure | None:
    """The narrowest sector around samples, a little widened. It is only a guess."""
    sides = controller.loop.bounds(controller.loop.domain)
    points = sample_points(sides, _SAMPLES)
    residuals = Bounding(lambda low, high: controller.forms(low, high, False)[1].centre, batch)
    values = residuals(points, points) - ball(controller.residual_at_rest())[0]
    lengths = np.linalg.norm(points / sides.magnitude, axis=1, keepdims=True)
    s, size, fits = points / sides.magnitude / lengths, points.shape[1], []
    for column in (values / lengths).T:
        scale = abs(column).max() + 1e-300
        # The centre is split into two signed parts, since it costs too.
        sides_of = np.block([[-s, s, -abs(s)], [s, -s, -abs(s)]])
        cost = np.repeat([0.5, 0.5, 1.0], size)
        fit = (
            linprog(cost, sides_of, np.r_[-column, column] / scale) if np.isfinite(scale) else None
        )
        if fit is None or not fit.success:
            return None
        up, down, radius = scale * fit.x.reshape(3, size)
        fits.append((up - down, 1.05 * radius + 0.005 * radius.sum() + 1e-300))
    centre, radius = np.transpose(fits, (1, 0, 2)) / sides.magnitude
    return Enclosure(centre=centre, radius=radius)


def sector_ratios(controller: Controller, sector: Enclosure) -> Callable[[Floats, Floats], Floats]:
    """Per cell and command: a factor on the radius that makes the sector hold, and the slack."""
    rest = controller.residual_at_rest()
    scale = sector.radius @ controller.loop.bounds(controller.loop.domain).magnitude

    def ratios(low: Floats, high: Floats) -> Floats:
        points, residual, _ = controller.forms(low, high, slopes=False)
        gap = (
            residual
            - Affine.of_interval(rest, residual.centre.shape)
            - points.mapped(sector.centre)
        )
        # On a cell, radius |s| is at least this linear function, and so at least `least`.
        signs = (low >= 0).astype(float) - (high <= 0)
        width = points.scaled(signs).mapped(sector.radius)
        least = np.maximum(width.range.low, 0)
        over = np.maximum((gap - width).range.high, (-gap - width).range.high)
        result = np.stack(
            [np.where(over <= 0, 1.0, PADDING * (1 + over / least)), gap.spread / scale], axis=1
        )
        # A cell with the origin in it also holds the way there, so slopes bound the gap.
        central = ((low <= 0) & (high >= 0)).all(axis=1)
        if central.any():
            slopes = controller.forms(low[central], high[central], slopes=True)[2].range
            shares = distance(slopes, sector.centre.T[:, None]) / sector.radius.T[:, None]
            result[central, 0] = np.nextafter(shares.max(axis=0), np.inf)
        return result

    return ratios

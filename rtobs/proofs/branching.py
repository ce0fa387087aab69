"""Branch and bound over a box. The cuts are stored, so a check only revisits the final cells."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.base.records import Count, Record
from rtobs.proofs.intervals import Interval

MOST_CELLS = 2**16
_MOST_ROUNDS, _TRIALS = 80, 4


class Partition(Record):
    """Each round lists (cell, axis): that cell keeps its lower half, and the upper is appended."""

    rounds: Annotated[list[list[tuple[Count, Count]]], Field(max_length=_MOST_ROUNDS)] = []

    def cells(self, box: Interval) -> Interval:
        """Whatever is stored, these cover the box."""
        if sum(map(len, self.rounds)) > MOST_CELLS:
            raise InputError(f"a partition has more than {MOST_CELLS:,} cells.")
        cells = Interval(np.array([box.low], float), np.array([box.high], float))
        for cuts in filter(None, self.rounds):
            if any(cell >= len(cells.low) or axis >= len(box.low) for cell, axis in cuts):
                raise InputError("a partition cuts a cell that does not exist.")
            cells = _cut(cells, *np.array(cuts).T)
        return cells


@dataclass(frozen=True)
class Bounding:
    """`bound(low, high)` gives an array with a row per cell, for up to `batch` cells a call."""

    bound: Callable[[Floats, Floats], Floats]
    batch: int = 4096

    def __call__(self, low: Floats, high: Floats) -> Floats:
        with np.errstate(all="ignore"):
            starts = range(0, len(low), self.batch)
            parts = [self.bound(low[k:][: self.batch], high[k:][: self.batch]) for k in starts]
        return np.concatenate(parts)


def refine(
    bounding: Bounding,
    excess: Callable[[Floats], Floats],
    looseness: Callable[[Floats], Floats],
    box: Interval,
    budget: int,
) -> tuple[Partition, Floats]:
    """Halve the cells of most `excess`, until none has any or there are `budget` of them.

    Both functions take the cells' bounds. `looseness` is what halving should shrink.
    """
    cells, rounds = Partition().cells(box), list[list[tuple[int, int]]]()
    bounds, budget = bounding(*cells), min(budget, MOST_CELLS)
    with np.errstate(all="ignore"):
        while len(rounds) < _MOST_ROUNDS and (count := len(bounds)) < budget and len(box.low):
            badness = np.nan_to_num(excess(bounds), nan=np.inf)
            most = min(int(np.sum(badness > 0)), max(16, count // 2), budget - count)
            chosen = np.argsort(-badness, kind="stable")[:most]
            if not most:
                break
            widths = (cells.high - cells.low)[chosen]
            trials = chosen[:: -(-most // _TRIALS)]
            gains = _gains(bounding, looseness, cells.low[trials], cells.high[trials])
            axes = np.argmax(widths * (gains + 1e-9 / (box.high - box.low)), axis=1)
            rounds.append(list(zip(chosen.tolist(), axes.tolist(), strict=True)))
            cells = _cut(cells, chosen, axes)
            changed = np.r_[chosen, count : count + most]
            bounds = np.concatenate([bounds, bounds[chosen]])
            bounds[changed] = bounding(cells.low[changed], cells.high[changed])
    return Partition.model_construct(rounds=rounds), bounds


def _gains(
    bounding: Bounding, looseness: Callable[[Floats], Floats], low: Floats, high: Floats
) -> Floats:
    """Per axis and unit of width, the share of the looseness that flattening a cell removes."""
    size = low.shape[1]
    flat, middle = np.eye(size + 1, size, -1, dtype=bool)[:, None], (low + high) / 2
    ends = (np.where(flat, middle, end).reshape(-1, size) for end in (low, high))
    loose = looseness(bounding(*ends)).reshape(size + 1, -1)
    shares = np.nan_to_num(1 - loose[1:] / loose[0], nan=0.0, neginf=0.0).clip(0, 1)
    return np.asarray((shares.T / (high - low + 1e-300)).mean(axis=0))


def _cut(cells: Interval, chosen: NDArray[np.intp], axes: NDArray[np.intp]) -> Interval:
    added = len(cells.low) + np.arange(len(chosen))
    low, high = (np.concatenate([end, end[chosen]]) for end in cells)
    middle = (low[chosen, axes] + high[chosen, axes]) / 2
    high[chosen, axes] = low[added, axes] = middle
    return Interval(low, high)

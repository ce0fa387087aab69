"""Restart an estimator inside a log, from wrong guesses, so that it must use its sensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri
from scipy.stats.qmc import Halton

from rtobs.base.floats import Floats
from rtobs.model.model import Model

WINDOW_SHARE = 0.25
SHORTEST_WINDOW = 200


@dataclass(frozen=True)
class Restart:
    log: int
    rows: slice
    initial: Floats


def draw_restarts(
    model: Model, references: Sequence[Floats], count: int, seed: int = 0
) -> list[Restart]:
    """Windows spread evenly over the logs, each starting an error of `initial_std` off.

    `references` has each log's best known state, row by row.
    """
    rng, lengths = np.random.default_rng(int(seed)), np.array([len(x) for x in references])
    # One draw from each of `count` equally likely slices, so that few restarts are typical.
    # Halton's sequence orders them, so that every part of the log gets errors of every size.
    order = Halton(len(model.states), seed=rng).random(count).argsort(axis=0).argsort(axis=0)
    errors = ndtri((order + 0.5) / count) * model.noise.initial_std
    limits = [s.bounds or s.range or (-np.inf, np.inf) for s in model.spec.states.values()]
    places = (np.arange(count) + rng.random(count)) / count * lengths.sum()
    ends, restarts = np.cumsum(lengths), []
    for place, error in zip(places, errors, strict=True):
        log = int(np.searchsorted(ends, place, side="right"))
        length = int(lengths[log])
        window = max(int(WINDOW_SHARE * length), min(SHORTEST_WINDOW, (length + 1) // 2))
        first = int((1 - (ends[log] - place) / length) * (length - window + 1))
        initial = np.clip(references[log][first] + error, *np.transpose(limits))
        restarts.append(Restart(log, slice(first, first + window), initial))
    return restarts

"""The logs that a fit works on: which samples are held out, and which pieces are replayed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.special import ndtri

from rtobs.base.floats import Floats
from rtobs.frame.formula_start import default_start
from rtobs.logs.accuracy import SETTLING_SHARE
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.simulation.simulator import FIRST_TRAINING_RUN, Simulator
from rtobs.training.loss import Batch, Mask

BLOCKS, HELD_EVERY = 12, 4
_MOST_BLOCKS, _BLOCK_SAMPLES = 96, 100
WINDOW_SHARE, SHORTEST_RUN = 0.25, 200
# The likelihood allows for the initial error, and a log's one transient is often early.
_SENSOR_SETTLING_ROWS = 20
_QUIET_SHARE = 0.2
_SCORED_PER_RESTART = 1000  # Neighbouring errors are alike, so more would only cost time.


def held_out(logs: Sequence[Floats]) -> list[Mask]:
    """Every fourth block of each column's samples.

    A long log has many blocks, so that all its regimes are on both sides. With few, whatever
    happens only once, as at the end of a discharge, would be hidden from the fit or from its check.
    """
    masks = []
    for present in map(np.isfinite, logs):
        samples = np.maximum(present.sum(axis=0), 1)
        count = np.clip(samples // (HELD_EVERY * _BLOCK_SAMPLES) * HELD_EVERY, BLOCKS, _MOST_BLOCKS)
        blocks = (np.cumsum(present, axis=0) - 1) * count // samples
        masks.append(present & (blocks % HELD_EVERY == HELD_EVERY - 1))
    return masks


def simulated_logs(
    model: Model, rows: int, fewest: int = 1, most: int = 400, training: bool = True
) -> list[Log]:
    """Up to so many rows, in `fewest` to `most` runs. No `training` run is ever reported on."""
    simulator, logs = Simulator(model), list[Log]()
    length = min(max(simulator.rows, SHORTEST_RUN), rows // fewest)
    while sum(map(len, logs)) + length <= rows and len(logs) < most:
        logs.append(simulator.run(FIRST_TRAINING_RUN * training + len(logs), length))
    return logs


@dataclass(frozen=True, kw_only=True)
class Excerpt(Log):
    """Rows of the user's log number `source`, with the best known state on the first of them."""

    source: int
    initial: Floats
    origin: Floats
    """The whole log's `first_inputs`."""


def first_inputs(log: Log) -> Floats:
    """What `first` remembers, wherever in the log a run begins."""
    if isinstance(log, Excerpt):
        return log.origin
    return np.asarray(log.u[np.isfinite(log.u).argmax(axis=0), np.arange(log.u.shape[1])])


@dataclass(frozen=True)
class Run:
    """Rows of one log, replayed from `initial`. Truth counts after the `settling` rows."""

    log: int
    rows: slice
    initial: Floats
    settling: int = 0

    def cut(self, length: int) -> list["Run"]:
        """Into equal pieces of at least this length, which still need their own `initial`."""
        first, last = self.rows.start, self.rows.stop
        edges = np.linspace(first, last, 1 + max(1, (last - first) // length)).astype(int)
        return [replace(self, rows=slice(*ends)) for ends in pairwise(edges.tolist())]


@dataclass(frozen=True)
class Dataset:
    """`held` always selects the held-out samples, the others, or with None all."""

    model: Model
    logs: Sequence[Log]
    initials: Sequence[Floats] = ()
    """For each log. The default is an excerpt's own, or else the spec's."""

    def __post_init__(self) -> None:
        own = [
            a.initial if isinstance(a, Excerpt) else default_start(self.model) for a in self.logs
        ]
        object.__setattr__(self, "initials", self.initials or own)

    def whole(self, settling_share: float = SETTLING_SHARE) -> list[Run]:
        return [
            Run(k, slice(0, len(log)), initial, int(settling_share * len(log)))
            for k, (log, initial) in enumerate(zip(self.logs, self.initials, strict=True))
        ]

    def choose(self, pieces: Sequence[Run], count: int) -> list[Run]:
        """Those that stand for all of them: spread over the logs, but most where signals move."""
        chances = np.ones(len(pieces))
        if count < len(pieces):
            weights = _activity([self.logs[piece.log][piece.rows] for piece in pieces])
            # What would be drawn twice is drawn once, and the others share the rest.
            is_sure = np.zeros(len(pieces), bool)
            for _ in range(count):
                share = (count - is_sure.sum()) / weights[~is_sure].sum()
                chances = np.where(is_sure, 1.0, np.minimum(share * weights, 1.0))
                is_sure = chances == 1
        ends = np.cumsum(chances)
        return [pieces[k] for k in ends.searchsorted((np.arange(count) + 0.5) / count * ends[-1])]

    def restarts(
        self,
        references: Sequence[Floats],
        count: int,
        seed: int,
        settling_share: float,
        window_share: float = WINDOW_SHARE,
        to_end: bool = False,
    ) -> list[Run]:
        """Windows spread evenly over the logs, each from a wrong guess, so that sensors matter.

        `references` has each log's best known state, row by row. With `to_end`, each runs on
        past its window, to the end of its log.
        """
        rng, lengths = np.random.default_rng(seed), np.array([len(x) for x in references])
        errors = initial_errors(self.model, count, rng)
        places = (np.arange(count) + rng.random(count)) / count * lengths.sum()
        ends, runs = np.cumsum(lengths), []
        for place, error in zip(places, errors, strict=True):
            log = int(np.searchsorted(ends, place, side="right"))
            length = int(lengths[log])
            window = max(int(window_share * length), min(SHORTEST_RUN, (length + 1) // 2))
            first = int((1 - (ends[log] - place) / length) * (length - window + 1))
            initial = perturbed(self.model, references[log][first], error)
            rows = slice(first, length if to_end else first + window)
            runs.append(Run(log, rows, initial, int(settling_share * window)))
        return runs

    @cached_property
    def training_logs(self) -> list[Log]:
        """Without their held-out truth."""
        pairs = zip(self.logs, self._scored["truth", False], strict=True)
        return [replace(log, truth=np.where(kept, log.truth, np.nan)) for log, kept in pairs]

    def batch(
        self,
        held: bool | None = None,
        runs: Sequence[Run] = (),
        restarts: Sequence[Run] = (),
        by_run: bool = False,
    ) -> Batch:
        """The runs, or else each log whole. `restarts` repeat samples, so they score only truth."""
        runs = runs or self.whole()
        every = [*runs, *restarts]
        pieces = [self.logs[run.log][run.rows] for run in every]
        parts = zip(*((p.timed(self.model), p.y, p.truth) for p in pieces), strict=True)
        u, y, truth = (np.ascontiguousarray(np.concatenate(part)) for part in parts)
        settled = np.concatenate(
            [np.arange(len(a)) >= run.settling for a, run in zip(pieces, every, strict=True)]
        )
        known = np.concatenate([self._scored["truth", held][run.log][run.rows] for run in every])
        sensors = [self._scored["y", held][run.log][run.rows].copy() for run in runs]
        for mask, run in zip(sensors, runs, strict=True):
            mask[: min(run.settling, _SENSOR_SETTLING_ROWS)] = False
        firsts = np.cumsum([0, *map(len, pieces[:-1])])
        known &= settled[:, None]
        if restarts:  # Every run is thinned alike, since each weighs as its samples do.
            draws = np.random.default_rng(0).random((len(known), 1))
            known &= draws * known.sum(axis=0) < _SCORED_PER_RESTART * len(every)
        origins = [
            first_inputs(a) if self.model.estimate_remembers else np.empty(0) for a in self.logs
        ]
        heads = [np.r_[1, run.initial, origins[run.log]] for run in every]
        restart = np.zeros((len(u), len(heads[0])))
        restart[firsts] = heads
        truth = np.where(known, truth, np.nan)
        return Batch(
            self.model, restart, u, y, truth, firsts, settled, np.concatenate(sensors), by_run
        )

    @cached_property
    def _scored(self) -> dict[tuple[str, bool | None], list[Mask]]:
        masks: dict[tuple[str, bool | None], list[Mask]] = {}
        for part in ("truth", "y"):
            values = [getattr(log, part) for log in self.logs]
            present = masks[part, None] = [*map(np.isfinite, values)]
            held = masks[part, True] = held_out(values)
            masks[part, False] = [a & ~b for a, b in zip(present, held, strict=True)]
        return masks


def _activity(pieces: Sequence[Log]) -> Floats:
    """Each piece's share of the signals' variance, with a floor so that rest is seen too."""
    variances = np.array(
        [np.ma.masked_invalid(np.c_[a.u, a.y, a.truth]).var(axis=0).filled(0.0) for a in pieces]
    )
    shares = (variances / (variances.sum(axis=0) + 1e-300)).sum(axis=1)
    return np.asarray(
        (1 - _QUIET_SHARE) * shares / (shares.sum() or 1) + _QUIET_SHARE / len(pieces)
    )


def initial_errors(model: Model, count: int, rng: np.random.Generator) -> Floats:
    """Of `initial_std`: one from each of `count` equally likely slices, so that few are typical."""
    from scipy.stats.qmc import Halton  # It imports slowly.

    # Halton's sequence orders them, so that every part of the log gets errors of every size.
    points = Halton(model.state_space.error_size, seed=rng).random(count)
    order = points.argsort(axis=0).argsort(axis=0)
    return np.asarray(ndtri((order + 0.5) / count) * model.noise.initial_std)


def perturbed(model: Model, state: Floats, error: Floats) -> Floats:
    """A wrong guess of the state, within its bounds or range."""
    limits = [s.bounds or s.range or (-np.inf, np.inf) for s in model.spec.states.values()]
    return np.asarray(np.clip(model.state_space.retract(state, error), *np.transpose(limits)))

"""Lower bounds: search simulations for the worst reference, schedule and uncertainty."""

import math
from dataclasses import dataclass

import numpy as np

from rtobs.base.floats import Floats
from rtobs.base.progress import progress
from rtobs.keep_close.certificate import Proven
from rtobs.keep_close.simulation import MOST_STEPS, LoopSimulator, Trajectory

_TIME_CONSTANTS = 60
_RUNS_PER_OUTPUT, _FEWEST_RUNS = 300, 40
_WORK = 1.5e10  # Multiplications, roughly.
_SHAPES = 4
INTEGRATION_ERROR = 1.01
"""A bound may be tighter than RK4 and the trapezoid rule are exact."""


@dataclass(frozen=True)
class WorstCase:
    """Per output, the most that any run showed. Each is the counterpart of a proven bound."""

    gamma: Floats
    sigma: Floats
    envelope: Floats
    deltas: Floats
    """The members that gave the first output its largest error."""
    runs: int


def find_worst(simulator: LoopSimulator, proven: Proven, seed: int = 0) -> WorstCase:
    """Random starts, then hill climbing from the best run for each figure in turn."""
    trials, rng = _Trials(simulator, proven), np.random.default_rng(seed)
    outputs, network = len(proven.gamma), simulator.controller.network
    cost = len(trials.t) * (4 * sum(matrix.size for matrix in network.matrices) + 400)
    runs = int(max(_FEWEST_RUNS, min(_RUNS_PER_OUTPUT * outputs, _WORK / cost)))
    best, winners = np.zeros(3 * outputs), np.full((3 * outputs, trials.size), 0.5)
    with progress("Searching for the worst case", runs) as advance:
        for index in range(runs):
            if index < runs // 3:
                point = rng.uniform(-0.4, 1.4, trials.size)
                point[0] = index / (runs // 3)
                if index % 4:
                    trials.simplify(point, index // 4)
            else:
                # Of every four turns, gamma gets two.
                figure = max(0, index % 4 - 1) * outputs + index // 4 % outputs
                moved = rng.random(trials.size) < rng.choice([1.5, 4.0]) / trials.size
                moved[rng.integers(trials.size)] = True
                point = winners[figure] + moved * rng.normal(
                    0, rng.choice([0.03, 0.15, 0.7]), trials.size
                )
            scores = trials.scores(point := point.clip(0, 1))
            winners[scores > best], best = point, np.maximum(best, scores)
            advance(1)
    gamma, sigma, envelope = best.reshape(3, outputs)
    return WorstCase(
        gamma, sigma, envelope, winners[2 * outputs, trials.size - simulator.delta_count :], runs
    )


def output_errors(simulator: LoopSimulator, run: Trajectory) -> Floats:
    loop = simulator.loop
    weights = [[row.get(node, 0.0) for node in loop.x] for row in loop.outputs.values()]
    return np.asarray((run.x - run.model) @ np.transpose(weights))


def energy_so_far(run: Trajectory) -> Floats:
    """The integral of |r|^2 up to each row."""
    return np.cumsum(np.append(0.0, np.sum(run.r[:-1] ** 2, axis=1) * np.diff(run.t)))


class _Trials:
    """A point of the unit cube is a waveform, a value of each schedule, and the blocks' deltas."""

    def __init__(self, simulator: LoopSimulator, proven: Proven) -> None:
        self._simulator, loop = simulator, simulator.loop
        self._slowest, self._fastest = -loop.poles.real.max(), abs(loop.poles).max()
        self.t = simulator.times(
            min(_TIME_CONSTANTS / self._slowest, MOST_STEPS / 10 * simulator.step)
        )
        self._ends = np.cumsum([_SHAPES, len(loop.r), len(loop.r), len(loop.p)])
        self.size = int(self._ends[-1]) + simulator.delta_count
        self._floors = np.array(
            [[b.floor / b.value for b in kind.values()] for kind in (proven.gamma, proven.sigma)]
        )
        """As a constant reference that would do as much."""
        self._references, self._schedules = loop.bounds(loop.r), loop.bounds(loop.p)

    def simplify(self, point: Floats, turn: int) -> None:
        """Make it a long, steady wave in one reference, where gains tend to peak."""
        heights = point[_SHAPES : self._ends[1]]
        heights[np.arange(len(heights)) != turn % len(heights)] = 0.5
        point[2:_SHAPES] = 0, 1

    def scores(self, point: Floats) -> Floats:
        (pitch, edge, growth, length), heights, phases, levels, deltas = np.split(point, self._ends)
        t, (low, high) = self.t, self._references
        lowest = 0.1 * self._slowest
        frequency = lowest * ((40 * self._fastest / self._slowest) ** pitch - 1)
        since = t - t[-1] * 0.9 * 0.02 ** (1 - length)
        angles = frequency * since[:, None] + math.pi * (phases - 0.5)
        wave = (30**edge**2 * np.cos(angles)).clip(-1, 1) * (2 * heights - 1)
        # A wave that swells and then stops puts the most into a peak.
        swell = np.exp(1.5 * self._slowest * growth**3 * np.minimum(since, 0)) * (since <= 0)
        r = np.where(wave > 0, high, -low) * wave * swell[:, None]
        p = self._schedules.low + levels * (self._schedules.high - self._schedules.low)
        loop = self._simulator.loop
        run = self._simulator.run(t, r, np.tile(p, (len(t), 1)), np.zeros(len(loop.x)), deltas)
        squares = np.nan_to_num(output_errors(self._simulator, run) ** 2, nan=np.inf)
        # Against next to no reference, the simulation's own rounding would count as a gain.
        least = 1e-6 * np.min(self._references.magnitude) ** 2 / self._slowest
        spent = np.maximum(energy_so_far(run), least)[:, None]
        # The first steps are too few for the trapezoid rule, so only the whole run counts.
        gamma = np.trapezoid(squares, t, axis=0) / (spent[-1] + self._floors[0] ** 2 * t[-1])
        sigma = squares / (spent + self._floors[1] ** 2 * t[:, None])
        return np.asarray(np.sqrt(np.r_[gamma, sigma.max(axis=0), squares.max(axis=0)]))

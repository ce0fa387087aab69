"""Run the true plant: a whole log at once, or step by step around an estimator."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.base.records import located
from rtobs.codegen.numba_printer import Buffer, Compiled
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.model.spec import error_states
from rtobs.simulation.defaults import DEFAULT_ROWS
from rtobs.simulation.plant import TruePlant
from rtobs.simulation.randomness import draw_correlated, draw_jumps, draw_outliers, draw_signal
from rtobs.simulation.starts import formula_start
from rtobs.simulation.timing import draw_stamps, is_sampled

FIRST_TRAINING_RUN = 1000  # Reports use the runs before it, which no training has seen.
MOST_ROWS = 20_000_000
ESCAPE = 1e9
_GENTLER = (1.0, 0.5, 0.2, 0.05)


@dataclass(frozen=True)
class _Draws:
    """All the chance in one run."""

    state: Buffer
    sources: Floats
    process: Floats
    sensor: Floats  # In standard deviations; NaN where there is no sample.

    @property
    def chance(self) -> list[Floats]:
        return [self.sources, self.process, self.sensor]


def _row(sizes: list[int]) -> tuple[Floats, list[Floats]]:
    """An array, and views of its parts."""
    row = np.zeros(sum(sizes))
    return row, np.split(row, np.cumsum(sizes)[:-1])


class Simulator:
    """Runs are numbered. Each depends only on its number, its length and the seed."""

    def __init__(self, model: Model, seed: int | None = None) -> None:
        with located(model.source):
            self.model, self.plant = model, TruePlant(model)
            settings = self.plant.settings
            usual = float(np.mean(settings.intervals or model.dt))
            steps = settings.duration / usual if settings.duration else DEFAULT_ROWS
            self.rows = round(min(steps, MOST_ROWS + 1))
            if not 1 <= self.rows <= MOST_ROWS:
                raise InputError(f"simulation.duration: must be from 1 to {MOST_ROWS:,} steps.")
        self.seed = settings.seed if seed is None else seed
        self.compiled = Compiled(self.plant.program)

    def run(self, number: int = 0, rows: int | None = None) -> Log:
        """A log that ends early if the plant escapes."""
        # Excitation that the user did not ask for should not push the plant out of its ranges.
        for strength in _GENTLER if self.model.spec.simulation is None else _GENTLER[:1]:
            draws = self._draw(number, rows or self.rows, strength)
            count = len(draws.sources)
            _, (u, y, truth) = self.compiled.run("step", draws.state, count, *draws.chance)
            if self._within_ranges(truth):
                break
        return self._until_escape(Log(draws.sources[:, 0], u, y, truth))

    def close_loop(
        self,
        correct: Callable[[Floats, Floats], Floats],
        predict: Callable[[Floats], object],
        number: int = 0,
        rows: int | None = None,
        control: Callable[[Floats], Floats] | None = None,
    ) -> Log:
        """Let the spec's controller act on the estimate, `correct(u, y)`, of each step.

        `control(estimate)` gives every input, in place of the spec's laws.
        """
        model, draws = self.model, self._draw(number, rows or self.rows, 1.0, is_even=True)
        chances, estimate = np.hstack(draws.chance), model.initial.copy()
        # The compiled functions work on parts of two rows, so that a step copies only twice.
        chance, parts = _row([part.shape[1] for part in draws.chance])
        sizes = [len(model.inputs), len(model.sensors), len(model.states)]
        result, (u, y, truth) = _row(sizes)
        sense = self.compiled.bind("sense", draws.state, *parts, estimate, u, y)
        name, given = ("driven", [u]) if control else ("advance", [estimate, u])
        move_on = self.compiled.bind(name, draws.state, *parts, *given, truth)
        results = np.empty((len(chances), len(result)))
        for k, drawn in enumerate(chances):
            chance[:] = drawn
            sense()
            estimate[:] = correct(u.copy(), y.copy())
            if control:
                u[:] = control(estimate.copy())
            move_on()
            results[k] = result
            predict(u.copy())
        u, y, truth = map(np.ascontiguousarray, np.hsplit(results, np.cumsum(sizes)[:-1]))
        return self._until_escape(Log(draws.sources[:, 0], u, y, truth))

    def _draw(self, number: int, rows: int, strength: float, is_even: bool = False) -> _Draws:
        plant, model = self.plant, self.model
        intervals = None if is_even else plant.settings.intervals
        dt = float(np.mean(intervals or model.dt))
        # Separate streams, so that adding outliers leaves the rest of a run as it was.
        streams = np.random.default_rng([self.seed, number]).spawn(5)
        start, signals, process, sensors, clock = streams
        t, lengths = draw_stamps(clock, intervals, rows, dt)
        acting = lengths[:-1] if model.inputs_act_before else lengths[1:]
        state, states = self.compiled.new_state(), plant.states.values()
        space, noisy = plant.dynamics.space, error_states(plant.states)
        offsets = [strength * true.nominal_std * start.standard_normal() for true in noisy.values()]
        sources = [t]
        for signal in plant.random.values():
            middle = np.mean(signal.range) * (1 - strength)
            sources.append(middle + strength * draw_signal(signals, signal, rows, dt))
        sources += [lengths[:-1] / model.dt, acting / model.dt] if plant.paces else []
        nominal = space.normalised(np.array([true.nominal for true in states]))
        nominal = formula_start(plant, self.compiled, nominal, np.array([s[0] for s in sources]))
        initial = space.retract(nominal, np.array(offsets))
        for index, (true, value) in enumerate(zip(states, initial, strict=True)):
            state["x"][index] = np.clip(value, *(true.bounds or true.range or (value, value)))
        if plant.delays.found or plant.memories.found:
            self.compiled.call("start", state, state["x"].copy())
        stds = np.array([true.noise_std for true in noisy.values()])
        alone = np.eye(len(stds))[[*plant.varying]]
        noise, *varying = (
            self._process_noise(process, stds * part, acting)
            for part in (1 - alone.sum(axis=0), *alone)
        )
        for index, (name, true) in enumerate(noisy.items()):
            if name in plant.settings.states and (jumps := plant.settings.states[name].jumps):
                noise[:, index] += draw_jumps(process, jumps, rows, dt)
            if true.noise_bound is not None:
                noise[:, index] = np.clip(noise[:, index], -true.noise_bound, true.noise_bound)
        noise = np.hstack([noise, *varying, process.standard_normal((rows, len(plant.noisy)))])
        return _Draws(state, np.column_stack(sources), noise, self._sensor_noise(sensors, t))

    def _process_noise(self, rng: np.random.Generator, stds: Floats, lengths: Floats) -> Floats:
        noise, dynamics = np.empty((len(lengths), len(stds))), self.plant.dynamics
        if not self.plant.settings.intervals:
            return draw_correlated(rng, dynamics.noise_covariance(stds), len(lengths))
        for length in np.unique(lengths).tolist():
            rows, dynamics = lengths == length, copy(self.plant.dynamics)
            dynamics.dt = length
            noise[rows] = draw_correlated(rng, dynamics.noise_covariance(stds), rows.sum())
        return noise

    def _sensor_noise(self, rng: np.random.Generator, t: Floats) -> Floats:
        model, settings, rows = self.model, self.plant.settings, len(t)
        noise = rng.standard_normal((rows, len(model.sensors)))
        for j, true in enumerate(self.plant.sensors):
            if outliers := true.outliers or settings.outliers:
                noise[:, j] += draw_outliers(rng, outliers, rows)
            lost = rng.random(rows) < (settings.missing if true.missing is None else true.missing)
            noise[lost | ~is_sampled(model, j, t), j] = np.nan
        return noise

    def _within_ranges(self, truth: Floats) -> bool:
        ranges = [state.range or (-ESCAPE, ESCAPE) for state in self.model.spec.states.values()]
        low, high = np.array(ranges).T
        return bool(((low <= truth) & (truth <= high)).all())

    def _until_escape(self, log: Log) -> Log:
        limit = ESCAPE * (
            1
            + abs(self.model.initial)
            + self.model.state_space.spread(self.model.noise.initial_std)
        )
        fine = (abs(log.truth) < limit).all(axis=1) & np.isfinite(log.u).all(axis=1)
        if not self.model.spec.sensors:  # The equations are an estimator's, so they are no truth.
            given = [name in self.plant.settings.states for name in self.model.states]
            log = replace(log, truth=np.where(given, log.truth, np.nan))
        if fine.all():
            return log
        end = int(np.argmin(fine))
        if end == 0:
            with located(self.model.source):
                raise InputError("simulation: the first step is not finite. Check initial values.")
        note = f"The simulated plant escaped at t = {log.t[end]:g} s, so the run ends there."
        return replace(log[:end], notes=(note,))


def simulate(model: Model, seed: int | None = None, rows: int | None = None) -> Log:
    """One run of the spec's [simulation], or of the default one."""
    return Simulator(model, seed).run(rows=rows)

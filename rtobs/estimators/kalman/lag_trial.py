"""Whether an EKF loses anything by running behind its late samples, as `lagging.py` does.

It uses prompt samples later than a replay would, carries corrections forward by a constant
transition, and may let a burst of samples wait. Each is judged on the trial's linearised models.
"""

import math

import numpy as np

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.estimators.kalman.riccati import DOUBLINGS, informed
from rtobs.estimators.kalman.short_cuts import Lagging
from rtobs.estimators.kalman.trial import SETTLED, Trial
from rtobs.model.entries import whole_name
from rtobs.model.model import Model
from rtobs.model.typical import logged_span
from rtobs.simulation.simulator import Simulator

LARGEST_LOSS = 0.03  # Of any state's standard deviation, or a vector's, against a replay's.
ALLOWANCE = 3  # On that limit, for one entry of a vector or at one point.
LARGEST_STALENESS = 0.1  # How far a waiting sample's error drifts, in variances of its noise.
SPARE_TURNS = 1.25  # A backlog must drain faster than it fills.
MOST_ROWS = 20_000


def best_lagging(model: Model) -> tuple[Lagging | None, float]:
    """With the fewest samples in a step that pass, and its loss, which may exceed the limit."""
    lagging, loss = _best_lagging(model)
    if loss <= LARGEST_LOSS:
        return lagging, loss
    # Signals with no range were tried far out, where a nonlinear plant may be quite another one.
    try:
        return min((lagging, loss), _best_lagging(_where_it_runs(model)), key=lambda each: each[1])
    except InputError:  # A design does not depend on its [simulation].
        return lagging, loss


def _where_it_runs(model: Model) -> Model:
    """With the ranges that a simulation shows, for the signals that the spec gives none."""
    simulator = Simulator(model)
    run = simulator.run(rows=min(simulator.rows, MOST_ROWS))
    states, inputs = dict(model.spec.states), dict(model.spec.inputs)
    for (name, state), column in zip(model.spec.states.items(), run.truth.T, strict=True):
        if not (state.range or state.rotation) and (seen := logged_span(column)):
            start = {"initial": float(np.median(column)), "initial_std": state.nominal_std}
            states[name] = state.changed(range=seen, **start)
    for (name, line), column in zip(model.spec.inputs.items(), run.u.T, strict=True):
        if not line.range and (seen := logged_span(column)):
            inputs[name] = line.changed(range=line.typical or seen, typical=None)
    return model.changed(states=states, inputs=inputs)


def _best_lagging(model: Model) -> tuple[Lagging | None, float]:
    with np.errstate(all="ignore"):
        trial, count = _LagTrial(model.adjustable), len(model.measures)
        if not len(trial.jacobians) or not math.isfinite(unavoidable := trial.loss(0)):
            return None, math.inf
        allowed = LARGEST_LOSS + unavoidable * (unavoidable > LARGEST_LOSS)
        least = min(math.ceil(SPARE_TURNS * trial.rates.sum()), count)
        # One number stands for all that wait as long.
        waits = {count // most: most for most in range(count - 1, least - 1, -1)} | {0: count}
        for wait, most in sorted(waits.items(), reverse=True):
            if (loss := trial.loss(wait)) <= allowed and trial.staleness(wait) <= LARGEST_STALENESS:
                step, lag = (matrix.tolist() for matrix in trial.transitions)
                return Lagging(samples_per_step=most, over_step=step, over_lag=lag), loss
    return None, math.inf


class _LagTrial(Trial):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.lag, mean = max(model.sensor_delay), self.jacobians.mean(axis=0)
        # An entry whose sign depends on the point, as a rotation's does, is left to the runner.
        is_steady = (np.sign(self.jacobians) == np.sign(mean)).all(axis=0)
        step = np.where(is_steady, mean, 0.0)
        self.transitions = [_rounded(np.linalg.matrix_power(step, k)) for k in (1, self.lag)]

    def loss(self, wait: int) -> float:
        settled = self.covariances[0, [SETTLED + 1, DOUBLINGS + 1]]
        delays = np.array(self.model.sensor_delay, float)
        for j, age in self.model.formulas.delays.items():
            delays[j] = np.mean(self.everywhere[age]) / self.model.dt
        known = [self.rates * (delays <= age) for age in range(self.lag, -1, -1)]
        replayed = informed(self._later(settled, known[:-1]), self.information(known[-1]))
        # On average, a sample waits half as long as the last of a burst.
        late = self._blind(informed(settled, self.information(known[0])), self.lag + wait // 2)
        # A correction is the runner's within two lags.
        seen = self._later(settled, [self.rates] * 2 * self.lag)
        wrong = np.linalg.matrix_power(self.jacobians, self.lag) - self.transitions[1]
        late += wrong @ (self._blind(settled, 2 * self.lag) - seen) @ wrong.mT
        ours, best = _variances(late), _variances(replayed)
        names = np.array([*map(whole_name, self.model.errors)])
        together = names[:, None] == names
        usual = _ratios(ours @ together, best @ together).mean(axis=1)
        return max(_excess(usual), _excess(_ratios(ours, best)) / ALLOWANCE)

    def staleness(self, wait: int) -> float:
        """At the start, and once settled."""
        errors = self.covariances[0, [0, SETTLED + 1]]
        moved = np.linalg.matrix_power(self.jacobians, wait) - np.eye(errors.shape[-1])
        drift = moved @ errors @ moved.mT + self._blind(0 * errors, wait)
        return float(_variances(self.rows @ drift @ self.rows.mT).max())

    def _later(self, covariance: Floats, rates: list[Floats]) -> Floats:
        """After a step for each of the `rates`, at which the sensors report before it."""
        for weights in rates:
            covariance = informed(covariance, self.information(weights))
            covariance = self.jacobians @ covariance @ self.jacobians.mT + self.noise
        return covariance

    def _blind(self, covariance: Floats, steps: int) -> Floats:
        for _ in range(steps):
            covariance = self.jacobians @ covariance @ self.jacobians.mT + self.noise
        return covariance


def _ratios(ours: Floats, best: Floats) -> Floats:
    return np.where(ours == best, 1.0, ours / best)


def _excess(ratios: Floats) -> float:
    return float(np.sqrt(ratios.max())) - 1 if ratios.max() >= 0 else math.inf


def _variances(covariances: Floats) -> Floats:
    return np.diagonal(covariances, axis1=-2, axis2=-1)


def _rounded(matrix: Floats) -> Floats:
    return np.reshape([float(f"{entry:.9g}") for entry in matrix.flat], matrix.shape)

"""Keep an observer's certified bounds within the spec's budget, at the least cost in accuracy."""

import numpy as np
from scipy.optimize import minimize

from rtobs.base.floats import Floats
from rtobs.base.progress import progress
from rtobs.certificates.budget import budgeted_bounds
from rtobs.estimators.estimator import Designed, Estimator, Fits
from rtobs.estimators.observer.certify import certify, regular_steps
from rtobs.estimators.observer.conclusions import worst_case
from rtobs.estimators.observer.kinds import Observer, observer_of
from rtobs.estimators.observer.linear_gain import certified_gain
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.model.model import Model
from rtobs.networks.network import Network
from rtobs.proofs.backward import Bounds, Cycle, tighten
from rtobs.proofs.lyapunov import slowest_decay

_MOST_TRIALS, _BISECTIONS = 600, 5
_SLOWEST_SHARE = 0.1  # Of the usual gain's decay.


def keeping_bounds(model: Model, fits: Fits) -> Fits:
    def allowed(estimator: Estimator) -> bool:
        assert isinstance(estimator, Observer)
        return _excess(model, estimator) <= 1 and fits(estimator)

    return allowed


def within_bounds(model: Model, designed: Designed[Observer]) -> Designed[Observer]:
    """As it is, or else a linear observer. That may still miss the budget, by the least found."""
    if (excess := _excess(model, designed.estimator)) <= 1:
        return designed
    with progress("Seeking a gain within the budget on the bounds"):
        plant, usual, _, _ = certified_gain(model)
        tightest, best = _tightest_gain(plant, usual.output), designed.estimator
        share, stride = 1.0, 0.5
        # Go back towards the gain for the spec's noise, as far as the budget allows.
        for _ in range(1 + _BISECTIONS):
            gain = Network(output=usual.output + share * (tightest - usual.output))
            gain, own = gain.rounded(model.precision), np.inf
            if certificate := certify(plant, gain):
                own = _excess(model, observer := observer_of(gain, certificate))
                if own <= max(1, excess):
                    best, excess = observer, own
            share, stride = share + stride * (1 if 1 < own < np.inf else -1), stride / 2
            if share > 1:
                break
    note = "The most accurate design misses budget.error_bounds, so a gain was chosen for them."
    return designed if best is designed.estimator else Designed(best, notes=[note])


def _excess(model: Model, observer: Observer) -> float:
    """The largest ratio of a bound to its budget."""
    if np.isinf(limits := budgeted_bounds(model)).all():
        return 0.0
    return float(np.max(worst_case(observer.guarantee(model)).settled[: len(limits)] / limits))


def _tightest_gain(plant: ObservedPlant, start: Floats) -> Floats:
    """By the backward recursion alone, from a generous guess at the bounds."""
    limits, model = budgeted_bounds(plant.model), plant.model
    n = len(limits)
    least = _SLOWEST_SHARE * slowest_decay(regular_steps(plant, Network(output=start)))
    natural = abs(start) * model.noise.sensor_std
    unit = abs(start) + 0.1 * natural.max(axis=1, keepdims=True) / model.noise.sensor_std

    def cost(change: Floats) -> float:
        steps = regular_steps(plant, Network(output=start + unit * change.reshape(start.shape)))
        if not slowest_decay(steps) > least:
            return 1e3
        plain = np.zeros(len(steps[0].low), bool)
        cycle = Cycle(steps, plain, plain)
        guess = 1e3 * abs(cycle.signals[..., :n]) @ model.state_space.scale
        ratios = tighten(cycle, Bounds(guess, 0 * guess, 1.0, np.zeros(n))).settled[:, :n] / limits
        return float(np.log(ratios.max()))

    simplex = np.vstack([np.zeros(start.size), 0.5 * np.eye(start.size)])
    options = {"maxfev": _MOST_TRIALS, "initial_simplex": simplex, "xatol": 0.01, "fatol": 1e-3}
    found = minimize(cost, simplex[0], method="Nelder-Mead", options=options)
    return np.asarray(start + unit * found.x.reshape(start.shape))

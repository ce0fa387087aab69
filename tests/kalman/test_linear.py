"""On linear plants both kinds are the Kalman filter, and the window is its smoother."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.kalman import LinearPlant, cart, corrected, log_of, runtime

EXACT = {"rtol": 0, "atol": 1e-8}
CASES = [
    (3, None, {"kind": "ekf"}),
    (4, [0, 3], {"kind": "ekf"}),
    (9, [2, 0, 1], {"kind": "ekf"}),
    (3, None, {"kind": "mhe", "horizon": 1}),
    (3, None, {"kind": "mhe", "horizon": 2, "iterations": 3}),
    (3, None, {"kind": "mhe", "horizon": 7}),
    (3, None, {"kind": "mhe", "horizon": 40}),
    (4, [0, 3], {"kind": "mhe", "horizon": 1}),
    (9, [2, 0, 1], {"kind": "mhe", "horizon": 5, "iterations": 2}),
]


@cache
def built(case):
    states, delays, estimator = CASES[case]
    plant = LinearPlant.random(case, states, len(delays or "ab"), delays)
    return plant, runtime(plant.spec(), **estimator)


@pytest.mark.parametrize("case", range(len(CASES)))
@given(seed=st.integers(0, 10**6), missing=st.sampled_from([0.0, 0.3, 0.9]))
def test_equals_the_kalman_filter_whatever_the_gaps(case, seed, missing):
    plant, estimator = built(case)
    log = plant.simulate(seed, 12, missing)
    estimator.reset()
    result = estimator.run(log, details=True)
    x, std = plant.filtered(log)
    np.testing.assert_allclose(result.x, x, **EXACT)
    np.testing.assert_allclose(result.std, std, **EXACT)
    assert not result.status.any()


@pytest.mark.parametrize("case", [k for k, case in enumerate(CASES) if "horizon" in case[2]])
def test_the_window_is_the_smoother(case):
    plant, estimator = built(case)
    log, steps = plant.simulate(1, 50), max(CASES[case][2]["horizon"], *plant.delays)
    estimator.reset()
    for k, (_, _, window) in enumerate(corrected(estimator, log)):
        np.testing.assert_allclose(window, plant.smoothed(log[: k + 1])[-steps - 1 :], **EXACT)


@pytest.mark.parametrize("case", [0, 1, 5, 7])
def test_samples_may_come_in_several_calls_or_in_none(case):
    plant, estimator = built(case)
    log = plant.simulate(2, 20, missing=0.5)
    estimator.reset()
    for u, y, expected in zip(log.u, log.y, plant.filtered(log)[0], strict=True):
        # A delayed sample needs the inputs that `correct` was given at its step.
        for j in range(len(y)) if any(plant.delays) else np.flatnonzero(~np.isnan(y)):
            x = estimator.correct(u, np.where(np.arange(len(y)) == j, y, np.nan))
        if not np.isnan(y).all():
            np.testing.assert_allclose(x, expected, **EXACT)
        estimator.predict(u)


@pytest.mark.parametrize("case", [0, 5])
def test_innovations_are_against_the_prediction(case):
    plant, estimator = built(case)
    log = plant.simulate(3, 20)
    estimator.reset()
    expected = log.y - plant.kalman(log)[0] @ plant.c.T - log.u * plant.d
    found = estimator.run(log, details=True).innovation
    np.testing.assert_allclose(found, np.nan_to_num(expected), **EXACT)


@pytest.mark.parametrize("kind", ["ekf", "mhe"])
def test_continuous_noise_spreads_within_the_step(kind):
    plant, spec = cart()
    log = plant.simulate(0, 30)
    result = runtime(spec, kind=kind, precision="float64").run(log)
    np.testing.assert_allclose(result.x, plant.filtered(log)[0], **EXACT)


def test_independent_groups_stay_unrolled_and_exact():
    block = np.array([[0.9, 0.2], [0.0, 0.8]])
    a, c = np.kron(np.eye(5), block), np.kron(np.eye(5), [[1.0, 0.0]])
    plant = LinearPlant(a, np.ones(10), c, np.zeros(5), np.full(10, 0.1), np.full(5, 0.1))
    estimator, log = runtime(plant.spec(), kind="ekf"), plant.simulate(0, 10)
    assert estimator.state["x_covariance"].size == 15
    np.testing.assert_allclose(estimator.run(log).x, plant.filtered(log)[0], **EXACT)


@pytest.mark.parametrize("kind", ["ekf", "mhe"])
def test_a_state_may_be_known_exactly(kind):
    plant = LinearPlant.random(0, 3, 2)
    plant.p0 = np.diag([0.0, 1.0, 0.0])
    exact = {"initial_std": 0.0}
    estimator = runtime(plant.spec("float32", x0=exact, x2=exact), kind=kind)
    log = plant.simulate(0, 30)
    np.testing.assert_allclose(estimator.run(log).x, plant.filtered(log)[0], atol=1e-5)


def test_the_discounted_cost_is_minimised():
    plant, horizon = LinearPlant.random(5, 3, 2), 4
    log = plant.simulate(0, 12)
    rows = corrected(runtime(plant.spec(), kind="mhe", horizon=horizon, discount=0.7), log)
    for k, (_, _, window) in enumerate(rows):
        mean = rows[k - horizon][0] if k > horizon else np.zeros(3)
        best = plant.optimum(log[: k + 1], horizon, discount=0.7, prior=(mean, plant.p0))
        np.testing.assert_allclose(window, best, atol=1e-7)


@pytest.mark.parametrize("case", [0, 1, 5, 7])
def test_absurd_samples_are_flagged_and_left_out(case):
    plant, estimator = built(case)
    log = plant.simulate(4, 20, missing=0.0)
    log.y[[6, 9], [0, 1]] = np.nan
    spoilt = log_of(log.u, log.y.copy(), plant.n)
    spoilt.y[[6, 9], [0, 1]] = np.inf, -1e200
    estimator.reset()
    result = estimator.run(spoilt)
    np.testing.assert_allclose(result.x, plant.filtered(log)[0], **EXACT)
    assert np.flatnonzero(result.status).tolist() == [6, 9]

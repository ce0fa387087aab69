"""Bounds on states and noise, against IPOPT and against closed forms."""

import numpy as np
import pytest
from scipy.stats import truncnorm

from rtobs.frame.status import Status
from rtobs.simulation.simulator import Simulator
from support.examples import example_spec
from support.kalman import LinearPlant, cart, corrected, log_of, textbook

SWING = LinearPlant([[0.95, 0.2], [-0.2, 0.95]], [0, 0.1], [[1, 0]], [0], [0.1, 0.1], [0.3])
NO_OWN_NOISE = LinearPlant([[1, 0.1], [-0.1, 0.95]], [0, 0.1], [[1, 0]], [0], [0, 0.1], [0.3])


def assert_optimal(estimator, plant, log, bounds, noise_bounds):
    rows, bound_matters = corrected(estimator, log), False
    for k in range(0, len(log), 3):
        best = plant.optimum(log[: k + 1], 10, bounds, noise_bounds)
        np.testing.assert_allclose(rows[k][0], best[-1], atol=1e-3)
        np.testing.assert_allclose(rows[k][2], best, atol=1e-3)
        bound_matters |= abs(best - plant.smoothed(log[: k + 1])[-11:]).max() > 0.01
    assert bound_matters
    for i, (low, high) in bounds.items():
        assert all(low <= float(x[i]) <= high for x, _, _ in rows)


@pytest.mark.parametrize(
    ("plant", "bounds", "noise_bounds"),
    [
        (SWING, {0: (-0.5, 0.5), 1: (-0.3, np.inf)}, {}),
        (SWING, {0: (-0.5, 0.5)}, {0: 0.05, 1: 0.1}),
        (NO_OWN_NOISE, {0: (-0.3, 0.3)}, {}),
        (LinearPlant.random(1, 4, 2), {1: (-1.0, 1.0), 3: (0.0, 0.2)}, {}),
        (LinearPlant.random(2, 8, 3), {1: (-1.5, 1.5)}, {2: 0.1}),
    ],
)
def test_five_iterations_reach_the_optimum(plant, bounds, noise_bounds):
    keys = {f"x{i}": {"bounds": limits} for i, limits in bounds.items()}
    for i, limit in noise_bounds.items():
        keys.setdefault(f"x{i}", {})["noise_bound"] = limit
    estimator = textbook(plant.spec("float32", **keys), kind="mhe", iterations=5)
    assert_optimal(estimator, plant, plant.simulate(0, 40, 0.2), bounds, noise_bounds)


def test_correlated_noise_has_its_bounds_too():
    plant, spec = cart(v={"noise_bound": 0.05})
    plant.q = np.array([0.0, 0.2])
    assert_optimal(textbook(spec, kind="mhe"), plant, plant.simulate(0, 40), {}, {1: 0.05})


def test_noise_bounds_settle_again_after_wild_samples():
    spec = example_spec("bicycle") | {"estimator": {"kind": "mhe"}}
    spec["simulation"]["outliers"] = {"fraction": 0.02, "size": 50}
    for sensor in spec["sensors"].values():
        del sensor["period"]
    for state in spec["states"].values():
        state["noise_bound"] = 0.3
    few, many = textbook(spec), textbook(spec, iterations=40)
    log = Simulator(few.model).run(rows=2000)
    gaps = abs(few.run(log).x - many.run(log).x).max(axis=1)
    assert gaps.max() < 0.1
    assert (gaps > 1e-3).mean() < 0.01


def test_the_first_noise_is_bounded_from_an_exact_start():
    estimator = textbook(still(initial=5.0, initial_std=0.0, noise_bound=0.1), kind="mhe")
    x = estimator.run(samples(np.nan, np.nan, 6.0, 6.0)).x[:, 0]
    np.testing.assert_allclose(x, [5.0, 5.0, 5.2, 5.3], atol=1e-4)


def still(**keys):
    state = {"next": "x", "noise_std": 0.1} | keys
    sensors = {"y": {"measures": "x", "noise_std": 0.1}}
    return {"name": "still", "dt": 1.0, "states": {"x": state}, "sensors": sensors}


def samples(*values):
    return log_of(np.zeros((len(values), 0)), np.array(values)[:, None], 1)


@pytest.mark.parametrize("iterations", [1, 5])
def test_samples_beyond_a_bound_are_flagged_and_the_estimate_stays_on_it(iterations):
    estimator = textbook(still(bounds=[-0.3, 0.3]), kind="mhe", iterations=iterations)
    result = estimator.run(samples(*[0.32] * 5, *[2.0] * 5, *[0.0] * 30))
    assert (result.status[:10] & Status.INFEASIBLE).tolist() == [0] * 5 + [Status.INFEASIBLE] * 5
    np.testing.assert_allclose(result.x[:10], 0.3, atol=1e-6)
    assert result.x.astype(float).max() <= 0.3
    assert abs(result.x[-1]) < 1e-3
    assert not (result.status[12:] & Status.INFEASIBLE).any()


def test_a_jump_beyond_the_noise_bound_is_flagged_at_once():
    estimator = textbook(still(noise_bound=0.1), kind="mhe", iterations=1)
    result = estimator.run(samples(*[0.0] * 20, 3.0))
    assert result.status.tolist() == [0] * 20 + [Status.INFEASIBLE | Status.INCONSISTENT]
    assert 0.1 < result.x[-1] < 1.5  # Without the bound it is 1.85.


def test_bounds_that_contradict_the_model_leave_a_flagged_estimate_within_them():
    spec = still(next="x + 1", bounds=[0, 2], noise_bound=0.1)
    result = textbook(spec, kind="mhe").run(samples(*[np.nan] * 30))
    assert ((result.x >= 0) & (result.x <= 2)).all()
    assert (result.status[5:] == Status.INFEASIBLE).all()


def test_a_constant_can_leave_the_bound_that_early_samples_put_it_on():
    estimator = textbook(still(noise_std=0.0, bounds=[0, np.inf]), kind="mhe", horizon=3)
    y = np.array([-0.2] * 20 + [0.5] * 40)
    expected = np.maximum(np.cumsum(y) / (np.arange(1, 61) + 0.01), 0)
    np.testing.assert_allclose(estimator.run(samples(*y)).x[:, 0], expected, atol=1e-5)


def test_an_angle_is_bounded_across_the_half_turn():
    spec = still(angle=True, bounds=[3.0, 3.5], initial=3.2)
    x = textbook(spec, kind="mhe").run(samples(*[-3.0] * 9, *[-2.6] * 9, *[2.9] * 9)).x[8::9, 0]
    np.testing.assert_allclose(x, [-3.0, 3.5 - 2 * np.pi, 3.0], atol=1e-3)


def test_truncation_keeps_the_moments_of_the_cut_gaussian():
    estimator = textbook(still(bounds=[-0.3, 0.3]), kind="ekf", truncate=True)
    std = (0.01 / 1.01) ** 0.5
    for y in (0.0, 0.25, -0.4, 3.0):
        estimator.reset()
        cut = truncnorm(*((np.array([-0.3, 0.3]) - y / 1.01) / std), y / 1.01, std)
        assert estimator.correct([], [y])[0] == pytest.approx(cut.mean(), abs=1e-4)
        assert estimator.std[0] == pytest.approx(cut.std(), rel=0.01)

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from rtobs.simulation.simulator import Simulator, simulate
from support.specs import certain, model_of


def test_the_true_plant_may_differ_from_the_model():
    model = model_of(
        {"x": certain("v", 1), "v": certain("u + load", 0), "load": "0"},
        inputs={"u": {}},
        parameters={"g": 1.0},
        simulation={
            "parameters": {"g": 4000.0},
            "inputs": {"u": "3"},
            "states": {"load": {"value": "-g * sin(x) - lag"}, "lag": {"rate": "v - lag"}},
        },
        substeps=20,
    )
    log = simulate(model, rows=50)

    def rates(_, s):
        return [s[1], 3 - 4000 * np.sin(s[0]) - s[2], s[1] - s[2]]

    x, _, lag = solve_ivp(rates, (0, 0.5), [1, 0, 0], t_eval=log.t, rtol=1e-10, atol=1e-12).y
    np.testing.assert_allclose(log.truth[:, 0], x, atol=1e-5)
    np.testing.assert_allclose(log.truth[:, 2], -4000 * np.sin(x) - lag, atol=0.05)


def test_noise_outliers_gaps_periods_and_delays_are_as_stated():
    sensors = {
        "wild": {"measures": "x", "noise_std": 0.5},
        "late": {"measures": "x", "noise_std": 1e-9, "period": 0.03, "delay": 0.02},
    }
    faults = {"wild": {"outliers": {"fraction": 0.05, "size": 1000}, "missing": 0.2}}
    model = model_of(
        {"x": {"rate": "-20 * x", "noise_std": 2.0}}, sensors, simulation={"sensors": faults}
    )
    log = simulate(model, rows=60_000)
    error = log.y[:, 0] - log.truth[:, 0]
    assert log.truth.var() == pytest.approx(2.0**2 / 40, rel=0.05)
    assert np.isnan(error).mean() == pytest.approx(0.2, abs=0.01)
    assert (abs(error) > 3).mean() == pytest.approx(0.04, abs=0.005)
    assert error[abs(error) < 3].std() == pytest.approx(0.5, rel=0.02)
    np.testing.assert_allclose(log.y[3::3, 1], log.truth[1:-2:3, 0], atol=1e-8)
    assert np.isfinite(log.y[:, 1]).sum() == 19_999
    np.testing.assert_array_equal(simulate(model, rows=60_000).y, log.y)
    assert (simulate(model, seed=1, rows=9).truth != log.truth[:9]).all()


def test_default_inputs_hold_an_unstable_plant_within_its_ranges():
    states = {
        "x": {"rate": "v", "initial_std": 0.05, "range": [-0.3, 0.3]},
        "v": {"rate": "9 * sin(x) + u", "initial_std": 0.05},
    }
    log = simulate(model_of(states, inputs={"u": {"range": [-5, 5]}}))
    assert len(log) == 4000
    assert 0.01 < abs(log.truth[:, 0]).max() <= 0.3
    assert abs(log.u).max() <= 5


def test_a_plant_that_escapes_ends_its_run_and_says_so():
    log = simulate(model_of({"x": certain("5 * x", 1)}))
    assert 400 < len(log) < 450
    assert "escaped" in log.notes[0]


def test_default_disturbances_jump():
    states = {"x": "load - x", "load": {"rate": "0", "noise_std": 1.0}}
    changes = np.diff(simulate(model_of(states), rows=200_000).truth[:, 1])
    assert 60 < (abs(changes) > 0.6).sum() < 130


def test_a_closed_loop_acts_on_the_estimate():
    model = model_of(
        {"x": certain("u", 0)},
        {"y": {"measures": "x", "noise_std": 1e-9}},
        inputs={"u": {}},
        controller={"law": {"u": "10 * (wanted - x)"}},
        simulation={"signals": {"wanted": "2"}},
    )
    simulator, applied = Simulator(model), []
    log = simulator.close_loop(lambda _, y: y + 0.5, lambda u: applied.append(u[0]), rows=30)
    approach = 1 - 0.9 ** np.arange(30)
    np.testing.assert_allclose(log.truth[:, 0], 1.5 * approach, atol=1e-7)
    np.testing.assert_array_equal(applied, log.u[:, 0])
    np.testing.assert_allclose(simulator.run(rows=30).truth[:, 0], 2 * approach, atol=1e-12)
    outside = simulator.close_loop(lambda _, y: y, applied.append, 0, 30, lambda x: 10 * (1 - x))
    np.testing.assert_allclose(outside.truth[:, 0], approach, atol=1e-7)


def test_a_constant_delay_matches_the_method_of_steps():
    log = simulate(model_of({"x": certain("-delayed(x, 1)", 1)}, dt=0.001), rows=3000)
    t = log.t
    exact = 1 - t + np.maximum(t - 1, 0) ** 2 / 2 - np.maximum(t - 2, 0) ** 3 / 6
    np.testing.assert_allclose(log.truth[:, 0], exact, atol=1e-3)


def test_a_varying_delay_is_interpolated_and_kept_within_its_bound():
    seen = {"value": "delayed(clock, 0.2 * sin(3 * t), 0.155)"}
    model = model_of({"clock": certain("1", 0), "seen": "0"}, simulation={"states": {"seen": seen}})
    log = simulate(model, rows=500)
    expected = np.maximum(log.t - np.clip(0.2 * np.sin(3 * log.t), 0, 0.155), 0)
    np.testing.assert_allclose(log.truth[:, 1], expected, atol=1e-12)


def test_a_memristive_weight_switches_with_the_state():
    log = simulate(model_of({"x": certain("-(1 if abs(x) < 1 else 3) * x", np.e**3)}, dt=0.001))
    exact = np.exp(np.where(log.t < 1, 3 - 3 * log.t, 1 - log.t))
    np.testing.assert_allclose(log.truth[:, 0], exact, rtol=1e-3)


def test_angles_are_wrapped_and_then_quantised():
    true = {"y": {"noise_std": 0, "resolution": 0.25}}
    model = model_of({"x": certain("10", 0, angle=True)}, simulation={"sensors": true})
    log = simulate(model, rows=200)
    np.testing.assert_allclose(log.y, np.rint(np.angle(np.exp(1j * log.truth)) * 4) / 4)

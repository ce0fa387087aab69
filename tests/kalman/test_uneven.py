"""`varying_dt`: steps of any length, against closed forms and SciPy."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm

from rtobs.base.errors import InputError
from rtobs.designs.designer import design
from rtobs.designs.runtime import Runtime, estimate
from rtobs.frame.status import Status
from rtobs.logs.reading import read_log
from rtobs.model.model import Model
from rtobs.simulation.simulator import simulate
from support.kalman import cart, log_of, runtime

NAN = float("nan")


def _cart(**sensor):
    spec = cart()[1] | {"varying_dt": True, "estimator": {"kind": "ekf"}}
    spec["sensors"]["y"] |= sensor
    return spec | {"simulation": {"intervals": [0.03, 0.3], "inputs": {"u": "sin(t)"}}}


def _cell(tau):
    states = {
        "charge": {"rate": "-current / 7200", "initial": 0.9, "initial_std": 0.01},
        "fast": {"rate": f"(0.02 * current - fast) / ({tau})", "noise_std": 1e-3, "initial": 0.05},
        "slow": {"rate": "(fast - slow) / 4000", "noise_std": 1e-5, "initial": 0.03},
    }
    return {
        "name": "cell",
        "dt": 1.0,
        "varying_dt": True,
        "inputs": {"current": {"noise_std": 1e-3}},
        "states": {name: {"initial_std": 0.01} | state for name, state in states.items()},
        "sensors": {"volts": {"measures": "3 + charge - fast - slow", "noise_std": 0.01}},
        "estimator": {"kind": "ekf"},
    }


def _after(estimator, u, seconds):
    estimator.reset()
    estimator.advance(u, seconds)
    status = estimator.status
    return estimator.correct(u, [NAN]), estimator.std, status


def test_a_linear_plant_is_exact_over_any_time():
    estimator = runtime(_cell("2"))
    rates = np.array(
        [[0, 0, 0, -1 / 7200], [0, -0.5, 0, 0.01], [0, 1 / 4000, -1 / 4000, 0], [0] * 4]
    )
    both = np.kron(rates, np.eye(4)) + np.kron(np.eye(4), rates)
    growth = np.block([[both, np.diag([0, 1e-6, 1e-10, 0]).reshape(16, 1)], [np.zeros(17)]])
    for seconds in (0, 1e-3, 0.7, 31, 3600, 30 * 3600):
        x, std, status = _after(estimator, [0.01], seconds)
        assert status == 0
        assert x == pytest.approx((expm(rates * seconds) @ [0.9, 0.05, 0.03, 0.01])[:3], rel=1e-4)
        variances = expm(growth * seconds) @ np.r_[np.diag([1e-4] * 3 + [1e-6]).ravel(), 1]
        assert std == pytest.approx(variances[:15:5] ** 0.5, rel=2e-3)
    assert _after(estimator, [0], -1)[2] == _after(estimator, [0], NAN)[2] == Status.BAD_INPUT


def test_a_nonlinear_plant_is_right_after_hours_asleep():
    estimator = runtime(_cell("30 + 100 * charge**2"))

    def rates(_, x):
        return [-0.01 / 7200, (2e-4 - x[1]) / (30 + 100 * x[0] ** 2), (x[1] - x[2]) / 4000]

    for seconds in (0.3, 3.9, 20, 500, 8 * 3600):
        x, std, status = _after(estimator, [0.01], seconds)
        exact = solve_ivp(rates, (0, seconds), [0.9, 0.05, 0.03], "Radau", rtol=1e-9, atol=1e-12)
        assert status == 0 and (abs(x - exact.y[:, -1]) < 0.01 * std).all()
    assert std[1] == pytest.approx(1e-3 * np.sqrt((30 + 100 * x[0] ** 2) / 2), rel=0.01)


def test_a_step_too_long_to_follow_is_flagged():
    spec = _cart()
    spec["states"] = {
        "p": {"rate": "v", "initial": 2.0, "initial_std": 1e-3},
        "v": {"rate": "-sin(p)", "initial_std": 1e-3},
    }
    estimator = runtime(spec)
    assert _after(estimator, [0], 3)[2] == 0
    assert _after(estimator, [0], 60)[2] & Status.TOO_STIFF


@pytest.mark.parametrize("order", ["after", "before"])
def test_a_log_is_filtered_on_its_own_stamps(order):
    spec = _cart(gate=False, delay=0.25, period=0.5) | {"inputs_act": order}
    estimator = runtime(spec, precision="float64")
    log = simulate(estimator.model, rows=60)
    assert 0.03 - 1e-9 < np.diff(log.t).min() < 0.05 and 0.28 < np.diff(log.t).max() < 0.3 + 1e-9
    read = read_log(estimator.model, {"t": log.t, "u": log.u[:, 0], "y": log.y[:, 0]})
    ours = np.vstack([estimator.run(read[rows]).x for rows in (slice(25), slice(25, None))])
    known = np.full(len(log), NAN)
    for now in np.flatnonzero(np.isfinite(log.y)):
        taken = np.argmin(abs(log.t - (log.t[now] - 0.25)))
        known[taken], x, covariance = log.y[now, 0], np.zeros(2), np.eye(2)
        assert abs(known[taken] - log.truth[taken, 0]) < 0.8
        for k in range(now + 1):
            if np.isfinite(known[k]):
                gain = covariance[0] / (covariance[0, 0] + 0.04)
                x = x + gain * (known[k] - x[0])
                covariance = covariance - np.outer(gain, covariance[0])
            if k < now:
                h = log.t[k + 1] - log.t[k]
                a = np.array([[1, h], [0, 1]])
                x = a @ x + np.array([h * h / 2, h]) * log.u[k + (order == "before"), 0]
                noise = 0.25 * np.array([[h**3 / 3, h**2 / 2], [h**2 / 2, h]])
                covariance = a @ covariance @ a.T + noise
        assert np.allclose(ours[now], x, atol=1e-9)


def test_memories_and_gates_follow_real_time():
    spec = _cart(gate_timeout=2.0)
    spec["states"]["v"] |= {"rate": "0", "noise_std": 0.01, "initial_std": 0.01}
    spec["outputs"] = {"smooth": "lowpass(u, 1.5)", "held": "1 * lasting(u > 0.5, 1.0)"}
    t = np.r_[0, np.cumsum(np.resize([0.01, 0.02, 0.05], 260))]
    columns = {"t": t, "u": 1.0 * (t > 0), "y": 50.0 * (t > 3) + 0.2 * np.sin(1e3 * t)}
    result = estimate(design(Model.from_dict(spec)), columns)
    assert np.allclose(result.outputs[:, 0], 1 - np.exp(-t / 1.5), atol=1e-5)
    assert t[np.argmax(result.outputs[:, 1])] == pytest.approx(1.0, abs=0.06)
    assert t[result.status & Status.LEFT_OUT > 0][-1] == pytest.approx(5.0, abs=0.2)


def test_files_join_on_all_their_stamps():
    imu, fix = {"t": [0, 0.07, 0.2, 900], "u": [1, 2, 3, 4]}, {"t": [0.1, 0.2], "y": [5, 6]}
    for order, held in (("after", 2), ("before", 3)):
        log = read_log(Model.from_dict(_cart() | {"inputs_act": order}), [imu, fix])
        assert log.t.tolist() == [0, 0.07, 0.1, 0.2, 900]
        assert log.u[:, 0].tolist() == [1, 2, held, 3, 4] and log.y[2:4, 0].tolist() == [5, 6]
    with pytest.raises(InputError, match="in ms"):
        read_log(Model.from_dict(_cart()), {"t": [0, 100, 200], "u": [0] * 3, "y": [0] * 3})


def test_what_cannot_follow_the_clock_is_refused():
    with pytest.raises(InputError, match=r'cannot take varying_dt\. Use kind = "ekf"'):
        design(Model.from_dict(_cart() | {"estimator": {"kind": "mhe"}}))
    with pytest.raises(InputError, match="give a rate"):
        Model.from_dict(_cart() | {"states": {"p": {"next": "p + u"}}})
    with pytest.raises(InputError, match="varying_dt = true"):
        Runtime(design(Model.from_dict(cart()[1] | {"estimator": {"kind": "ekf"}}))).advance([0], 1)


@pytest.mark.parametrize("seconds", [0.001, 0.05, 1e6])
def test_a_lowpass_keeps_its_digits_whatever_its_time_constant(seconds):
    spec = cart(dt=0.01)[1] | {"varying_dt": True, "outputs": {"slow": f"lowpass(u, {seconds})"}}
    u = np.r_[0.0, np.ones(9)][:, None]
    log = replace(log_of(u, np.zeros_like(u), 2), t=0.01 * np.arange(10))
    found = runtime(spec, kind="ekf").run(log).outputs[:, 0]
    np.testing.assert_allclose(found, -np.expm1(-log.t / seconds), rtol=1e-5)

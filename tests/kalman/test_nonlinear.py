"""Nonlinear models against CasADi's derivatives and IPOPT; angles and outliers."""

import casadi
import numpy as np
import pytest

from rtobs.logs.accuracy import errors
from rtobs.simulation.simulator import Simulator
from support.examples import example_spec
from support.kalman import corrected, log_of, runtime, textbook

KINDS = pytest.mark.parametrize("kind", ["ekf", "mhe"])
DT, SUBSTEPS = 0.1, 2


def ring(n):
    """Coupled nonlinear rates and one discrete state, as a spec and as CasADi functions."""
    rates = [f"sin(x{(i + 1) % n} + atan(u)) - x{i} * (1 + 0.2 * z)" for i in range(n)]
    states = {f"x{i}": {"rate": rate, "noise_std": 0.2} for i, rate in enumerate(rates)}
    states["z"] = {"next": "0.9 * z + 0.1 * tanh(x0)", "noise_std": 0.05}
    measures = ["x0 + 0.3 * x1**2 + u * z", "hypot(x1 - 3, z + 1)"]
    sensors = {f"y{j}": {"measures": text, "noise_std": 0.1} for j, text in enumerate(measures)}
    spec = {"name": "ring", "dt": DT, "substeps": SUBSTEPS, "inputs": {"u": {}}, "states": states}

    s, u = casadi.SX.sym("s", n + 1), casadi.SX.sym("u")
    x, z, h = s[:n], s[n], DT / SUBSTEPS

    def rate(x):
        return casadi.sin(casadi.vertcat(x[1:], x[0]) + casadi.atan(u)) - x * (1 + 0.2 * z)

    for _ in range(SUBSTEPS):
        k1 = rate(x)
        k2 = rate(x + h / 2 * k1)
        k3 = rate(x + h / 2 * k2)
        x = x + h / 6 * (k1 + 2 * k2 + 2 * k3 + rate(x + h * k3))
    step = casadi.vertcat(x, 0.9 * z + 0.1 * casadi.tanh(s[0]))
    seen = casadi.vertcat(s[0] + 0.3 * s[1] ** 2 + u * z, casadi.hypot(s[1] - 3, z + 1))
    f, g = (casadi.Function("f", [s, u], [e, casadi.jacobian(e, s)]) for e in (step, seen))
    rng = np.random.default_rng(0)
    log = log_of(rng.uniform(-1, 1, (9, 1)), [0.3, 3] + 0.1 * rng.standard_normal((9, 2)), n + 1)
    return spec | {"sensors": sensors}, f, g, np.diag([0.04 * DT] * n + [0.05**2]), log


@pytest.mark.parametrize("n", [2, 7])
def test_the_ekf_is_the_textbook_one(n):
    spec, f, g, noise, log = ring(n)
    found = runtime(spec, kind="ekf", precision="float64").run(log).x
    x, p = np.zeros(n + 1), np.eye(n + 1)
    for k, (u, y) in enumerate(zip(log.u, log.y, strict=True)):
        expected, c = map(np.array, g(x, u))
        gain = p @ c.T @ np.linalg.inv(c @ p @ c.T + 0.01 * np.eye(2))
        x, p = x + gain @ (y - expected[:, 0]), p - gain @ c @ p
        np.testing.assert_allclose(found[k], x, atol=1e-10)
        x, a = map(np.array, f(x, u))
        x, p = x[:, 0], a @ p @ a.T + noise


def test_iterations_converge_to_the_nonlinear_optimum():
    spec, f, g, noise, log = ring(2)
    window = corrected(runtime(spec, kind="mhe", iterations=10), log)[-1][2]
    problem = casadi.Opti()
    x = problem.variable(3, len(log))
    cost = casadi.sumsqr(x[:, 0])
    for k, (u, y) in enumerate(zip(log.u, log.y, strict=True)):
        cost += casadi.sumsqr(y - g(x[:, k], u)[0]) / 0.01
        if k + 1 < len(log):
            cost += casadi.bilin(np.linalg.inv(noise), x[:, k + 1] - f(x[:, k], u)[0])
    problem.minimize(cost)
    problem.solver("ipopt", {"print_time": False}, {"print_level": 0, "sb": "yes"})
    np.testing.assert_allclose(window, problem.solve().value(x).T, atol=1e-4)


@KINDS
def test_a_length_of_zero_has_no_slope_and_does_no_harm(kind):
    drag = {name: {"rate": f"1 - {name} * hypot(a, b)", "noise_std": 0.1} for name in "ab"}
    sensors = {
        "speed": {"measures": "hypot(a, b)", "noise_std": 0.1},
        "level": {"measures": "log(a)", "noise_std": 0.1},
    }
    spec = {"name": "drag", "dt": 0.1, "states": drag, "sensors": sensors}
    log = log_of(np.zeros((60, 0)), np.tile([2**0.25, np.log(2**-0.25)], (60, 1)), 2)
    result = textbook(spec, kind=kind).run(log)
    assert (result.status & 255).tolist() == [2] + [0] * 59  # log(0) has no value.
    np.testing.assert_allclose(result.x[-1], 2**-0.25, atol=0.01)


def bicycle(kind, angle=False, **sensor_keys):
    spec = example_spec("bicycle") | {"estimator": {"kind": kind}}
    spec["states"]["heading"]["angle"] = angle
    for sensor in spec["sensors"].values():
        sensor.update(sensor_keys)
    return spec


def rmse(estimator, logs):
    found = []
    for log in logs:
        estimator.reset()
        found.append(errors(estimator.model, estimator.run(log).x.astype(float), log.truth))
    return np.sqrt(np.mean(np.square(found)) * len(estimator.model.states))


@KINDS
def test_wrapped_samples_give_the_estimate_of_unwrapped_ones(kind):
    plain, wrapped = (runtime(bicycle(kind, angle, loss="huber")) for angle in (False, True))
    log = Simulator(plain.model).run()
    expected = plain.run(log).x.astype(float)
    assert np.ptp(expected[:, 2]) > 4 * np.pi
    log.y[:, 2] = log.y[:, 2] % (2 * np.pi)
    found = wrapped.run(log).x
    assert abs(found[:, 2]).max() <= np.pi + 1e-6
    assert abs(errors(wrapped.model, found.astype(float), expected)).max() < 2e-3


@KINDS
def test_two_compasses_agree_across_the_half_turn(kind):
    spec = {
        "name": "compasses",
        "dt": 1.0,
        "states": {"a": {"next": "a", "angle": True, "initial_std": 10.0}},
        "sensors": {name: {"measures": "a", "noise_std": 0.1} for name in ("one", "two")},
    }
    assert abs(runtime(spec, kind=kind).correct([], [3.1, -3.1])[0]) == pytest.approx(np.pi, 1e-3)


@KINDS
def test_huber_shrugs_off_outliers_and_costs_little_without_them(kind):
    spec = bicycle(kind, loss="huber")
    robust, plain = runtime(spec), runtime(bicycle("ekf"))
    clean = [Simulator(plain.model).run(k) for k in range(10)]
    assert rmse(robust, clean) < 1.03 * rmse(plain, clean)
    rng = np.random.default_rng(0)
    for log in clean:
        log.y[:] += 3 * rng.standard_normal(log.y.shape) * (rng.random(log.y.shape) < 0.1)
    assert rmse(robust, clean) < 0.4 * rmse(runtime(bicycle("ekf", noise_std=0.95)), clean)


@KINDS
@pytest.mark.parametrize("delay", [0, 2])
def test_huber_ignores_a_spike_but_follows_a_jump(kind, delay):
    sensor = {"measures": "x", "noise_std": 0.1, "loss": "huber", "delay": delay}
    states = {"x": {"next": "x", "noise_std": 0.01}}
    spec = {"name": "level", "dt": 1.0, "states": states, "sensors": {"y": sensor}}
    y = np.r_[np.zeros(50), 100.0, np.zeros(49), np.full(100, 100.0)][:, None]
    x = textbook(spec, kind=kind).run(log_of(np.zeros((200, 0)), y, 1)).x[:, 0]
    # One threshold of the innovation, through the steady gain of 0.095.
    assert abs(x[:100]).max() == pytest.approx(0.095 * 1.345 * 0.105, rel=0.05)
    assert abs(x[-1] - 100) < 0.2

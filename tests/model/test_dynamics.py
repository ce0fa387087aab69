import math

import casadi
import control
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad_vec, solve_ivp
from scipy.linalg import expm
from scipy.signal import cont2discrete

from rtobs.base.errors import InputError
from rtobs.codegen.graph import numbers
from rtobs.model.detectability import require_detectable
from rtobs.model.imports import from_casadi, from_state_space
from support.specs import certain, model_of


def following(model, x, u=()):
    dynamics, x = model.dynamics, np.array(x, float)
    jumps = numbers(dynamics.jumps, model.bind(x, u))
    for _ in range(dynamics.substeps):
        x = x + numbers(dynamics.substep, model.bind(x, u))
    return x + jumps


def linear(a, b, c, dt):
    sensors = {f"y{i}": {"noise_std": 0.1} for i in range(len(c))}
    return from_state_space(control.ss(a, b, c, 0), dt=dt, sensors=sensors)


@given(st.integers(0, 10**6), st.integers(1, 5), st.sampled_from([1e-4, 0.01, 1.0]))
def test_linear_models_are_discretised_exactly(seed, n, dt):
    rng = np.random.default_rng(seed)
    a, b, c = rng.normal(size=(n, n)), rng.normal(size=(n, 2)), rng.normal(size=(1, n))
    ad, bd, *_ = cont2discrete((a, b, c, np.zeros((1, 2))), dt)
    x, u, model = rng.normal(size=n), rng.normal(size=2), linear(a, b, c, dt)
    np.testing.assert_allclose(following(model, x, u), ad @ x + bd @ u, rtol=1e-10, atol=1e-12)
    np.testing.assert_allclose(model.sensing.of_state, c)


def test_a_stiff_linear_model_needs_no_substeps():
    model = model_of({"x": "1e7 * (u - x)"}, inputs={"u": {}})
    assert model.dynamics.substeps == 1
    assert following(model, [5.0], [2.0]) == pytest.approx([2.0])


@pytest.mark.parametrize("fast", [1.0, 3000.0])
def test_noise_over_a_step_is_its_integral(fast):
    a, std = np.array([[0, 1], [-2, -fast]]), np.array([0.1, 2.0])
    model = linear(a, [[0], [1]], [[1, 0]], 0.1)
    exact, _ = quad_vec(lambda s: expm(a * s) @ np.diag(std**2) @ expm(a.T * s), 0, 0.1)
    np.testing.assert_allclose(model.dynamics.noise_covariance(std), exact, rtol=1e-6)


def test_a_stiff_states_noise_decays_and_spreads_in_a_nonlinear_model():
    states = {"current": "-5000 * current", "speed": "40 * current - sin(speed)"}
    a, std = np.array([[-5000, 0], [40, 0]]), np.array([3.0, 0.001])
    exact, _ = quad_vec(lambda s: expm(a * s) @ np.diag(std**2) @ expm(a.T * s), 0, 0.01)
    np.testing.assert_allclose(
        model_of(states, dt=0.01).dynamics.noise_covariance(std), exact, 1e-6
    )


def test_noise_does_not_decay_in_a_state_that_is_only_stiff_in_places():
    dynamics = model_of({"x": "-300 * x**3"}, dt=0.01).dynamics
    assert dynamics.noise_covariance(np.array([2.0])) == pytest.approx(0.04)


def test_a_nonlinear_step_is_of_fourth_order():
    def error(dt):
        (x,) = following(model_of({"x": "x * (1 - x)"}, dt=dt), [0.2])
        return abs(x - 1 / (1 + 4 * math.exp(-dt)))

    assert error(0.04) / error(0.02) == pytest.approx(32, rel=0.1)


@pytest.mark.parametrize(
    ("rates", "function"),
    [
        (("v", "-4e4 * sin(x)"), lambda _, s: [s[1], -4e4 * np.sin(s[0])]),
        (("v", "900 * (tanh(x) - v)"), lambda _, s: [s[1], 900 * (np.tanh(s[0]) - s[1])]),
        (("-300 * x**3", "x"), lambda _, s: [-300 * s[0] ** 3, s[0]]),
    ],
)
def test_stiff_models_take_substeps(rates, function):
    model = model_of(dict(zip("xv", rates, strict=True)), dt=0.05)
    exact = solve_ivp(function, (0, 0.05), [1.0, 0.0], "Radau", rtol=1e-9, atol=1e-11).y
    assert model.dynamics.substeps > 10
    assert (abs(following(model, [1.0, 0.0]) - exact[:, -1]) < 0.01 * abs(exact).max(axis=1)).all()


def test_discrete_states_stay_put_while_continuous_ones_move():
    model = model_of({"x": "z - x", "z": {"next": "0.5 * z + x"}}, dt=0.3)
    expected = [2 + (1 - 2) * math.exp(-0.3), 2.0]
    assert following(model, [1.0, 2.0]) == pytest.approx(expected)
    held = numbers(model.dynamics.held[0].expressions(), model.bind([1.0, 2.0], []))
    assert np.array([1.0, 2.0]) + held == pytest.approx(expected)


@pytest.mark.parametrize("kind", [casadi.SX, casadi.MX])
def test_casadi_expressions_keep_their_values(kind):
    a, b, u = kind.sym("a"), kind.sym("lambda"), kind.sym("u")
    x = casadi.vertcat(a, b)
    step = casadi.vertcat(
        casadi.if_else(a > b, casadi.sin(a) ** 2, -2 * b**3) + casadi.fmax(a, u) / (1 + b * b),
        casadi.atan2(a, b) - casadi.fabs(u) * casadi.asinh(a) + casadi.log1p(b * b),
    )
    seen = casadi.hypot(a, b) + casadi.fmod(a, 0.3) + casadi.copysign(a, b) + casadi.expm1(u)
    sensors = {"y": {"noise_std": 1.0}}
    model = from_casadi(x, u, next=step, measures={"y": seen}, dt=0.1, sensors=sensors)
    reference = casadi.Function("f", [x, u], [step, seen])
    assert model.states == ["a", "lambda"]
    for point in np.random.default_rng(0).normal(size=(20, 3)):
        state, output = (value.full().ravel() for value in reference(point[:2], point[2]))
        assert following(model, point[:2], point[2:]) == pytest.approx(state)
        assert numbers(model.measures, model.bind(point[:2], point[2:])) == pytest.approx(output)


def test_a_discrete_system_brings_its_step_and_feedthrough():
    system = control.ss([[0.5]], [[2.0]], [[3.0]], [[4.0]], 0.25)
    model = from_state_space(system, sensors={"y0": {"noise_std": 1.0}})
    assert (model.dt, model.sensed_inputs) == (0.25, [0])
    assert following(model, [1.0], [1.0]) == pytest.approx([2.5])
    with pytest.raises(InputError, match="Did you mean 'y0'"):
        from_state_space(system, sensors={"y00": {}})
    with pytest.raises(InputError, match=r"control\.ss"):
        from_state_space(control.tf([1], [1, 1]), dt=0.1)


def check_detectable(a, c, scale, dt):
    names = [f"x{i}" for i in range(len(a))]
    require_detectable(names, (expm(a * dt) - np.eye(len(a)))[None], c[None], scale)


@given(st.integers(0, 10**6), st.integers(2, 6), st.sampled_from([1e-5, 1e-3, 0.1]), st.booleans())
def test_detectability_does_not_depend_on_units(seed, n, dt, scale_is_known):
    rng = np.random.default_rng(seed)
    units = 10.0 ** rng.uniform(-6, 6, n + 1)
    scale = units if scale_is_known else np.ones(n + 1)
    a, c = np.zeros((n + 1, n + 1)), np.zeros((1, n + 1))
    a[:n, :n], a[n, :n], c[0, :n] = rng.normal(size=(n, n)), rng.normal(size=n), rng.normal(size=n)
    a, c = a * units[:, None] / units, c / units
    with pytest.raises(InputError, match=f"error in x{n} cannot"):
        check_detectable(a, c, scale, dt)
    a[n, n] = -1.0
    check_detectable(a, c, scale, dt)


def test_a_long_chain_is_seen_from_its_end_and_two_offsets_are_not_told_apart():
    check_detectable(np.eye(12, k=1), np.eye(1, 12), np.ones(12), 1e-4)
    with pytest.raises(InputError, match="x0 and x1"):
        check_detectable(np.diag([0, 0, -1.0]), np.array([[1, 1e-3, 1]]), np.ones(3), 0.01)


@pytest.mark.parametrize(
    ("period", "dt"), [(0.3, 0.2), (0.6, 0.2), (0.1, 0.2), (0.07, 0.01), (0.025, 0.01), (1, 0.001)]
)
def test_a_sensor_reports_where_its_period_meets_the_step(period, dt):
    model = model_of({"x": certain("0", 0)}, {"y": {"measures": "x", "period": period}}, dt)
    meets = (k for k in range(1, 2000) if abs(k * dt / period - round(k * dt / period)) < 1e-9)
    assert model.sensor_every == [next(meets)]

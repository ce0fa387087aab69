import numpy as np
import pytest
from scipy.linalg import expm

import rtobs
from rtobs.codegen.graph import evaluate
from rtobs.designs.designer import build
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.model.stiffness import too_stiff
from support.specs import model_of

EKF = {"kind": "ekf"}


def motor(amperes=1.0, **speed):
    states = {
        "d": {"rate": f"2000 - 100 * d + w * q * {amperes}", "noise_std": 0.1},
        "q": {"rate": f"-100 * q - w * d / {amperes}", "noise_std": 0.1},
    }
    return model_of(states, dt=0.001, inputs={"w": speed}, estimator=EKF)


@pytest.mark.parametrize("amperes", [1.0, 1e9])
def test_a_step_is_too_stiff_once_an_input_turns_it_too_far(amperes):
    model = motor(amperes, typical=[-1, 1])
    speeds = np.array([0, 450, -700, 1500])
    [verdicts] = evaluate([too_stiff(model)], model.bind([1.0, 2.0], [speeds]))
    assert verdicts.tolist() == [False, False, True, True]


def test_a_ring_of_three_states_is_seen_to_oscillate():
    states = {"a": "b", "b": "c", "c": "-gain * a"}
    model = model_of(states, dt=0.001, inputs={"gain": {"typical": [0, 100]}}, estimator=EKF)
    poles = np.array([100.0, 550, 650, -650])
    [verdicts] = evaluate([too_stiff(model)], model.bind([0.0] * 3, [poles**3]))
    assert verdicts.tolist() == [False, False, True, True]


def spun(speed, rows=300):
    """The motor's exact run at a steady speed, and a log of it."""
    step = expm(1e-3 * np.array([[-100, speed, 2000], [-speed, -100, 0], [0, 0, 0]]))
    x = np.array([np.linalg.matrix_power(step, k)[:2, 2] for k in range(rows)])
    y = x[:, :1] + 0.01 * np.random.default_rng(0).normal(size=(rows, 1))
    return x, Log(1e-3 * np.arange(rows), np.full((rows, 1), float(speed)), y, np.nan * x)


@pytest.mark.parametrize("kind", ["ekf", "mhe"])
def test_an_input_of_unknown_size_gets_the_sub_steps_that_it_needs(kind):
    spec = motor().spec
    design = build(Model(spec.changed(estimator=spec.estimator.changed(kind=kind))))
    assert "up to 64" in design.notes[-1] and "give w a range" in design.notes[-1]
    for speed in (0.5, -1500, 20_000):
        x, log = spun(speed)
        got = rtobs.estimate(design, log)
        assert abs(got.x - x)[50:].max() < 0.012
        assert not (got.status & rtobs.Status.TOO_STIFF).any()
    assert rtobs.estimate(design, spun(50_000)[1]).status[0] & rtobs.Status.TOO_STIFF


def test_a_latency_budget_keeps_the_step_fixed():
    spec = motor().spec
    design = build(Model(spec.changed(budget=spec.budget.changed(latency_us=1e6))))
    assert "Extreme values of w " in design.notes[-1]


def test_a_custom_law_and_a_true_plant_keep_up_with_their_inputs():
    lag = {"rate": "k * (1 - x)", "initial": 0.0, "initial_std": 0.0}
    spec = {"name": "lag", "dt": 0.01, "inputs": {"k": {}}, "states": {"x": lag}}
    design = build(Model.from_dict(spec | {"estimator": {"kind": "custom"}}))
    log = Log(0.01 * np.arange(3), np.full((3, 1), 400.0), np.empty((3, 0)), np.zeros((3, 1)))
    exact = 1 - np.exp(-4.0 * np.arange(3))
    assert rtobs.estimate(design, log).x[:, 0] == pytest.approx(exact, abs=1e-3)
    plant = model_of({"x": lag}, inputs={"k": {}}, simulation={"inputs": {"k": "400"}})
    assert rtobs.simulate(plant, rows=3).truth[:, 0] == pytest.approx(exact, abs=1e-3)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_an_inputs_size_is_read_from_the_equations(unit):
    states = {"x": f"(push - x * leak) / {unit} - x"}
    model = model_of(states, inputs={"push": {}, "leak": {}}, estimator=EKF)
    for line in model.sized_inputs.values():
        assert unit / 2 < line.typical[1] < 200 * unit
    assert model.dynamics.substeps <= 2


def test_the_test_costs_nothing_where_it_cannot_fail():
    pendulum = model_of({"a": "w", "w": "-9.81 * sin(a)"})
    cart = model_of({"x": "v * cos(h)", "h": "0", "v": "0"})
    for model in (pendulum, cart, motor(range=[-2000, 2000]), model_of({"x": "-1e6 * x"})):
        assert too_stiff(model).equals(0)


def test_logs_raise_the_sub_steps_and_the_design_keeps_them(tmp_path):
    x, log = spun(1500, 400)
    rtobs.design(motor(), log).save(tmp_path / "motor.json")
    design = rtobs.Design.load(tmp_path / "motor.json")
    assert design.model.dynamics.substeps in (3, 4)
    assert abs(rtobs.estimate(design, log).x - x)[50:].max() < 0.012


@pytest.mark.parametrize(
    "term", ["sqrt(x)", "x**0.3", "x * log(x)", "asin(1 - x) - pi / 2", "x / abs(x)", "x * x / u"]
)
def test_the_edge_of_a_domain_does_not_reset_the_filter(term):
    states = {
        "x": {"rate": f"-0.1 * ({term})", "noise_std": 0.1, "initial_std": 0.1},
        "kept": {"rate": "0", "initial_std": 10.0},
    }
    model = model_of(states, {"y": "x", "z": "kept"}, inputs={"u": {}}, estimator=EKF)
    y = np.c_[np.r_[0, 0.01 * np.random.default_rng(0).normal(size=299)], np.full(300, np.nan)]
    y[0, 1] = 5
    got = rtobs.estimate(build(model), Log(0.01 * np.arange(300), 0 * y[:, :1], y, np.nan * y))
    assert not (got.status & rtobs.Status.RESET).any()
    assert abs(got.x - [0, 5]).max() < 0.05


@pytest.mark.parametrize(("keys", "form"), [({}, "factored"), ({"range": [-1, 1]}, "plain")])
def test_a_sample_that_an_input_may_make_very_precise_keeps_the_covariance_factored(keys, form):
    """In a plain one, an input of a million makes a variance negative."""
    states = {name: {"rate": f"-{name}", "noise_std": 0.1} for name in "ab"}
    sensors = {"y": {"measures": "a * p + b", "noise_std": 1.0}}
    design = build(model_of(states, sensors, inputs={"p": keys}, estimator=EKF))
    assert design.estimator.short_cuts.covariance == form

import numpy as np
import pytest
from scipy.linalg import expm

import rtobs
from rtobs.codegen.graph import evaluate
from rtobs.designs.designer import build
from rtobs.logs.log import Log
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
    model = motor(amperes)
    speeds = np.array([0, 450, -700, 1500])
    [verdicts] = evaluate([too_stiff(model)], model.bind([1.0, 2.0], [speeds]))
    assert verdicts.tolist() == [False, False, True, True]
    assert "1 sub-step. Extreme values of w " in build(model).notes[-1]


def test_the_test_costs_nothing_where_it_cannot_fail():
    pendulum = model_of({"a": "w", "w": "-9.81 * sin(a)"})
    cart = model_of({"x": "v * cos(h)", "h": "0", "v": "0"})
    for model in (pendulum, cart, motor(range=[-2000, 2000]), model_of({"x": "-1e6 * x"})):
        assert too_stiff(model).equals(0)


def test_logs_raise_the_sub_steps_and_the_design_keeps_them(tmp_path):
    step = expm(1e-3 * np.array([[-100, 1500, 2000], [-1500, -100, 0], [0, 0, 0]]))
    x = np.array([np.linalg.matrix_power(step, k)[:2, 2] for k in range(400)])
    y = x[:, :1] + 0.01 * np.random.default_rng(0).normal(size=(400, 1))
    log = Log(1e-3 * np.arange(400), np.full((400, 1), 1500.0), y, np.nan * x)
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

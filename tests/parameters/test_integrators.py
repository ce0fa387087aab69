"""Exponential integrators, against SciPy's."""

import json

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import rtobs
from rtobs.codegen.graph import numbers
from rtobs.designs.designer import build
from rtobs.designs.migrations import to_version_2
from rtobs.frame.status import Status
from rtobs.model.integrators import with_integrator
from support.recorded import STORED


def servo(pace, **keys):
    """A fast winding drives a slow pendulum."""
    states = {
        "i": {"rate": f"{pace} * (u - i - 0.1 * w)", "noise_std": 1.0, "range": [-3, 3]},
        "w": {"rate": "5 * i - 9 * sin(a)", "noise_std": 0.1, "range": [-5, 5]},
        "a": {"rate": "w", "noise_std": 0.01, "initial": 0.0, "range": [-3, 3]},
    }
    spec = {"name": "servo", "dt": 0.01, "inputs": {"u": {"range": [-1, 1]}}, "states": states}
    sensors = {"y": {"measures": "a", "noise_std": 0.01}}
    return rtobs.Model.from_dict(spec | {"sensors": sensors, "estimator": {"kind": "ekf"}} | keys)


def flow(pace, start, u, seconds=0.01):
    def rates(_, x):
        return [pace * (u - x[0] - 0.1 * x[1]), 5 * x[0] - 9 * np.sin(x[2]), x[1]]

    return solve_ivp(rates, (0, seconds), start, "Radau", rtol=1e-11, atol=1e-13).y[:, -1]


def stepped(model, start, u):
    dynamics, x = model.dynamics, np.array(start)
    for _ in range(dynamics.substeps):
        x = x + numbers(dynamics.substep, model.bind(x, [u]))
    return x


@pytest.mark.parametrize("order", [1, 2, 4])
def test_each_has_its_order(order):
    start = [1.0, 3.0, 0.7]
    truth = flow(8, start, 0.5, 0.1)
    coarse, fine = (
        abs(
            stepped(servo(8, dt=0.1, integrator=f"exponential{order}", substeps=n), start, 0.5)
            - truth
        ).max()
        for n in (4, 8)
    )
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.25)


@pytest.mark.parametrize("pace", [2e3, 1e8])
def test_a_stiff_plant_takes_few_sub_steps_and_stays_within_its_noise(pace):
    model = with_integrator(servo(pace), is_noisy=True)
    assert model.spec.integrator and model.dynamics.substeps <= 2
    for start in np.random.default_rng(0).uniform(-2, 2, (3, 3)):
        error = stepped(model, start, 0.5) - flow(pace, start, 0.5)
        assert (abs(error[1:]) < 0.1 * np.array([0.1, 0.01]) * 0.01**0.5).all()


def test_a_plant_beyond_runge_kutta_is_simulated_and_followed():
    design = build(servo(1e8))
    log = rtobs.simulate(design.model, rows=300)
    found = rtobs.estimate(rtobs.Design.model_validate_json(design.to_json()), log)
    assert np.std(found.x[50:, 2] - log.truth[50:, 2]) < 0.006
    assert not (found.status & Status.TOO_STIFF).any()


def test_runge_kutta_stays_where_it_is_asked_for_or_enough():
    for model in (servo(2e3, integrator="rk4"), servo(2e3, substeps=30), servo(0.5)):
        assert with_integrator(model, is_noisy=True).dynamics.method == "rk4"
    stored = to_version_2(json.loads((STORED / "ekf-uncertified.json").read_text("utf-8")))
    assert stored["spec"]["integrator"] == "rk4"


def test_a_certified_kind_refuses_the_key():
    with pytest.raises(rtobs.InputError, match="cannot take this integrator"):
        build(servo(100, integrator="exponential2", estimator={"kind": "luenberger"}))


def test_a_speed_with_no_range_does_not_get_a_step_that_only_suits_its_start():
    """An induction motor, whose speed starts near zero and then runs up."""
    flux = "1.2 * i - 8 * psi + w * [-psi[1], psi[0]]"
    states = {
        "i": {"size": 2, "rate": "(v - 1.5 * i - flux) / 0.01", "noise_std": 1},
        "psi": {"size": 2, "rate": "flux", "noise_std": 0.005, "initial_std": 0.1},
        "w": {"rate": "0", "noise_std": 30},
    }
    spec = {"name": "motor", "dt": 2e-4, "inputs": {"v": {"size": 2}}, "define": {"flux": flux}}
    spec |= {"states": states, "sensors": {"amps": {"measures": "i", "noise_std": 0.03}}}
    model = with_integrator(rtobs.Model.from_dict(spec | {"estimator": {"kind": "ekf"}}), True)

    def rates(_, z):
        change = 1.2 * z[0] + (300j - 8) * z[1]
        return [(280j - 1.5 * z[0] - change) / 0.01, change]

    x = np.array([6, 5, 0.9, 0, 300])
    exact = solve_ivp(rates, (0, 2e-4), [6 + 5j, 0.9], rtol=1e-11, atol=1e-13).y[:, -1]
    for _ in range(model.dynamics.substeps):
        x = x + numbers(model.dynamics.substep, model.bind(x, [0, 280]))
    assert abs(x[0] + 1j * x[1] - exact[0]) < 0.05 * 2e-4**0.5  # A twentieth of the step's noise.

"""A certificate holds at every corner of the parameters' ranges, or there is none."""

from itertools import product

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import rtobs
from rtobs.codegen.graph import numbers
from rtobs.designs.designer import build
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.rounding_budget import holding_error

RANGES = {"resistance": (0.06, 0.24), "inductance": (100e-6, 300e-6)}


def winding(kind="luenberger", ranges=RANGES, **keys):
    given = {"resistance": 0.12, "inductance": 150e-6}
    current = {"rate": "(volts - resistance * current - emf) / inductance", "range": [-300, 300]}
    return rtobs.Model.from_dict(
        {
            "name": "winding",
            "dt": 5e-5,
            "parameters": {
                name: {"value": value, "settable": True, "range": ranges[name]}
                for name, value in given.items()
            },
            "inputs": {"volts": {"range": [-16, 16]}},
            "states": {
                "current": current | {"noise_std": 1, "noise_bound": 0.02},
                "emf": {"rate": "0", "noise_std": 30, "noise_bound": 0.01, "range": [-16, 16]},
            },
            "sensors": {"amps": {"measures": "current", "noise_std": 0.03}},
            "estimator": {"kind": kind, **keys},
        }
    )


def test_the_bounds_hold_at_the_corners():
    design = build(winding())
    claim, runtime = design.verify(), rtobs.Runtime(design)
    assert claim.covers_rounding
    assert any("resistance in [0.06, 0.24]" in sentence for sentence in claim.assumptions)
    bounds, rng, worst = np.array([*claim.error_bounds.values()]), np.random.default_rng(0), 0
    for resistance, inductance in design.model.settable.corners(4):
        runtime.set_parameters([resistance, inductance])
        runtime.reset()
        rates = np.array([[-resistance, -1, 1], [0, 0, 0], [0, 0, 0]]) / inductance
        step, x = expm(rates * 5e-5)[:2], np.array([5.0, 3.0])
        for k in range(1500):
            # Extreme noises, which keep their sign for a while and then alternate.
            signs = (-1.0) ** (k // 100) * np.ones(3) if k < 800 else rng.choice([-1, 1], 3)
            volts = 8.0 * (-1) ** (k // 40)
            error = runtime.step([volts], [x[0] + 0.119 * signs[2]]) - x
            x = step @ [*x, volts] + signs[:2] * [0.02, 0.01]
            if k > 300:
                assert runtime.status == 0
                worst = np.maximum(worst, abs(error) / bounds)
    assert (worst <= 1).all() and (worst > 0.05).all()


def test_a_range_that_no_gain_can_serve_is_refused():
    spec = {
        "name": "either_way",
        "dt": 0.1,
        "parameters": {"gain": {"value": 1.0, "settable": True, "range": [-1, 1]}},
        "states": {"x": {"rate": "0", "noise_std": 0.1}},
        "sensors": {"y": {"measures": "gain * x", "noise_std": 0.1}},
        "estimator": {"kind": "luenberger"},
    }
    with pytest.raises(rtobs.CheckFailed, match="range of gain"):
        build(rtobs.Model.from_dict(spec))


@pytest.mark.parametrize(
    "keys", [{"kind": "adaptive"}, {"kind": "identifier"}, {"kind": "ekf", "certify": True}]
)
def test_other_certificates_refuse_a_settable_parameter(keys):
    with pytest.raises(rtobs.InputError, match="cannot take a settable parameter"):
        build(winding(**keys))


def test_a_nonlinear_plant_is_stepped_as_well_as_its_bound_says():
    settable = {"value": 30.0, "settable": True, "range": [20, 400]}
    states = {
        "x": {"rate": "k * (u - x) + 5 * sin(z)", "noise_std": 0.1, "range": [-3, 3]},
        "z": {"rate": "x - z", "noise_std": 0.1, "range": [-3, 3]},
    }
    spec = {"name": "lags", "dt": 0.01, "parameters": {"k": settable}, "states": states}
    others = {
        "inputs": {"u": {"range": [-1, 1]}},
        "sensors": {"y": {"measures": "z", "noise_std": 0.01}},
    }
    plant = ObservedPlant(rtobs.Model.from_dict(spec | others))
    bound, step, worst = holding_error(plant), plant.change.exact.expressions(), 0
    for k, x, z, u in product((20, 400), (-3, 3), (-3, 0, 3), (-1, 1)):

        def rates(_, s, k=k, u=u):
            return [k * (u - s[0]) + 5 * np.sin(s[1]), s[0] - s[1]]

        truth = solve_ivp(rates, (0, 0.01), [x, z], rtol=1e-10, atol=1e-12).y[:, -1]
        stepped = np.add([x, z], numbers(step, plant.model.bind([x, z], [u], [k])))
        worst = np.maximum(worst, abs(stepped - truth))
    assert (worst <= bound).all() and (bound < 10 * worst).all()

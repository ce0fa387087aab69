"""A certificate holds at every corner of the parameters' ranges, or there is none."""

from itertools import product
from operator import add, mul, neg, sub, truediv

import numpy as np
import pytest
from flint import arb, arb_mat, ctx
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import rtobs
from rtobs.codegen.graph import fold, numbers
from rtobs.designs.designer import build
from rtobs.estimators.adaptive.plant import AdaptivePlant
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.rounding_budget import Peaks, holding_error, rounding_budget
from rtobs.model import exponential
from rtobs.model.linear import majorant
from rtobs.networks.network import Network
from support.specs import model_of

RANGES = {"resistance": (0.06, 0.24), "inductance": (100e-6, 300e-6)}
OF_THE_FILTER = sum(flag for flag in rtobs.Status if flag >= rtobs.Status.SUPERVISED)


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


@pytest.mark.parametrize(
    "keys",
    [{}, {"kind": "ekf", "certify": True}, {"kind": "adaptive", "unknown": {"current": 1000.0}}],
    ids=["luenberger", "supervised", "adaptive"],
)
def test_the_bounds_hold_at_the_corners_and_while_jumping_between_them(keys):
    design = build(winding(**keys))
    claim, runtime = design.verify(), rtobs.Runtime(design)
    assert claim.covers_rounding
    assert any("resistance in [0.06, 0.24]" in sentence for sentence in claim.assumptions)
    bounds, rng, worst = np.array([*claim.error_bounds.values()]), np.random.default_rng(0), 0
    assert any("as float32 holds them" in sentence for sentence in claim.assumptions)
    corners = design.model.settable.corners(4)
    steps = [expm(np.outer([5e-5 / henry, 0, 0], [-ohm, -1, 1]))[:2] for ohm, henry in corners]
    for run in (*np.tile(range(4), (1500, 1)).T, rng.integers(4, size=1500)):
        runtime.reset()
        x = np.array([5.0, 3.0])
        for k, corner in enumerate(run):
            runtime.set_parameters(corners[corner])
            step = steps[corner]
            unknown = keys.get("unknown", {}).get("current", 0) * corners[corner, 1]  # In volts.
            # Extreme noises, which keep their sign for a while and then alternate.
            signs = (-1.0) ** (k // 100) * np.ones(3) if k < 800 else rng.choice([-1, 1], 3)
            volts = 8.0 * (-1) ** (k // 40)
            error = runtime.step([volts], [x[0] + 0.119 * signs[2]]) - x
            x = step @ [*x, volts + unknown * signs[0]] + signs[:2] * [0.02, 0.01]
            if k > 300:
                assert runtime.status & ~OF_THE_FILTER == 0
                worst = np.maximum(worst, abs(error) / bounds)
    assert (worst <= 1).all() and (worst > 0.05).all()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"kind": "luenberger"}, "range of gain"),
        ({"kind": "mhe", "certify": True}, r"narrow parameters\.gain\.range"),
        ({"kind": "adaptive"}, "Narrow the ranges"),
    ],
)
def test_a_range_that_no_gain_can_serve_is_refused(keys, cause):
    spec = {
        "name": "either_way",
        "dt": 0.1,
        "parameters": {"gain": {"value": 0.8, "settable": True, "range": [-1, 1]}},
        "states": {"x": {"rate": "0", "noise_std": 0.1}},
        "sensors": {"y": {"measures": "gain * x", "noise_std": 0.1}},
        "estimator": keys,
    }
    with pytest.raises(rtobs.CheckFailed, match=cause):
        build(rtobs.Model.from_dict(spec))


def test_a_supervisor_for_one_value_does_not_verify_for_a_range():
    spec = winding("ekf", certify=True).spec
    plain = {
        name: line.changed(settable=False, range=None) for name, line in spec.parameters.items()
    }
    design = build(rtobs.Model(spec.changed(parameters=plain)))
    with pytest.raises(rtobs.CheckFailed, match="is not valid"):
        rtobs.Design(spec=spec, estimator=design.estimator).verify()


def test_an_unknown_term_is_allowed_for_where_the_parameters_damp_it_least():
    decay = {"value": 400.0, "settable": True, "range": [20, 400]}
    model = model_of({"x": "-k * x"}, parameters={"k": decay})
    [allowed] = AdaptivePlant(model, np.ones(1), np.ones(1)).unknown
    assert 1 <= allowed / ((1 - np.exp(-20 * 0.01)) / 20) < 1.01


def test_an_adaptive_observer_predicts_with_the_delay_that_is_set():
    lag = {"value": 0.05, "settable": True, "range": [0.02, 0.1]}
    states = {"x": {"next": "0.5 * delayed(x, lag, 0.1) + u", "noise_std": 0.01}}
    keys = {"inputs": {"u": {}}, "estimator": {"kind": "adaptive"}}
    runtime = rtobs.Runtime(build(model_of(states, parameters={"lag": lag}, **keys)))
    for steps in (2, 10):
        runtime.set_parameters([0.01 * steps])
        runtime.reset([0.0])
        echo = [runtime.step([k == 1], [np.nan])[0] for k in range(14)]
        assert echo[2] == 1 and echo[3 + steps] == pytest.approx(0.5, rel=1e-5)


def test_an_identifier_takes_a_parameter_in_its_outputs():
    states = {name: {"rate": "0", "range": [-1, 1]} for name in ("depth", "force")}
    model = model_of(
        states,
        {"a": "depth", "b": "force"},
        parameters={"area": {"value": 1.0, "settable": True, "range": [1, 4]}},
        outputs={"pressure": "force / area"},
        estimator={"kind": "identifier", "arguments": ["depth"], "values": ["force"], "hidden": 0},
    )
    runtime = rtobs.Runtime(build(model))
    runtime.set_parameters([4.0])
    found = runtime.run(rtobs.simulate(model, rows=5))
    assert found.x[:, 1].any() and found.outputs[:, 0] == pytest.approx(found.x[:, 1] / 4)


def series_against_truth(rates, ranges, dt):
    """The integral's largest errors at the corners, found in 200 bits, and their bounds."""
    lines = {n: {"value": ends[0], "settable": True, "range": ends} for n, ends in ranges.items()}
    states = {name: {"rate": rate, "range": [-1, 1]} for name, rate in rates.items()}
    plant = ObservedPlant(model_of(states, dt=dt, parameters=lines))
    model, split, n = plant.model, plant.model.dynamics.split, len(rates)
    operations = {"add": add, "sub": sub, "mul": mul, "neg": neg, "div": truediv}

    def balls(matrix, corner):
        known = dict(zip(model.p, map(arb, corner), strict=True))
        values = fold(matrix.flat, known, lambda e, *a: operations[e.op](*a) if a else arb(e.data))
        return np.reshape(values, (n, n))

    worst = 0
    with ctx.workprec(200):
        for corner in model.settable.corners(8):
            block = np.block([[balls(split.of_state, corner), np.eye(n)], [np.zeros((n, 2 * n))]])
            whole = np.array((arb_mat(block.tolist()) * arb(dt)).exp().tolist())
            errors = balls(split._integrals(dt)[0], corner) - whole[:n, n:]
            worst = np.maximum(worst, abs(errors.astype(float)))
    return worst, split.integral_error(majorant(plant.held_flow()[0].of_state), dt), plant


SERIES = {
    "slow": ({"a": "-k * a"}, {"k": [1, 24]}, 0.01),
    "growing": ({"a": "k * a"}, {"k": [1, 390]}, 0.01),
    "stiff": ({"a": "k * (b - a)", "b": "-3 * b"}, {"k": [1e3, 1e6]}, 0.01),
    "ringing": ({"a": "1e6 * b", "b": "-k * 1e-6 * a - c * b"}, {"k": [1, 4e4], "c": [0, 9]}, 0.01),
}


@pytest.mark.parametrize("powers", [10, 2])
@pytest.mark.parametrize("case", SERIES)
def test_the_series_keeps_within_its_bound(case, powers, monkeypatch):
    """With ten powers the rounding of its constants decides, and with two its tail."""
    monkeypatch.setattr(exponential, "_POWERS", powers)
    worst, bound, _ = series_against_truth(*SERIES[case])
    assert (worst <= bound).all()
    if powers == 10:
        assert np.diag(bound).max() < 1e-13
    elif case != "stiff":  # Whose errors die out, though the bound only knows its slowest decay.
        assert bound[0, 0] < 5 * worst[0, 0]


def test_the_allowance_counts_the_series(monkeypatch):
    monkeypatch.setattr(exponential, "_POWERS", 1)
    worst, _, plant = series_against_truth(*SERIES["slow"])
    peaks = Peaks(np.zeros(1), np.zeros(1), np.zeros(1))
    [allowed] = rounding_budget(plant, Network(output=[[0.1]]), peaks).process
    assert 1 <= allowed / (24 * worst.item()) < 1.5


def test_the_series_covers_a_rate_whose_peak_lies_between_the_samples():
    """One pass of intervals finds no bound for it, and nearly all samples are close to 0."""
    line = {"value": 2.0, "settable": True, "range": [1e-30, 2]}
    state = {"rate": "-a / (k * k - 2 * k + 1.02)**2", "range": [-1, 1]}
    model = model_of({"a": state}, dt=0.002, parameters={"k": line}).adjustable
    [found] = numbers(model.dynamics.held[0].expressions(), model.bind([1.0], p=[1.0]))
    assert abs(found - np.expm1(-2500 * 0.002)) < 1e-12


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

"""A design that is set to some parameters behaves as one that was made for them."""

import numpy as np
import pytest
from scipy.linalg import expm

import rtobs
from rtobs.cli.app import main
from rtobs.codegen.passes.pipeline import lower
from rtobs.codegen.statements import Let, walk
from rtobs.designs.designer import build
from rtobs.frame.status import Status
from rtobs.model.spec import Parameter
from support.examples import example_spec
from support.host_c import HostC, assert_same_bits
from support.tuning import lag, lag_log

OTHER = {"resistance": 1.1, "inductance": 60e-6, "flux": 1.5e-3}
RANGES = {"k": (0.0, 4000.0), "c": (0.1, 900.0), "gain": (0.5, 2.0)}


def motor(**fixed):
    spec = example_spec("pmsm")
    spec["parameters"] |= fixed
    return rtobs.Model.from_dict(spec)


def spring(parameters=None, **estimator):
    given = {"k": 40.0, "c": 2.0, "gain": 1.0}
    settable = {n: {"value": v, "settable": True, "range": RANGES[n]} for n, v in given.items()}
    return {
        "name": "spring",
        "dt": 0.05,
        "parameters": parameters or settable,
        "inputs": {"force": {}},
        "states": {
            "x": {"rate": "v", "initial": 0.0, "initial_std": 1.0},
            "v": {"rate": "force - k * x - c * v", "noise_std": 0.3},
        },
        "sensors": {"y": {"measures": "x / gain", "noise_std": "0.01 * gain", "gate": False}},
        "outputs": {"energy": "k * x**2 / 2"},
        "estimator": {"kind": "ekf", "precision": "float64"} | estimator,
    }


@pytest.fixture(scope="module")
def pmsm():
    return build(motor())


def angle_error(runtime, log):
    error = runtime.run(log).x[:, 3] - log.truth[:, 3]
    return np.degrees(np.sqrt(np.mean(np.angle(np.exp(1j * error))[len(log) // 5 :] ** 2)))


def test_a_linear_plant_gets_the_kalman_filter_of_whatever_is_set():
    model = rtobs.Model.from_dict(spring())
    runtime, log = rtobs.Runtime(build(model)), rtobs.simulate(model, rows=40)
    for k, c, gain in model.settable.samples(18):
        runtime.set_parameters([k, c, gain])
        runtime.reset()
        found = runtime.run(log)
        rates = np.array([[0, 1, 0], [-k, -c, 1], [0, 0, 0]])
        a, b = np.hsplit(expm(rates * 0.05)[:2], [2])
        # The covariance is linear too, so it has an exponential of its own.
        spread = np.zeros((5, 5))
        spread[:4, :4] = np.kron(rates[:2, :2], np.eye(2)) + np.kron(np.eye(2), rates[:2, :2])
        spread[3, 4] = 0.3**2
        q = expm(spread * 0.05)[:4, 4].reshape(2, 2)
        x, p = np.zeros(2), np.eye(2)
        for u, y, estimate, energy in zip(log.u, log.y, found.x, found.outputs, strict=True):
            weight = p[0] / gain / (p[0, 0] / gain**2 + (0.01 * gain) ** 2)
            x, p = x + weight * (y[0] - x[0] / gain), p - np.outer(weight, p[0] / gain)
            assert estimate == pytest.approx(x, rel=1e-6, abs=1e-9)
            assert energy[0] == pytest.approx(k * x[0] ** 2 / 2, rel=1e-5, abs=1e-9)
            x, p = a @ x + b @ u, a @ p @ a.T + q


def test_the_mhe_and_the_smoother_follow_too():
    values = {"k": 900.0, "c": 30.0, "gain": 1.5}
    free, fixed = (
        build(rtobs.Model.from_dict(spring(given, kind="mhe", horizon=3)))
        for given in (None, values)
    )
    log = rtobs.simulate(fixed.model, rows=40)
    for smooth in (False, True):
        expected = rtobs.estimate(fixed, log, smooth=smooth).x
        found = rtobs.estimate(free, log, smooth=smooth, parameters=values).x
        assert found == pytest.approx(expected, rel=1e-6, abs=1e-9)


def test_one_firmware_serves_another_motor(pmsm):
    runtime, other = rtobs.Runtime(pmsm), motor(**OTHER)
    assert angle_error(runtime, rtobs.simulate(pmsm.model, rows=5000)) < 0.1
    log = rtobs.simulate(other, rows=5000)
    runtime.set_parameters(OTHER)
    runtime.reset()
    made_for_it = angle_error(rtobs.Runtime(build(other)), log)
    assert angle_error(runtime, log) == pytest.approx(made_for_it, rel=0.05)


def test_the_step_does_no_work_on_parameters_alone(pmsm):
    lowered = lower(pmsm.program())
    body = next(r.body for f, r in lowered.functions.items() if f.name == "predict")
    known = {
        s.node for s in walk(body) if getattr(getattr(s, "memory", 0), "name", "") == "derived"
    }
    computed = [s.node for s in walk(body) if isinstance(s, Let)]
    idle = [n for n in computed if all(a in known or a.is_constant for a in n.args)]
    assert known and [node.op for node in idle if node.op != "neg"] == []


def test_c_has_the_same_bits_and_refuses_values_out_of_range(pmsm, tmp_path):
    runtime, log = rtobs.Runtime(pmsm), rtobs.simulate(pmsm.model, rows=50)
    library = HostC(pmsm.program(), tmp_path, flags=["-std=c99"])
    state, fresh = runtime.state.copy(), runtime.state.tobytes()
    assert library.call("set_parameters", state, pmsm.model.settable.nominal)[0] == 0
    for bad in ([0.12, 2.1e-3, 5e-3], [0.01, 1e-4, 5e-3], [0.12, 1e-4, np.nan]):
        assert library.call("set_parameters", state, bad)[0] == Status.OUT_OF_RANGE
    assert state.tobytes() == fresh
    for values in pmsm.model.settable.corners(8):
        assert library.call("set_parameters", state, values)[0] == 0
        runtime.set_parameters(values)
        assert_same_bits(library.run("step", state, 50, log.u, log.y)[1][0], runtime.run(log).x)


def test_restarts_and_power_cycles_keep_them(pmsm):
    runtime, woken = rtobs.Runtime(pmsm), rtobs.Runtime(pmsm)
    runtime.set_parameters(OTHER)
    derived = runtime.state["derived"].copy()
    runtime.state["x"][2] = np.inf
    runtime.predict([0, 0])
    assert runtime.status & Status.RESET
    woken.restore(runtime.save())
    woken.reset()
    for each in (runtime, woken):
        assert each.parameters == pytest.approx(OTHER)
        assert_same_bits(each.state["derived"], derived)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"flux": 1.0}, r"flux: 1 is outside its range, \[0.001, 0.05\]"),
        ({"inductance": np.nan}, "inductance: nan is outside"),
        ({"flax": 0.01}, "flux"),
        ([1, 2], "a number for each"),
        ({"flux": "much"}, "a number for each"),
    ],
)
def test_python_names_what_it_refuses(pmsm, values, message):
    with pytest.raises(rtobs.InputError, match=message):
        rtobs.Runtime(pmsm).set_parameters(values)


def test_the_command_line_and_casadi_set_them(pmsm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = rtobs.simulate(pmsm.model, rows=30)
    pmsm.save("design.json")
    rtobs.write_log(pmsm.model, log, "log.csv")
    with pytest.raises(SystemExit, match="0"):
        main(["estimate", "design.json", "log.csv", "-o", "x.csv", "--set", "flux=0.006"])
    expected = rtobs.estimate(pmsm, log, parameters={"flux": 0.006}).x[-1]
    assert abs(expected[2] / rtobs.estimate(pmsm, log).x[-1, 2] - 1) > 0.1
    assert np.genfromtxt("x.csv", delimiter=",")[-1, 1:5] == pytest.approx(expected, rel=1e-4)
    functions = pmsm.to_casadi()
    state = functions["set_parameters"](functions["init"]([np.nan] * 4), [0.12, 150e-6, 0.006])
    for u, y in zip(log.u, log.y, strict=True):
        state, x = functions["step"](state, u, y)
    assert x.full().ravel() == pytest.approx(expected, rel=1e-2)


def test_hil_sets_them_on_the_target(pmsm):
    result = rtobs.run_hil(pmsm, board="host", steps=100, budget_us=1e6)
    assert result.passed
    assert list(result.run.status("set_parameters")) == [0] * 9 + [Status.OUT_OF_RANGE] * 2


def test_a_fitted_parameter_stays_settable_and_within_its_range():
    gain = Parameter(value=0.5, fit=True, settable=True, range=(0.2, 0.9))
    model = rtobs.Model(lag(0.3, 0.5).spec.changed(parameters={"gain": gain}))
    tuned = rtobs.design(model, lag_log(model, rows=600))  # The true gain is 1.
    assert tuned.spec.parameters["gain"].value == 0.9
    assert rtobs.Runtime(tuned).parameters == pytest.approx({"gain": 0.9})


def test_a_period_cannot_be_set():
    spec = spring()
    spec["states"]["x"] |= {"angle": True}
    spec["states"]["v"]["rate"] = "force - k * sin(x) - c * v"
    spec["sensors"]["y"] = {"measures": "100 * gain * x", "noise_std": 0.1, "unit": "counts"}
    with pytest.raises(rtobs.InputError, match="wraps depends on a settable"):
        build(rtobs.Model.from_dict(spec))

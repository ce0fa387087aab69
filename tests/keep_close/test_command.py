"""`rtobs keep-close`, the file it stores, and the controller's C."""

import copy
import json
import shutil
from importlib.resources import files

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from rtobs.base.errors import CheckFailed, InputError
from rtobs.cli.app import main
from rtobs.codegen.numba_printer import Compiled
from rtobs.keep_close.loop import ClosedLoop
from rtobs.keep_close.result import CertifiedController
from rtobs.keep_close.scenarios import scenario_runners
from rtobs.keep_close.spec import KeepCloseSpec
from support.host_c import HostC, assert_same_bits
from support.loops import apply, first_order

LAG = """
dt = 0.01
references.r.range = [-1, 1]
states.x = { rate = "u", range = [-4, 4] }
ideal.u = "2 * (r - x)"
controller.file = "net.npz"
"""


def run(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main([str(argument) for argument in arguments])
    return stopped.value.code


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    spec = shutil.copy(files("rtobs") / "examples" / "robot-arm.toml", folder)
    assert run("keep-close", spec, "-o", folder) == 0
    return folder


def test_the_arm_reaches_its_targets(arm):
    report = json.loads((arm / "report.json").read_text())
    assert report["gamma_lower"] <= report["gamma"] <= min(0.004, 2 * report["gamma_lower"])
    assert report["gamma"] == report["gamma_residual"] < report["gamma_paper"]
    assert [s["inside"] and s["covered"] for s in report["scenarios"].values()] == [True, True]
    assert (arm / "report.html").read_text().count("<img") == 4


def test_scipy_stays_inside_the_arms_envelope_and_uses_a_fair_part_of_it(arm):
    stored = CertifiedController.load(arm / "controller.json")
    rest = apply(stored.network, np.zeros(3))[0]

    def rates(t, state):
        (theta, omega, model, speed), r = state, 1.2 * np.sin(0.3 * t)
        torque = apply(stored.network, np.array([theta, omega, r]))[0] - rest
        return [omega, torque - 10 * np.sin(theta) - 2 * omega, speed, 9 * (r - model) - 6 * speed]

    path = solve_ivp(rates, (0, 21), np.zeros(4), "DOP853", rtol=1e-10, atol=1e-12, max_step=0.1).y
    assert 0.2 < abs(path[0] - path[2]).max() / stored.verify().error_bounds["theta"] < 1


def test_verify_and_generate_accept_the_file(arm, tmp_path, capsys):
    assert run("verify", arm / "controller.json") == 0
    assert "gamma is at most" in capsys.readouterr().out
    assert run("generate", arm / "controller.json", "-o", tmp_path) == 0
    assert "robot_arm_step" in (tmp_path / "robot_arm.h").read_text()


def scale(*path, by):
    def edit(data):
        for key in path[:-1]:
            data = data[key]
        data[path[-1]] = (np.array(data[path[-1]]) * by).astype(np.float32).tolist()

    return edit


def drop_proofs(data):
    data["certificate"]["proofs"] = [p for p in data["certificate"]["proofs"] if p.get("form")]


def shift_bias(data):
    data["network"]["output"][0][-1] = float(np.float32(data["network"]["output"][0][-1] + 1e-3))


def lower_gamma(data):
    next(p for p in data["certificate"]["proofs"] if p["kind"] == "gamma")["unknowns"][-1] *= 0.9


@pytest.mark.parametrize(
    "edit",
    [
        scale("network", "output", by=1.0001),
        scale("spec", "references", "r", "range", by=1.3),
        scale("spec", "states", "theta", "range", by=1.2),
        scale("certificate", "enclosures", "sector", "radius", by=0.8),
        scale("certificate", "enclosures", "residual", "radius", by=0.8),
        scale("certificate", "enclosures", "sector", "radius", by=-1),
        lambda data: data["certificate"]["enclosures"]["sector"].pop("partition"),
        lambda data: data["certificate"]["enclosures"].pop("residual"),
        lambda data: data["spec"]["controller"].update(hold=True),
        lambda data: data["spec"]["states"]["omega"].update(
            rate="torque - 10 * sin(theta) - omega"
        ),
        lambda data: data["spec"]["states"]["theta"].update(initial=[-1.5, 1.5]),
        drop_proofs,
        lower_gamma,
        shift_bias,
    ],
)
def test_a_changed_file_fails_its_check(arm, edit):
    data = json.loads((arm / "controller.json").read_text())
    edit(changed := copy.deepcopy(data))
    with pytest.raises(CheckFailed):
        CertifiedController.parse(changed).verify()


def test_a_newer_format_asks_for_an_upgrade(arm, tmp_path):
    data = json.loads((arm / "controller.json").read_text())
    (tmp_path / "new.json").write_text(json.dumps(data | {"version": 2}))
    with pytest.raises(InputError, match="Upgrade"):
        CertifiedController.load(tmp_path / "new.json")


def test_the_c_matches_numba_keeps_within_its_rounding_bound_and_flags_bad_input(arm, tmp_path):
    stored = CertifiedController.load(arm / "controller.json")
    points = np.random.default_rng(0).uniform(-1, 1, (2000, 3)) * [1.57, 4, 1.19]
    points[-3:] = [[1.6, 0, 0], [np.nan, 0, 0], [0, 0, np.inf]]
    results = []
    for backend in (HostC(stored.program(), tmp_path), Compiled(stored.program())):
        backend.call("init", state := backend.new_state())
        status, (u,) = backend.run("step", state, len(points), points[:, :2], points[:, 2:])
        assert status.tolist() == [0] * 1997 + [8, 1, 1]
        results.append(u)
    assert_same_bits(*results)
    assert u[-1] == u[-2] == u[-3]
    assert (
        0 < abs(u[:-3] - apply(stored.network, points[:-3])).max() <= stored.controller().rounding()
    )


def test_an_imported_network_is_certified_and_an_obstacle_exits_with_1(tmp_path, capsys):
    (spec := tmp_path / "lag.toml").write_text(LAG)
    np.savez(tmp_path / "net.npz", weights_0=[[-2, 2.25]], bias_0=[0.125])
    assert run("keep-close", spec, "-o", tmp_path / "out", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["gamma_floor"] > 0.06
    assert 0.1875 <= report["envelope"] <= 1.05 * report["envelope_lower"]

    spec.write_text(
        LAG.replace('"u"', '"w"') + 'uncertainty.w = { kind = "delay", input = "u", longest = 2 }'
    )
    assert run("keep-close", spec, "-o", tmp_path / "out") == 1
    assert "obstacle is uncertainty.w" in capsys.readouterr().err
    assert json.loads((tmp_path / "out" / "report.json").read_text())["certified"] is False


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ideal": {"u": "2 * (r - y)"}}, "ideal.u: unknown name 'y'"),
        ({"ideal": {"u": "r - x - u"}}, "ideal.u: depends on u"),
        ({"states": {"x": {"rate": "u + t", "range": [-1, 1]}}}, "states.x.rate: depends on t"),
        ({"states": {"x": {"rate": "u", "range": [0, 1]}}}, "states.x.range: must have 0 inside"),
        ({"outputs": {"y": "x**2"}}, "outputs.y: must be a weighted sum of x"),
        ({"outputs": {"x": "0.001 * x"}}, "outputs.x: x already names something else"),
        ({"outputs": {"y": "x"}, "define": {"y": "9 * x"}}, "outputs.y: y already names"),
        ({"controller": {"inputs": ["xx"]}}, "Did you mean 'x'"),
        ({"uncertainty": {"w": {"kind": "delay", "input": "w", "longest": 1}}}, "depends on w"),
        (
            {"uncertainty": {"x": {"kind": "delay", "input": "u", "longest": 1}}},
            "has this name too",
        ),
        (
            {"scenarios": {"a": {"duration": 1, "initial": {"y": 1}}}},
            "scenarios.a.initial: unknown",
        ),
    ],
)
def test_a_bad_spec_names_its_key(changes, message):
    with pytest.raises(InputError, match=message):
        scenario_runners(ClosedLoop(KeepCloseSpec.parse(first_order(**changes))))

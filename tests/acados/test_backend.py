"""The acados backend against the Kalman filter, IPOPT and the project's own MHE."""

import copy
import ctypes
import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest

from rtobs.acados.generating import AcadosLibrary
from rtobs.acados.runtime import AcadosRuntime
from rtobs.base.errors import InputError
from rtobs.designs.designer import build
from rtobs.designs.runtime import Runtime
from rtobs.estimators.kalman.weights import LearnedWeights
from rtobs.frame.status import Status
from rtobs.logs.accuracy import errors
from rtobs.model.model import Model
from rtobs.networks.network import Network
from rtobs.simulation.simulator import simulate
from rtobs.targets.generating import generate
from rtobs.targets.hil import run_hil
from support.kalman import LinearPlant
from support.supervised import SPECS, bicycle

needs_acados = pytest.mark.skipif(not find_spec("acados_template"), reason="acados is missing")


@pytest.fixture(autouse=True)
def quick_builds(monkeypatch):
    monkeypatch.setenv("CFLAGS", "-O0")


def mhe(spec, **keys):
    estimator = {"kind": "mhe", "precision": "float64", "horizon": 6, **keys}
    return build(Model.from_dict({**spec, "estimator": estimator}))


def windows(runtime, log):
    """The smoothed window after each correct."""
    found = []
    for u, y in zip(log.u, log.y, strict=True):
        runtime.correct(u, y)
        found.append(runtime.call("window")[0].reshape(-1, len(runtime.model.states)))
        runtime.predict(u)
    return np.array(found)


@needs_acados
def test_it_is_the_kalman_filter_and_smoother_on_a_linear_plant():
    """With gaps, a delay, a constant, and a state that has no noise of its own."""
    plant = LinearPlant.random(1, 3, 2, delays=[0, 2])
    runtime, log = AcadosRuntime(mhe(plant.spec())), plant.simulate(2, 30)
    estimates, (x, std) = runtime.run(log, details=True), plant.filtered(log)
    np.testing.assert_allclose(estimates.x, x, atol=1e-7)
    np.testing.assert_allclose(estimates.std, std, atol=1e-9)
    assert not estimates.status.any()
    runtime.reset()
    np.testing.assert_allclose(windows(runtime, log)[-1], plant.smoothed(log)[-7:], atol=1e-7)


@cache
def bounded():
    plant = LinearPlant.random(3, 3, 2)
    spec = plant.spec(x0={"bounds": [-0.5, np.inf]}, x1={"noise_bound": 0.1, "bounds": [-3, 3]})
    for sensor in spec["sensors"].values():  # The simulated plant ignores the bounds.
        sensor["gate"] = False
    return plant, mhe(spec, iterations=20)


@needs_acados
def test_with_bounds_it_reaches_the_optimum_and_so_does_the_native_solver():
    plant, design = bounded()
    log = plant.simulate(4, 12)
    optimum = plant.optimum(log, 6, {0: (-0.5, np.inf), 1: (-3, 3)}, {1: 0.1})
    assert abs(optimum - plant.smoothed(log)[-7:]).max() > 0.05
    np.testing.assert_allclose(windows(AcadosRuntime(design), log)[-1], optimum, atol=1e-5)
    np.testing.assert_allclose(windows(Runtime(design), log)[-1], optimum, atol=1e-3)


@needs_acados
def test_contradicted_bounds_and_bad_numbers_are_flagged_and_survived():
    plant, design = bounded()
    runtime, log = AcadosRuntime(design), plant.simulate(5, 12, missing=0)
    log.y[4] = plant.c @ [-50, 0, 0]
    log.y[6, 0], log.u[8] = np.inf, np.nan
    estimates = runtime.run(log)
    assert np.isfinite(estimates.x).all() and estimates.x[:, 0].min() >= -0.5
    assert estimates.status[4] & Status.INFEASIBLE
    assert estimates.status[6] & Status.BAD_SAMPLE and estimates.status[8] & Status.BAD_INPUT


def robust_bicycle():
    spec = bicycle(angle=True, east={"loss": "huber"}, north={"delay": 0.4})
    spec["simulation"] = {
        "inputs": {"steer": "0.3"},
        "sensors": {"east": {"outliers": {"fraction": 0.1}}},
    }
    # The native solver reweights for Huber's loss, which takes many iterations to the last digits.
    return mhe(spec, iterations=100, certify=True)


def bounded_bicycle():
    spec = bicycle() | {"simulation": {"inputs": {"steer": "0.1"}}}
    for state in spec["states"].values():
        state["noise_bound"] = 0.15
    return mhe(spec, iterations=20)


def learned_spring():
    spec = copy.deepcopy(SPECS["spring"]) | {"tables": {"bend": {"x": [-1, 0, 1], "y": [-2, 0, 3]}}}
    spec["states"]["v"]["rate"] = "push - 4 * x - x**3 - 3 * v - 0.01 * bend(x + 2)"
    design = mhe(spec | {"simulation": {}}, iterations=10, discount=0.8)
    network = Network(output=[[0.5], [-0.4], [0.3]])
    weights = LearnedWeights(features=["x"], centre=[0], spread=[1], span=2.0, network=network)
    return design.changed(estimator=design.estimator.changed(weights=weights))


@needs_acados
@pytest.mark.parametrize("designed", [robust_bicycle, bounded_bicycle, learned_spring])
def test_it_agrees_with_the_native_solver_on_every_window(designed, capfd):
    design = designed()
    log = simulate(design.model, rows=100)
    ours, theirs = (windows(kind(design), log) for kind in (Runtime, AcadosRuntime))
    assert (np.isnan(ours) == np.isnan(theirs)).all()
    gaps = errors(design.model, *(w.reshape(-1, w.shape[-1]) for w in (ours, theirs)))
    assert np.nanmax(abs(gaps)) < 1e-3
    ctypes.CDLL(None).fflush(None)
    assert not capfd.readouterr().out


@needs_acados
def test_the_generated_folder_builds_a_users_program(tmp_path, monkeypatch):
    """In a folder with a space in its name, from a float32 design."""
    design, folder = mhe(bicycle(), precision="float32", certify=True), tmp_path / "my solver"
    generate(design, folder, backend="acados")
    assert not any(
        str(tmp_path.parent.parent) + "/" in p.read_text() for p in folder.rglob("*.[ch]")
    )
    (folder / "main.c").write_text("""
        #include <math.h>
        #include <stdio.h>
        #include "bicycle.h"
        int main(void) {
            bicycle_state s;
            bicycle_real u[BICYCLE_NU] = {0.1}, x[BICYCLE_NX];
            bicycle_init(&s, NULL);
            for (int k = 0; k < 9; k++) {
                bicycle_real y[] = {0.6 * k, k % 3 ? NAN : 0.1 * k, k % 3 ? NAN : 0.05 * k};
                unsigned status = bicycle_step(&s, u, y, x);
                printf("%u %.9f %.9f %.9f\\n", status, x[0], x[1], x[BICYCLE_X_HEADING]);
                if (k == 4) bicycle_release();
            }
        }
    """)
    monkeypatch.setenv("LD_LIBRARY_PATH", os.environ["ACADOS_SOURCE_DIR"] + "/lib")
    for command in ("make", "cc main.c -L. -lbicycle -Wl,-rpath,. -o main", "./main"):
        done = subprocess.run(command.split(), cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    runtime = Runtime(design)
    for k, line in enumerate(done.stdout.splitlines()):
        y = [0.6 * k, *([np.nan] * 2 if k % 3 else [0.1 * k, 0.05 * k])]
        expected = [0, *runtime.step([0.1], y)]
        np.testing.assert_allclose(np.array(line.split(), float), expected, atol=2e-3)
    assert k == 8


def test_without_acados_the_message_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "acados_template", None)
    with pytest.raises(InputError, match=r"acados is not installed.*docs\.acados\.org"):
        AcadosLibrary(mhe(bicycle()))


@needs_acados
@pytest.mark.parametrize(
    ("variable", "problem"), [("ACADOS_SOURCE_DIR", "no built acados"), ("TERA_PATH", "t_renderer")]
)
def test_half_an_installation_is_named(monkeypatch, tmp_path, variable, problem):
    monkeypatch.setenv(variable, str(tmp_path / "missing"))
    with pytest.raises(InputError, match=problem):
        AcadosLibrary(mhe(bicycle()))


def test_another_kind_is_refused():
    with pytest.raises(InputError, match='only for kind = "mhe"'):
        AcadosLibrary(build(Model.from_dict({**bicycle(), "estimator": {"kind": "ekf"}})))


@needs_acados
def test_hil_compares_it_with_the_default_backend_on_the_host():
    result = run_hil(mhe(bicycle()), board="host", backend="acados", steps=100)
    assert result.passed and 0 < result.summary["largest_gap"] < 1e-6


@needs_acados
def test_a_board_without_double_precision_is_refused():
    with pytest.raises(InputError, match="host or cortex-m7"):
        run_hil(mhe(bicycle()), backend="acados")


@needs_acados
def test_it_follows_parameters_that_are_set_during_a_run():
    lines = {name: {"value": 1.0, "settable": True, "range": [0.5, 4]} for name in ("k", "gain")}
    spec = {
        "name": "lag",
        "dt": 0.1,
        "parameters": lines,
        "inputs": {"u": {"range": [-1, 1]}},
        "states": {"x": {"next": "x + 0.1 * (u - x) / k", "noise_std": 0.05, "initial_std": 1}},
        "sensors": {"y": {"measures": "gain * x", "noise_std": 0.1, "gate": False}},
    }
    design, found = mhe(spec, horizon=3), []
    log = simulate(design.model, rows=20)
    for runtime in (AcadosRuntime(design), Runtime(design)):
        before = runtime.run(log[:10]).x
        runtime.set_parameters({"k": 3.0, "gain": 2.0})
        found.append(np.r_[before, runtime.run(log[10:]).x])
    np.testing.assert_allclose(*found, atol=1e-7)

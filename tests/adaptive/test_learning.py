from dataclasses import replace

import numpy as np
import pytest

from rtobs.designs.design import Design
from rtobs.designs.designer import build
from rtobs.designs.runtime import Runtime, estimate
from rtobs.estimators.adaptive.least_squares import WEIGHT_BOUND
from rtobs.frame.status import Status
from rtobs.hil.calls import Calls
from rtobs.hil.session import run_on_board
from rtobs.logs.log import Log
from rtobs.simulation.simulator import simulate
from support.examples import example
from support.specs import model_of


def rmse(x, log, start=0):
    return np.sqrt(((x - log.truth)[start:] ** 2).sum(axis=1).mean())


@pytest.fixture(scope="module")
def excited(tmp_path_factory):
    path = tmp_path_factory.mktemp("excited") / "design.json"
    build(example("memristor-excited")).save(path)
    return Design.load(path)


@pytest.fixture(scope="module")
def log(excited):
    return simulate(excited.model)


def test_the_first_paper_example_meets_its_target():
    design = build(example("memristor-2"))
    log = simulate(design.model)
    frozen = design.changed(estimator=design.baselines["Frozen random weights"])
    assert rmse(estimate(design, log).x, log) <= 0.13 < rmse(estimate(frozen, log).x, log)


def test_the_second_paper_example_meets_its_targets_on_the_board():
    design = build(example("memristor-3"))
    log = simulate(design.model)
    assert rmse(estimate(design, log).x, log) <= 0.05
    steps = Calls({"step": (log.u[:400], log.y[:400])})
    calls = [Calls.once("init", design.model.initial), steps, Calls.once("save")]
    run = run_on_board(design.program(), calls, "cortex-m4f")
    assert run.matches
    assert run.cost("step").instructions.max() <= 5000


def test_learning_halves_the_integrators_error(excited, log):
    integrator = excited.changed(estimator=excited.baselines["Plain integrator"])
    ours, theirs = (estimate(design, log) for design in (excited, integrator))
    assert rmse(ours.x, log, 4000) <= 0.5 * rmse(theirs.x, log, 4000)
    assert not ours.status.any()


def test_it_finds_a_linear_term_from_a_log_that_has_no_truth():
    tables = {
        "inputs": {"u": {}},
        "estimator": {"kind": "adaptive", "unknown": {"v": 20.0}, "cells": 0},
    }
    states = {"x": {"rate": "v", "range": [-2, 2]}, "v": {"rate": "u", "range": [-4, 4]}}
    true = {"v": {"rate": "u + 1 - 3 * x - 0.5 * v"}}
    simulation = {"inputs": {"u": "2 * sin(t) + 4 * sin(3.1 * t)"}, "states": true}
    log = simulate(model_of(states, simulation=simulation, **tables), rows=20_000)
    runtime = Runtime(build(model_of(states, **tables), [replace(log, truth=log.truth * np.nan)]))
    runtime.run(log)
    np.testing.assert_allclose(
        20 * runtime.state["weights"][0] / [1, 2, 4], [1, -3, -0.5], atol=0.05
    )


def test_a_blend_of_unlike_sensors_that_miss_samples_learns_as_well_as_each_in_turn():
    states = {"x": {"rate": "v", "range": [-2, 2]}, "v": {"rate": "u", "range": [-4, 4]}}
    sensors = {
        "a": {"measures": "x", "noise_std": 0.01},
        "b": {"measures": "1000 * v", "noise_std": 30},
    }
    estimator = {"kind": "adaptive", "unknown": {"v": 20.0}, "cells": 0}
    tables = {"inputs": {"u": {}}, "sensors": sensors, "estimator": estimator}
    true = {"v": {"rate": "u + 1 - 3 * x - 0.5 * v"}}
    simulation = {"inputs": {"u": "2 * sin(t) + 4 * sin(3.1 * t)"}, "states": true}
    log = simulate(model_of(states, simulation=simulation, **tables), rows=20_000)
    log.y[np.random.default_rng(0).random(log.y.shape) < 0.2] = np.nan
    design = build(model_of(states, **tables))
    errors = []
    for each in (design, design.changed(estimator=design.estimator.changed(blends=False))):
        runtime = Runtime(each)
        errors.append(rmse(runtime.run(log).x, log, 2000))
        slopes = 20 * runtime.state["weights"][0, 1:] / [2, 4]
        np.testing.assert_allclose(slopes, [-3, -0.5], atol=0.15)
    assert errors[0] != errors[1] and errors[0] <= 1.03 * errors[1]


def test_restored_weights_work_frozen_after_a_power_cycle(excited, log):
    before, after = Runtime(excited), Runtime(excited)
    learning = before.run(log).x
    (saved,) = before.call("save")
    after.call("freeze")
    unlearned = after.run(log).x
    after.reset()
    after.call("restore", saved)
    assert after.status == 0
    after.call("freeze")
    frozen = after.run(log).x
    np.testing.assert_array_equal(after.call("save")[0], saved)
    assert rmse(frozen, log, 4000) < rmse(learning, log, 4000) < 0.2 * rmse(unlearned, log, 4000)
    after.call("reset")
    after.call("resume")
    assert not after.state["weights"].any()
    after.run(log[:1000])
    assert after.state["weights"].any()


@pytest.mark.parametrize("control", ["freeze", "resume"])
def test_a_restart_keeps_what_was_learned_and_forgets_the_rest(excited, log, control):
    restarted, restored = Runtime(excited), Runtime(excited)
    restarted.run(log)
    restarted.call(control)
    restarted.state["x"] = restarted.state["history"] = 1e30
    restarted.step(log.u[0], [np.nan])
    assert restarted.status & Status.RESET
    (saved,) = restarted.call("save")
    assert abs(restarted.state["weights"]).max() > 0.1
    restored.call("restore", saved)
    restored.call("freeze")
    ours, frozen = restarted.run(log), restored.run(log)
    assert not (ours.status.any() or frozen.status.any())
    assert np.array_equal(ours.x, frozen.x) == (control == "freeze")
    assert rmse(ours.x, log, 1000) < 0.02


def test_a_step_that_learns_and_restarts_costs_little_more_however_long_the_window():
    estimator = {"kind": "adaptive", "unknown": {"x": 1.0}, "cells": 1, "window": 10.0}
    states = {"x": "-x", "far": {"next": "0.5 * far + 2 * u"}}
    design = build(model_of(states, inputs={"u": {}}, estimator=estimator))
    u, y = np.r_[np.zeros(20), 9e17, 0, 0][:, None], np.full((23, 1), 0.01)
    calls = [Calls.once("init", design.model.initial), Calls({"step": (u, y)})]
    run = run_on_board(design.program(), calls, "cortex-m4f")
    assert run.matches
    assert run.status("step")[20] == Status.RESET
    instructions = run.cost("step").instructions
    assert instructions[20:].max() < instructions[:20].max() + 50


def test_a_covariance_that_overflows_starts_again_before_it_can_be_saved(excited, log):
    runtime = Runtime(excited)
    runtime.run(log[:5000])
    weights = runtime.state["weights"].copy()
    runtime.state["covariance"] = np.inf
    runtime.run(log[5000:5001])
    runtime.call("restore", *runtime.call("save"))
    assert runtime.status == 0
    np.testing.assert_array_equal(runtime.state["weights"], weights)


def test_it_learns_from_an_input_that_no_equation_names():
    estimator = {"kind": "adaptive", "unknown": {"x": 4.0}, "features": ["u"], "cells": 0}
    simulation = {"inputs": {"u": "sin(3 * t)"}, "states": {"x": {"rate": "2 * u - x"}}}
    inputs = {"u": {"range": [-1, 1]}}
    model = model_of({"x": "-x"}, inputs=inputs, estimator=estimator, simulation=simulation)
    runtime = Runtime(build(model))
    runtime.run(simulate(model))
    np.testing.assert_allclose(4 * runtime.state["weights"][0], [0, 2], atol=0.05)


def test_weights_for_other_equations_are_refused(excited):
    states = excited.spec.states
    other = excited.spec.changed(states=states | {"x2": states["x2"].changed(rate="u2 - 3 * x2")})
    runtime = Runtime(excited.changed(spec=other))
    runtime.call("restore", Runtime(excited).call("save")[0])
    assert runtime.status == Status.WEIGHTS_REFUSED


def test_missing_samples_and_outliers_do_not_corrupt_the_weights(excited, log):
    def frozen_rmse(y):
        runtime = Runtime(excited)
        runtime.run(replace(log, y=y))
        runtime.call("freeze")
        return rmse(runtime.run(log).x, log, 4000)

    rng, y = np.random.default_rng(0), log.y.copy()
    wild = rng.random(y.shape) < 0.01
    y[wild] += rng.choice([2.5, 10, np.inf], wild.sum())
    y[rng.random(y.shape) < 0.2] = np.nan
    y[20_000:22_000] = np.nan
    assert frozen_rmse(y) < 1.25 * frozen_rmse(log.y)


@pytest.mark.parametrize("size", [0.0, 1e3, 1e17])
def test_weights_stay_bounded_and_recover_from_any_samples(excited, log, size):
    rng, rows, runtime = np.random.default_rng(0), 200_000, Runtime(excited)
    u, y = (size * rng.standard_normal((rows, columns)) for columns in (3, 1))
    runtime.run(Log(np.zeros(rows), u, y, np.zeros((rows, 2))))
    assert (abs(runtime.state["weights"]) <= WEIGHT_BOUND).all()
    assert np.isfinite(runtime.call("save")[0]).all()
    assert rmse(runtime.run(log).x, log, 30_000) < 0.02


def test_many_features_learn_as_few_do():
    # From 19 features on, the covariance is looped and padded.
    states = {"x": {"rate": "u - x", "range": [-3, 3], "noise_std": 0.01}}
    true = {"x": {"rate": "u - x + 0.5 * sin(2 * x)"}}
    simulation = {"inputs": {"u": "2 * sin(t)"}, "states": true}
    estimator = {"kind": "adaptive", "unknown": {"x": 1.0}, "cells": 21}
    model = model_of(states, inputs={"u": {}}, estimator=estimator, simulation=simulation)
    design, log = build(model), simulate(model, rows=6000)
    integrator = design.changed(estimator=design.baselines["Plain integrator"])
    ours, theirs = (rmse(estimate(each, log).x, log, 3000) for each in (design, integrator))
    assert Runtime(design).state["weights"].size > 20 and ours < theirs

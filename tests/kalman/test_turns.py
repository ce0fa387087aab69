"""Sensors that take turns, a covariance that moves once in a round, and rational turns."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import rtobs
from rtobs.codegen.expr import as_exprs
from rtobs.codegen.graph import numbers
from rtobs.designs.designer import build
from rtobs.estimators.kalman.short_cuts import NO_SHORT_CUTS
from rtobs.frame.status import Status
from rtobs.model.rotations import rational_exp
from support.examples import example
from support.kalman import log_of, runtime


def tracker(process_std=0.1, dt=0.1, **sensor):
    return {
        "name": "tracker",
        "dt": dt,
        "inputs": {"seen": {"size": 2}},
        "states": {"p": {"size": 2, "rate": "0", "noise_std": process_std, "initial_std": 1}},
        "sensors": {
            "fix": {"measures": "p", "value": "seen", "noise_std": 1, "takes_turns": True, **sensor}
        },
    }


@pytest.mark.parametrize("kind", ["ekf", "mhe"])
def test_turns_give_the_filter_of_a_sensor_that_reports_its_entries_on_those_rows(kind):
    seen = np.random.default_rng(0).standard_normal((300, 2))
    seen[100:200, 1] += 30
    logged, y = tracker(1.0), np.where(np.arange(300)[:, None] % 3 == [0, 1], seen, np.nan)
    logged["sensors"]["fix"] = {"measures": "p", "noise_std": 1, "period": 0.3, "gate_timeout": 2}
    logged["sensors"]["fix"]["range"] = [-2, 50]
    found, expected = (
        runtime(spec, kind=kind).run(log_of(seen, samples, 2), details=True)
        for spec, samples in ((tracker(1.0, gate_timeout=2, range=[-2, 50]), y[:, :0]), (logged, y))
    )
    assert (expected.sensor_status[:, 1] & Status.LEFT_OUT).any()
    assert (expected.sensor_status & Status.SATURATED).any()
    np.testing.assert_allclose([found.x, found.std], [expected.x, expected.std], atol=1e-5)
    flags, heard = found.sensor_status, np.isfinite(y)
    np.testing.assert_array_equal(flags[heard], expected.sensor_status[heard])
    assert flags[2::3, 1].any() and (flags[2::3, 1] == flags[1::3, 1] & Status.INCONSISTENT).all()


def test_only_a_covariance_that_changes_slowly_moves_once_in_a_round():
    def chosen(process_std, **keys):
        model = rtobs.Model.from_dict(tracker(process_std) | {"estimator": {"kind": "ekf", **keys}})
        return build(model).estimator.short_cuts.time_update

    assert chosen(0.01) == "each round"
    assert chosen(1.0) == chosen(0.01, jacobian="exact") == "each step"


def test_a_sensor_with_a_period_cannot_take_turns():
    with pytest.raises(rtobs.InputError, match="takes_turns is for a sensor with a value"):
        rtobs.Model.from_dict(tracker(period=0.2))


@pytest.fixture(scope="module")
def ahrs():
    design = build(example("ahrs"))
    return design, rtobs.Runtime(design), rtobs.simulate(design.model)


def test_the_short_cuts_of_ahrs_keep_the_exact_filter(ahrs):
    design, running, log = ahrs
    cuts = design.estimator.short_cuts
    assert (cuts.turns, cuts.time_update) == ("rational", "each round")
    exact = design.changed(estimator=design.estimator.changed(short_cuts=NO_SHORT_CUTS))
    running.reset()
    found, expected = running.run(log, details=True), rtobs.estimate(exact, log, details=True)
    np.testing.assert_allclose(found.std[6::7], expected.std[6::7], rtol=0.02)
    np.testing.assert_allclose(found.std[300:], expected.std[300:], rtol=0.02)
    gaps = design.model.state_space.difference(found.x, expected.x) / expected.std
    assert abs(gaps).max() < 0.05


def test_after_an_overflow_the_formula_starts_the_filter_on_the_next_row(ahrs):
    _, running, log = ahrs
    spoilt = log.u[:20].copy()
    spoilt[10, :3] = 1e17
    running.reset()
    run = running.run(replace(log[:20], u=spoilt), details=True)
    assert np.flatnonzero(run.status & Status.RESET).tolist() == [10] and np.isfinite(run.x).all()
    assert abs(running.model.state_space.difference(run.x, log.truth[:20])[11, :3]).max() < 0.2


@pytest.mark.parametrize(("radians", "flags"), [(3.9, 0), (4.1, Status.TOO_STIFF)])
def test_a_quick_turn_is_exact_or_flagged(ahrs, radians, flags):
    _, running, log = ahrs
    running.reset({"attitude": [1.0, 0, 0, 0]})
    turn = radians * np.array([0.6, 0, 0.8])
    running.predict([*turn / running.model.dt, *log.u[0, 3:]])
    assert running.status == flags
    found = Rotation.from_quat(running.state["x"][:4], scalar_first=True)
    assert (found * Rotation.from_rotvec(-turn)).magnitude() < 1e-6


def test_a_step_checks_its_inputs_as_predict_and_correct_do(ahrs):
    _, running, log = ahrs
    u = np.where(np.random.default_rng(0).random((60, 9)) < 0.1, np.nan, log.u[:60])
    running.reset()
    whole = running.run(replace(log[:60], u=u))
    np.testing.assert_array_equal(whole.status, Status.BAD_INPUT * np.isnan(u).any(axis=1))
    running.reset()
    for k, row in enumerate(u):
        if k:
            running.predict(row)
        np.testing.assert_array_equal(running.correct(row, []), whole.x[k])


@pytest.mark.parametrize(("order", "angle", "error"), [(1, 0.1, 2.1e-5), (4, 2.0, 1e-7)])
def test_a_rational_turn_has_unit_length_and_nearly_the_angle(order, angle, error):
    turn = angle * np.array([0.6, -0.48, 0.64])
    q = numbers(rational_exp(as_exprs(turn), order), {})
    gap = Rotation.from_quat(q, scalar_first=True).as_rotvec() - turn
    assert np.linalg.norm(q) == pytest.approx(1, abs=1e-14)
    assert error / 2 < np.linalg.norm(gap) < error

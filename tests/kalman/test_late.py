"""Late samples: the EKF that runs behind them, and delays that vary."""

import re
from dataclasses import replace

import numpy as np
import pytest

from rtobs.base.errors import InputError
from rtobs.designs.designer import design
from rtobs.designs.runtime import Runtime
from rtobs.frame.status import Status
from rtobs.model.model import Model
from rtobs.simulation.simulator import Simulator, simulate
from support.flights import exact_flight, flight_errors, ins, with_glitches
from support.kalman import cart, runtime


@pytest.fixture(scope="module")
def flight():
    model = ins()
    designed, log = design(model), Simulator(model).run(rows=2500)
    assert designed.estimator.short_cuts.lagging.samples_per_step == 2
    return model, Runtime(designed), log


def _run(estimator, log):
    estimator.reset()
    return estimator.run(log, details=True)


def test_running_behind_is_as_good_as_the_exact_filter(flight):
    model, estimator, log = flight
    ours, (x, std) = _run(estimator, log), exact_flight(log)
    assert (flight_errors(model, ours.x, log) < 1.05 * flight_errors(model, x, log)).all()
    ratios = (ours.std / std)[250:]
    assert ratios.min() > 0.95 and ratios.mean(axis=0).max() < 1.06


def test_a_glitch_costs_no_more_than_its_absence(flight):
    model, estimator, log = flight
    spoilt = with_glitches(log, [15])
    absent = replace(log, y=np.where(spoilt.y == log.y, log.y, np.nan))
    ours = _run(estimator, spoilt)
    expected = flight_errors(model, _run(estimator, absent).x, log)
    assert flight_errors(model, ours.x, log) == pytest.approx(expected, rel=0.01)
    assert ours.sensor_status[1500:1800, 0].max() == Status.LEFT_OUT


@pytest.mark.parametrize("offset", [(20, 0), (12, 16), (14, 14), (-16, 12)])
def test_a_glitch_in_poor_fixes_is_left_out_whatever_its_direction(flight, offset):
    model, estimator, log = flight
    is_poor = (log.t >= 12)[:, None] & (np.arange(10) < 3)
    noise = np.random.default_rng(0).normal(0, 2.5, (len(log), 10))
    poor = np.where(is_poor & np.isfinite(log.y), log.truth[:, :10] + noise, log.y)
    log = replace(log, y=poor, u=np.c_[log.u[:, :6], np.where(is_poor[:, 0], 8.4, log.u[:, 6])])
    spoilt = with_glitches(log, [15], offset)
    absent = replace(log, y=np.where(spoilt.y == log.y, log.y, np.nan))
    ours, expected = (
        flight_errors(model, _run(estimator, each).x, log) for each in (spoilt, absent)
    )
    assert (ours < 1.05 * expected).all()


def test_samples_faster_than_their_period_are_averaged_and_not_lost(flight):
    _, estimator, log = flight
    heights = log.truth[:, 2] + np.random.default_rng(0).normal(0, 0.5, len(log))
    busy = replace(log, y=np.where(np.arange(10) == 6, heights[:, None], log.y))
    busy, ours = busy[:1000], _run(estimator, busy)
    assert ours.std[500:1000, 2].mean() == pytest.approx(exact_flight(busy)[1][500:, 2].mean(), 0.1)


def _spring(**sensors):
    states = {
        "p": {"rate": "v", "initial": 0.0},
        "v": {"rate": "-400 * p - v + u", "initial": 0.0, "noise_std": 3},
    }
    late = {"measures": "p", "noise_std": 0.01, "delay": 0.12, "gate": False}
    spec = {"name": "spring", "dt": 0.01, "inputs": {"u": {}}, "states": states}
    return spec | {"sensors": {"late": late, **sensors}, "estimator": {"kind": "ekf"}}


def test_a_fast_linear_plant_loses_nothing():
    behind, replaying = (runtime(_spring(), late_samples=how) for how in ("auto", "replay"))
    assert "runner" in behind.state.dtype.names and "runner" not in replaying.state.dtype.names
    log = simulate(behind.model, rows=300)
    ours, exact = _run(behind, log), _run(replaying, log)
    assert (abs(ours.x - exact.x) < 1e-2 * exact.std).all()
    assert np.allclose(ours.std, exact.std, rtol=1e-2)


@pytest.mark.parametrize("rate", ["-4 * p - p**3 - 0.5 * v + u", "u - 0.3 * v * abs(v)"])
def test_a_nonlinear_plant_is_judged_where_it_runs(rate):
    spec = _spring()
    spec["states"]["v"] = {"rate": rate, "noise_std": 0.1}
    behind, replaying = (runtime(spec, late_samples=how) for how in ("auto", "replay"))
    assert "runner" in behind.state.dtype.names
    log = simulate(behind.model, seed=5, rows=2000)
    ours, exact = (np.std((_run(each, log).x - log.truth)[300:], 0) for each in (behind, replaying))
    assert (ours < 1.03 * exact).all()


def test_correct_may_be_skipped_where_there_is_no_sample():
    spec = _spring(weak={"measures": "v", "noise_std": 20, "period": 0.07})
    spec["sensors"]["late"]["period"] = 0.05
    estimator = runtime(spec)
    log = simulate(estimator.model, rows=200)
    expected = _run(estimator, log).x
    assert "runner" in estimator.state.dtype.names
    estimator.reset()
    for u, y, x in zip(log.u, log.y, expected, strict=True):
        if np.isfinite(y).any():
            assert np.allclose(estimator.correct(u, y), x, atol=1e-5)
        estimator.predict(u)


def test_a_prompt_sensor_that_matters_keeps_the_replay():
    spec = _spring(prompt={"measures": "v", "noise_std": 0.1})
    chosen = design(Model.from_dict(spec | {"estimator": {"kind": "ekf"}}))
    assert not chosen.estimator.short_cuts.lagging
    assert re.search(r'replays up to.*"behind" avoids that, but may', " ".join(chosen.notes))


def test_running_behind_can_be_asked_for_unless_something_rules_it_out():
    spec = _spring(prompt={"measures": "v", "noise_std": 0.1})
    spec["estimator"] = {"kind": "ekf", "late_samples": "behind"}
    assert design(Model.from_dict(spec)).estimator.short_cuts.lagging
    with pytest.raises(InputError, match="cannot run behind with varying_dt"):
        design(Model.from_dict(spec | {"varying_dt": True}))


def test_it_runs_behind_with_settable_parameters_and_an_input_that_sets_the_pace():
    states = {
        "heat": {"rate": "flow * (20 - heat) - k * (heat - wall)", "noise_std": 0.05},
        "wall": {"rate": "0.2 * k * (heat - wall)", "noise_std": 0.02, "initial_std": 20},
    }
    spec = {"name": "pipe", "dt": 0.1, "inputs": {"flow": {}}, "states": states}
    spec["parameters"] = {"k": {"value": 0.5, "settable": True, "range": [0.05, 5]}}
    spec["parameters"]["gain"] = {"value": 100.0, "settable": True, "range": [50, 200]}
    spec["sensors"] = {"y": {"measures": "gain * heat", "noise_std": 10, "delay": 0.5}}
    spec["estimator"] = {"kind": "ekf", "late_samples": "behind"}
    behind = Runtime(design(Model.from_dict(spec)))
    for _ in range(300):
        x = behind.step([50.0], [2000.0])
    assert np.allclose(x, 20, atol=1.0)


def _aged(delay="age", limits=(0.0, 0.5)):
    _, spec = cart()
    spec["inputs"]["age"] = {"range": limits} if limits else {}
    spec["sensors"]["y"] |= {"delay": delay, "period": 0.6, "gate": False}
    spec["simulation"] = {"inputs": {"u": "sin(t)", "age": "0.25 + 0.25 * sin(2.3 * t)"}}
    return spec


@pytest.mark.parametrize("kind", ["ekf", "mhe"])
def test_a_sample_goes_to_the_step_that_its_age_states(kind):
    plant, estimator = cart()[0], runtime(_aged(), kind=kind, precision="float64")
    log = simulate(estimator.model, rows=80)
    ours, known = estimator.run(log).x, np.full(len(log), np.nan)
    for now in np.flatnonzero(np.isfinite(log.y)):
        taken = now - round(log.u[now, 1] / 0.1)
        known[taken], x, covariance = log.y[now, 0], np.zeros(2), np.eye(2)
        assert abs(known[taken] - log.truth[taken, 0]) < 0.8
        for k in range(now + 1):
            if np.isfinite(known[k]):
                gain = covariance[0] / (covariance[0, 0] + 0.04)
                x, covariance = (
                    x + gain * (known[k] - x[0]),
                    covariance - np.outer(gain, covariance[0]),
                )
            if k < now:
                x = plant.a @ x + plant.b * log.u[k, 0]
                covariance = plant.a @ covariance @ plant.a.T + plant.noise
        assert np.allclose(ours[now], x, atol=1e-9)
    before = estimator.correct([0, 0.2], [np.nan])
    assert (estimator.correct([0, 0.7], [1e3]) == before).all()
    assert estimator.status & Status.BAD_SAMPLE


@pytest.mark.parametrize(
    "spec, message",
    [
        (_aged("ages"), "an input's name"),
        (_aged(limits=None), "give age a range"),
        (_aged() | {"estimator": {"kind": "luenberger"}}, "cannot take a delay that is an input"),
    ],
)
def test_a_delay_that_cannot_be_had_is_refused(spec, message):
    with pytest.raises(InputError, match=message):
        design(Model.from_dict(spec))

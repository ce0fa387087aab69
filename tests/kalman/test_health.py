"""Gates, sensors' flags and starts, against the same filter with sound data or with no gate."""

import json
from functools import cache

import numpy as np
import pytest
from typer.testing import CliRunner

import rtobs
from rtobs.cli.app import app
from rtobs.designs.designer import build
from rtobs.designs.health import HealthSummary
from rtobs.frame.status import Status
from rtobs.report.page import Page
from support.kalman import log_of, runtime

ROWS = 1500
HEIGHT = 5 + np.clip(0.02 * np.arange(ROWS) - 10, 0, 10)


def flight(baro=None, lidar=None):
    states = {"height": {"rate": "climb"}, "climb": {"rate": "0", "noise_std": 1.0}}
    sensors = {
        "baro": {"measures": "height", "noise_std": 0.3} | (baro or {}),
        "lidar": {"measures": "height", "noise_std": 0.03} | (lidar or {}),
    }
    return {"name": "flight", "dt": 0.02, "states": states, "sensors": sensors}


@cache
def estimator(name):
    spec = {
        "ungated": flight({"gate": False}, {"gate": False}),
        "late": flight(lidar={"delay": 0.04}),
        "keyed": flight({"period": 0.2}, {"gate_timeout": 0.2, "range": [0.1, 40]}),
    }.get(name, flight())
    return runtime(spec, kind="mhe" if name == "mhe" else "ekf")


def samples(truth=HEIGHT, scale=1.0):
    noise = np.random.default_rng(0).standard_normal((ROWS, 2)) * [0.3, 0.03]
    return truth[:, None] + scale * noise


def run(name, y, initial=None):
    estimator(name).reset(initial)
    return estimator(name).run(log_of(np.zeros((len(y), 0)), y, 2), details=True)


def rms(error):
    return np.sqrt(np.mean(error**2))


def test_sound_samples_raise_no_flag_and_the_gate_changes_nothing():
    y = samples(np.full(ROWS, 5.0))
    result = run("ekf", y)
    assert not result.status.any()
    np.testing.assert_allclose(result.x, run("ungated", y).x, atol=1e-5)


@pytest.mark.parametrize("name", ["ekf", "mhe", "late"])
def test_a_faulty_sensor_is_never_believed_while_its_twin_agrees(name):
    y = samples(np.full(ROWS, 5.0))
    y[200:1200, 1] -= 4
    result = run(name, y)
    assert abs(result.x[20:, 0] - 5).max() < 0.5
    assert (result.sensor_status[200:1200, 1] == Status.LEFT_OUT).all()
    assert (result.status[200:1200] & Status.LEFT_OUT).all()
    assert not result.sensor_status[:, 0].any() and not result.status[1210:].any()


def test_a_lone_sensor_may_drop_out_briefly():
    y = samples()
    y[:, 0], y[300:325, 1] = np.nan, 0
    assert abs(run("ekf", y).x[:, 0] - HEIGHT).max() < 0.5


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("jump", [0.5, 3.0, 1e4])
def test_a_real_jump_is_followed(jump, alone):
    truth = HEIGHT + jump * (np.arange(ROWS) >= 200)
    y = samples(truth)
    y[:, 0] = np.nan if alone else y[:, 0]
    result = run("ekf", y)
    assert abs(result.x[290:, 0] - truth[290:]).max() < 0.2
    assert not result.status[400:490].any()


@pytest.mark.parametrize("speed", [3.0, 300.0])
def test_a_step_in_the_rate_costs_a_few_samples(speed):
    truth = 5 + speed * 0.02 * np.maximum(np.arange(ROWS) - 200, 0)
    y = samples(truth)
    y[:, 0] = np.nan
    gated, plain = (abs(run(name, y).x[:, 0] - truth) for name in ("ekf", "ungated"))
    assert gated.max() < 4 * plain.max() and gated[270:].max() < 0.15


@pytest.mark.parametrize("name", ["ekf", "mhe", "late"])
def test_a_wrong_start_is_obeyed_and_then_forgotten(name):
    result = run(name, samples(), {"height": 1000.0})
    assert result.x[0, 0] == 1000
    assert abs(result.x[100:400, 0] - 5).max() < 0.2


def test_noise_ten_times_the_guess_is_flagged_and_costs_little():
    y = samples(scale=10.0)
    gated, plain = run("ekf", y), run("ungated", y)
    assert rms(gated.x[50:, 0] - HEIGHT[50:]) < 1.15 * rms(plain.x[50:, 0] - HEIGHT[50:])
    assert (gated.status[50:] & Status.INCONSISTENT > 0).mean() > 0.95
    health = HealthSummary(estimator("ekf").model, ROWS)
    log = log_of(np.zeros((ROWS, 0)), y, 2)
    log.truth[:, 0] = HEIGHT
    page = Page("", "", health.add(log, gated).checks())
    assert (
        "times its reported standard deviation" in page.warnings[0]
        and "of lidar" in page.warnings[0]
    )
    assert page.passed and "PASSED WITH WARNINGS" in page.html()


def test_a_plant_ten_times_livelier_than_the_guess_keeps_its_precise_sensor():
    pushes = 10 * 0.02**0.5 * np.random.default_rng(1).standard_normal(ROWS)
    truth = 0.02 * pushes.cumsum().cumsum()
    gated, plain = (rms(run(name, samples(truth)).x[:, 0] - truth) for name in ("ekf", "ungated"))
    assert gated < 1.15 * plain


def test_a_frozen_sensor_is_named_and_left_out():
    y = samples()
    y[500:, 1] = y[500, 1]
    result = run("ekf", y)
    assert (result.sensor_status[510:, 1] == Status.FROZEN | Status.LEFT_OUT).all()
    assert abs(result.x[:, 0] - HEIGHT).max() < 0.6


def test_a_coarse_encoder_at_rest_is_no_fault():
    y = samples()
    y[:, 1] = np.round(HEIGHT * 10) / 10
    assert not (run("ekf", y).status & Status.FROZEN).any()


def test_a_quiet_sensor_that_settles_digit_by_digit_is_no_fault():
    y = samples(np.full(ROWS, 5.0))
    y[:, 1] = np.round(5 + 0.2 * np.exp(-np.arange(ROWS) / 100), 3)
    assert not run("ekf", y).status.any()


def test_a_stated_timeout_is_obeyed_and_a_saturated_sample_is_missing():
    y = samples(np.full(ROWS, 5.0))
    y[200:, 1] += 4
    assert np.flatnonzero(run("keyed", y).x[:, 0] > 6)[0] == 210
    y[200:, 1] = 40
    result = run("keyed", y)
    assert (result.sensor_status[200:, 1] == Status.SATURATED).all()
    y[200:, 1] = np.nan
    np.testing.assert_array_equal(result.x, run("keyed", y).x)


def test_a_held_value_counts_once_even_if_it_is_held_a_little_too_long():
    y = samples()
    fresh = np.r_[0, np.cumsum(np.tile([9, 12, 9], 49))]
    held, sparse = y.copy(), y.copy()
    held[:, 0] = y[fresh[np.searchsorted(fresh, np.arange(ROWS), "right") - 1], 0]
    sparse[np.setdiff1d(np.arange(ROWS), fresh), 0] = np.nan
    np.testing.assert_array_equal(run("keyed", held).x[:1470], run("keyed", sparse).x[:1470])


def test_lost_digits_are_flagged_for_the_sensor_that_loses_them():
    flags = run("ekf", samples(HEIGHT + 1e6)).sensor_status & Status.IMPRECISE
    assert flags[:, 1].all() and not flags[:, 0].any()


def test_ranges_stiffness_and_bounds():
    state = {"rate": "-gain * x", "noise_std": 0.1, "range": [-1, 2], "bounds": [-5, 2.5]}
    spec = {
        "name": "lag",
        "dt": 0.01,
        "inputs": {"gain": {}},
        "states": {"x": state},
        "sensors": {"y": {"measures": "x", "noise_std": 0.1}},
    }
    lag = runtime(spec, kind="ekf")
    assert 2.4 < lag.step([1.0], [2.7])[0] <= 2.5 and lag.status == Status.OUT_OF_RANGE
    lag.reset()
    lag.step([15_000.0], [0.5])
    assert lag.status == Status.TOO_STIFF


@pytest.mark.parametrize(("kind", "delay"), [("ekf", 0.0), ("mhe", 0.04), ("luenberger", 0.0)])
def test_a_state_starts_from_a_late_first_sample_through_a_scale_and_an_offset(kind, delay):
    sensor = {"measures": "0.01 * pressure - 500", "noise_std": 0.03, "delay": delay}
    states = {"pressure": {"rate": "slope"}, "slope": {"rate": "0", "noise_std": 1.0}}
    spec = {"name": "baro", "dt": 0.02, "states": states, "sensors": {"hpa": sensor}}
    y = 513.25 + 0.03 * np.random.default_rng(1).standard_normal((300, 1))
    y[:7] = np.nan
    baro, log = runtime(spec, kind=kind), log_of(np.zeros((300, 0)), y, 2)
    result = baro.run(log, details=True)
    assert abs(result.x[7:, 0] - 101325).max() < 10
    assert result.std is None or result.std[7, 0] == pytest.approx(3, rel=0.01)
    baro.reset({"pressure": 0.0})
    assert baro.run(log).x[7, 0] < 5e4


def test_a_bounded_mhe_that_starts_backwards_turns_round():
    states = {
        "x": {"rate": "speed * cos(heading)", "initial_std": 3},
        "y": {"rate": "speed * sin(heading)", "initial_std": 3},
        "heading": {"rate": "0", "angle": True, "noise_std": 0.01, "initial_std": 3},
        "speed": {"rate": "0", "noise_std": 0.2, "initial_std": 5, "bounds": [0, np.inf]},
    }
    sensors = {f"fix_{name}": {"measures": name, "noise_std": 1} for name in "xy"}
    car = runtime({"name": "car", "dt": 0.1, "states": states, "sensors": sensors}, kind="mhe")
    for seed, heading in enumerate([2.0, 3.0, -2.5, 0.5]):
        track = 0.5 * np.arange(400)[:, None] * [np.cos(heading), np.sin(heading)]
        y = track + np.random.default_rng(seed).standard_normal(track.shape)
        car.reset()
        assert rms((car.run(log_of(np.zeros((400, 0)), y, 4)).x[:, :2] - track)[100:]) < 0.45


def test_other_kinds_refuse_a_gate():
    with pytest.raises(rtobs.InputError, match='"ekf" or "mhe"'):
        runtime(flight({"gate": 4}), kind="luenberger")


def test_estimate_names_the_faulty_sensor(tmp_path):
    model = estimator("ekf").model
    y = samples()
    y[300:, 1] = y[300, 1]
    table = np.c_[0.02 * np.arange(ROWS), y]
    np.savetxt(tmp_path / "log.csv", table, delimiter=",", header="t,baro,lidar", comments="")
    build(model).save(tmp_path / "design.json")
    paths = [str(tmp_path / name) for name in ("design.json", "log.csv", "out.csv")]
    words = ["estimate", *paths[:2], "-o", paths[2]]
    assert "lidar was frozen on 1,190 rows" in CliRunner().invoke(app, words).output
    summary = json.loads(CliRunner().invoke(app, [*words, "--json"]).output)
    assert summary["sensor_flags"]["lidar"]["FROZEN"] == 1190 and summary["warnings"]
    written = np.genfromtxt(paths[2], delimiter=",", names=True)
    assert written["lidar_status"][-1] == Status.FROZEN | Status.LEFT_OUT


@cache
def tracker(size=3, measures="place"):
    states = {"place": {"size": size, "rate": "0", "noise_std": 0.1, "initial": 0.0}}
    sensors = {"fix": {"measures": measures, "noise_std": 1.0}}
    return runtime({"name": "tracker", "dt": 0.1, "states": states, "sensors": sensors}, kind="ekf")


def track(estimator, y):
    estimator.reset()
    result = estimator.run(log_of(np.zeros((len(y), 0)), y, y.shape[1]), details=True)
    return result.x, (result.sensor_status & Status.LEFT_OUT) > 0


def test_a_vector_is_gated_by_its_length_and_keeps_its_sound_entries():
    y = np.zeros((60, 3))
    y[50] = 4.5, 4.5, 1.0
    assert np.argwhere(track(tracker(), y)[1]).tolist() == [[50, 1]]
    y[50] = 4.5, 0.0, 1.0
    assert not track(tracker(), y)[1].any()


def test_a_bank_of_sensors_and_twins_keep_their_own_gates():
    y = np.zeros((60, 4))
    y[50] = 4.5
    assert not track(tracker(4), y)[1].any()
    assert not track(tracker(2, "[place[0], place[0]]"), y[:, :2])[1].any()


def test_a_joint_gate_passes_sound_noise_and_never_locks_the_filter_out():
    noise = np.random.default_rng(0).standard_normal((ROWS, 3))
    assert not track(tracker(), noise)[1].any()
    apart = track(tracker(4), 3 * np.c_[noise, np.zeros(ROWS)])[1][:, :3]
    assert track(tracker(), 3 * noise)[1].sum() < 1.5 * apart.sum()
    for jump in ([4, 4, 4], [1e4, 3, 0], [0, 30, -30]):
        x, left_out = track(tracker(), noise + (np.arange(ROWS) >= 100)[:, None] * jump)
        assert not left_out[140:].any() and abs(x[-1] - jump).max() < 1


def test_an_entry_that_goes_missing_does_not_narrow_the_others_for_good():
    y = np.zeros((100, 3))
    y[50, 2], y[51:, 2], y[60, 0] = 1e6, np.nan, 4.0
    assert np.argwhere(track(tracker(), y)[1]).tolist() == [[50, 2]]

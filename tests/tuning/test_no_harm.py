from dataclasses import replace

import numpy as np

from rtobs.designs.designer import build, tune
from rtobs.designs.tuning.excerpts import recordings
from rtobs.designs.tuning.filter_fit import fit_filter
from rtobs.designs.tuning.tuner import Tuner
from rtobs.logs.reading import log_from_arrays, read_log
from rtobs.logs.writing import write_log
from rtobs.model.model import Model
from support.tuning import lag, lag_log


def wheel(noise_std, **tables):
    states = {"angle": {"rate": "speed"}, "speed": {"rate": "0", "noise_std": 0.3}}
    sensors = {"encoder": {"measures": "angle", "noise_std": noise_std}}
    spec = {"name": "wheel", "dt": 0.001, "states": states, "sensors": sensors}
    return Model.from_dict(spec | {"estimator": {"kind": "ekf"}} | tables)


def test_a_sensor_is_never_its_own_truth(tmp_path):
    model, y = wheel(0.1, log={"columns": {"encoder": "angle"}}), np.arange(40.0)
    log = read_log(model, {"t": 0.001 * y, "angle": y})
    assert np.isnan(log.truth).all()
    write_log(model, replace(log, truth=np.c_[2 * y, y]), tmp_path / "run.csv")
    np.testing.assert_array_equal(read_log(model, tmp_path / "run.csv").y[:, 0], y)
    copied = recordings(model, [replace(log, truth=np.c_[y, 2 * y])]).logs[0]
    assert np.isnan(copied.truth).all(axis=0).tolist() == [True, False]


def test_a_log_at_rest_tunes_the_sensor_and_leaves_the_process_noise_even_with_truth():
    model, y = wheel(0.038), 0.01 * np.random.default_rng(0).normal(size=3000)
    log = log_from_arrays(model, y, truth=np.zeros((3000, 2)))
    speed, encoder = fit_filter(recordings(model, [log]), True).tuned
    assert (speed.value, speed.is_determined) == (0.3, False)
    assert abs(encoder.value - 0.01) < 0.001


def test_without_truth_the_steps_of_an_encoder_are_not_taken_for_motion():
    model, t = wheel(0.038), 0.001 * np.arange(8000)
    counts = np.round((0.8 * t + 0.5 * np.sin(t)) / 0.13) * 0.13
    assert tune(model, log_from_arrays(model, counts)).design.spec == model.spec


def test_a_fit_that_does_not_carry_over_to_another_log_is_dropped():
    model = lag(0.3, 0.5, fit=True)
    logs = [lag_log(model, rows, seed, truth=False) for seed, rows in enumerate((2000, 500))]
    logs = [replace(log, u=log.u * scale) for log, scale in zip(logs, (0.7, 1.4), strict=True)]
    assert fit_filter(recordings(model, logs[:1]), True).position.any()
    both = fit_filter(recordings(model, logs), True)
    assert not both.position.any() and "left out" in both.notes[0]


def test_harm_in_rows_that_no_piece_holds_is_seen():
    model = lag(0.05, 0.5)
    noisy, clean = lag_log(model, 600), lag_log(model, 6000, seed=1)
    tuner = Tuner(model, [noisy], build)
    assert tuner.tune(model).is_tuned
    u = np.zeros_like(clean.u)
    tuner.whole = recordings(model, [replace(clean, u=u, y=clean.y - clean.truth, truth=u)])
    assert "worse on the logs as a whole" in tuner.tune(model).design.notes[-1]

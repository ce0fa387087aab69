from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import solve_discrete_are

from rtobs.base.errors import CheckFailed, InputError
from rtobs.designs.design import Design
from rtobs.designs.designer import build, design, tune
from rtobs.designs.runtime import estimate
from rtobs.designs.tuning.findings import FitSummary
from rtobs.designs.tuning.tuner import Tuner
from rtobs.logs.accuracy import rmse
from rtobs.logs.reading import log_from_arrays
from rtobs.model.model import Model
from rtobs.training.data import held_out
from support.tuning import lag, lag_log

PREDICTED = solve_discrete_are([[0.9]], [[1]], [[0.09]], [[0.25]]).item()
BEST_RMSE = (PREDICTED * 0.25 / (PREDICTED + 0.25)) ** 0.5


def fresh_rmse(result):
    log = lag_log(result.model, 20_000, seed=1)
    return rmse(result.model, estimate(result, log).x, log.truth)["x"]


@pytest.mark.parametrize(
    ("kind", "truth"),
    [
        ("ekf", "none"),
        ("ekf", "sparse"),
        ("mhe", "all"),
        ("luenberger", "sparse"),
        ("neural", "none"),
        ("adaptive", "all"),
    ],
)
def test_every_kind_reaches_the_kalman_bound_from_bad_guesses(kind, truth, tmp_path):
    model = lag(0.01, 3.0, gain=0.5, fit=True, kind=kind)
    log = lag_log(model, 2000, truth=truth != "none")
    if truth == "sparse":
        log = replace(log, truth=np.where((log.t % 5 == 0) & (log.t < 1200), log.truth.T, np.nan).T)
    fit = tune(model, log)
    fit.design.save(tmp_path / "design.json")
    stored = Design.load(tmp_path / "design.json")
    assert stored.spec.parameters["gain"].value == pytest.approx(1, abs=0.06)
    assert fresh_rmse(stored) < 1.06 * BEST_RMSE
    assert fit.score.loss < fit.score_before.loss - 0.5


def test_a_fit_that_fails_on_held_out_truth_is_dropped():
    model = lag(0.3, 0.5, fit=True)
    log = lag_log(model)
    # Where the fit may look, the truth is that of a plant with a much larger gain.
    log = replace(log, truth=np.where(held_out([log.truth])[0], log.truth, 1.5 * log.truth))
    fit = tune(model, log)
    assert fit.score.loss <= fit.score_before.loss
    assert fresh_rmse(fit.design) < 1.03 * BEST_RMSE


def test_a_kind_that_trains_badly_gives_way_to_the_specs_own_values():
    model = lag(0.25, 0.6)

    def spoilt(model, logs):
        return build(lag(1e-3, 5.0) if logs else model)

    fit = Tuner(model, [lag_log(model)], spoilt).tune(model)
    assert fit.design.spec == model.spec and not fit.is_tuned
    assert "spec's values are kept" in fit.design.notes[-1]


def test_exact_inputs_do_not_teach_it_to_ignore_its_sensor():
    """Dead reckoning from the spec's start is perfect on this log, and useless from any other."""
    model = Model.from_dict(
        {
            "name": "tank",
            "dt": 1,
            "inputs": {"flow": {}},
            "states": {"level": {"rate": "flow", "noise_std": 0.1}},
            "sensors": {"gauge": {"measures": "level", "noise_std": 0.1}},
            "estimator": {"kind": "ekf"},
        }
    )
    flow, noise = np.random.default_rng(0).normal(size=(2, 2000))
    level = np.r_[0, np.cumsum(flow[:-1])]
    log = log_from_arrays(model, level + 0.5 * noise, flow, truth=level)
    x = estimate(design(model, log), log, {"level": 2.0}).x[:, 0]
    assert abs(x - level)[200:].max() < 0.1


def tuned_on_outliers(**sensor_keys):
    model = lag(0.3, 0.5, loss="huber", huber_threshold=9.0, **sensor_keys)
    log = lag_log(model)
    log.y[::25] += np.random.default_rng(1).normal(0, 8, (120, 1))
    return tune(model, log)


def test_the_gate_keeps_outliers_from_a_tuned_filter():
    assert tuned_on_outliers().score.rmse["x"] < 1.2 * BEST_RMSE


def test_huber_thresholds_are_tuned_against_outliers_where_there_is_no_gate():
    fit = tuned_on_outliers(gate=False)
    assert fit.design.spec.sensors["y"].huber_threshold < 3
    assert fit.score.rmse["x"] < 1.2 * BEST_RMSE < 0.6 * fit.score_before.rmse["x"]


def test_a_tuned_design_that_cannot_be_certified_is_not_returned():
    model = lag(0.1, 2.0)

    def fussy(model, logs):
        if logs:
            raise CheckFailed("no certificate")
        return build(model)

    fit = Tuner(model, [lag_log(model)], fussy).tune(model)
    assert fit.design.spec == model.spec and "no certificate" in fit.design.notes[-1]


def test_a_parameter_is_fitted_under_an_exponential_integrator():
    spec, rate = lag(0.3, 0.5).spec, "u - gain * x - 1e-9 * x**3"
    state = spec.states["x"].changed(next=None, rate=rate)
    gain = spec.parameters["gain"].changed(value=0.5, fit=True)
    changes = {"states": {"x": state}, "parameters": {"gain": gain}, "integrator": "exponential1"}
    model = Model(spec.changed(**changes))
    fitted = design(model, lag_log(model, 1000, truth=False)).spec.parameters["gain"].value
    assert fitted == pytest.approx(-np.log(0.9), rel=0.15)


def test_too_short_a_log_is_refused():
    with pytest.raises(InputError, match="10 sensor sample"):
        design(lag(1, 1), lag_log(lag(1, 1), 10))


def test_unusable_values_are_passed_over_and_outliers_are_pointed_out():
    model = lag(0.3, 0.5)
    log = lag_log(model, truth=False)
    log.y[[500, 700], 0], log.u[900] = (1e30, np.inf), 1e25
    clean = FitSummary.of(tune(model, log))
    assert clean.fit.design.spec.sensors["y"].noise_std == pytest.approx(0.5, rel=0.1)
    assert "huber" not in clean.innovations()
    log.y[1500] = 40
    ungated = model.spec.changed(sensors={"y": model.spec.sensors["y"].changed(gate=False)})
    assert "outliers in y" in FitSummary.of(tune(Model(ungated), log)).innovations()


@pytest.mark.parametrize("share", [0.02, 0.08])
def test_spikes_that_the_gate_leaves_out_do_not_raise_the_noise(share):
    model = lag(1.0, 2.0)
    log = lag_log(model, truth=False)
    log.y[np.random.default_rng(0).random(len(log)) < share] += 30
    spec = (tuned := design(model, log)).spec
    assert spec.sensors["y"].noise_std == pytest.approx(0.5, rel=0.15)
    assert spec.states["x"].noise_std == pytest.approx(0.3, rel=0.2)
    assert any("spikes in y" in note for note in tuned.notes)

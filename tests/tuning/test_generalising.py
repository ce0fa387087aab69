"""A fit must hold on other logs than its own."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.signal import lfilter

from rtobs.designs.designer import build
from rtobs.designs.runtime import estimate
from rtobs.designs.tuning.excerpts import as_filter, recordings, with_restarts, without_lost
from rtobs.designs.tuning.filter_replay import FilterReplay
from rtobs.designs.tuning.information import independence
from rtobs.designs.tuning.learning.consensus import _stops, _surrogate
from rtobs.designs.tuning.learning.learner import learn
from rtobs.designs.tuning.search import Objective, descend
from rtobs.designs.tuning.variables import Variables
from rtobs.logs.reading import log_from_arrays
from rtobs.model.model import Model
from rtobs.training.data import Dataset, held_out
from support.tuning import lag, lag_log


def plant(states, measures, noise_std, **tables):
    sensors = {"y": {"measures": measures, "noise_std": noise_std}}
    spec = {"name": "plant", "dt": 1.0, "inputs": {"u": {}}, "states": states, "sensors": sensors}
    return Model.from_dict(spec | {"estimator": {"kind": "ekf"}} | tables)


@pytest.mark.parametrize("pole", [0.0, 0.9])
def test_innovations_count_only_as_far_as_they_are_independent(pole):
    model = lag(1e-6, 1.0)
    y = lfilter([1], [1, -pole], np.random.default_rng(0).normal(size=5000))
    batch = Dataset(model, [log_from_arrays(model, y, 0 * y)]).batch()
    share = independence(FilterReplay(Variables(as_filter(model.spec))), np.zeros(2), batch)
    assert share == pytest.approx((1 - pole) / (1 + pole), rel=0.15)


def test_a_hidden_state_that_decays_restarts_from_the_specs_guess_and_runs_to_the_end():
    rates = {"charge": "u", "branch": "(u - branch) / 20", "bias": "0"}
    states = {n: {"rate": rate, "initial": 2, "initial_std": 1e-6} for n, rate in rates.items()}
    model = plant(states, "charge + branch + bias", 0.1)
    truth = np.tile([5, np.nan, np.nan], (1000, 1))
    log = log_from_arrays(model, np.arange(1000.0), np.ones(1000), truth=truth)
    batch = with_restarts(Dataset(model, [log]), [np.tile([5.0, 7, 7], (1000, 1))], False)
    for initial, rows in batch.runs[1:]:
        assert initial == pytest.approx([5, 2, 7], abs=1e-4) and batch.y[rows][-1] == 999


def test_only_restarts_that_are_lost_stop_counting():
    model = lag(0.3, 0.5)
    log = replace(lag_log(model, 400), truth=np.zeros((400, 1)))
    batch = with_restarts(Dataset(model, [log]), [log.truth], None)
    x = np.ones_like(batch.truth)
    for run, error in {0: 50, 1: 3, 2: 50}.items():
        x[batch.runs[run][1]] = error
    kept = without_lost(batch, x, whole=1)
    assert [k for k, (_, rows) in enumerate(kept.runs) if not kept.scores_truth[rows].any()] == [2]


def test_the_end_of_a_long_log_is_both_fitted_and_held_out():
    (held,) = held_out([np.zeros((20_000, 1))])
    assert held[-1667:].mean() == pytest.approx(0.25, abs=0.05)


def test_an_infinite_slope_on_one_row_does_not_stop_the_search():
    states = {
        "x": {
            "next": "0.9 * x + u + 0.001 * (gain * x / u if abs(u) > 0.5 else 0)",
            "noise_std": 0.3,
        }
    }
    model = plant(states, "x", 5.0, parameters={"gain": {"value": 1, "fit": True}})
    log = lag_log(model, 500)
    log.u[100] = 0
    objective = Objective(
        FilterReplay(Variables(as_filter(model.spec))), Dataset(model, [log]).batch()
    )
    start = np.zeros(3)
    assert not np.isfinite(objective._forward(start)[1]()).all()
    expected = approx_fprime(start, objective.value, 1e-7)
    np.testing.assert_allclose(objective.value_and_gradient(start)[1], expected, atol=1e-4)
    assert 5 * np.exp(descend(objective, start)[1]) == pytest.approx(0.5, rel=0.2)


def test_a_stop_that_a_short_log_shows_holds_on_other_inputs():
    states = {"x": {"next": "0.9 * x + 0.1 * u + f(x, u)", "noise_std": 0.01, "initial_std": 0.01}}
    model = plant(states, "x", 0.02, networks={"f": {"hidden": [3]}})

    def log(seed):
        slow, noise = np.random.default_rng(seed).normal(size=(2, 400))
        u, x = lfilter([0.04], np.poly([0.9, 0.8]), slow) * 3, np.zeros(400)
        for k in range(399):
            x[k + 1] = min(0.9 * x[k] + 0.1 * u[k], 0.8)
        return log_from_arrays(model, np.where(x < 0.75, x + 0.01 * noise, x), u), x

    learned, errors = build(Model(learn(recordings(model, [log(0)[0]]), True).spec)), []
    for run, x in map(log, range(1, 6)):
        errors.append(estimate(learned, replace(run, y=run.y * np.nan)).x[:, 0] - x)
    assert np.sqrt(np.mean(np.square(errors))) < 0.02


def test_invented_inputs_keep_the_values_and_the_pace_of_the_real_ones():
    rng = np.random.default_rng(0)
    u = lfilter([1], [1, -0.9], rng.normal(size=(4000, 1)), axis=0) * [1, -2]
    new = _surrogate(u, rng)
    np.testing.assert_array_equal(np.sort(new, axis=0), np.sort(u, axis=0))
    alike = np.corrcoef([new[1:, 0], new[:-1, 0], new[1:, 1], u[1:, 0]])[0]
    assert alike[1:3] == pytest.approx([0.9, -1], abs=0.03) and abs(alike[3]) < 0.2


def test_only_an_extreme_that_is_held_again_and_again_is_a_stop():
    wave = np.sin(np.arange(1000) / 30)
    assert _stops(np.minimum(wave, 0.8)) == (-np.inf, 0.8)
    at_rest_first, coarse = np.r_[np.full(100, -2), wave], np.round(wave, 1)
    assert _stops(at_rest_first) == _stops(coarse) == (-np.inf, np.inf)

from dataclasses import replace

import numpy as np
import pytest
from scipy import integrate, optimize, stats

from rtobs.designs.design import Design
from rtobs.designs.smoother import Smoother
from rtobs.designs.tuning.excerpts import as_filter, excerpts, recordings, with_restarts
from rtobs.designs.tuning.filter_fit import fit_filter
from rtobs.designs.tuning.filter_replay import FilterReplay
from rtobs.designs.tuning.residuals import Residuals
from rtobs.designs.tuning.search import Objective
from rtobs.designs.tuning.variables import Variables
from rtobs.estimators.kalman.kinds import Ekf
from rtobs.logs.reading import log_from_arrays
from rtobs.model.model import Model
from rtobs.training.data import Dataset, held_out
from rtobs.training.loss import likelihood_loss
from support.tuning import lag, lag_log


def joint_covariance(rows, pole=0.9, process=0.3):
    """Of the lag's states, written out with no filter."""
    response = np.tril(pole ** np.subtract.outer(np.arange(rows), np.arange(rows)).clip(0))
    return response @ np.diag([1.0] + [process**2] * (rows - 1)) @ response.T


@pytest.mark.parametrize("delay", [0, 2])
def test_innovations_give_the_exact_likelihood_and_the_smoother_the_exact_mean(delay):
    model, samples = lag(0.3, 0.5, delay=delay), np.random.default_rng(0).normal(size=40)
    model = Model(model.spec.changed(states={"x": model.spec.states["x"].changed(initial=0.0)}))
    samples[[5, 6, 20, -2, -1]] = np.nan
    log = log_from_arrays(model, np.r_[[np.nan] * delay, samples], np.zeros(40 + delay))
    seen, states = np.isfinite(samples), joint_covariance(40)
    covariance = (states + 0.25 * np.eye(40))[np.ix_(seen, seen)]

    replay = FilterReplay(Variables(as_filter(model.spec)))
    _, innovation, variance = replay.run(replay.variables.start, Dataset(model, [log]).batch())
    np.testing.assert_array_equal(variance > 0, np.isfinite(log.y))
    ours = stats.norm.logpdf(innovation[variance > 0], scale=variance[variance > 0] ** 0.5).sum()
    assert ours == pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(samples[seen]))
    expected = states[:, seen] @ np.linalg.solve(covariance, samples[seen])
    smoothed = Smoother(Design(spec=as_filter(model.spec), estimator=Ekf())).run(log)
    np.testing.assert_allclose(smoothed.x[:40, 0], expected, atol=1e-9)


@pytest.mark.parametrize("threshold", [0.3, 1.345, 1e150])
def test_the_likelihood_is_a_density(threshold):
    def density(size):
        arguments = np.array([[size]]), np.array([[4.0]]), np.array([threshold])
        return np.exp(-likelihood_loss(*arguments, np.ones((1, 1), bool))[0])

    assert 2 * integrate.quad(density, 0, np.inf)[0] == pytest.approx(1, abs=1e-6)


def test_the_gradient_matches_differences():
    model = lag(0.2, 0.4, gain=1.5, fit=True, loss="huber", delay=1)
    log = lag_log(model, 300)
    replay = FilterReplay(Variables(as_filter(model.spec)))
    objective = Objective(
        replay, with_restarts(Dataset(model, [log]), [log.truth], False), True, 0.3
    )
    position = np.array([0.1, -0.2, -0.3, 0.2])
    expected = optimize.approx_fprime(position, objective.value, 1e-7)
    np.testing.assert_allclose(objective.value_and_gradient(position)[1], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("process", "sensor", "gain"), [(30, 0.005, 0.2), (0, 50, -3), (1e-4, 1e-3, 9)]
)
def test_the_likelihood_recovers_the_plant_from_wild_guesses(process, sensor, gain):
    model = lag(process, sensor, gain=gain, fit=True)
    data = recordings(model, [lag_log(model, truth=False)])
    fitted = fit_filter(data, True)
    for tuned, true in zip(fitted.tuned, (0.3, 0.5, 1.0), strict=True):
        assert abs(tuned.value - true) < 3.5 * tuned.standard_error < 0.2 * true
    assert fitted.size_ratios[1] == pytest.approx(1, abs=0.05)


def test_parameters_that_act_only_together_or_not_at_all_are_named():
    spec = lag(0.3, 0.5).spec.model_dump(exclude_none=True)
    guesses = {"a": 2, "b": 2, "idle": 5, "pole": 0.7}
    spec["parameters"] = {n: {"value": v, "fit": True} for n, v in guesses.items()}
    spec["states"]["x"]["next"] = "pole * x + a * b * u + idle * (u > 99)"
    model = Model.from_dict(spec)
    fitted = fit_filter(recordings(model, [lag_log(model, truth=False)]), True)
    values = {tuned.variable.title: tuned.value for tuned in fitted.tuned}
    kept = [tuned.variable.title for tuned in fitted.tuned if not tuned.is_determined]
    assert kept in (["a", "idle"], ["b", "idle"]) and values[kept[0]] == 2
    assert values["a"] * values["b"] == pytest.approx(1, abs=0.05)
    assert (values["idle"], values["pole"]) == (5, pytest.approx(0.9, abs=0.02))


def test_held_out_samples_cannot_move_the_search():
    model = lag(0.2, 0.4)
    log = lag_log(model, 600)
    hidden = held_out([log.truth])[0]
    assert hidden.mean() == 0.25
    replay, values = FilterReplay(Variables(as_filter(model.spec))), []
    for _ in range(2):
        batch = with_restarts(Dataset(model, [log]), [np.zeros((600, 1))], False)
        values.append(Objective(replay, batch, True).value(np.zeros(2)))
        log.truth[hidden] += 100
    assert values[0] == values[1]


def test_restarts_cover_the_logs_with_errors_of_initial_std():
    references = [np.full((1000, 1), 5.0), np.full((3000, 1), 5.0)]
    restarts = Dataset(lag(1, 1), []).restarts(references, 64, 0, 0.1)
    errors = np.array([restart.initial[0] - 5 for restart in restarts])
    assert (errors.mean(), errors.std()) == pytest.approx((0, 1), abs=0.02)
    firsts = [restart.rows.start for restart in restarts if restart.log == 1]
    assert len(firsts) == 48 and np.diff(firsts).max() < 100
    assert all(r.rows.stop <= len(references[r.log]) for r in restarts)


@pytest.mark.parametrize(
    "moving", [slice(0, 9000), slice(205_000, 215_000), slice(90_000, 400_000)]
)
def test_the_pieces_of_a_long_log_are_those_where_it_moves(moving):
    model = lag(0.3, 0.5)
    log = lag_log(model, 500_000)
    scale = np.full((500_000, 1), 0.02)
    scale[moving] = 1
    log = replace(log, u=scale * log.u, y=scale * log.y, truth=scale * log.truth)
    data = excerpts(recordings(model, [log]), True)
    rows = np.concatenate([piece.t for piece in data.logs]).astype(int)
    assert 170_000 < len(set(rows)) == len(rows) <= 200_000
    assert (scale[rows] == 1).sum() >= min(moving.stop - moving.start, 80_000)
    for piece, run in zip(data.logs, Dataset(model, data.logs).whole(), strict=True):
        assert run.initial == pytest.approx(piece.truth[0], abs=1.2) or not piece.t[0]


def test_whiteness_tells_noise_from_correlation():
    noise = np.random.default_rng(0).normal(size=(200, 500))
    assert np.mean([Residuals.of(row).is_white for row in noise]) > 0.96
    assert not any(Residuals.of(row[1:] + 0.5 * row[:-1]).is_white for row in noise)

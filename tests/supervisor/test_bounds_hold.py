"""Simulated errors against the claim, with noise on its bounds and a hostile inner estimator."""

import numpy as np
import pytest

from rtobs.codegen.numba_printer import Compiled
from rtobs.estimators.supervisor.guarantee import guarantee
from rtobs.estimators.supervisor.plant import SupervisedPlant
from rtobs.estimators.supervisor.proof import enclose_jacobians, prove
from rtobs.estimators.supervisor.supervised import Supervisor
from rtobs.frame.status import Status
from rtobs.logs.accuracy import errors
from rtobs.model.model import Model
from support.host_c import HostC, assert_same_bits
from support.supervised import (
    SCRIPT_ROWS,
    SPECS,
    certified,
    hostile_script,
    one_state,
    run_script,
    scripted,
    scripted_program,
    worst_case_runs,
)

ROWS, SETTLED = 700, 400
BROKEN = Status.TOO_MANY_MISSED | Status.LARGE_INNOVATION


def proved(model, supervisor):
    plant = SupervisedPlant(model)
    return guarantee(supervisor, plant, prove(supervisor, plant, enclose_jacobians(plant)))


def uncovered_rounding(claim):
    """The bicycles' bounds are met to the last digits of float32."""
    return 0 if claim.covers_rounding else 1e-4


@pytest.mark.parametrize("name", SPECS)
def test_a_hostile_estimator_stays_inside_the_bound(name):
    (model, _, claim), rng = certified(name), np.random.default_rng(1)
    bounds, worst = np.array([*claim.error_bounds.values()]), 0
    for u, y, truth in worst_case_runs(model, rng, ROWS, 60):
        script = hostile_script(rng, len(bounds))
        x, status = run_script(scripted(name), script, model.initial, u, y)
        worst = np.maximum(worst, abs(errors(model, x, truth))[SETTLED:].max(axis=0))
        assert np.isfinite(x).all() and (status & Status.SUPERVISED).any()
        assert not (status & BROKEN).any()
    assert (worst <= bounds + uncovered_rounding(claim)).all()
    assert (worst > 0.05 * bounds).all()


@pytest.mark.parametrize("name", SPECS)
def test_the_observer_stays_inside_its_own_tighter_bound(name):
    """An inner estimator that says NaN is replaced by the observer itself."""
    model, supervisor, _ = certified(name)
    bounds, worst = proved(model, supervisor).on_schedule.observer.error, 0
    for u, y, truth in worst_case_runs(model, np.random.default_rng(2), ROWS, 100):
        x, _ = run_script(scripted(name), np.nan, model.initial, u, y)
        worst = np.maximum(worst, abs(errors(model, x, truth))[SETTLED:].max(axis=0))
    # The bicycles' claims leave rounding out, and their bounds are met to the last digits.
    assert (worst <= bounds + 1e-4).all()
    assert (worst > 0.1 * bounds).all()


def test_the_bound_of_a_scalar_observer_is_its_closed_form():
    model = Model.from_dict(one_state("0.9 * x"))
    supervisor = Supervisor.design(model)
    (gain,) = supervisor.stages[0].gain
    exact = ((1 - gain) * 0.04 + gain * 0.04) / (1 - 0.9 * (1 - gain))
    (bound,) = proved(model, supervisor).on_schedule.observer.error
    assert exact <= bound <= 1.001 * exact


@pytest.mark.parametrize("name", ["bicycle", "late", "spring"])
def test_any_first_estimate_is_forgotten(name):
    (model, _, claim), rng = certified(name), np.random.default_rng(3)
    bounds = np.array([*claim.error_bounds.values()])
    for u, y, truth in worst_case_runs(model, rng, ROWS, 10):
        x0, script = rng.normal(0, 1e3, len(bounds)), hostile_script(rng, len(bounds))
        x, _ = run_script(scripted(name), script, x0, u, y)
        assert (abs(x - truth)[SETTLED:] <= bounds + uncovered_rounding(claim)).all()


def test_without_noise_a_hostile_estimate_converges_at_the_claimed_rate():
    (model, _, claim), rng = certified("bicycle"), np.random.default_rng(4)
    ((u, y, truth),) = worst_case_runs(model, rng, 200, 1, noise=0.0)
    x, _ = run_script(scripted("bicycle"), 1e6, model.initial, u, y)
    error = abs(x - truth).max(axis=1)
    assert (error <= 1.01 * error[0] * np.exp(-claim.decay_rate * model.dt * np.arange(200))).all()


def test_every_start_in_the_claimed_region_keeps_the_right_turn():
    (model, supervisor, claim), rng = certified("compass"), np.random.default_rng(5)
    found = proved(model, supervisor)
    assert claim.regional and 1.5 <= found.start[2] < np.pi
    for u, y, truth in worst_case_runs(model, rng, 60, 40):
        x0 = truth[0] + found.start * rng.choice([-1, 1], 3)
        x, _ = run_script(scripted("compass"), np.nan, x0, u, y)
        assert (abs(errors(model, x, truth))[9:] <= found.on_schedule.observer.error + 1e-3).all()


@pytest.mark.parametrize("name", ["bicycle", "spring"])
def test_misses_up_to_the_limit_keep_their_bound_and_one_more_is_flagged(name):
    (model, supervisor, _), rng = certified(name), np.random.default_rng(6)
    misses, bounds = supervisor.misses, proved(model, supervisor).with_misses.error
    for u, y, truth in worst_case_runs(model, rng, ROWS, 10):
        debt, kept = 0, []
        for k in range(ROWS):
            for j in rng.permutation(np.flatnonzero(~np.isnan(y[k]))):
                if debt + misses.costs[j] <= misses.limit:
                    y[k, j], debt = np.nan, debt + misses.costs[j]
                else:
                    kept.append((k, j))
            debt = max(debt - 1, 0)
        script = hostile_script(rng, len(bounds))
        x, status = run_script(scripted(name), script, model.initial, u, y)
        assert not (status & Status.TOO_MANY_MISSED).any()
        assert (abs(x - truth)[SETTLED:] <= bounds).all()
        y[kept[50]] = np.nan
        _, status = run_script(scripted(name), script, model.initial, u, y)
        assert np.flatnonzero(status & Status.TOO_MANY_MISSED)[0] == kept[50][0]


def test_rounding_is_covered_where_it_is_the_whole_error():
    """At 4096 a float32 moves in steps of 0.0005, which is 500 times the sensor's noise."""
    state = {"range": [4000, 4200], "initial": 4100, "noise_std": 0, "initial_std": 0.01}
    spec = one_state("x + 0.0001", state=state, sensor={"noise_std": 1e-6})
    model = Model.from_dict(spec)
    supervisor = Supervisor.design(model)
    found, truth = proved(model, supervisor), 4100 + 1e-4 * np.arange(ROWS)[:, None]
    compiled = Compiled(scripted_program(model, supervisor))
    x, _ = run_script(compiled, np.nan, model.initial, np.zeros((ROWS, 0)), truth)
    assert found.covers_rounding
    assert 1e-4 < abs(x - truth).max() <= found.on_schedule.observer.error[0]


def test_the_c_code_gives_the_same_bits(tmp_path):
    (model, _, _), rng = certified("late"), np.random.default_rng(7)
    ((u, y, _),) = worst_case_runs(model, rng, 3 * SCRIPT_ROWS, 1)
    y[rng.random(y.shape) < 0.02] = np.nan
    runs = [
        run_script(runner, hostile_script(np.random.default_rng(8), 3), model.initial, u, y)
        for runner in (scripted("late"), HostC(scripted("late").program, tmp_path))
    ]
    for python, c in zip(*runs, strict=True):
        assert_same_bits(python, c)

"""What a run is told when it leaves the certificate's assumptions."""

import numpy as np
import pytest

from rtobs.codegen.numba_printer import Compiled
from rtobs.estimators.supervisor.supervised import Supervisor
from rtobs.frame.status import Status
from rtobs.model.model import Model
from support.supervised import (
    SCRIPT_ROWS,
    certified,
    one_state,
    run_script,
    scripted,
    scripted_program,
    worst_case_runs,
)


def quiet_run(name, rows=SCRIPT_ROWS):
    model = certified(name)[0]
    return worst_case_runs(model, np.random.default_rng(0), rows, 1, noise=0.25)[0]


def flagged(status, flag):
    return np.flatnonzero(status & flag).tolist()


@pytest.mark.parametrize("name", ["bicycle", "late", "spring"])
def test_the_truth_passes_untouched_and_unflagged(name):
    u, y, truth = quiet_run(name)
    x, status = run_script(scripted(name), truth, truth[0], u, y)
    np.testing.assert_array_equal(x, truth.astype(np.float32))
    assert not status.any()


def test_an_outage_is_flagged_and_lets_the_inner_estimate_through_until_it_is_over():
    u, y, truth = quiet_run("bicycle")
    y[20:50] = np.nan
    x, status = run_script(scripted("bicycle"), truth + 1e3, truth[0], u, y)
    rows = flagged(status, Status.TOO_MANY_MISSED)
    assert rows == list(range(rows[0], rows[-1] + 1)) and 21 < rows[0] < 25 and 50 < rows[-1] < 70
    np.testing.assert_array_equal(x[rows], (truth[rows] + 1e3).astype(np.float32))
    assert (status[rows[-1] + 1 :] & Status.SUPERVISED).all() and abs(x - truth)[-1].max() < 10


def test_samples_that_always_come_off_schedule_are_flagged_and_spoil_nothing():
    u, y, truth = quiet_run("bicycle")
    y[:, 1:] = np.roll(y[:, 1:], 1, axis=0)
    y[0, 1:] = np.nan
    x, status = run_script(scripted("bicycle"), truth, truth[0], u, y)
    assert (status[6:] & Status.TOO_MANY_MISSED).all()
    np.testing.assert_array_equal(x, truth.astype(np.float32))


def test_extra_samples_do_not_reach_the_observer():
    u, y, truth = quiet_run("bicycle")
    plain, extra = (
        run_script(scripted("bicycle"), np.nan, truth[0], u, samples)
        for samples in (y, np.nan_to_num(y, nan=1e6))
    )
    np.testing.assert_array_equal(plain[0], extra[0])


def test_an_input_or_an_estimate_out_of_range_is_flagged():
    u, y, truth = quiet_run("spring")
    u[30], y[60:] = 1.01, 3.0
    _, status = run_script(scripted("spring"), np.nan, truth[0], u, y)
    rows = flagged(status, Status.OUT_OF_RANGE)
    assert rows[0] == 30 and rows[1] >= 60 and rows[-1] == len(y) - 1


def test_an_impossible_sample_is_flagged():
    u, y, truth = quiet_run("bicycle", 200)
    y[150, 0] += 5
    _, status = run_script(scripted("bicycle"), np.nan, truth[0], u, y)
    assert flagged(status, Status.LARGE_INNOVATION)[0] == 150


def test_an_undefined_input_restarts_the_observer_and_spares_the_estimate():
    model = Model.from_dict(one_state("x + sqrt(flow)", inputs={"flow": {"range": [0, 4]}}))
    compiled = Compiled(scripted_program(model, Supervisor.design(model)))
    u, truth = np.ones((SCRIPT_ROWS, 1)), np.arange(SCRIPT_ROWS, dtype=float)[:, None]
    u[40] = -1
    x, status = run_script(compiled, truth, truth[0], u, truth)
    assert status[40] & Status.RESET and status[41] & Status.TOO_MANY_MISSED
    np.testing.assert_array_equal(x, truth.astype(np.float32))


@pytest.mark.parametrize("calls", [["predict", "correct"], ["correct", "correct"]])
def test_a_skipped_or_repeated_correct_is_flagged(calls):
    compiled, (u, y, truth) = scripted("bicycle"), quiet_run("bicycle")
    state = compiled.new_state()
    compiled.call("init", state, truth[0])
    for name in calls:
        status, _ = compiled.call(name, state, *((u[0], y[0]) if name == "correct" else (u[0],)))
    assert status & Status.TOO_MANY_MISSED

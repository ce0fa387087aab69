"""The example `ahrs`, and what it and `ins` need of starts, memories and inputs."""

from dataclasses import replace

import numpy as np
import pytest

import rtobs
from rtobs.designs.design import Design
from rtobs.designs.tuning.excerpts import as_filter
from rtobs.designs.tuning.filter_replay import FilterReplay
from rtobs.designs.tuning.search import Objective
from rtobs.designs.tuning.tuner import run_batch
from rtobs.designs.tuning.variables import Variables
from rtobs.estimators.kalman.kinds import Ekf
from rtobs.frame.status import Status
from rtobs.training.data import Dataset, Run
from support.examples import example
from support.kalman import cart, log_of, runtime


@pytest.fixture(scope="module")
def waved():
    """A function from the field's factor, and the first row, to the errors in degrees."""
    model = example("ahrs")
    running, whole = rtobs.Runtime(Design(spec=model.spec, estimator=Ekf())), rtobs.simulate(model)

    def errors(factor, first=0):
        log = replace(whole, u=whole.u * np.where(np.arange(9) < 6, 1, factor))[first:]
        running.reset()
        run = running.run(log)
        return np.degrees(model.state_space.difference(run.x, log.truth)[:, :3]), run.status

    return errors


def test_ahrs_starts_by_itself_and_passes_a_magnet_in_any_unit(waved):
    errors, status = waved(1.0)
    assert abs(errors[300:]).max() < 2.5 and not status.any()
    for factor in (1e-6, 1e3):
        np.testing.assert_allclose(waved(factor)[0], errors, atol=0.01)


def test_ahrs_keeps_its_tilt_with_no_magnetometer(waved):
    errors, status = waved(0.0)
    assert not status.any() and np.ptp(errors[300:, 2]) < 5
    assert np.hypot(*errors[300:, :2].T).max() < 3


def test_ahrs_recovers_from_a_start_in_motion(waved):
    assert abs(waved(1.0, 1300)[0][-1000:]).max() < 5


def test_ahrs_is_as_accurate_as_it_says_in_its_own_simulation():
    model = example("ahrs")
    log = rtobs.simulate(model)
    run = rtobs.estimate(Design(spec=model.spec, estimator=Ekf()), log, details=True)
    errors = model.state_space.difference(run.x, log.truth)
    assert (np.sum(errors**2, axis=0) < 1.5**2 * np.sum(run.std**2, axis=0)).all()


def warmed(**simulation):
    state = {"rate": "0", "initial": "2 * first(air)", "initial_std": 0.01}
    sensor = {"measures": "heat", "value": "first(air)", "noise_std": 1e-4, "gate": False}
    spec = {"name": "warmed", "dt": 1.0, "inputs": {"air": {}}, "states": {"heat": state}}
    spec |= {"sensors": {"known": sensor}, "estimator": {"kind": "ekf"}}
    return rtobs.Model.from_dict(spec | {"simulation": {"inputs": {"air": "20 + t"}, **simulation}})


def test_the_simulated_plant_starts_from_the_formula_unless_it_has_its_own_start():
    for changes, expected in (({}, 40), ({"states": {"heat": {"initial": 3.0}}}, 3)):
        assert 0 < abs(rtobs.simulate(warmed(**changes), rows=2).truth[0, 0] - expected) < 0.05


def test_a_restart_in_tuning_remembers_the_start_of_its_log():
    model, log = warmed(), log_of(20 + np.arange(30.0)[:, None], np.zeros((30, 0)), 1)
    batch = Dataset(model, [log]).batch(None, [Run(0, slice(10, 30), np.array([21.0]))])
    replay = FilterReplay(Variables(as_filter(model.spec)))
    np.testing.assert_allclose(replay.run(replay.variables.start, batch)[0], 20, atol=1e-3)
    shipped = run_batch(Design(spec=model.spec, estimator=Ekf()), batch)
    np.testing.assert_allclose(shipped.x, 20, atol=1e-3)


def test_an_accuracy_is_missed_only_with_its_sample():
    spec = cart()[1] | {"inputs": {"u": {}, "accuracy": {"range": [1, 10]}}}
    spec["sensors"]["y"]["noise_std"] = "0.2 * accuracy"
    step = runtime(spec, kind="ekf")
    for accuracy, y, status in ((2, 0, 0), (np.nan, np.nan, 0), (np.nan, 0.1, Status.BAD_INPUT)):
        step.step([0, accuracy], [y])
        assert step.status == status


def test_ahrs_has_a_gradient_to_tune_by():
    model = example("ahrs")
    replay = FilterReplay(Variables(as_filter(model.spec)))
    objective = Objective(replay, Dataset(model, [rtobs.simulate(model, rows=1600)]).batch(), True)
    at = np.zeros(len(replay.variables))
    step = 1e-4 * replay.variables.is_parameter
    slope = (objective.value(at + step) - objective.value(at - step)) / 2
    assert objective.value_and_gradient(at)[1] @ step == pytest.approx(slope, rel=1e-3)

import numpy as np
import pytest
from scipy.optimize import approx_fprime

from rtobs.base.errors import InputError
from rtobs.designs.design import Design
from rtobs.designs.designer import build, design
from rtobs.designs.tuning.tuner import Tuner
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.simulation.simulator import Simulator
from rtobs.training.data import Dataset, simulated_logs
from support.tuning import lag, lag_log


def wheel(rate="0", **tables):
    states = {"a": {"rate": "w", "angle": True}, "w": {"rate": rate}, "idle": {"rate": "-idle"}}
    sensors = {"y": {"measures": "a", "noise_std": 0.1}}
    return Model.from_dict({"name": "m", "dt": 0.1, "states": states, "sensors": sensors} | tables)


@pytest.mark.parametrize(("by_run", "rms"), [(False, 7**0.5), (True, 2.5)])
def test_the_loss_is_the_mean_log_rmse_whatever_the_turn(by_run, rms):
    logs = [
        Log(np.zeros(n), np.zeros((n, 0)), np.zeros((n, 1)), np.tile([0, 0, np.nan], (n, 1)))
        for n in (10, 30)
    ]
    batch = Dataset(wheel(), logs).batch(by_run=by_run)
    x = np.repeat([1.0, 3.0], [10, 30])[:, None] * [0.1, 5, 9] + [4 * np.pi, 0, 0]
    np.testing.assert_allclose(batch.rmse(x), [0.1 * rms, 5 * rms, np.nan])
    loss, slope = batch.loss(x)
    assert loss == pytest.approx(np.log(0.5 * rms**2) / 2)
    expected = approx_fprime(x.ravel(), lambda flat: batch.loss(flat.reshape(x.shape))[0])
    np.testing.assert_allclose(slope.ravel(), expected, atol=1e-6)


def test_no_training_run_is_one_that_reports_use():
    model = lag(0.3, 0.5)
    trained, shown = (simulated_logs(model, 600, 3, training=flag) for flag in (True, False))
    np.testing.assert_array_equal(shown[0].y, Simulator(model).run(0, 200).y)
    assert len({log.y.tobytes() for log in trained + shown}) == 6


def test_a_stored_kind_is_refused_for_a_model_that_it_does_not_support():
    spec = wheel("-delayed(w, 0.3)", estimator={"kind": "ekf"}).spec
    with pytest.raises(InputError, match=r'delayed states. Use kind = "adaptive"'):
        Design(spec=spec, estimator={"kind": "ekf"}).program()


def test_noise_is_tuned_beside_a_generated_controller_which_only_observers_have():
    def controlled(kind):
        spec = lag(0.3, 3.0, kind=kind).spec.model_dump(exclude_none=True)
        return Model.from_dict(spec | {"controller": {"kind": "network"}})

    with pytest.raises(InputError, match=r'controller.kind. Use kind = "luenberger" or "neural"'):
        design(controlled("ekf"))
    tuner = Tuner(controlled("luenberger"), [lag_log(lag(0.3, 0.5))], build)
    assert tuner.can_filter

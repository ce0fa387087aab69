"""The supervisor must cost a sound estimator nothing."""

import numpy as np
import pytest

from rtobs.designs.designer import build
from rtobs.designs.runtime import Runtime
from rtobs.frame.status import Status
from rtobs.logs.accuracy import errors
from rtobs.model.model import Model
from rtobs.simulation.simulator import Simulator
from support.supervised import bicycle

CIRCLING = {"inputs": {"steer": "0.1"}}


def plain():
    return bicycle() | {"simulation": CIRCLING}, {}


def outliers():
    """With every sensor on every step, an outlier moves the observer by nearly its whole size."""
    robust = {"loss": "huber", "period": 0.2}
    spec = bicycle(east=robust, north=robust, compass=robust)
    return spec | {"simulation": CIRCLING | {"outliers": {"fraction": 0.1, "size": 100}}}, {}


def lane():
    spec = bicycle(north={"noise_std": 0.5})
    spec["states"]["y"] |= {"bounds": [-0.3, 0.3], "initial_std": 0.1}
    steering = {"inputs": {"steer": "max(-0.5, min(0.5, -y - 1.2 * heading))"}}
    return spec | {"simulation": steering}, {"truncate": True}


def gaps():
    """A fast loop, in which an allowed outage is long enough for two predictions to part."""
    rates = {"angle": "speed", "speed": "load", "load": "0"}
    states = {name: {"rate": rate} for name, rate in rates.items()}
    states["load"]["noise_std"] = 1.2
    sensors = {"encoder": {"measures": "angle", "noise_std": 1e-3}}
    return {"name": "joint", "dt": 1e-3, "states": states, "sensors": sensors, "simulation": {}}, {}


def rmse_and_status(spec, logs, **keys):
    model = Model.from_dict(spec | {"estimator": {"kind": "ekf", **keys}})
    runtime, squares, status = Runtime(build(model)), [], []
    for log in logs:
        runtime.reset()
        estimates = runtime.run(log)
        squares.append(errors(model, estimates.x.astype(float), log.truth) ** 2)
        status.append(estimates.status)
    return np.sqrt(np.mean(squares)), np.array(status)


@pytest.mark.parametrize("scenario", [plain, outliers, lane, gaps])
def test_supervision_keeps_the_accuracy(scenario):
    spec, keys = scenario()
    simulator = Simulator(Model.from_dict(spec))
    logs = [simulator.run(number, 1000) for number in range(20)]
    for log in logs if scenario is gaps else ():
        log.y[900:960] = np.nan
    alone, _ = rmse_and_status(spec, logs, **keys)
    held, status = rmse_and_status(spec, logs, certify=True, **keys)
    assert held <= 1.01 * alone
    assert (status & Status.SUPERVISED > 0).mean() < 0.005
    assert scenario is not plain or not status.any()


def test_it_rescues_an_ekf_that_has_stopped_listening():
    """Told that its first estimate is exact and that nothing moves, the EKF never learns."""
    spec = {
        "name": "stuck",
        "dt": 0.1,
        "states": {"x": {"next": "x", "initial_std": 0.0, "noise_bound": 0.01}},
        "sensors": {"probe": {"measures": "x", "noise_std": 0.01}},
    }
    for certify, expected in ((False, 0.0), (True, 5.0)):
        runtime = Runtime(
            build(Model.from_dict(spec | {"estimator": {"kind": "ekf", "certify": certify}}))
        )
        for _ in range(300):
            (x,) = runtime.step([], [5.0])
        assert x == pytest.approx(expected, abs=1e-3)
        assert bool(runtime.status & Status.SUPERVISED) == certify

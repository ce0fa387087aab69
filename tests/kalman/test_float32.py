"""What single precision breaks in a textbook filter."""

import numpy as np
import pytest

from rtobs.frame.status import Status
from support.kalman import cart, log_of, runtime

pytestmark = pytest.mark.parametrize("kind", ["ekf", "mhe"])


def test_a_vague_start_and_a_long_outage_leave_the_covariance_right(kind):
    vague = {"initial_std": 1e3}
    plant, spec = cart(density=1e-6, sensor_std=1e-3, p=vague, v=vague)
    plant.p0 = 1e6 * np.eye(2)
    y = 1e-3 * np.random.default_rng(0).standard_normal((200_100, 1))
    y[50:-50] = np.nan
    log = log_of(np.zeros_like(y), y, 2)
    single = runtime(spec, kind=kind).run(log, details=True)
    assert (single.std > 0).all()
    assert not single.status.any()
    # A start from nothing is what the end of the outage amounts to as well.
    x, std = plant.filtered(log[:50])
    np.testing.assert_allclose(single.std[:50], std, rtol=0.01)
    assert (abs(single.x[:50] - x) < 0.05 * std).all()
    x, std = plant.filtered(log[-50:])
    np.testing.assert_allclose(single.std[-48:], std[2:], rtol=0.01)
    assert (abs(single.x[-48:] - x[2:]) < 0.1 * std[2:]).all()


def test_an_unstable_plant_restarts_when_its_covariance_overflows(kind):
    spec = {
        "name": "unstable",
        "dt": 1.0,
        "states": {"x": {"next": "1.5 * x", "noise_std": 0.1}},
        "sensors": {"y": {"measures": "x", "noise_std": 0.1}},
    }
    y = np.r_[np.full(1000, np.nan), 2.0][:, None]
    result = runtime(spec, kind=kind).run(log_of(np.zeros((len(y), 0)), y, 1), details=True)
    assert set(result.status.tolist()) == {0, Status.RESET}
    assert (np.isfinite(result.std) & (result.std > 0)).all()
    assert result.x[-1, 0] == pytest.approx(2.0, abs=0.05)


def test_slow_changes_add_up_and_angles_outlast_many_turns(kind):
    spec = {
        "name": "slow",
        "dt": 1.0,
        "inputs": {"turn": {}},
        "states": {
            "charge": {"next": "charge + 1e-6", "initial": 1000.0},
            "angle": {"next": "angle + turn", "angle": True},
        },
        "sensors": {"y": {"measures": "charge", "noise_std": 1.0}},
    }
    rows, turn = 400_001, 0.25
    log = log_of(np.full((rows, 1), turn), np.full((rows, 1), np.nan), 2)
    charge, angle = (
        runtime(spec, kind=kind, **({"horizon": 3} if kind == "mhe" else {})).run(log).x[-1]
    )
    assert charge == pytest.approx(1000.4, abs=2e-3)
    assert abs(np.angle(np.exp(1j * (float(angle) - turn * (rows - 1))))) < 2e-4

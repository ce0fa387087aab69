"""The user's own equations, against the same recursions in NumPy and SciPy."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import rtobs

TRACKER = {
    "name": "tracker",
    "dt": 0.001,
    "inputs": {"encoder": {"range": [-4, 4]}},
    "define": {"slip": "wrap(encoder - phase)"},
    "states": {
        "phase": {"next": "phase + dt * (speed + 120 * slip)", "angle": True},
        "speed": {"next": "speed + dt * 3600 * slip"},
    },
    "estimator": {"kind": "custom"},
}


def wrap(angle):
    return np.angle(np.exp(1j * angle))


def test_a_phase_locked_loop_is_its_recursion_and_has_the_targets_bits():
    design, t = rtobs.design(rtobs.Model.from_dict(TRACKER)), 0.001 * np.arange(1000)
    encoder, rows = wrap(40 * t), [(0.0, 0.0)]
    for sample in encoder[:-1]:
        phase, speed = rows[-1]
        slip = wrap(sample - phase)
        rows.append((phase + 0.001 * (speed + 120 * slip), speed + 3.6 * slip))
    x = rtobs.estimate(design, {"t": t, "encoder": encoder}).x
    assert abs(wrap(x - rows)).max() < 1e-3 and x[-1, 1] == pytest.approx(40, abs=0.01)
    assert not design.notes
    result = rtobs.run_hil(design, steps=100)
    assert result.passed and not result.summary["certified"]
    assert not result.summary["accuracy"]["rmse"]


@pytest.mark.parametrize(("inputs_act", "word"), [("after", "lags"), ("before", "leads")])
def test_a_loop_written_with_rates_says_how_far_it_trails(inputs_act, word):
    states = {"phase": {"rate": "speed + 120 * slip"}, "speed": {"rate": "3600 * slip"}}
    spec = TRACKER | {"states": states, "inputs_act": inputs_act, "inputs": {"encoder": {}}}
    design, t = rtobs.design(rtobs.Model.from_dict(spec)), 0.001 * np.arange(500)
    ahead = rtobs.estimate(design, {"t": t, "encoder": 4 * t}).x[-1, 0] / 4 - t[-1]
    assert ahead == pytest.approx(0.0005 if word == "leads" else -0.0005, rel=0.05)
    assert any(f"{word} it by a further 0.0005 s" in note for note in design.notes)


def test_a_mahony_filter_finds_the_tilt_and_the_bias():
    spec = {
        "name": "mahony",
        "dt": 0.01,
        "inputs_act": "before",
        "inputs": {"gyro": {"size": 3}, "accel": {"size": 3}},
        "define": {"error": "cross(accel / norm(accel), unrotate(attitude, [0, 0, 1]))"},
        "states": {
            "attitude": {"rotation": True, "rate": "gyro - bias + 2 * error"},
            "bias": {"size": 3, "rate": "-error"},
        },
        "estimator": {"kind": "custom"},
    }
    up = Rotation.from_rotvec([0.4, -0.3, 0]).inv().apply([0, 0, 1])
    bias = np.cross(up, [0.02, 0.01, 0])
    runtime = rtobs.Runtime(rtobs.design(rtobs.Model.from_dict(spec)))
    for _ in range(2000):
        x = runtime.step([*bias, *(9.81 * up)], [])
    found = Rotation.from_quat(np.roll(x[:4], -1)).inv().apply([0, 0, 1])
    np.testing.assert_allclose(found, up, atol=1e-4)
    np.testing.assert_allclose(np.cross(up, x[4:] - bias), 0, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sensors": {"y": {"measures": "speed", "noise_std": 1}}}, "takes none"),
        ({"estimator": {"kind": "ekf"}}, "sensors: is missing"),
        ({"states": {"phase": {"rate": "slip", "noise_std": 1}}}, "takes no noise"),
    ],
)
def test_what_it_would_ignore_is_refused(change, message):
    with pytest.raises(rtobs.InputError, match=message):
        rtobs.design(rtobs.Model.from_dict(TRACKER | change))

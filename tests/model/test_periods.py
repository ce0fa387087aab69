import math

import numpy as np
import pytest

import rtobs
from rtobs.base.errors import CheckFailed, InputError
from rtobs.codegen.graph import numbers
from rtobs.designs.designer import build
from rtobs.designs.migrations import to_version_2
from rtobs.logs.log import Log
from support.specs import model_of

TAU = math.tau


def shaft(sensor, kind="ekf", turn=TAU, **state):
    states = {
        "a": {"rate": "w", "angle": True, "initial_std": 0.002 * turn} | state,
        "w": {"rate": "0", "noise_std": 0.02 * turn, "initial": turn, "initial_std": 0.01 * turn},
    }
    estimator = {"kind": "ekf", "certify": True} if kind == "certified" else {"kind": kind}
    return model_of(states, {"y": sensor}, dt=0.005, estimator=estimator)


@pytest.mark.parametrize(
    ("sensor", "state", "periods"),
    [
        ("a + 0.01 * sin(a)", {}, (TAU, TAU)),
        ("-a", {"unit": "°"}, (360, 360)),
        ("a", {"unit": "rad (electrical)"}, (TAU, TAU)),
        ("4096 * a", {"unit": "rev"}, (1, 4096)),
        ("a * 180 / pi", {}, (TAU, 360)),
        ("a * 1000 / (2 * pi)", {}, (TAU, 1000)),
        ({"measures": "57.3 * a", "noise_std": 1.0}, {}, (TAU, 360)),
        ({"measures": "a * 4096 / (2 * pi)", "angle": True}, {}, (TAU, 4096)),
        ({"measures": "7 * a", "angle": True}, {}, (TAU, TAU)),
        ({"measures": "0.3 * a", "unit": "m"}, {}, (TAU, 0.3 * TAU)),
        ("a / 4", {}, (TAU, TAU / 4)),
        ("wrap(7 * a) + w", {}, (TAU, TAU)),
        ("(7 * a) % (14 * pi)", {}, (TAU, 7 * TAU)),
        ("0.5 * (a % 256)", {"angle": False}, (0, 128)),
        ("a % 1", {"angle": False}, (0, 1)),
        ("a - a % 5", {"angle": False}, (0, 0)),
        ({"measures": "a", "angle": True, "unit": "deg"}, {"angle": False}, (0, 360)),
        ("atan2(w, 2 + w) - a", {}, (TAU, TAU)),
        ("atan2(w, a) * 180 / pi", {"angle": False}, (0, 360)),
        ("atan(a) + asin(w) + acos(w) + atan2(a, hypot(a, w))", {"angle": False}, (0, 0)),
        ("sin(a)", {}, (TAU, 0)),
        ({"measures": "7 * a", "wraps": False}, {}, (TAU, 0)),
        ("2 * a", {"range": [-1, 1]}, (TAU, 0)),
    ],
)
def test_periods_follow_from_units_and_equations(sensor, state, periods):
    model = shaft(sensor, **state)
    model.periods.require_clear()
    assert (model.state_space.periods[0], *model.sensor_space.periods) == pytest.approx(periods)


@pytest.mark.parametrize(
    ("sensor", "state", "reason"),
    [
        ("7 * a", {}, r"unclear whether.*\(7 \* a\) % \(7 \* 2 \* pi\)"),
        ({"measures": "2.5 * a", "angle": True}, {}, "whole turns that the estimate does not keep"),
        ({"measures": "a / 100", "angle": True}, {}, "whole turns that the estimate does not keep"),
        ({"measures": "a", "unit": "deg"}, {}, "Check the units"),
        ("a % 100", {}, "wrap after 100 and 6.28"),
        ("a", {"unit": "counts"}, "a whole turn in 'counts' is not known"),
        ("sin(a * pi / 180)", {}, "Check the unit of a"),
        ("sin(a)", {"unit": "deg"}, "take radians"),
        ("a * w", {}, "changes when a drops a whole turn"),
        ("a % w", {"angle": False}, "must be a constant"),
    ],
)
def test_what_is_ambiguous_opens_but_is_not_designed(sensor, state, reason):
    model = shaft(sensor, **state)
    with pytest.raises(InputError, match=reason):
        build(model)


def test_a_wrapped_term_does_not_make_its_sum_wrap():
    error = "wrap(u - phase)"
    states = {
        "phase": {"next": f"wrap(phase + dt * speed + 0.1 * {error})"},
        "speed": {"next": f"speed + 0.5 * {error}"},
        "place": {"next": "(place + dt * speed + 5) % 10 - 5"},
    }
    model = model_of(states, {"y": "speed + 0.05 * wrap(phase)"}, inputs={"u": {}})
    model.periods.require_clear()
    assert model.state_space.periods.tolist() == [TAU, 0, 10]
    assert not any(model.state_space.centres) and not model.sensor_space.wraps.any()
    following = numbers(model.dynamics.equations, model.bind([-3.0, 0.0, 1.0], [3.0]))
    assert following == pytest.approx([-3 + 0.1 * (6 - TAU), 0.5 * (6 - TAU), 1])


def test_two_angles_on_one_spring_need_their_difference_wrapped():
    def pair(twist):
        angles = {name: {"rate": "w", "angle": True} for name in "ab"}
        return model_of(angles | {"w": f"-3 * {twist}"}).periods

    pair("wrap(a - b)").require_clear()
    with pytest.raises(InputError, match=r"wrap\(a - b\)"):
        pair("(a - b)").require_clear()


SHAFTS = {
    "degrees": ({"measures": "a"}, {"unit": "deg"}, 360, 1, 360),
    "counts": ({"measures": "a * 1000 / (2 * pi)"}, {}, TAU, 1000 / TAU, 1000),
    "gear": ({"measures": "a / 3", "angle": True}, {}, TAU, 1 / 3, TAU),
    "counter": ({"measures": "a % 256"}, {"angle": False}, 256, 1, 256),
    "counting": ({"measures": "a"}, {"rate": None, "next": "(a + dt * w) % 256"}, 256, 1, 256),
}
KINDS = ["ekf", "mhe", "luenberger"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [*((n, k) for n in SHAFTS for k in KINDS), ("counts", "adaptive"), ("gear", "certified")],
)
def test_a_shaft_is_followed_through_its_turns(name, kind):
    sensor, state, turn, factor, modulus = SHAFTS[name]
    std = 0.001 * turn * factor
    model = shaft(sensor | {"noise_std": std}, kind, turn, **state)
    t = 0.005 * np.arange(1500)
    y = (factor * turn * t + std * np.random.default_rng(0).normal(size=len(t))) % modulus
    truth = turn * np.c_[t, 1 + 0 * t]
    got = rtobs.estimate(build(model), Log(t, np.zeros((len(t), 0)), y[:, None], truth))
    error = model.state_space.difference(got.x, truth) / turn
    assert (abs(error).max(axis=0) < [0.003, 0.03]).all()
    assert np.mean(got.status != 0) < 0.01
    if name == "counting":
        assert 0 <= got.x[:, 0].min() < 2 and 254 < got.x[:, 0].max() <= 256


def test_a_ratio_that_float32_rounds_too_far_has_no_certificate():
    sensor = {"measures": "a * 2**23 / (2 * pi)", "noise_std": 0.5}
    with pytest.raises(CheckFailed, match="float32 rounds the ratio"):
        build(shaft(sensor, "luenberger"))


def test_a_certificate_of_the_first_format_keeps_its_sensors_unwrapped():
    states = {"a": {"rate": "-a", "angle": True}, "b": {"rate": "-b"}}
    measures = {"plain": "a + b", "scaled": "a * 180 / pi", "bearing": "atan2(a, b)"}
    sensors = {name: {"measures": text, "noise_std": 0.1} for name, text in measures.items()}
    spec = {"name": "old", "dt": 0.01, "states": states, "sensors": sensors}
    migrated = to_version_2({"spec": spec, "estimator": {"supervisor": {"any": 1}}})
    assert rtobs.Model.from_dict(migrated["spec"]).sensor_space.periods.tolist() == [TAU, 0, 0]


def test_a_simulated_counter_wraps_where_the_real_one_does():
    y = rtobs.simulate(shaft("a % 256", turn=256, angle=False), rows=1000).y
    assert 0 <= y.min() < 3 and 253 < y.max() <= 256


def test_a_bearing_is_followed_across_its_cut():
    states = {"n": {"rate": "0", "noise_std": 0.1, "initial_std": 0.1}}
    sensor = {"measures": "atan2(n, -5) * 180 / pi + 10", "noise_std": 0.3}
    t = 0.1 * np.arange(600)
    truth = 0.3 * np.sin(0.2 * t)[:, None]
    y = (np.degrees(np.arctan2(truth, -5)) + 10) % 360
    design = build(model_of(states, {"y": sensor}, dt=0.1, estimator={"kind": "ekf"}))
    assert abs(rtobs.estimate(design, Log(t, y[:, :0], y, truth)).x - truth).max() < 0.02

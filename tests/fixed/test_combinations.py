"""Fixed point together with angles, starts from a sample and settable parameters."""

import math

import numpy as np
import pytest

from rtobs.base.errors import InputError
from rtobs.codegen.fixed.lowering import quantise
from rtobs.codegen.fixed.real_units import decoded, encoded
from rtobs.codegen.fixed.scales import Scale
from rtobs.codegen.numba_printer import Compiled
from rtobs.codegen.precision import FIXED32
from rtobs.codegen.program import Program
from rtobs.designs.designer import build
from rtobs.designs.runtime import Runtime
from support.specs import model_of

FIXED = {"kind": "luenberger", "precision": "fixed32"}


def spring(precision, angle):
    state = {"rate": "5 * (4 - a)", "angle": angle, "range": [2, 5], "noise_std": 0.001}
    sensors = {"y": {"measures": "a", "angle": True}}
    return model_of({"a": state}, sensors, estimator=FIXED | {"precision": precision})


@pytest.mark.parametrize(("precision", "angle"), [("float32", True), ("fixed32", False)])
def test_a_first_sample_starts_on_the_turn_of_the_range(precision, angle):
    runtime = Runtime(build(spring(precision, angle)))
    for _ in range(5):
        (estimate,) = runtime.step([], [4 - math.tau])
        assert estimate == pytest.approx(4 - math.tau * angle, abs=1e-3)
        assert not runtime.status


def test_what_would_wrap_unseen_by_the_certificate_is_refused():
    with pytest.raises(InputError, match=r"states\.a: .*Remove angle = true"):
        build(spring("fixed32", True))
    states = {"x": {"rate": "wrap(u) - x", "range": [-5, 5], "noise_std": 0.01}}
    with pytest.raises(InputError, match="no certificate for floor, wrap or %"):
        build(model_of(states, inputs={"u": {"range": [-9, 9]}}, estimator=FIXED))


def test_a_state_far_from_zero_gathers_no_bias():
    heat = {"rate": "0.02 * (air - T) / mass", "range": [280, 360], "noise_std": 0.05}
    inputs = {"air": {"range": [290, 330]}, "mass": {"range": [0.4, 3]}}
    sensors = {"y": {"measures": "log(T / 300)", "noise_std": 0.001}}
    model = model_of({"T": heat}, sensors, inputs=inputs, dt=0.5, estimator=FIXED)
    for kelvins in (295, 310, 325):
        runtime = Runtime(build(model), [kelvins])
        for _ in range(200):
            (estimate,) = runtime.step([kelvins, 1], [math.log(kelvins / 300)])
        assert estimate == pytest.approx(kelvins, abs=0.005)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_an_innovation_is_right_in_any_unit(unit):
    state = {"rate": "-x", "range": [-5, 5], "noise_std": 0.1}
    sensors = {"y": {"measures": f"{unit} * x", "noise_std": 0.1 * unit}}
    runtime = Runtime(build(model_of({"x": state}, sensors, estimator=FIXED)), [1])
    runtime.correct([], [1.25 * unit])
    assert runtime.innovation / unit == pytest.approx(0.25, abs=1e-3)


def test_a_sample_has_room_for_any_angle():
    states = {"a": {"rate": "0", "angle": True, "range": [-0.1, 0.1], "noise_std": 0.01}}
    sensors = {"y": {"measures": "a", "angle": True}, "z": "0.1 * sin(a)"}
    program = build(model_of(states, sensors, estimator=FIXED)).program()
    assert decoded(program, "y", encoded(program, "y", [0, 0.15]))[1] == pytest.approx(0.15)


def test_bounds_hold_at_the_corners_of_a_sensors_settable_gain():
    parameters = {
        "gain": {"value": 1, "settable": True, "range": [0.8, 3]},
        "leak": {"value": 1, "settable": True, "range": [0.5, 2]},
    }
    states = {"x": {"rate": "u - leak * x", "range": [-5, 5], "noise_std": 0.01}}
    tables = {"inputs": {"u": {"range": [-1, 1]}}, "parameters": parameters, "estimator": FIXED}
    fixed = build(model_of(states, {"y": "gain * x"}, **tables))
    claim, misread = fixed.verify(), fixed.model.noise.sensor_bound[0]
    for gain, leak in fixed.model.settable.corners(4):
        runtime, x, kept = Runtime(fixed), 4.9, math.exp(-leak * 0.01)
        runtime.set_parameters([gain, leak])
        runtime.reset([x])
        for _ in range(200):
            (estimate,) = runtime.step([1], [gain * x - misread])
            assert abs(estimate - x) <= claim.error_bounds["x"] and not runtime.status
            x = kept * x + (1 - kept) / leak + claim.disturbance_bounds["x"]


def test_a_value_that_both_sides_of_a_branch_store_is_kept():
    program = Program("same", FIXED32)
    program.scales = {"v": [Scale.filling(3.9, 2.0**-20)] * 2}

    def work(v, out):
        (a, b), kept = v.read(), program.local("kept", initial=1.0)
        with program.when(a > b):
            kept.set(a)
        with program.otherwise():
            kept.set(a)
        program.forget(kept)
        out.write(kept.get())

    program.function("work", work, {"v": 2}, {"out": 1})
    whole = quantise(program, 8).program
    compiled = Compiled(whole)
    _, (out,) = compiled.run("work", compiled.new_state(), 1, encoded(whole, "v", [[3, 2]]))
    np.testing.assert_allclose(decoded(whole, "out", out), 3, atol=1e-6)

"""Large models get loops that skip zeros. They must still be the same filter."""

import numpy as np
import pytest

import rtobs
from rtobs.codegen import matrices as structure
from rtobs.codegen import ops
from rtobs.codegen.expr import as_exprs, symbol
from rtobs.codegen.graph import numbers, ordered
from rtobs.estimators.kalman.identities import without_mirrored_sines
from support.host_c import HostC, assert_same_bits
from support.kalman import LinearPlant, corrected, runtime


def banded(n):
    """Each state pulls on its neighbours. Every other one has noise, every fourth a sensor."""
    a = 0.8 * np.eye(n) + 0.1 * np.eye(n, k=1) - 0.05 * np.eye(n, k=-1)
    c, noise = np.eye(n)[1::4], 0.1 * (np.arange(n) % 2)
    return LinearPlant(a, np.eye(n)[0], c, np.zeros(len(c)), noise, np.full(len(c), 0.05))


@pytest.mark.parametrize(("precision", "tolerance"), [("float64", 1e-9), ("float32", 1e-4)])
def test_a_banded_plant_is_smoothed_exactly_and_its_c_agrees(precision, tolerance, tmp_path):
    plant = banded(18)
    estimator, log = runtime(plant.spec(precision), kind="mhe", horizon=3), plant.simulate(0, 12)
    rows = corrected(estimator, log)
    for k, (_, _, window) in enumerate(rows):
        np.testing.assert_allclose(window, plant.smoothed(log[: k + 1])[-4:], atol=tolerance)
    host = HostC(estimator.program, tmp_path, ["-O0"])
    state = host.new_state()
    host.call("init", state, np.zeros(plant.n))
    _, (x,) = host.run("step", state, len(log), log.u, log.y)
    assert_same_bits(x, np.array([row[0] for row in rows]))


def test_loops_match_unrolled_code_where_sub_steps_widen_the_jacobian(monkeypatch):
    # One RK4 sub-step carries a state four places along, so the last needs two to feel the first.
    states = {"x0": {"next": "0.9 * x0", "noise_std": 0.3}}
    for i in range(1, 9):
        states[f"x{i}"] = {"rate": f"2 * sin(x{i - 1} - x{i}) - sin(x{i} - x{i - 1})"}
    sensors = {"y": {"measures": "x8", "noise_std": 0.1}}
    spec = {"name": "relay", "dt": 1.0, "states": states, "sensors": sensors}
    unrolled = runtime(spec, kind="ekf", precision="float64")
    monkeypatch.setattr(structure, "LARGEST_UNROLLED_ONCE", 0)
    looped = runtime(spec, kind="ekf", precision="float64")
    assert looped.model.dynamics.substeps > 1
    assert looped.state.nbytes > unrolled.state.nbytes
    log = rtobs.simulate(looped.model, rows=10)
    found, expected = (each.run(log, details=True) for each in (looped, unrolled))
    np.testing.assert_allclose(found.x, expected.x, atol=1e-8)
    np.testing.assert_allclose(found.std, expected.std, rtol=1e-8)


def test_mirrored_sines_are_shared_and_keep_their_values():
    a, b = symbol("a"), symbol("b")
    given = as_exprs([ops.sin(a - b), ops.sin(b - a), ops.cos(b - a), ops.cos(a - b)])
    shared, point = without_mirrored_sines(given), {a: 0.3, b: 1.1}
    assert sum(node.op in ("sin", "cos") for node in ordered(shared)) == 2
    np.testing.assert_allclose(numbers(shared, point), numbers(given, point))

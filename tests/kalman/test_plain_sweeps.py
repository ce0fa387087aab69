"""An MHE with a plain covariance must find the window that the factored one does."""

import numpy as np
import pytest

import rtobs
from rtobs.base.errors import InputError
from rtobs.designs.designer import build
from rtobs.designs.runtime import Runtime
from rtobs.hil.calls import Calls
from rtobs.hil.session import run_on_board
from support.kalman import LinearPlant, corrected

PENDULUM = {
    "name": "pendulum",
    "dt": 0.02,
    "inputs": {"u": {}},
    "states": {
        "p": {"rate": "v", "initial": 0.3, "initial_std": 0.3},
        "v": {"rate": "u - 4 * sin(p) - 3 * p - v", "noise_std": 0.5, "initial_std": 1},
    },
    "sensors": {
        "angle": {"measures": "-2 * p", "noise_std": 0.001},
        "mixed": {"measures": "sin(p) + v", "noise_std": 0.1, "loss": "huber"},
    },
}


def designed(spec, **keys):
    estimator = spec.get("estimator", {}) | {"kind": "mhe", "horizon": 4} | keys
    return build(rtobs.Model.from_dict(spec | {"estimator": estimator}))


@pytest.fixture(scope="module")
def pendulums():
    plain, factored = designed(PENDULUM), designed(PENDULUM, covariance="factored")
    assert plain.estimator.short_cuts.is_plain
    assert not factored.estimator.short_cuts.is_plain
    return plain, factored, rtobs.simulate(plain.model, rows=60)


def test_a_linear_window_is_the_textbook_smoothers_with_late_and_missing_samples():
    a = [[0.9, 0.3, 0], [-0.2, 0.7, 0.1], [0, 0.4, 0.5]]
    c = [[1, 0.5, 0], [0, 0, 2]]
    plant = LinearPlant(a, [0, 1, 0.5], c, [0.2, 0], [0.1, 0.2, 0.1], [0.2, 0.1], [0, 2])
    spec = plant.spec()
    spec["sensors"] = {name: each | {"gate": False} for name, each in spec["sensors"].items()}
    design, log = designed(spec), plant.simulate(0, 16)
    assert design.estimator.short_cuts.is_plain
    for k, (_, _, window) in enumerate(corrected(Runtime(design), log)):
        np.testing.assert_allclose(window, plant.smoothed(log[: k + 1])[-5:], atol=1e-9)


def test_a_nonlinear_window_is_the_factored_ones(pendulums):
    plain, factored, log = pendulums
    log = log[:]
    log.y[20:40], log.y[::3, 0] = np.nan, np.nan
    found, expected = (corrected(Runtime(each), log) for each in (plain, factored))
    std = Runtime(factored).run(log, details=True).std
    for (_, _, ours), (_, _, theirs), scale in zip(found, expected, std, strict=True):
        assert (abs(ours - theirs) < 0.02 * scale).all()


def test_samples_may_come_in_separate_calls_and_in_any_order(pendulums):
    plain, factored, log = pendulums
    windows = []
    for runtime in map(Runtime, (plain, factored)):
        for u, y in zip(log.u[:10], np.nan_to_num(log.y[:10]), strict=True):
            runtime.predict(u)
            runtime.correct(u, [np.nan, y[1]])
            runtime.correct(u, [y[0], np.nan])
        windows.append(runtime.call("window")[0])
    np.testing.assert_allclose(*windows, atol=1e-3)


def test_the_c_has_the_same_bits(pendulums):
    plain, _, log = pendulums
    calls = [Calls.once("init", plain.model.initial), Calls({"step": (log.u, log.y)})]
    assert run_on_board(plain.program(), calls).matches


def test_a_discount_keeps_the_factors(pendulums):
    discounted = designed(PENDULUM, discount=0.9)
    assert not discounted.estimator.short_cuts.is_plain
    forged = discounted.estimator.changed(short_cuts=pendulums[0].estimator.short_cuts)
    with pytest.raises(InputError, match="short_cuts"):
        discounted.changed(estimator=forged).program()


def test_a_factored_window_takes_the_sparse_jacobian_and_stays_by_the_exact_one(pendulums):
    _, factored, log = pendulums
    exact = designed(PENDULUM, covariance="factored", jacobian="exact")
    assert factored.estimator.short_cuts.pruning and not exact.estimator.short_cuts.pruning
    found, expected = (Runtime(each).run(log, details=True) for each in (factored, exact))
    assert (abs(found.x - expected.x) < 0.02 * expected.std).all()
    np.testing.assert_allclose(found.std, expected.std, rtol=0.01)

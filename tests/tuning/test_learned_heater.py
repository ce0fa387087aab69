"""A heated block with a slow probe, whose fan the model knows nothing of."""

import numpy as np
import pytest
from scipy.linalg import expm

import rtobs
from rtobs.designs.designer import tune
from rtobs.designs.tuning.findings import FitSummary
from rtobs.designs.tuning.learning import choosing, learner

DT = 2.0
HEATER = {
    "name": "heater",
    "dt": DT,
    "parameters": {
        name: {"value": guess, "fit": True}
        for name, guess in (("capacity", 60.0), ("resistance", 8.0), ("lag", 5.0))
    },
    "inputs": {"power": {"range": [0, 40]}, "fan": {"range": [0, 1]}},
    "networks": {"loss": {"hidden": [3]}},
    "states": {
        "block": {
            "rate": "(power - block / resistance - loss(block, fan)) / capacity",
            "noise_std": 0.05,
            "initial_std": 20,
        },
        "probe": {"rate": "(block - probe) / lag"},
    },
    "sensors": {"reading": {"measures": "probe", "noise_std": 0.2}},
    "estimator": {"kind": "ekf"},
}


def run(model, seed, start=0.0, rows=1040):
    rng, x = np.random.default_rng(seed), np.full((rows + 1, 2), start)
    power, fan = rng.uniform(0, 40, rows // 32 + 1), rng.integers(0, 6, rows // 52) / 5
    u = np.c_[np.repeat(power, 32)[:rows], np.repeat(fan, 52)]
    for k, (watts, speed) in enumerate(u):
        cooling = 1 / 11 + 0.28 * speed**0.7
        rates = np.array([[-cooling / 42, 0, watts / 42], [1 / 7.5, -1 / 7.5, 0], [0, 0, 0]])
        x[k + 1] = expm(DT * rates)[:2] @ [*x[k], 1]
    return rtobs.log_from_arrays(model, x[:-1, 1] + 0.15 * rng.normal(size=rows), u), x[:-1, 0]


def tuned_from_a_hot_start():
    model = rtobs.Model.from_dict(HEATER)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choosing, "_WORK", 3e4)  # Fewer starts, to be quick.
        return tune(model, run(model, 1, start=70.0)[0])


@pytest.fixture(scope="module")
def fit():
    return tuned_from_a_hot_start()


@pytest.fixture(scope="module")
def from_a_hot_start(fit):
    return fit.design


def test_a_wrong_start_does_not_swap_the_time_constants(from_a_hot_start):
    fitted = from_a_hot_start.spec.parameters
    assert fitted["capacity"].value == pytest.approx(42, rel=0.1)
    assert fitted["lag"].value == pytest.approx(7.5, rel=0.4)
    log, block = run(from_a_hot_start.model, 9)
    assert np.std(rtobs.estimate(from_a_hot_start, log).x[100:, 0] - block[100:]) < 1.5


def test_the_process_noise_covers_the_networks_errors_on_new_rows(from_a_hot_start, monkeypatch):
    assert any("process noise is raised" in note for note in from_a_hot_start.notes)
    monkeypatch.setattr(learner, "as_if_unseen", lambda *_: [])
    trusting = tuned_from_a_hot_start().design
    log, block = run(trusting.model, 9)
    ours, theirs = (
        np.std(rtobs.estimate(a, log).x[100:, 0] - block[100:])
        for a in (from_a_hot_start, trusting)
    )
    assert ours < 0.85 * theirs


def test_the_limits_are_where_the_plant_went_and_not_where_its_estimate_began(from_a_hot_start):
    block = run(from_a_hot_start.model, 1, start=70.0)[1]
    low, high = from_a_hot_start.spec.networks["loss"].limits[0]
    assert 0 < block.min() - low < 8 and 0 < high - block.max() < 8
    cold = rtobs.estimate(from_a_hot_start, run(from_a_hot_start.model, 9)[0])
    is_beyond = cold.status & rtobs.Status.BEYOND_TRAINING > 0
    assert is_beyond[cold.x[:, 0] < 30].all() and (cold.x[:, 0] < 30).any()


def test_a_parameter_that_the_network_can_mimic_gets_no_standard_error(fit):
    lines = {line.split()[1]: line for line in FitSummary.of(fit).lines()}
    assert "+/-" in lines["capacity"] and "+/-" in lines["lag"]
    assert "+/-" not in lines["resistance"] and "network can do its job" in lines["resistance"]

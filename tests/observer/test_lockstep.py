"""Runs that are made in lockstep, against the same runs made one after another."""

from dataclasses import replace

import numpy as np
import pytest

import rtobs
from rtobs.designs.tuning.filter_replay import FilterReplay
from rtobs.designs.tuning.variables import Variables
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.training import Runner
from rtobs.networks.network import Layer, Network
from rtobs.training.data import Dataset

SPEC = {
    "name": "swing",
    "dt": 0.01,
    "inputs": {"push": {}},
    "tables": {"drag": {"x": [-9, -1, 0, 0.5, 9], "y": [-3, -1, 0, 0.7, 2]}},
    "states": {
        "angle": {"rate": "speed", "angle": True, "initial_std": 0.3},
        "speed": {"rate": "push - 9 * sin(angle) - drag(speed)", "noise_std": 0.3},
    },
    "sensors": {"encoder": {"measures": "angle", "noise_std": 0.02}},
    "estimator": {"kind": "ekf"},
}


def batches(model):
    """Eleven runs of uneven lengths with gaps and bad values, and the same with no lanes."""
    logs = [rtobs.simulate(model, seed=k, rows=300 + 170 * k) for k in range(11)]
    for k, log in enumerate(logs):
        log.y[k :: k + 3], log.y[50 + k], log.u[70 + k], log.truth[k::5, 1] = (
            np.nan,
            np.inf,
            np.nan,
            np.nan,
        )
    together = Dataset(model, logs).batch()
    vars(singly := replace(together))["lanes"] = None
    assert together.lanes
    return together, singly


def test_a_filter_with_a_delay_and_a_table_gives_the_same_bits_and_gradient():
    """Its ring buffer and its table are read at another place in each lane."""
    late = {"encoder": SPEC["sensors"]["encoder"] | {"delay": 0.03, "loss": "huber"}}
    model = rtobs.Model.from_dict(SPEC | {"sensors": late})
    variables = Variables(model.spec)
    replay, found = FilterReplay(variables), []
    for batch in batches(model):
        x, innovation, variance = replay.run(variables.values(np.zeros(len(variables))), batch)
        slopes = replay.gradient(batch.loss(x)[1], innovation, variance, np.zeros(1))
        found.append((np.hstack([x, innovation, variance]), slopes))
    np.testing.assert_array_equal(found[0][0], found[1][0])
    np.testing.assert_allclose(found[0][1], found[1][1], rtol=1e-9)


@pytest.mark.parametrize("neurons", [2, 60])
def test_an_observers_loss_and_slopes_are_the_same(neurons):
    model, rng = rtobs.Model.from_dict(SPEC), np.random.default_rng(0)
    hidden = Layer(weights=rng.normal(0, 10, (neurons, 1)), activation="tanh")
    output = np.hstack([[[0.3], [2.0]], rng.normal(0, 1e-4, (2, neurons))])
    runner, network = Runner(ObservedPlant(model)), Network(layers=[hidden], output=output)
    together, singly = batches(model)
    (loss, slopes), (_, expected) = (runner.loss_and_slopes(network, b) for b in (together, singly))
    assert loss == pytest.approx(singly.loss(runner.estimates(network, singly))[0], rel=1e-12)
    for own, other in zip(slopes, expected, strict=True):
        np.testing.assert_allclose(own, other, rtol=1e-8)

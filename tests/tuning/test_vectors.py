"""Tuning of vectors, of noise on inputs and in formulas, and of rotations."""

import numpy as np
import pytest

import rtobs
from rtobs.designs.tuning.filter_replay import FilterReplay
from rtobs.designs.tuning.search import Objective, descend
from rtobs.designs.tuning.variables import Variables
from rtobs.designs.tuning.vectors import uneven_vectors
from rtobs.model.model import Model
from rtobs.training.data import Dataset


def test_noise_is_one_value_for_a_vector_unless_the_samples_say_otherwise():
    def plant(push, even, uneven, growth):
        spec = {
            "name": "plant",
            "dt": 0.1,
            "parameters": {"growth": {"value": growth, "fit": True}},
            "inputs": {"push": {"size": 2, "noise_std": push}, "heat": {"range": [0, 1]}},
            "states": {"v": {"size": 2, "rate": "push - v"}},
            "sensors": {
                "even": {"measures": "v", "noise_std": f"{even} * (1 + growth * heat)"},
                "uneven": {"measures": "v", "noise_std": uneven},
            },
            "estimator": {"kind": "ekf", "precision": "float64"},
            "simulation": {"duration": 400},
        }
        return Model.from_dict(spec)

    log = rtobs.simulate(plant(1.0, 0.05, [0.1, 0.4], 4.0))
    guess = plant(0.3, 0.1, 0.2, 1.0)
    data = Dataset(guess, [log])
    variables = Variables(guess.spec, apart=uneven_vectors(guess.spec, data))
    objective = Objective(FilterReplay(variables), data.batch())
    spec = variables.spec_at(descend(objective, np.zeros(len(variables))))
    noise = {name: line.noise_std for name, line in (spec.inputs | spec.sensors).items()}
    assert noise["push[0]"] == noise["push[1]"] == pytest.approx(1.0, rel=0.1)
    assert noise["even[0]"] == noise["even[1]"] == pytest.approx(0.5, rel=0.2)
    assert [noise["uneven[0]"], noise["uneven[1]"]] == pytest.approx([0.1, 0.4], rel=0.1)
    assert spec.parameters["growth"].value == pytest.approx(4, rel=0.25)


def test_the_loss_of_a_rotation_has_the_right_slope_whatever_the_truths_sign():
    spec = {
        "name": "tilt",
        "dt": 0.05,
        "inputs": {"gyro": {"size": 3}},
        "states": {"q": {"rotation": True, "rate": "gyro", "noise_std": 0.1, "initial_std": 0.1}},
        "sensors": {"up": {"measures": "unrotate(q, [0, 0, 1])[0]", "noise_std": 0.1}},
    }
    model = Model.from_dict(spec)
    log, variables = rtobs.simulate(model, rows=300), Variables(model.spec)
    log.truth[::2, :4] *= -1
    objective = Objective(FilterReplay(variables), Dataset(model, [log]).batch(), True, 0.0)
    direction = np.random.default_rng(0).normal(size=len(variables))
    slope = objective.value_and_gradient(0 * direction)[1] @ direction
    change = objective.value(1e-5 * direction) - objective.value(-1e-5 * direction)
    assert slope == pytest.approx(change / 2e-5, rel=1e-4) and abs(slope) > 1e-3

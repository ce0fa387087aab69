import numpy as np
import pytest

import rtobs
from rtobs.designs.designer import build
from rtobs.logs.accuracy import rmse
from support.observed_plants import PLANTS


def scaled_level(unit, simulation, **estimator):
    level = {"next": "0.99 * level", "noise_std": 0.1 * unit, "initial_std": unit}
    spec = PLANTS["one state, no input"] | {
        "name": "tank",
        "states": {"level": level},
        "sensors": {"gauge": {"measures": f"level / {unit}", "noise_std": 0.5}},
        "simulation": {"duration": 800.0, **simulation},
        "estimator": {"kind": "neural", **estimator},
    }
    return rtobs.Model.from_dict(spec)


def trained(model):
    return build(model, [rtobs.simulate(model, seed=1)])


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_network_nearly_undoes_outliers_at_any_scale(unit):
    model = scaled_level(unit, {"outliers": {"fraction": 0.01, "size": 50}})
    design, log = trained(model), rtobs.simulate(model, seed=2)
    (linear,) = (design.changed(estimator=other) for other in [*design.baselines.values()][:1])
    ours, theirs = (
        rmse(model, rtobs.estimate(d, log).x, log.truth)["level"] for d in (design, linear)
    )
    # The steady Kalman filter's error without outliers, from the scalar Riccati equation.
    prior = max(np.roots([1, 0.25 * (1 - 0.99**2) - 0.01, -0.0025]))
    ideal = unit * np.sqrt(prior * 0.25 / (prior + 0.25))
    assert design.estimator.kind == "neural"
    assert ours < 0.6 * theirs and ours < 1.2 * ideal
    starts = [{"level": log.truth[0, 0] + unit * error} for error in (-2, -1, 1, 2)]
    ours, theirs = (
        np.std([rtobs.estimate(d, log[:30], start).x - log.truth[:30] for start in starts])
        for d in (design, linear)
    )
    assert ours < theirs


def test_under_gaussian_noise_the_linear_observer_is_kept_unless_hidden_is_given():
    kept = trained(scaled_level(1, {}))
    assert not kept.estimator.network.layers
    assert any("linear observer is kept" in note for note in kept.notes)
    asked = trained(scaled_level(1, {}, hidden=[3, 2], activation="tanh"))
    assert asked.estimator.network.widths == [3, 2] and asked.verify()

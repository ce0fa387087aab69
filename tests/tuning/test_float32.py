import numpy as np
import pytest

from rtobs.base.errors import CheckFailed
from rtobs.designs.designer import build, design
from rtobs.designs.precision import check_precision
from rtobs.designs.runtime import estimate
from rtobs.logs.reading import log_from_arrays
from rtobs.model.model import Model
from support.specs import model_of

KINDS = ["luenberger", "neural", "adaptive", "ekf", "mhe"]


def integrator(kind, dt=0.001, precision="float32", sensor_std=0.01, **state):
    keys = {"mhe": {"horizon": 2}}.get(kind, {})
    return Model.from_dict(
        {
            "name": "integrator",
            "dt": dt,
            "inputs": {"rate": {}},
            "states": {"x": {"rate": "rate", "noise_std": 1e-3, **state}},
            "sensors": {"y": {"measures": "x", "noise_std": sensor_std}},
            "estimator": {"kind": kind, "precision": precision, **keys},
        }
    )


@pytest.mark.parametrize("kind", KINDS)
def test_slow_states_and_long_turning_keep_their_accuracy(kind):
    model = integrator(kind, angle=True, initial=3.0)
    result = build(model)

    # Each change is a tenth of float32's resolution at 3, and no sample helps.
    rows = 200_000
    log = log_from_arrays(model, np.full(rows, np.nan), np.full(rows, -2.4e-5))
    np.testing.assert_allclose(estimate(result, log).x[:, 0], 3 - 2.4e-5 * log.t, atol=5e-7)

    # 500,000 turns, as in three hours at 3,000 rpm.
    rows, rate = 1_500_000, 2048.0
    angle = 3 + rate * 0.001 * np.arange(rows)
    log = log_from_arrays(model, np.angle(np.exp(1j * angle)), np.full(rows, rate))
    error = np.angle(np.exp(1j * (estimate(result, log).x[:, 0] - angle)))
    assert abs(error[-1000:]).max() <= max(2 * abs(error[20_000:40_000]).max(), 1e-6) < 5e-3


@pytest.mark.parametrize("has_truth", [True, False])
def test_float32_that_costs_accuracy_fails_with_the_remedy(has_truth):
    def far_log(model, origin):
        noise = np.random.default_rng(0).normal(size=(2, 3000))
        x = origin + np.cumsum(1e-3 * 0.001**0.5 * noise[0])
        return log_from_arrays(model, x + 0.01 * noise[1], 0 * x, truth=x if has_truth else None)

    near, far = (integrator("ekf", initial=origin) for origin in (1.0, 6.4e6))
    assert check_precision(build(near), [far_log(near, 1.0)]) < 1e-3
    with pytest.raises(CheckFailed, match=r'float32 raises.*precision = "float64"'):
        design(far, far_log(far, 6.4e6))


def test_without_a_log_the_replay_is_on_a_simulation():
    with pytest.raises(CheckFailed, match="float32 raises"):
        design(integrator("ekf", initial=6.4e6))
    assert design(integrator("ekf", precision="float64", initial=6.4e6)).estimator.kind == "ekf"


def test_a_state_that_is_known_exactly_does_not_fail_it():
    spec = integrator("ekf").spec.model_dump(exclude_none=True)
    spec["states"]["echo"] = {"rate": "100 * (rate - echo)", "initial_std": 0.1}
    result = design(Model.from_dict(spec))
    assert result.model.precision.name == "float32"


@pytest.mark.parametrize("rate", ["0.6 * x", "30"])
def test_an_invented_run_that_runs_away_does_not_fail_it(rate):
    states = {"x": {"rate": rate, "noise_std": 1e-3}}
    model = model_of(states, {"y": {"measures": "x", "noise_std": 1e-4}}, estimator={"kind": "ekf"})
    assert design(model).model.precision.name == "float32"


def test_an_estimator_that_has_lost_its_way_is_not_blamed_on_rounding():
    # The samples fit no path of this model, so the filter leaps from one fringe to another.
    states = {"x": {"rate": "-x", "noise_std": 1.0}}
    estimator = {"kind": "ekf"}
    model = model_of(states, {"y": {"measures": "sin(40 * x)", "gate": False}}, estimator=estimator)
    log = log_from_arrays(model, np.random.default_rng(0).uniform(-1, 1, 400))
    wide = Model(model.spec.changed(estimator=model.spec.estimator.changed(precision="float64")))
    assert abs(estimate(build(model), log).x - estimate(build(wide), log).x).max() > 0.1
    assert check_precision(build(model), [log]) < 0.01

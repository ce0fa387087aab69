"""Whole designs: learned weights, certificates, stored files, and the C on a target."""

from dataclasses import replace

import numpy as np
import pytest

from rtobs.base.errors import CheckFailed, InputError
from rtobs.designs.design import Design
from rtobs.designs.designer import build
from rtobs.designs.runtime import Runtime
from rtobs.estimators.kalman.kinds import Ekf
from rtobs.frame.status import Status
from rtobs.hil.calls import Calls
from rtobs.hil.session import run_on_board
from rtobs.logs.accuracy import errors
from rtobs.model.model import Model
from rtobs.simulation.simulator import Simulator
from support.examples import example_spec
from support.host_c import HostC, assert_same_bits
from support.kalman import LinearPlant, log_of


@pytest.fixture(scope="module")
def learned():
    spec = example_spec("bicycle-learned")
    spec["estimator"]["horizon"] = 3
    return build(Model.from_dict(spec))


def rmse(design, logs):
    estimator, found = Runtime(design), []
    for log in logs:
        estimator.reset()
        found.append(errors(design.model, estimator.run(log).x.astype(float), log.truth))
    return np.sqrt(np.mean(np.square(found)))


def test_learned_weights_beat_fixed_ones_and_survive_the_file(learned, tmp_path):
    logs = [Simulator(learned.model).run(k) for k in range(10)]
    learned.save(tmp_path / "design.json")
    loaded = Design.load(tmp_path / "design.json")
    assert list(loaded.baselines) == ["EKF", "EKF with the same network"]
    fixed, cheap = (rmse(loaded.changed(estimator=e), logs) for e in loaded.baselines.values())
    assert rmse(loaded, logs) == rmse(learned, logs) < 0.85 * fixed
    assert cheap < 0.85 * fixed


@pytest.mark.parametrize("scale", [0.0, 1e3, 1e38])
def test_errors_stay_within_the_certificate_whatever_the_network_says(learned, scale):
    weights, rng = learned.estimator.weights, np.random.default_rng(0)
    matrices = [scale * rng.uniform(-3, 3, m.shape) for m in weights.network.matrices]
    hostile = weights.changed(network=weights.network.with_matrices(matrices), span=1e4)
    design = learned.changed(estimator=learned.estimator.changed(weights=hostile))
    claim, log = design.verify(), Simulator(design.model).run(rows=3000)
    limit = 0.99 * design.model.noise.sensor_bound
    log.y[:] = log.truth + limit * rng.choice([-1, 1], log.y.shape)
    result = Runtime(design).run(log, details=True)
    assert not (result.status & Status.RESET).any()
    assert (result.std > 0).all()

    def is_within(x):
        error = abs(errors(design.model, x.astype(float), log.truth))[100:]
        return (error.max(axis=0) <= list(claim.error_bounds.values())).all()

    assert is_within(result.x)
    alone = design.changed(estimator=design.estimator.changed(supervisor=None))
    assert is_within(Runtime(alone).run(log).x) == (scale == 0)


def test_without_truth_a_plain_network_learns_from_the_innovations():
    spec = {
        "name": "gauge",
        "dt": 1.0,
        "inputs": {"u": {}},
        "states": {"x": {"next": "0.9 * x + u", "noise_std": 0.05}},
        "sensors": {"y": {"measures": "x", "noise_std": 0.3}},
        "estimator": {"kind": "ekf", "weights": "mlp", "hidden": [3]},
        "simulation": {
            "inputs": {"u": "0.3 * sin(t / 30)"},
            "sensors": {"y": {"noise_std": "0.02 + max(x, 0) / 2"}},
        },
    }
    model = Model.from_dict(spec)
    seen, unseen = (Simulator(model).run(k) for k in range(2))
    blind = replace(seen, truth=np.full_like(seen.truth, np.nan))
    design = build(model, [blind[:2000], blind[2000:]])  # Each starts from its first sample.
    assert np.isfinite(design.estimator.weights.centre).all()
    assert not design.estimator.weights.network.output[:, 0].any()
    assert rmse(design, [unseen]) < 0.8 * rmse(design.changed(estimator=Ekf()), [unseen])


def test_a_design_that_lost_its_certificate_fails(learned):
    with pytest.raises(CheckFailed, match="no certificate"):
        learned.changed(estimator=learned.estimator.changed(supervisor=None)).verify()


def test_the_multi_rate_example_is_certified_and_names_its_schedule():
    design = build(Model.from_dict(example_spec("bicycle")))
    assert design.verify().decay_rate > 0
    assert "every 3 step" in " ".join(design.notes)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kind": "mhe", "horizon": 0}, "horizon"),
        ({"kind": "mhe", "hidden": [4]}, "for learned weights"),
        ({"kind": "ekf", "horizon": 5}, "unknown key 'horizon'"),
        ({"kind": "mhe", "weights": "mlp", "features": ["x9"]}, "no state 'x9'"),
    ],
)
def test_bad_keys_are_named(keys, message):
    with pytest.raises(InputError, match=message):
        build(Model.from_dict(LinearPlant.random(0, 3, 2).spec() | {"estimator": keys}))


def test_the_learned_example_has_the_same_bits_on_the_target(learned):
    log = Simulator(learned.model).run(rows=60)
    calls = [Calls.once("init", learned.model.initial), Calls({"step": (log.u, log.y)})]
    assert run_on_board(learned.program(), calls, "cortex-m4f").matches


@pytest.mark.parametrize(("states", "kind"), [(3, "ekf"), (3, "mhe"), (8, "mhe")])
def test_every_feature_at_once_compiles_cleanly_to_the_same_bits(states, kind, tmp_path):
    plant = LinearPlant.random(0, states, 2, [0, 2])
    spec = plant.spec("float32", x0={"angle": True}, x1={"bounds": [-1, 1], "noise_bound": 0.1})
    spec["estimator"] |= {"kind": kind} | ({"truncate": True} if kind == "ekf" else {})
    for sensor in spec["sensors"].values():
        sensor["loss"] = "huber"
    design, log = build(Model.from_dict(spec)), plant.simulate(0, 40)
    compiled = HostC(design.program(), tmp_path, ("-std=c99", "-O1"))
    state = compiled.new_state()
    state.reshape(1).view(np.uint8)[:] = 0xFF  # Nothing may depend on what init leaves alone.
    compiled.call("init", state, design.model.initial)
    status, (x,) = compiled.run("step", state, len(log), log.u, log.y)
    expected = Runtime(design).run(log_of(log.u, log.y, states))
    assert_same_bits(x, expected.x)
    assert (status == expected.status).all()
    assert np.isfinite(x).all()

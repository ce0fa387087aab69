"""Outputs, functions with a memory, starts from a formula, and noise that is a formula."""

import numpy as np
import polars as pl
import pytest
from scipy.signal import lfilter

import rtobs
from rtobs.base.errors import InputError
from rtobs.designs.design import Design
from rtobs.designs.estimating import estimate_to_csv
from rtobs.designs.runtime import Runtime
from rtobs.estimators.kalman.kinds import Ekf
from rtobs.frame.status import Status
from rtobs.logs.log import Log
from rtobs.model.model import Model

NAN, DT = np.nan, 0.1


def tank(state=(), sensor=(), push=(), **tables):
    spec = {
        "name": "tank",
        "dt": DT,
        "inputs": {"push": dict(push)},
        "states": {"level": {"rate": "push", "initial": 0, "initial_std": 1, **dict(state)}},
        "sensors": {"gauge": {"measures": "level", "noise_std": 1, **dict(sensor)}},
        "estimator": {"kind": "ekf", "precision": "float64"},
    }
    return Model.from_dict(spec | tables)


def runtime(model, initial=None):
    return Runtime(Design(spec=model.spec, estimator=Ekf()), initial)


def log_of(u, y=NAN):
    u = np.array(u, float)[:, None]
    return Log(DT * np.arange(len(u)), u, np.reshape(y, (-1, 1)) + 0 * np.ones_like(u), u * NAN)


def test_any_kind_gives_outputs_with_memories(tmp_path):
    outputs = {
        "past": "[lowpass(push, 0.3), first(push), lasting(push > 1, 0.2)]",
        "z": "2 * level",
    }
    model = tank({"noise_std": 1}, outputs=outputs, estimator={"kind": "luenberger"})
    design, u = rtobs.design(model), np.array([3, 2, 2, 0, 5, 5, 5.0])
    log = log_of([NAN, *u], 1.0)
    estimate_to_csv(design, log, tmp_path / "out.csv")
    table = pl.read_csv(tmp_path / "out.csv")[1:]
    pole = np.exp(-DT / 0.3)
    np.testing.assert_allclose(table["past[0]"], 3 + lfilter([1 - pole], [1, -pole], u - 3), 1e-6)
    assert set(table["past[1]"]) == {3} and list(table["past[2]"]) == [0, 1, 1, 0, 0, 1, 1]
    np.testing.assert_allclose(table["z"], 2 * table["level"], 1e-6)
    by_halves = Runtime(design)
    for inputs, samples in zip(log.u, log.y, strict=True):
        by_halves.correct(inputs, [NAN])
        last = by_halves.outputs(inputs, by_halves.correct(inputs, samples))
        by_halves.predict(inputs)
    np.testing.assert_allclose(last[:3], table.row(-1)[2:5], 1e-6)


def test_inputs_that_act_before_move_the_state_on_their_own_row():
    model = tank({"rate": "push - first(push)"}, inputs_act="before")
    np.testing.assert_allclose(runtime(model).run(log_of([5, 6, 8])).x[:, 0], [0, 0.1, 0.4])
    log = rtobs.simulate(model, rows=900)
    np.testing.assert_allclose(np.diff(log.truth[:, 0]), DT * (log.u[1:, 0] - log.u[0]), atol=1e-12)


def test_a_formula_start_waits_for_its_sample_and_yields_to_the_caller():
    model = tank({"initial": "gauge + 10 * push", "rate": "0", "initial_std": 1e-9})
    started, log = runtime(model), log_of([1, 2, 3], [NAN, 4, 5])
    np.testing.assert_allclose(started.run(log).x[:, 0], [0, 24, 24])
    started.reset({"level": 7})
    np.testing.assert_allclose(started.run(log).x[:, 0], 7)
    started.reset()
    np.testing.assert_allclose(started.run(log_of([NAN, 2, 3], 4)).x[:, 0], [4, 24, 24])


def test_a_sample_counts_when_its_condition_holds_and_by_its_own_noise():
    model = tank({"rate": "0"}, {"when": "push < 5", "noise_std": "push"})
    run = runtime(model).run(log_of([9, 2, 0], [1, 1, 1]), details=True)
    np.testing.assert_allclose(run.x[:, 0], [0, 0.2, 0.2])
    assert list(run.status) == [0, 0, Status.BAD_SAMPLE]


def test_noise_of_inputs_and_of_the_estimate_reaches_filter_and_plant_alike():
    state = {"rate": "push - 20 * level - level**3", "initial_std": 0, "noise_std": "0.1 * push"}
    model = tank(state, push={"noise_std": 2}, simulation={"inputs": {"push": "0"}}, substeps=5)
    std = runtime(model).run(log_of([0, 0]), details=True).std[1, 0]
    assert std == pytest.approx(2 * (1 - np.exp(-20 * DT)) / 20, rel=1e-3)
    log = rtobs.simulate(model)
    assert log.u.std() == pytest.approx(2, rel=0.05) and not log.truth.any()
    model = tank({"rate": "0", "noise_std": "2 * push"}, simulation={"inputs": {"push": "3"}})
    assert np.diff(rtobs.simulate(model).truth[:, 0]).std() == pytest.approx(6 * DT**0.5, rel=0.05)
    std = runtime(model).run(log_of([3, 0]), details=True).std[1, 0]
    assert std**2 == pytest.approx(1 + 36 * DT)


def test_a_constant_formula_is_a_number_for_every_kind():
    model = tank({"noise_std": "2 * a", "initial": "pi"}, parameters={"a": 3})
    assert not (model.noise.varies or model.formulas.starts)
    assert (model.spec.states["level"].noise_std, model.initial[0]) == (6, np.pi)


@pytest.mark.parametrize(
    "keys",
    [
        {"push": {"noise_std": 1}},
        {"sensor": {"noise_std": "push"}},
        {"sensor": {"when": "push > 0"}},
        {"state": {"initial": "gauge"}},
        {"state": {"rate": "lowpass(push, 1)"}},
        {"inputs_act": "before"},
    ],
)
def test_an_observer_refuses_and_names_the_filters(keys):
    with pytest.raises(InputError, match=r'cannot .* Use kind = "ekf" or "mhe"'):
        rtobs.design(tank(**keys, estimator={"kind": "luenberger"}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"outputs": {"a": "lowpass(level, 1)"}}, "take only inputs, not level"),
        ({"sensor": {"value": "level"}}, "gauge.value: it cannot name the state level"),
        ({"state": {"initial": "level + push"}}, "level.initial: it cannot name the state"),
        ({"outputs": {"level": "1"}}, "outputs.level: .* has this name too"),
        ({"state": {"rotation": True}}, r"its initial is \[w, x, y, z\]"),
        ({"sensor": {"noise_std": "-1"}}, "gauge.noise_std: must be greater than 0"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(InputError, match=message):
        tank(**keys)

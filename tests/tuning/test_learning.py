"""Tables and networks are learned from logs that are made without rtobs."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

from rtobs.base.errors import InputError
from rtobs.designs.design import Design
from rtobs.designs.designer import build, tune
from rtobs.designs.runtime import estimate
from rtobs.designs.tuning.excerpts import recordings
from rtobs.designs.tuning.findings import FitSummary
from rtobs.designs.tuning.fit_report import fit_page
from rtobs.designs.tuning.learning.equations import Equations
from rtobs.designs.tuning.learning.free_terms import FreeNetwork
from rtobs.designs.tuning.learning.learner import free_terms, learn
from rtobs.designs.tuning.learning.problem import LearningProblem
from rtobs.designs.tuning.learning.rows import Rows
from rtobs.designs.tuning.variables import Variables
from rtobs.logs.reading import log_from_arrays
from rtobs.model.model import Model
from rtobs.networks.term import NetworkRoutine
from rtobs.report.page import Picture

KNOTS = [-2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.0, 5.0]


def plant(next_x, measures="x", **tables):
    return Model.from_dict(
        {
            "name": "plant",
            "dt": 1.0,
            "inputs": {"u": {}},
            "states": {"x": {"next": next_x, "noise_std": 0.01}},
            "sensors": {"y": {"measures": measures, "noise_std": 0.05}},
            "estimator": {"kind": "ekf"},
            **tables,
        }
    )


def steps(rng, rows):
    return np.repeat(rng.uniform(-2, 2, rows // 10), 10)


def friction_log(model, friction, rows=800):
    rng, x = np.random.default_rng(0), np.zeros(rows)
    u = steps(rng, rows)
    for k in range(rows - 1):
        x[k + 1] = 0.8 * x[k] + 0.3 * u[k] - friction * np.tanh(4 * x[k])
    return log_from_arrays(model, x + 0.02 * rng.normal(size=rows), u)


@pytest.fixture(scope="module")
def rubbing():
    gain = {"gain": {"value": 0.2, "fit": True}}
    return plant("0.8 * x + gain * u - f(x)", parameters=gain, networks={"f": {"hidden": [3]}})


@pytest.fixture(scope="module")
def table_fit():
    table = {"x": KNOTS, "y": KNOTS, "fit": True}
    model, logs = plant("0.8 * x + push(u)", tables={"push": table}), []
    for rng in map(np.random.default_rng, range(3)):
        u = steps(rng, 400)
        x = lfilter([0, 1], [1, -0.8], np.where(u > 0, 1.5 * u, 0.5 * u))
        logs.append(log_from_arrays(model, x + 0.05 * rng.normal(size=len(u)), u))
    return tune(model, logs)


def test_a_table_is_fitted_where_the_logs_go_and_stays_as_given_far_from_them(table_fit):
    values = table_fit.design.spec.tables["push"].y
    assert values[:5] == pytest.approx([-1, -0.5, 0, 1.5, 3], abs=0.02)
    assert 3 < values[5] < 4 and values[6:] == KNOTS[6:]
    assert table_fit.learned.by_log


def test_the_report_shows_the_term_and_every_log(table_fit, tmp_path):
    findings = FitSummary.of(table_fit)
    errors = findings.summary()["terms"]["push"]
    assert errors["with"]["y"] == pytest.approx(0.05, rel=0.2) and errors["without"]["y"] > 0.2
    sections = {section.title: section for section in fit_page(findings).sections}
    assert {"Accuracy, log 1", "Accuracy, log 3"} <= sections.keys()
    assert sum(isinstance(block, Picture) for block in sections["Learned terms"].blocks) == 2
    assert 5 < int(sections["Learned terms"].blocks[1].rows[0][-1]) < 300
    table_fit.design.save(tmp_path / "design.json")
    assert Design.load(tmp_path / "design.json").spec == table_fit.design.spec


def test_a_network_finds_friction_without_truth_and_the_gain_keeps_its_meaning(rubbing):
    learned = learn(recordings(rubbing, [friction_log(rubbing, 0.15)]), True)
    term, x = learned.spec.networks["f"], np.linspace(-1.5, 1.5, 31)
    (values,) = NetworkRoutine("f", term.weights, term.limits).evaluate([x], False)
    assert values == pytest.approx(0.15 * np.tanh(4 * x), abs=0.015)
    assert learned.spec.parameters["gain"].value == pytest.approx(0.3, rel=0.02)
    assert -2.6 < term.limits[0][0] < -1.5 and 1.5 < term.limits[0][1] < 2.6


@pytest.mark.parametrize(("kind", "guess"), [("networks", 0.002), ("tables", 0.5)])
def test_a_load_without_truth_keeps_its_meaning_beside_a_term(kind, guess):
    term = (
        {"x": [-3, -1, -0.3, 0, 0.3, 1, 3], "y": [0] * 7, "fit": True} if kind == "tables" else {}
    )
    model = Model.from_dict(
        {
            "name": "cart",
            "dt": 1,
            kind: {"f": term},
            "inputs": {"u": {}},
            "states": {
                "x": {"next": "0.8 * x + 0.3 * u - f(x) + load"},
                "load": {"next": "load", "noise_std": guess, "initial_std": 0.3},
            },
            "sensors": {"y": {"measures": "x", "noise_std": 0.02}},
            "estimator": {"kind": "ekf"},
        }
    )
    rng, x = np.random.default_rng(0), [0.0]
    u, load = np.repeat(rng.uniform(-2, 2, 100), 15), 0.2 + np.cumsum(rng.normal(0, 0.002, 1500))
    for push in (0.3 * u + load)[:-1]:
        x.append(0.8 * x[-1] + push - 0.1 * np.tanh(3 * x[-1]))
    log = {"t": np.arange(1500), "u": u, "y": x + rng.normal(0, 0.02, 1500)}
    estimated = estimate(tune(model, log).design, log).x[100:, 1]
    assert np.sqrt(np.mean((estimated - load[100:]) ** 2)) < 0.02


def test_parameters_do_not_stray_to_make_up_for_a_large_term():
    model = Model.from_dict(
        {
            "name": "oven",
            "dt": 1,
            "parameters": {"mass": {"value": 8, "fit": True}, "lag": {"value": 5, "fit": True}},
            "networks": {"loss": {"hidden": [3]}},
            "inputs": {"u": {}},
            "states": {
                "core": {"next": "core + (u - 0.2 * core - loss(core)) / mass", "noise_std": 0.01},
                "probe": {"next": "probe + (core - probe) / lag"},
            },
            "sensors": {"y": {"measures": "probe", "noise_std": 0.01}},
            "estimator": {"kind": "ekf"},
        }
    )
    rng, x = np.random.default_rng(0), [(0.0, 0.0)]
    for power in (u := np.repeat(rng.uniform(0, 4, 20), 40))[:-1]:
        core, probe = x[-1]
        x.append((core + (power - 0.2 * core - 0.3 * core**3) / 10, probe + (core - probe) / 7))
    log = log_from_arrays(model, np.array(x)[:, 1] + rng.normal(0, 0.01, len(u)), u)
    found = learn(recordings(model, [log]), True).spec.parameters
    assert [found["mass"].value, found["lag"].value] == pytest.approx([10, 7], rel=0.1)


def test_a_network_that_does_not_help_stays_zero(rubbing):
    learned = learn(recordings(rubbing, [friction_log(rubbing, 0.0)]), True)
    assert learned.spec.networks["f"].weights is None and "stays zero" in learned.notes()[0]
    assert learned.spec.parameters["gain"].value == pytest.approx(0.3, rel=0.01)
    assert any("f is zero" in note for note in build(rubbing).notes)


def test_a_table_is_learned_from_samples_of_varying_age():
    rng, table = np.random.default_rng(0), {"x": [-2.0, 2.0], "y": [-1.0, 1.0], "fit": True}
    u, age = steps(rng, 600), np.repeat(rng.integers(0, 4, 60), 10)
    late = {"y": {"measures": "x", "noise_std": 0.05, "delay": "age"}}
    inputs = {"u": {}, "age": {"range": [0, 8]}}
    model = plant("0.8 * x + push(u)", tables={"push": table}, inputs=inputs, sensors=late)
    y = lfilter([0, 1], [1, -0.8], u)[np.maximum(np.arange(600) - age, 0)]
    log = log_from_arrays(model, y + 0.05 * rng.normal(size=600), np.c_[u, age])
    learned = learn(recordings(model, [log]), True)
    assert learned.spec.tables["push"].y == pytest.approx([-2, 2], abs=0.02)


def test_the_slopes_of_the_errors_match_differences():
    model = Model.from_dict(
        {
            "name": "tangle",
            "dt": 0.1,
            "substeps": 2,
            "inputs_act": "before",
            "parameters": {"k": {"value": 2.0, "fit": True}},
            "tables": {"m": {"x": [-3, 0, 3], "y": [-1, 0.5, 2], "z": 0.1, "fit": True}},
            "networks": {"n": {"outputs": 2, "hidden": [3, 2]}},
            "inputs": {"u": {}},
            "define": {"both": "n(a, m(lowpass(u, 0.5), b))"},
            "states": {"a": {"rate": "b + both[0]"}, "b": {"rate": "u - k * a - b + both[1]"}},
            "sensors": {"y": {"measures": "a + m(a, b)", "noise_std": 0.1, "delay": 0.2}},
            "estimator": {"kind": "ekf"},
        }
    )
    rng = np.random.default_rng(0)
    log = log_from_arrays(model, rng.normal(size=200), steps(rng, 200))
    log = replace(log, y=np.where(rng.random((200, 1)) < 0.2, np.nan, log.y))
    terms = [
        term.fitted_to(rng.normal(size=(50, 2)), np.full(term.outputs, 0.3))
        for term in free_terms(model)
    ]
    equations = Equations(model, ["k"], {term.name: term.outputs for term in terms}, 2)
    rows = Rows.of(recordings(model, [log, log[50:]]), equations.memories)
    problem = LearningProblem(model, Variables(model.spec), equations, rows, terms)
    position, nudge = (size * rng.normal(size=problem.size) for size in (0.5, 1e-7))
    setting, path = problem.settled(position, problem.rough_path(position), 16)
    ahead, here = (
        problem.residuals(problem.run(at, setting), setting)[setting.weights > 0]
        for at in (position + nudge, position)
    )
    expected = problem.jacobian(position, path, setting) @ nudge
    assert isinstance(terms[1], FreeNetwork)
    assert ahead - here == pytest.approx(expected, abs=1e-4 * abs(expected).max())


def test_too_many_numbers_are_refused():
    model = plant("0.8 * x + f(x, u)", networks={"f": {"hidden": [64, 64]}})
    with pytest.raises(InputError, match="the limit is 2,500"):
        tune(model, [friction_log(model, 0.1)])


@pytest.mark.parametrize("column", ["level", "doubled"])
def test_a_custom_filter_gets_the_steady_kalman_gain_from_a_state_or_an_output(column):
    model = Model.from_dict(
        {
            "name": "smoothing",
            "dt": 1.0,
            "inputs_act": "before",
            "parameters": {n: {"value": 0.9, "fit": True} for n in ("gain", "idle")},
            "inputs": {"reading": {}},
            "states": {"level": {"next": "level + gain * (reading - level)"}},
            "outputs": {"doubled": "2 * level"},
            "estimator": {"kind": "custom"},
        }
    )
    drift, noise = np.random.default_rng(0).normal(size=(2, 6000))
    level = np.cumsum(0.1 * drift)
    log = {"t": np.arange(6000.0), "reading": level + noise}
    fit = tune(model, log | {column: level * (1 + (column == "doubled"))})
    assert fit.design.spec.parameters["gain"].value == pytest.approx(0.095, rel=0.25)
    findings = FitSummary.of(fit)
    assert findings.undetermined == ["idle"] and column in fit_page(findings).html()
    with pytest.raises(InputError, match="named after a state or an output"):
        tune(model, log)

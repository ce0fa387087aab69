"""Training chooses filter states and neurons to suit the data and the budget."""

from dataclasses import replace

import numpy as np
import pytest

import rtobs
from rtobs.designs.designer import build
from rtobs.estimators.observer import designer
from rtobs.estimators.observer.designer import BEST_LINEAR, SAME_ORDER
from rtobs.estimators.observer.filtered import Filtered, pruned, without_alertness
from rtobs.estimators.observer.gaussian import find_likely
from rtobs.estimators.observer.resonators import Resonators
from rtobs.estimators.observer.selection import size, with_tighter_bounds
from rtobs.networks.importing import network_from_arrays
from rtobs.targets.comparison import board_cost
from support.manual import EXAMPLES
from support.networks import chain

LAW = {"law": {"torque": "-25 * angle - 10 * speed - load"}}
STEPS = {"kind": "steps", "rate": 1.0, "range": [-2, 2]}


def pushed(push, outliers=0.0, **tables):
    simulation = {
        "signals": {"push": push},
        "states": {"load": {"value": "push"}},
        "outliers": {"fraction": outliers},
    }
    return chain(0.004, 5e-4, 1.0, simulation=simulation, controller=LAW, **tables)


def over_linear(design, log, title=BEST_LINEAR):
    ours, theirs = (
        np.std((rtobs.estimate(each, log).x - log.truth)[2000:, 1:], axis=0)
        for each in (design, design.changed(estimator=design.baselines[title]))
    )
    return ours / theirs


@pytest.fixture(scope="module")
def periodic():
    model = pushed("0.5 * sin(7 * t)")
    return model, [rtobs.simulate(model, seed=1, rows=15_000)]


@pytest.fixture(scope="module")
def resonant(periodic):
    return build(*periodic)


def test_a_periodic_load_gets_resonators_unless_the_budget_forbids(periodic, resonant):
    (model, logs), design = periodic, resonant
    assert len(design.estimator.network.output) >= 5
    assert (over_linear(design, rtobs.simulate(model, seed=2, rows=10_000)) < 0.6).all()
    plain = board_cost(design.changed(estimator=design.baselines[BEST_LINEAR])).flash_bytes
    small = build(pushed("0.5 * sin(7 * t)", budget={"flash_bytes": plain + 40}), logs)
    assert size(small.estimator.network) < size(design.estimator.network)
    assert not board_cost(small).failures


@pytest.mark.parametrize("height", [2, 20])
def test_resonators_keep_up_with_load_steps_that_they_were_not_trained_on(resonant, height):
    log = rtobs.simulate(pushed(STEPS | {"range": [-height, height]}), seed=2, rows=20_000)
    assert (over_linear(resonant, log) < 2).all()


def test_a_network_trained_on_clean_steps_resists_outliers():
    design = build(pushed(STEPS), [rtobs.simulate(pushed(STEPS), seed=1, rows=30_000)])
    clean, wild = (rtobs.simulate(pushed(STEPS, share), seed=2, rows=30_000) for share in (0, 0.01))
    assert 1 <= sum(design.estimator.network.widths) <= 3
    assert len(design.baselines[SAME_ORDER].network.output) == len(design.estimator.network.output)
    assert (over_linear(design, clean, SAME_ORDER) < [0.95, 1]).all()
    assert (over_linear(design, wild) < 0.8).all()


def test_a_little_accuracy_is_traded_for_tighter_bounds(monkeypatch):
    pairs = []

    def recorded(chosen, *others):
        pairs.append((chosen.certified, with_tighter_bounds(chosen, *others)))
        return pairs[-1][1]

    monkeypatch.setattr(designer, "with_tighter_bounds", recorded)
    model = rtobs.Model.load(EXAMPLES / "pendulum.toml")
    design = build(model)
    ((first, kept),) = pairs
    assert np.array_equal(design.estimator.network.output, kept.network.output)
    assert np.prod(kept.rmse / first.rmse) < 1.02**3
    wide, tight = (
        np.linalg.inv(find_likely(each.observer.guarantee(model))[0].matrix).diagonal()
        for each in (first, kept)
    )
    assert (np.sqrt(tight / wide)[:3] < 0.95).all()


def test_truth_on_a_few_early_rows_is_enough_and_less_falls_back(periodic):
    model, (log,) = periodic
    model = rtobs.Model(
        model.spec.changed(estimator=model.spec.estimator.changed(kind="luenberger"))
    )
    rows = np.arange(len(log))[:, None]
    sparse = replace(log, truth=np.where((rows % 100 == 0) & (rows < 7000), log.truth, np.nan))
    assert "Held-out RMSE" in build(model, [sparse]).notes[0]
    assert "too little truth" in build(model, [log[:30]]).notes[0]


def test_resonators_are_a_plain_observer_plus_a_filter_of_its_innovations():
    rng = np.random.default_rng(0)
    move, sense, gain = np.array([[1, 0.1], [0, 1]]), np.eye(1, 2), np.array([[0.4], [0.5]])
    family, vector = Resonators(move, sense, np.ones(1), gain, np.ones(2)).extended(
        np.ones(2), 0, 0.3
    )
    vector[-4:] = rng.normal(size=4)
    network, h = family.network(vector).output, vector[-4:].reshape(2, 2)
    f = np.exp(-0.05) * np.array([[np.cos(0.3), -np.sin(0.3)], [np.sin(0.3), np.cos(0.3)]])
    plain, z, both = np.zeros(2), np.zeros(2), np.zeros(4)
    for y in rng.normal(size=50):
        z = f @ z + [2 * np.sqrt(0.05) * (y - plain[0]), 0]
        plain = plain + gain[:, 0] * (y - plain[0])
        both = both + network @ np.r_[y - both[0], both[2:]]
        assert both[:2] == pytest.approx(plain + h @ z)
        plain, both[:2] = move @ plain, move @ both[:2]


def test_an_alert_form_without_its_alertness_is_the_plain_form():
    plain = Filtered(np.full((3, 2), 0.1), np.ones(2), 0.05, [6], "hardtanh", True)
    alert = replace(plain, alert=True).weights()
    reduced = without_alertness(alert, alert.origin + 1, 2)
    assert len(reduced.origin) == len(alert.origin) - 4
    assert np.array_equal(reduced.units[0], plain.weights().units[0])
    assert not reduced.network(reduced.origin).matrices[0][plain.weights().units[0] == 0].any()


def test_pruning_keeps_what_reaches_the_estimate_through_a_filter():
    # Over (r, z1, z2), to (x, z1, z2): neuron 0 feeds z1, which feeds x. Neuron 1 feeds z2 alone.
    shortcut = [[0.5, 0.1, 0], [0, -0.5, 0], [1, 1, -0.5]]
    network = network_from_arrays(
        [[[1, 0, 0], [1, 0, 1]], [[0, 0], [2, 0], [0, 3]]], shortcut=shortcut
    )
    small = pruned(network, 1)
    assert small.matrices[0].tolist() == [[1, 0]]
    assert small.output.tolist() == [[0.5, 0.1, 0], [0, -0.5, 2]]

"""What a certificate tells its user: slack, budgets, and assumptions that fail."""

import numpy as np
import pytest

import rtobs
from rtobs.base.errors import CheckFailed, InputError
from rtobs.designs.assumption_check import assumption_notes
from rtobs.designs.designer import build
from rtobs.estimators.observer.certificate import StartUp
from rtobs.estimators.observer.certify import certify
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.logs.log import Log
from rtobs.networks.network import Network
from rtobs.report.page import Outcome, certificate_check
from rtobs.simulation.simulator import Simulator
from support.specs import model_of
from support.supervised import certified
from support.terms import DT, gain, guarantee_of, neuron, observer, scalar, worst_error

LUENBERGER, SUPERVISED = {"kind": "luenberger"}, {"kind": "ekf", "certify": True}


def tracker(estimator=LUENBERGER, p=(), v=(), sensors=(), **tables):
    states = {"p": {"rate": "v", **dict(p)}, "v": {"rate": "0", "noise_std": 1.0, **dict(v)}}
    sensors = {"y": {"measures": "p", "noise_std": 0.1}, **dict(sensors)}
    return model_of(states, sensors, estimator=estimator, **tables)


def swing(speed=(), **angle):
    states = {"a": {"rate": "w", **angle}, "w": {"rate": "-9.81 * sin(a)", **dict(speed)}}
    return model_of(states, {"y": {"measures": "a", "noise_std": 1e-5}}, estimator=LUENBERGER)


@pytest.mark.parametrize("sensors", [{}, {"slow": {"measures": "v", "period": 0.07}}])
def test_a_linear_observer_s_bounds_are_what_a_run_produces(sensors):
    claim = build(tracker(sensors=sensors)).verify()
    for name, bound in claim.error_bounds.items():
        assert claim.produced_errors[name] <= bound < 1.01 * claim.produced_errors[name]


@pytest.mark.parametrize(
    ("model", "network", "worst"),
    [
        (scalar("x", d=1), neuron(0.25, 0.5), 0.0),
        (scalar("0.9 * x + 0.05 * sin(x)", d=1e-3), gain(0.25), worst_error(0.95, 0.25, d=1e-3)),
    ],
)
def test_the_search_runs_the_nonlinear_system(model, network, worst):
    if network.layers:
        for _ in range(200):
            worst = 0.75 * (worst + 1) - 0.5 * np.tanh(worst + 1)
    claim = observer(model, network).verify()
    assert claim.produced_errors["x"] == pytest.approx(worst, 0.02)
    assert claim.produced_errors["x"] <= claim.error_bounds["x"]


def test_the_transient_holds_a_start_up_that_corrects_less_than_the_network():
    model, network = scalar("x", d=0.01, v=0.01, state={"initial": 0}), neuron(0.125, 0.75)
    start = StartUp(first=np.zeros((1, 1)), gain=np.array([[0.125]]), steps=30)
    design = observer(model, network)
    certificate = certify(ObservedPlant(model), network, start=start)
    design = design.changed(estimator=design.estimator.changed(certificate=certificate))
    claim, runtime = design.verify(), rtobs.Runtime(design, [4.0])
    for k in range(60):
        fading = np.exp(-claim.decay_rate * DT * k) * claim.transient_bounds["x"]
        allowed = min(claim.error_bounds["x"] + fading, claim.peak_bounds["x"])
        assert abs(runtime.step([], [0.01])[0]) <= allowed


@pytest.mark.parametrize(
    ("state", "words"), [({"range": [-1, 1]}, "its range"), ({"unit": "rad"}, "half a turn")]
)
def test_a_bound_that_says_nothing_is_called_so(state, words):
    claim = observer(scalar("0.5 * x", v=10, state=state), gain(0.5)).verify()
    assert "Only convergence is shown for x" in claim.headline and words in claim.headline
    assert certificate_check(claim).outcome is Outcome.WARNING
    claim = observer(scalar("0.5 * x", v=0.1, state=state), gain(0.5)).verify()
    assert "settles within: x 0.06" in claim.headline and "typically 0.013" in claim.headline
    assert certificate_check(claim).outcome is Outcome.PASSED


@pytest.mark.parametrize("estimator", [LUENBERGER, SUPERVISED])
def test_a_budget_is_met_or_the_design_is_refused(estimator):
    usual = build(tracker(estimator)).verify().error_bounds["v"]
    met = build(tracker(estimator, budget={"error_bounds": {"v": 0.95 * usual}})).verify()
    assert 0.9 * usual < met.error_bounds["v"] <= 0.95 * usual
    with pytest.raises(CheckFailed, match="over the budget"):
        build(tracker(estimator, budget={"error_bounds": {"v": 0.01 * usual}}))


def test_a_budget_needs_a_state_and_a_certificate():
    with pytest.raises(InputError, match="is no state"):
        build(tracker(budget={"error_bounds": {"q": 1}}))
    with pytest.raises(InputError, match="no certified bounds"):
        build(tracker({"kind": "ekf"}, budget={"error_bounds": {"p": 1}}))


@pytest.mark.parametrize("estimator", [LUENBERGER, SUPERVISED])
@pytest.mark.parametrize("far", [1e3, 1e5, 1e8])
def test_a_wide_range_leaves_the_bounds_useful(estimator, far):
    free = build(tracker(estimator)).verify()
    wide = build(tracker(estimator, {"range": [-far, far]}, {"range": [-100, 100]})).verify()
    assert all(wide.error_bounds[n] < 1.6 * bound for n, bound in free.error_bounds.items())
    assert far < 1e8 or not wide.covers_rounding
    apart = any("anywhere in these wide ranges" in line for line in wide.conclusions)
    assert ("leave out rounding" in wide.headline) == apart


def test_held_terms_are_named_until_ranges_cover_the_differential_equation():
    held = build(swing())
    assert "held over each step" in held.verify().headline
    assert "give a range to a, w" in held.verify().headline
    for far in (4, 1e5):
        ranged = build(swing({"range": [-6, 6]}, range=[-far, far]))
        claim, log = ranged.verify(), Simulator(ranged.model).run(rows=2000)
        assert "held" not in claim.headline
        errors = abs(rtobs.Runtime(ranged).run(log).x - log.truth)[1000:].max(axis=0)
        assert (errors <= [*claim.error_bounds.values()]).all()
    (note,) = assumption_notes(held.model, held.verify(), [log], "the run")
    assert "w strays from the model's step" in note


def test_an_allowance_for_holding_alone_is_checked():
    design = build(swing({"range": [-6, 6]}, range=[-1e5, 1e5]))
    stored = design.estimator.certificate
    assert stored.only_holding and not design.verify().covers_rounding
    less = stored.rounding.changed(process=0.9 * stored.rounding.process)
    for edited in (stored.changed(rounding=less), stored.changed(only_holding=False)):
        with pytest.raises(CheckFailed, match="allowance"):
            design.changed(estimator=design.estimator.changed(certificate=edited)).verify()


def test_assumptions_are_checked_only_on_runs_that_the_user_described():
    def failures(**tables):
        tables |= {"inputs": {"u": {"range": [-1, 1]}}, "estimator": {"kind": "luenberger"}}
        notes = rtobs.design(scalar("0.5 * x + u", d=0.1, v=0.1, **tables)).notes
        return [note for note in notes if "assumptions fail" in note]

    assert not failures()
    (note,) = failures(simulation={"outliers": {"fraction": 0.1, "size": 50}})
    assert "of the simulation" in note


def test_each_broken_assumption_is_counted():
    model = scalar("0.5 * x + u", d=0.1, v=0.1, inputs={"u": {"range": [-1, 1]}})
    claim, (u, y, x) = observer(model, gain(0.5)).verify(), np.zeros((3, 100, 1))
    log = Log(DT * np.arange(100), u, y, x)
    y[::2], y[1] = 0.099, np.nan
    assert assumption_notes(model, claim, [log], "the run") == []
    y[10:13], u[50:52], u[60] = 0.101, 0.101, 2
    (note,) = assumption_notes(model, claim, [log], "the run")
    for words in ("on 6% of the 100", "bound (3%)", "step (3%)", "u leaves its range (1%)"):
        assert words in note


def test_design_says_how_often_the_simulation_breaks_them():
    simulation = {"duration": 100.0, "outliers": {"fraction": 0.02, "size": 500}}
    note = rtobs.design(tracker(simulation=simulation)).notes[-1]
    assert 1.5 < float(note.split("fail on ")[1].split("%")[0]) < 2.5


def test_the_bicycle_s_bounds_are_of_use():
    claim = certified("bicycle")[2]
    assert claim.error_bounds["heading"] < 2 and max(claim.missed_bounds.values()) < 350


def test_a_late_first_sample_starts_the_filter_states_afresh_too():
    """Until `own` comes, `both` sees the whole of x, and winds a filter state up."""
    states = {"x": {"next": "x"}, "w": {"next": "0.5 * w", "initial": 0, "noise_std": 0.01}}
    sensors = {"own": {"measures": "x"}, "both": {"measures": "x + w"}}
    sensors = {name: keys | {"noise_std": 0.01} for name, keys in sensors.items()}
    weights = np.array([[0.5, 0, 0], [0, 0, 0.125], [0, 0.5, -0.5]])
    design = observer(model_of(states, sensors, DT), Network(output=weights))
    claim, runtime = design.verify(), rtobs.Runtime(design)
    runtime.step([], [np.nan, 1e4])
    for _ in range(10):
        errors = abs(runtime.step([], [1e4, 1e4]) - [1e4, 0])
        assert (errors <= [*claim.peak_bounds.values()]).all()


def test_a_late_first_sample_may_start_a_run_in_any_phase():
    """Long after `slow` has reported, the certificate weighs an error in w more."""
    states = {"x": {"next": "0.5 * x"}, "w": {"next": "0.5 * w", "initial": 0, "noise_std": 0.01}}
    sensors = {"own": {"measures": "x"}, "slow": {"measures": "w", "period": 4 * DT}}
    sensors = {name: keys | {"noise_std": 0.25} for name, keys in sensors.items()}
    design = observer(model_of(states, sensors, DT), Network(output=np.diag([1e-4, 0.5])))
    proved, left = guarantee_of(design), design.estimator.certificate.initial_error
    levels = [left[1] ** 2 * phase.matrix[1, 1] for phase in proved.phases]
    assert 2 * levels[0] < max(levels) <= proved.initial


@pytest.mark.parametrize("estimator", [LUENBERGER, SUPERVISED])
def test_a_start_from_a_coarse_sample_is_within_the_stated_initial_error(estimator):
    model = scalar("x", d=1, v=50, measures="0.5 * x", estimator=estimator)
    assert any("starts within x 100," in line for line in build(model).verify().conclusions)

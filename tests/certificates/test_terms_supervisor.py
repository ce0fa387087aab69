"""Each term of the supervisor's certificate, against the worst case of a plant it dominates."""

import math
from functools import cached_property

import numpy as np
import pytest

from rtobs.base.errors import CheckFailed
from rtobs.codegen.numba_printer import Compiled
from rtobs.estimators.supervisor.guarantee import guarantee
from rtobs.estimators.supervisor.plant import SupervisedPlant
from rtobs.estimators.supervisor.proof import enclose_jacobians, prove
from rtobs.estimators.supervisor.roundoff import rounding_within
from rtobs.estimators.supervisor.supervised import Supervisor
from support.specs import model_of
from support.supervised import SCRIPT_ROWS, run_script, scripted_program
from support.terms import DT, scalar, singles, worst_error

UNIT = {"range": [-1, 1]}
WIDE = {"range": [-1000, 1000]}


class Case:
    """The gain follows the standard deviations, which `doubt` keeps apart from the bounds."""

    def __init__(self, following, doubt=1.0, sensor=(), **keys):
        self.model = scalar(following, sensor={"noise_std": doubt, **dict(sensor)}, **keys)
        self.supervisor, self.plant = Supervisor.design(self.model), SupervisedPlant(self.model)
        self.gain = float(self.supervisor.stages[0].gain[0])
        self.stages = prove(self.supervisor, self.plant, enclose_jacobians(self.plant))
        self.proved = guarantee(self.supervisor, self.plant, self.stages)
        self.observer = self.proved.on_schedule.observer

    @cached_property
    def compiled(self):
        return Compiled(scripted_program(self.model, self.supervisor))

    def one_step(self, x, u, y):
        """The observer's state after each correction, and after the prediction that follows."""
        compiled, state, rows = self.compiled, self.compiled.new_state(), []
        for start, inputs, sample in zip(x, u, y, strict=True):
            compiled.call("init", state, [start])
            compiled.call("correct", state, inputs, [sample])
            corrected = float(state["watch_x"].item())
            compiled.call("predict", state, inputs)
            rows.append((corrected, float(state["watch_x"].item())))
        return np.transpose(rows)

    def rounding(self):
        return rounding_within(self.supervisor, self.plant, self.stages, self.observer)[0]


# The equation, the keys, and the slope, disturbance and noise of the worst run.
WORST = {
    "disturbance": ("0.9 * x", {"d": 1}, (0.9, 1, 0)),
    "noise": ("0.9 * x", {"d": 1, "v": 1000}, (0.9, 1, 1000)),
    "slope": ("0.1 * x + 0.85 * sin(x)", {"d": 1e-4}, (0.949, 1e-4, 0)),
    "jump": ("0.5 * x + sign(x)", {"doubt": 10.0}, (0.5, 2, 0)),
}


@pytest.mark.parametrize("term", WORST)
def test_the_observer_s_bound_holds_its_worst_error(term):
    following, keys, (slope, d, v) = WORST[term]
    case = Case(following, **keys)
    worst = worst_error(slope, case.gain, d, v)
    assert worst <= case.observer.error[0] < 10 * worst
    assert case.supervisor.verify(case.model).error_bounds["x"] >= worst
    assert case.observer.decay >= slope * (1 - case.gain)


def test_an_enclosure_of_a_gentler_slope_is_refused():
    gentle = Case("0.5 * x + 0.01 * sin(x)", d=1)
    for steeper in ("0.5 * x + 2 * sin(x)", "5 * x + 0.01 * sin(x)"):
        with pytest.raises(CheckFailed):
            gentle.supervisor.verify(scalar(steeper, d=1))
    with pytest.raises(CheckFailed):
        Case("0.5 * x", d=1).supervisor.verify(scalar("5 * x", d=1))


def test_a_gain_too_weak_for_its_enclosure_is_refused():
    """The enclosure is widened to hold the steeper plant, whose error would grow near 0."""
    case = Case("0.5 * x + 0.01 * sin(x)", d=1)
    assert 2.5 * (1 - case.gain) > 1
    step = case.supervisor.step
    wider = [each.changed(whitener=each.whitener / 250) for each in step.slopes.ellipsoids]
    widened = case.supervisor.changed(
        step=step.changed(slopes=step.slopes.changed(ellipsoids=wider))
    )
    with pytest.raises(CheckFailed, match="inequality"):
        widened.verify(scalar("0.5 * x + 2 * sin(x)", d=1))


def test_the_bound_holds_the_steps_since_a_late_sample():
    case = Case("1.25 * x", d=1, doubt=0.1, sensor={"delay": 5 * DT})
    worst = worst_error(1.25, case.gain, d=1)
    for _ in range(5):
        worst = 1.25 * worst + 1
    assert worst <= case.observer.error[0] < 10 * worst


def test_the_level_allows_for_a_fresh_sample_beside_a_late_one():
    """The fresh sensor is of no use to the observer, but hears the error of the present state."""
    sensors = {
        "late": {"measures": "x", "delay": 5 * DT},
        "fresh": {"measures": "x", "noise_std": 1000.0, "noise_bound": 1e-6},
    }
    model = model_of({"x": {"next": "1.25 * x", "noise_std": 0.25}}, sensors, DT)
    supervisor, plant = Supervisor.design(model), SupervisedPlant(model)
    proved = guarantee(supervisor, plant, prove(supervisor, plant, enclose_jacobians(plant)))
    assert proved.on_schedule.observer.heard[1] >= sum(1.25**k for k in range(5))


def test_an_angle_claims_no_start_beyond_half_a_turn():
    case = Case("x", d=1e-3, v=1e-3, doubt=1e-3, state={"angle": True, "initial_std": 3.0})
    assert 0 < case.proved.start[0] < math.pi


def test_the_bound_with_misses_holds_the_longest_gap():
    case = Case("1.5 * x", d=1, doubt=0.25)
    misses, worst = case.supervisor.misses, worst_error(1.5, case.gain, d=1)
    cycle = 1.5 * (1.5 * (1 - case.gain)) ** (misses.costs[0] - 1)
    assert cycle ** (1 / misses.costs[0]) <= case.proved.with_misses.observer.decay < 1
    for _ in range(misses.limit // misses.costs[0]):
        worst = 1.5 * worst + 1
    assert 2 < worst <= case.proved.with_misses.observer.error[0]
    with pytest.raises(CheckFailed, match="missed"):
        case.supervisor.changed(misses=misses.changed(costs=[1])).verify(case.model)


@pytest.mark.parametrize("term", ["state", "noise"])
def test_the_claim_holds_an_estimate_at_the_edge_of_its_tube(term):
    """The innovations come from a disturbance on its bound, or from noise that changes sign."""
    d, v = (1, 1e-6) if term == "state" else (1e-3, 1)
    case = Case("0.9 * x", d=d, v=v, doubt=d / 4 if term == "state" else 0.01)
    steps = np.arange(400)
    x = 10 * d * (1 - 0.9**steps)
    script, y = np.full((SCRIPT_ROWS, 1), -1e6), x + v * (-1.0) ** steps
    estimates, _ = run_script(case.compiled, script, [0.0], np.zeros((400, 0)), y[:, None])
    worst, claim = abs(estimates[:, 0] - x)[300:].max(), case.supervisor.verify(case.model)
    assert 1.2 * case.observer.error[0] < worst <= claim.error_bounds["x"]
    assert claim.decay_rate <= -math.log(case.supervisor.tube.memory) / DT


def test_only_an_innovation_beyond_the_assumptions_lifts_the_level_past_its_cap():
    case = Case("0.9 * x", d=1, doubt=0.25)
    tube, compiled, state = case.supervisor.tube, case.compiled, case.compiled.new_state()
    for share, capped in ((0.99, True), (1.01, False)):
        compiled.call("init", state, [0.0])
        state["watch_level"] = 0
        compiled.call("correct", state, [], [share * tube.cap.innovations[0]])
        assert (state["watch_level"].item() < 1.001 * tube.cap.level) == capped

    def bound(cap):
        return case.supervisor.changed(tube=tube.changed(cap=cap)).verify(case.model).error_bounds

    low = tube.cap.changed(innovations=[0.99 * case.observer.heard[0]])
    assert bound(low) == bound(None) and bound(None)["x"] > 1.2 * bound(tube.cap)["x"]


@pytest.mark.parametrize("spread", [1e-3, 100.0])
def test_the_peak_holds_the_first_error_and_the_first_level(spread):
    case = Case("0.9 * x", d=0.01, v=0.01, doubt=1.0, state={"initial": 0, "initial_std": spread})
    supervisor = case.supervisor.changed(tube=case.supervisor.tube.changed(first_level=50.0))
    compiled, script = Compiled(scripted_program(case.model, supervisor)), 1e9
    still = np.zeros((50, 1))
    estimates, _ = run_script(compiled, script, [4 * spread], still[:, :0], still)
    claim = supervisor.verify(case.model)
    assert claim.error_bounds["x"] < abs(estimates).max() <= claim.peak_bounds["x"]
    assert claim.peak_bounds["x"] < 1.5 * abs(estimates).max()


def test_the_bound_with_misses_is_that_of_the_worst_pattern():
    """Against every pattern of misses over 16 steps that keeps to the limit."""
    case = Case("1.2 * x", d=1, doubt=0.25)
    misses, runs = case.supervisor.misses, {(0, case.observer.error[0])}
    for _ in range(16):
        runs = {(max(debt - 1, 0), 1.2 * error + 1) for debt, error in runs}
        missed = {(debt + misses.costs[0], error) for debt, error in runs}
        runs = {(debt, (1 - case.gain) * error) for debt, error in runs}
        runs |= {run for run in missed if run[0] <= misses.limit}
    worst = max(error for _, error in runs)
    assert 0.999 * worst <= case.proved.with_misses.observer.error[0] < 1.5 * worst


def test_the_bound_with_misses_holds_the_leash_at_the_largest_debt():
    case = Case("1.5 * x", d=1, doubt=0.25)
    compiled, lossy, state = case.compiled, case.proved.with_misses, case.compiled.new_state()
    compiled.call("init", state, [0.0])
    state["script"], state["watch_debt"] = 1e12, case.supervisor.misses.limit
    _, (estimate,) = compiled.call("correct", state, [], lossy.observer.heard)
    leash = float(estimate[0] - state["watch_x"].item())
    assert 0 < leash <= lossy.error[0] - lossy.observer.error[0]


def test_the_step_and_the_sensor_round_by_no_more_than_the_bound_allows():
    wave = "0.25 * sin(0.7 * u - 70000)"
    keys = {"state": UNIT, "inputs": {"u": {"range": [99_999, 100_001]}}, "doubt": 1e-7}
    rng = np.random.default_rng(0)
    x, u = singles(rng, 0.5, 200), 1e5 + rng.integers(-128, 128, (200, 1)) / 128
    exact = 0.25 * np.sin(0.7 * u[:, 0] - 70000)
    driven = Case(f"0.5 * x + {wave}", **keys | {"doubt": 1e-5})
    corrected, predicted = driven.one_step(x, u, x)
    lost = abs(predicted - 0.5 * corrected - exact).max()
    assert driven.proved.covers_rounding
    assert 1e-4 < (1 - driven.gain) * lost <= driven.observer.error[0]
    sensed = Case("0.5 * x", measures=f"x + {wave}", **keys)
    lost = abs(sensed.one_step(x, u, x + exact)[0] - x).max()
    assert sensed.proved.covers_rounding
    assert 1e-4 < lost <= sensed.observer.error[0]


def test_a_correction_rounds_by_no_more_than_its_allowance():
    case, rng = Case("0.5 * x", d=0.1, v=1, state=WIDE), np.random.default_rng(1)
    x = singles(rng, 999, 200)
    y = x + singles(rng, 1, 200)
    corrected, _ = case.one_step(x, np.zeros((200, 0)), y)
    rounding, lost = case.rounding(), abs(corrected - x - case.gain * (y - x)).max()
    assert 1e-5 < lost <= rounding.state[0][0] + case.gain * rounding.innovation[0]
    assert rounding.innovation[0] >= abs(np.float32(y) - y).max()


def test_a_wrap_rounds_by_no_more_than_its_allowance():
    case = Case("x", d=1e-3, v=1e-3, doubt=1e-3, state={"angle": True, "initial_std": 0.1})
    x = float(np.float32(3.1415)) + np.zeros(50)
    y = np.float32(x + np.linspace(5e-4, 2e-3, 50)).astype(float)
    corrected, predicted = case.one_step(x, np.zeros((50, 0)), y)
    lost = abs((predicted - corrected + np.pi) % math.tau - np.pi).max()
    assert 1e-8 < lost <= case.rounding().state[None][0]


def test_the_peak_holds_the_steps_before_a_late_sample_arrives():
    keys = {"state": {"initial": 0, "initial_std": 100.0}, "sensor": {"delay": 2 * DT}}
    case, silent = Case("x", d=0.2, v=0.01, **keys), np.full((2, 1), np.nan)
    estimates, _ = run_script(case.compiled, 1e9, [400], silent[:, :0], silent)
    peak = case.supervisor.verify(case.model).peak_bounds["x"]
    assert abs(estimates).max() <= peak < 1.1 * abs(estimates).max()

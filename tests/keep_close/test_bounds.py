"""Proven bounds against closed forms, and against a simulation of our own."""

import math

import numpy as np
import pytest

from rtobs.base.errors import CheckFailed
from rtobs.keep_close.loop import ClosedLoop
from rtobs.keep_close.result import state_claim
from rtobs.keep_close.run import analyse
from rtobs.keep_close.scenarios import scenario_runners
from rtobs.keep_close.simulation import LoopSimulator
from rtobs.keep_close.spec import KeepCloseSpec
from rtobs.keep_close.training import make_controller
from support.examples import example_spec
from support.loops import BLOCKS, RandomLoop, bounds, certified, first_order, linear

READS = {"inputs": ["x", "r"]}


def with_block(rate="w", **block):
    return first_order(
        states={"x": {"rate": rate, "range": [-4, 4]}},
        uncertainty={"w": {"input": "u", **block}},
        controller=READS,
    )


@pytest.mark.parametrize("form", ["residual", "paper"])
def test_a_gain_error_meets_its_closed_forms(form):
    """The error is 0.25 / (s + 2) of r, with norms H-infinity 1/8, H2 1/8 and L1 1/8."""
    proven = bounds(first_order(controller=READS, analysis={"form": form}), linear(-2, 2.25))
    for bound in (proven.gamma["x"].value, proven.sigma["x"].value, proven.envelope["x"]):
        assert 0.125 <= bound <= 0.13
    assert 1.125 <= proven.reach["x"] <= 1.17
    assert {key[1] for key in proven.by_form if key[0] == "gamma"} == {form}


def test_an_offset_is_bounded_as_a_constant_input_unless_it_is_trimmed():
    network = linear(-2, 2.25, 0.5).changed(biased=True)
    kept = bounds(first_order(controller=READS | {"trim": False}), network)
    assert 0.375 <= kept.envelope["x"] <= 0.39
    assert math.hypot(kept.gamma["x"].value, kept.gamma["x"].floor) >= 0.375
    trimmed = bounds(first_order(controller=READS | {"trim": True}), network)
    assert trimmed.envelope["x"] <= 0.13
    assert trimmed.gamma["x"].floor == 0


def test_the_envelope_covers_the_initial_box():
    """From x0 = 3 the error is 3 (exp(-2 t) - exp(-3 t)), which peaks at 4/9."""
    states = {"x": {"rate": "u", "range": [-9, 9], "initial": [-1, 3]}}
    spec = first_order(states=states, references={"r": {"range": [-0.01, 0.01]}}, controller=READS)
    proven = bounds(spec, linear(-3, 3))
    assert 4 / 9 <= proven.envelope["x"] <= 0.7
    assert proven.reach["x"] >= 3


def test_filters_tighten_a_constant_parameter():
    """With gain k the error is 2 (k - 1) s / ((s + 2) (s + 2 k)): at most 1/3 for k = 0.5."""
    spec = with_block(kind="parameter", range=[0.5, 1.5])
    plain = bounds(spec | {"analysis": {"filters": False}}, linear(-2, 2)).gamma["x"].value
    filtered = bounds(spec, linear(-2, 2)).gamma["x"].value
    assert 1 / 3 <= filtered <= 0.35 < 0.4 < plain


def test_a_separate_reference_model_adds_its_mismatch():
    """2 / (s + 3) less 2 / (s + 2) peaks at 1/3."""
    states = {"x": {"rate": "u - x", "reference_rate": "u", "range": [-4, 4]}}
    proven = bounds(first_order(states=states, controller=READS), linear(-2, 2))
    assert 1 / 3 <= proven.gamma["x"].value <= 0.34


def test_the_network_and_the_law_may_read_overlapping_signals():
    spec = first_order(
        signals={"e": {"value": "r - x"}}, controller={"inputs": ["e"], "hidden": []}
    )
    assert bounds(spec, linear(2)).gamma["x"].value < 1e-6


@pytest.mark.parametrize(
    ("seed", "kind", "hold"),
    [(k, kind, False) for k, kind in enumerate(BLOCKS)] + [(6, "sector", True), (7, "delay", True)],
)
def test_no_simulation_of_a_random_loop_exceeds_a_bound(seed, kind, hold):
    case = RandomLoop(seed, kind, hold)
    controller, certificate = certified(
        case.spec | {"analysis": {"form": "residual" if seed % 3 else "best"}}, case.network
    )
    proven = certificate.check(controller)
    t, r, errors = case.simulate(controller.network)
    assert abs(errors).max() <= proven.envelope["p"]
    rested, h = slice(r.shape[1] // 2), t[1]
    energy, squares = h * np.cumsum(r[:, rested] ** 2, axis=0), errors[:, rested] ** 2
    for (bound_kind, *_), bound in proven.by_form.items():
        allowed = bound.value**2 * energy + bound.floor**2 * t[:, None] + 1e-12
        if bound_kind != "peak":
            assert (
                (h * np.cumsum(squares, 0) if bound_kind == "gamma" else squares) <= allowed
            ).all()


@pytest.mark.parametrize(
    ("changes", "slack"),
    [
        (with_block(kind="delay", longest=0.1), 1.7),
        (with_block("u + w", kind="dynamics", size=0.2, decay=1, corner=2), 1.7),
        (with_block(kind="slope", range=[0.7, 1.2]), 2),
        (
            with_block(kind="saturation", limits=[-3, 3])
            | {"signals": {"e": {"value": "r - x", "range": [-2.9, 2.9]}}, "ideal": {"u": "2 * e"}},
            30,
        ),
        (first_order(dt=0.05, controller=READS | {"hold": True}), 2.7),
    ],
    ids=["delay", "dynamics", "slope", "saturation", "hold"],
)
def test_the_search_comes_near_the_bound_and_stays_below_it(changes, slack):
    found = analyse(KeepCloseSpec.parse(changes), linear(-2, 2)).summary
    assert found["passed"]
    assert found["gamma_lower"] <= found["gamma"] <= slack * found["gamma_lower"]
    assert found["sigma_lower"] <= found["sigma"]
    assert found["envelope_lower"] <= found["envelope"]


@pytest.mark.parametrize(
    ("spec", "gain"),
    [
        (first_order(controller=READS), 40),
        (with_block(kind="parameter", range=[1, 20], nominal=1), 2),
    ],
    ids=["network", "block"],
)
def test_the_lower_bound_of_a_loop_far_faster_than_its_model_is_attained(spec, gain):
    """The error is 38 s / ((s + 2) (s + 40)) of r, which peaks at 38/42."""
    found = analyse(KeepCloseSpec.parse(spec), linear(-gain, gain)).summary
    assert 0.85 < found["gamma_lower"] <= 38 / 42 <= found["gamma"]
    assert found["passed"]


def test_a_short_delay_does_not_make_the_default_scenario_too_long():
    spec = KeepCloseSpec.parse(with_block(kind="delay", longest=2e-5))
    controller = make_controller(ClosedLoop(spec), None, linear(-2, 2))
    (runner,) = scenario_runners(controller.loop)
    assert runner.run(LoopSimulator(controller), np.ones(3)).x.max() > 0.1


def test_a_hold_is_not_certified_for_inputs_that_the_firmware_rejects():
    spec = first_order(
        states={"x": {"rate": "u", "range": [-4e19, 4e19]}},
        references={"r": {"range": [-1e19, 1e19]}},
        controller=READS | {"hold": True},
    )
    with pytest.raises(CheckFailed, match="the firmware rejects inputs"):
        certified(spec, linear(-2, 2))


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_trimming_removes_even_a_huge_bias(precision):
    spec = first_order(
        ideal={"u": "2 * (r - x) + 0.1"}, controller=READS | {"precision": precision}
    )
    network = linear(-2, 2, 1e12 / 3).changed(biased=True)
    assert bounds(spec, network).envelope["x"] < 1e-6


def test_the_claim_quotes_its_assumptions_unrounded():
    spec = with_block(kind="delay", longest=0.01234567) | {"dt": 0.001234567}
    controller, certificate = certified(spec | {"controller": {"hold": True}}, linear(-2, 2))
    assumptions = " ".join(state_claim(controller, certificate.check(controller)).assumptions)
    assert "up to 0.01234567 s" in assumptions
    assert "every 0.001234567 s" in assumptions


TWO_BLOCKS = with_block("w + small", kind="delay", longest=0.9)
TWO_BLOCKS["uncertainty"]["small"] = {"kind": "sector", "input": "x", "range": [-0.01, 0.01]}


@pytest.mark.parametrize(
    ("spec", "gains", "message"),
    [
        (TWO_BLOCKS, (-2, 2), r"obstacle is uncertainty\.w: without it"),
        (with_block(kind="sector", range=[-0.1, 2]), (-2, 2), r"obstacle is uncertainty\.w"),
        (first_order(), (1, 2), "the network: it is too far from the ideal law"),
        (first_order(), (-2, 9), r"states\.x\.range: x is only proven to stay within \+/-4\.5"),
        (first_order(states={"x": {"rate": "u - sign(x)", "range": [-4, 4]}}), (-2, 2), "may jump"),
        (
            first_order(states={"x": {"rate": "u + x**3", "range": [-4, 4]}}),
            (-2, 2),
            "for the reference model. The obstacle is the states' ranges",
        ),
    ],
    ids=["delay", "sector", "network", "range", "jump", "model"],
)
def test_the_obstacle_is_named(spec, gains, message):
    with pytest.raises(CheckFailed, match=message):
        certified(spec, linear(*gains))


def test_the_lander_has_six_finite_bounds():
    """Briefly trained; benchmarks/keep_close.py runs the example whole."""
    spec = example_spec("lander")
    spec["controller"]["iterations"] = 120
    spec["analysis"] = {"form": "residual"}
    controller, certificate = certified(spec)
    assert controller.network.widths == [40, 40, 40]
    gammas = [bound.value for bound in certificate.check(controller).gamma.values()]
    assert len(gammas) == 6
    assert max(gammas) < 0.5

"""Designs at the edges of the number format and of the circle, where a claim could be false."""

import numpy as np
import pytest

from rtobs.base.errors import CheckFailed
from rtobs.codegen.numba_printer import Compiled
from rtobs.estimators.supervisor.supervised import Supervisor
from rtobs.model.model import Model
from support.supervised import certified, one_state, run_script, scripted_program


def designed(spec):
    model = Model.from_dict(spec)
    return model, Supervisor.design(model)


def covers_rounding(spec):
    model, supervisor = designed(spec)
    return supervisor.verify(model).covers_rounding


def test_a_range_with_one_end_beyond_the_format_is_refused():
    """Nothing would hold the observer above 0, and below it the sensor's slope changes sign."""
    spec = one_state("x", "abs(x)", {"range": [0, 1e99], "initial": 1})
    with pytest.raises(CheckFailed, match=r"states\.x\.range reaches 1e\+18"):
        designed(spec)


@pytest.mark.parametrize(
    "changes",
    [
        {"first_level": 1e39},
        {"reach": [1e43, 1e43], "innovation_scale": [1e43]},
        {"reach": [1e-43, 1e-43], "innovation_scale": [1e-43]},
    ],
)
def test_a_tube_that_overflows_in_the_code_fails(changes):
    model, supervisor, _ = certified("spring")
    with pytest.raises(CheckFailed, match="tube is too large or too small for float32"):
        supervisor.changed(tube=supervisor.tube.changed(**changes)).verify(model)


def test_a_long_cycle_claims_no_more_than_the_plant_s_own_rate():
    """The factor by which V shrinks between two samples is too small for a double."""
    model, supervisor = designed(one_state("0.3 * x", sensor={"period": 60}))
    forgetful = supervisor.changed(tube=supervisor.tube.changed(memory=1e-3))
    assert 5 < forgetful.verify(model).decay_rate < -np.log(0.3) / model.dt


def test_the_rounding_of_a_sample_is_covered():
    """Near 65,600 a float32 moves in steps of 0.008, so the sensor's own noise is nothing."""
    state, sensor = {"range": [-1, 1], "initial_std": 0.01}, {"noise_std": 1e-5}
    model, supervisor = designed(one_state("0.5 * x", "x + 65600", state, sensor))
    truth = np.random.default_rng(0).uniform(-0.025, 0.025, (2000, 1))
    compiled = Compiled(scripted_program(model, supervisor))
    x, _ = run_script(compiled, np.nan, model.initial, np.zeros((2000, 0)), truth + 65600)
    claim = supervisor.verify(model)
    assert claim.covers_rounding
    assert 0.007 < abs(x - truth).max() <= claim.error_bounds["x"]


@pytest.mark.parametrize(("gain", "covered"), [(2e17, True), (2e18, False)])
def test_samples_that_the_code_would_discard_are_not_covered(gain, covered):
    state, sensor = {"range": [0.999, 1], "noise_std": 1e-5, "initial": 1}, {"noise_std": 1e13}
    assert covers_rounding(one_state("x", f"{gain} * x", state, sensor)) == covered


def test_the_claim_says_which_errors_count_modulo_turns():
    """A confined angle is output within half a turn of 0, but its first estimate is not wrapped."""
    state = {"range": [2, 4], "angle": True, "initial": 3, "initial_std": 0.1}
    for measures in ("x", "sin(x)"):
        model, supervisor = designed(one_state("x + 0.3 * sin(x)", measures, state))
        claim = supervisor.verify(model)
        assert "Whole turns do not count in the error of x" in claim.conclusions[1]
        assumed = " ".join(claim.assumptions)
        assert "Whole turns" not in assumed
        assert ("x must be in the same turn as its range" in assumed) == (measures == "x")
    assert "do not count in the error of heading" in " ".join(certified("compass")[2].assumptions)


def test_the_claim_starts_afresh_only_where_the_cycle_does():
    assert "any later multiple of 3 steps" in certified("compass")[2].conclusions[-1]
    assert "any later step" in certified("spring")[2].conclusions[-1]


@pytest.mark.parametrize("bounded", ["tanh(p * exp(q))", "min(1, max(-1, p * exp(q)))"])
@pytest.mark.parametrize(("largest", "covered"), [(10, True), (100, False)])
def test_an_overflow_inside_a_bounded_term_is_not_covered(bounded, largest, covered):
    """In float32, 0 * exp(100) is NaN, and these pass it on."""
    inputs = {"p": {"range": [0, 1]}, "q": {"range": [0, largest]}}
    spec = one_state(f"0.5 * x + 0.001 * {bounded}", state={"range": [-1, 1]}, inputs=inputs)
    assert covers_rounding(spec) == covered

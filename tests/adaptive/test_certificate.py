"""The claimed bounds, against plants that work against the observer."""

import numpy as np
import pytest

from rtobs.base.errors import CheckFailed, InputError
from rtobs.designs.designer import build
from rtobs.designs.runtime import Runtime
from rtobs.estimators.adaptive.guarantee import DelayedGuarantee
from rtobs.estimators.adaptive.least_squares import WEIGHT_BOUND
from rtobs.estimators.adaptive.plant import AdaptivePlant
from rtobs.estimators.adaptive.robust_gain import robust_gains
from rtobs.estimators.observer.linear_gain import kalman_gain
from rtobs.frame.status import Status
from rtobs.networks.network import Network
from support.specs import model_of

LONGEST = 30


def adaptive(states, sensors=None, inputs=None, dt=0.01, **keys):
    estimator = {"kind": "adaptive", "precision": "float64", "cells": 2, **keys}
    return build(model_of(states, sensors, dt, inputs=inputs or {}, estimator=estimator))


@pytest.fixture(scope="module")
def delayed():
    """The sensor never sees b's delayed feedback on itself, which takes half of its decay."""
    past = f"delayed(b, lag, {LONGEST * 0.01})"
    states = {
        "a": {"next": "0.99 * a + 0.004 * sin(a) + 0.005 * tanh(delayed(a, 0.105))"},
        "b": {"next": f"0.9 * b + 0.05 * {past}"},
    }
    return adaptive(states, inputs={"lag": {}}, unknown={"a": 0.002, "b": 0.002})


@pytest.mark.parametrize("seed", range(4))
def test_no_delay_weights_or_noise_break_the_bounds(delayed, seed):
    claim, runtime, rng = delayed.verify(), Runtime(delayed), np.random.default_rng(seed)
    guarantee = DelayedGuarantee(
        delayed.estimator._plant(delayed.model),
        Network(output=delayed.estimator.gain),
        delayed.estimator.certificate,
    )
    settled, fading = guarantee.errors(guarantee.settled), guarantee.errors(guarantee.initial)
    push, past = delayed.estimator.certificate.process_bound, [np.full(2, 4.0 * (seed % 2))] * 40
    runtime.call("freeze")
    for k in range(1500):
        x, lag = past[-1], LONGEST if seed < 2 else rng.integers(LONGEST + 1)
        estimate = runtime.correct(
            [0], [x[0] - 0.04 * np.sign(x[0] - runtime.state["x"][0] + 1e-9)]
        )
        error = x - estimate
        assert (abs(error) <= settled + fading * np.exp(-claim.decay_rate * 0.01 * k)).all()
        side = np.where(error < 0, -1, 1)
        runtime.state["weights"][:, 0] = -WEIGHT_BOUND * side
        runtime.predict([lag * 0.01])
        a = 0.99 * x[0] + 0.004 * np.sin(x[0]) + 0.005 * np.tanh((past[-11][0] + past[-12][0]) / 2)
        past.append(np.array([a, 0.9 * x[1] + 0.05 * past[-1 - lag][1]]) + push * side)
    # Here the worst case has a closed form, so the bound is seen to be true and not empty.
    assert abs(error[1]) == pytest.approx(2 * 0.002 / 0.05, rel=0.01)
    assert settled[1] < 20 * abs(error[1])


def test_a_delay_follows_the_input_that_sets_it():
    states = {"a": {"next": "0.5 * a"}, "b": {"next": "0.3 * b + 0.5 * delayed(b, lag, 0.1) + u"}}
    design = adaptive(states, inputs={"lag": {}, "u": {}}, unknown={"a": 0.002})
    runtime, past, rng = Runtime(design), [np.zeros(2)] * 12, np.random.default_rng(0)
    for lag, u in zip(rng.uniform(0, 10, 300), rng.normal(0, 10, 300), strict=True):
        a, b = past[-1]
        assert runtime.step([lag * 0.01, u], [a])[1] == pytest.approx(b, abs=1e-9)
        earlier = np.interp(lag, range(12), [x[1] for x in past[:-13:-1]])
        past.append(np.array([0.5 * a, 0.3 * b + 0.5 * earlier + u]))


def test_a_large_past_error_raises_no_false_alarm():
    design = adaptive(
        {"x": {"next": "0.05 * x + 0.9 * delayed(x, 0.2)", "initial_std": 100}},
        unknown={"x": 0.002},
    )
    runtime, past = Runtime(design), [399.0] * 21 + [0.0]
    for _ in range(100):
        runtime.step([], past[-1:])
        assert not runtime.status
        past.append(0.05 * past[-1] + 0.9 * past[-21])
    runtime.step([], [1e5])
    assert runtime.status == Status.LARGE_INNOVATION


def test_the_allowances_must_hold_the_unknown_terms(delayed):
    estimator = delayed.estimator
    narrow = estimator.certificate.changed(process_bound=estimator.certificate.process_bound / 2)
    with pytest.raises(CheckFailed, match="leave out the unknown terms"):
        delayed.changed(estimator=estimator.changed(certificate=narrow)).verify()


def test_the_decay_rate_allows_for_the_length_of_the_delay(delayed):
    slowest = abs(np.roots([1, -0.9, *[0] * (LONGEST - 1), -0.05])).max()
    assert 0.1 < delayed.verify().decay_rate / (-np.log(slowest) / 0.01) <= 1


def test_a_stored_proof_does_not_cover_a_stronger_delayed_term_or_another_gain(delayed):
    states, estimator = delayed.spec.states, delayed.estimator
    stronger = states["b"].changed(next=states["b"].next.replace("0.05", "0.101"))
    spec = delayed.spec.changed(states=states | {"b": stronger})
    for scale in (2.0**-12, 0.5, 1.0, 2.0**12):
        edited = estimator.changed(delayed_scale=estimator.delayed_scale * scale)
        with pytest.raises(CheckFailed):
            delayed.changed(spec=spec, estimator=edited).verify()
    for edit in ({"gain": -estimator.gain}, {"unknown": 100 * estimator.unknown}):
        with pytest.raises(CheckFailed):
            delayed.changed(estimator=estimator.changed(**edit)).verify()


def test_an_unseen_mode_that_the_delay_makes_unstable_has_no_certificate():
    with pytest.raises(CheckFailed, match="no certificate"):
        adaptive({"a": "-a", "b": "-b + 1.05 * delayed(b, 0.1)"})


def test_the_inequality_finds_a_gain_where_the_kalman_gain_will_not_do():
    """Only a gain on b that its noise does not call for outweighs its delayed feedback."""
    states = {"a": "b - a", "b": {"rate": "1.5 * delayed(b, 0.05) - b", "initial_std": 2**-10}}
    design = adaptive(states, unknown={"a": 1.0})
    plant = AdaptivePlant(design.model, np.array([1.0, 0.0]), np.array([1, 2**-10]))
    wanted = kalman_gain(plant, 1.0, 1.0).output
    assert design.estimator.gain[1, 0] > 2 * wanted[1, 0]
    assert any(np.allclose(design.estimator.gain, gain) for gain in robust_gains(plant, wanted))
    runtime, past = Runtime(design), [np.array([0.0, 1.0])] * 6
    for _ in range(3000):
        (a, b), estimate = past[-1], runtime.step([], past[-1][:1])
        past.append(past[-1] + 0.01 * np.array([b - a, 1.5 * past[-6][1] - b]))
    assert b > 1e4
    assert estimate[1] == pytest.approx(b, rel=0.02)


def test_a_switching_weight_on_a_delayed_state_is_bounded_by_its_size():
    rate = "(0.3 if abs(x) < 1 else 0.5) * tanh(delayed(x, 0.1)) + sign(delayed(x, 0.2)) - x"
    assert adaptive({"x": rate}).verify().error_bounds["x"] < 2


def test_without_delays_ranges_bring_rounding_into_the_claim():
    states = {"x": {"rate": "-x", "range": [-5, 5]}}
    design = adaptive(states, precision="float32", unknown={"x": 1.0})
    claim, runtime = design.verify(), Runtime(design)
    assert any("covers the generated code" in text for text in claim.conclusions)
    for _ in range(claim.missed_in_a_row + 1):
        assert not runtime.status & Status.TOO_MANY_MISSED
        runtime.step([], [np.nan])
    assert runtime.status & Status.TOO_MANY_MISSED


@pytest.mark.parametrize(
    ("state", "keys", "error", "said"),
    [
        ("-x", {"unknown": {"xx": 1.0}}, InputError, "estimator.unknown.*Did you mean 'x'"),
        ("-x", {"features": ["y"]}, InputError, "estimator.features"),
        ("-x", {"window": 1e6}, InputError, "estimator.window"),
        ("-x", {"cells": 1000}, InputError, "estimator.cells"),
        ("-delayed(x, abs(x), 0.1)", {}, InputError, "depends on a state"),
        ("-x + delayed(x, 0.1)**2", {}, CheckFailed, "range"),
        ({"rate": "sin(delayed(x, 0.1))", "angle": True}, {}, InputError, "angle"),
    ],
)
def test_what_cannot_be_certified_is_refused_by_name(state, keys, error, said):
    with pytest.raises(error, match=said):
        adaptive({"x": state}, **keys)

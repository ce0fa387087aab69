"""Each term that the adaptive observer and the identifier add, against closed forms and runs."""

import math

import numpy as np
import pytest

from rtobs.estimators.adaptive.guarantee import DelayedGuarantee
from rtobs.estimators.adaptive.plant import AdaptivePlant
from rtobs.estimators.observer.certify import certify
from rtobs.identification.identifier import Identifier
from support.terms import DT, gain, scalar, worst_error


def checked(following, correction, unknown=1.0, scale=256.0, **keys):
    plant = AdaptivePlant(scalar(following, **keys), np.array([unknown]), np.array([scale]))
    network = gain(correction)
    guarantee = DelayedGuarantee(plant, network, certify(plant, network, DelayedGuarantee))
    guarantee.check()
    return guarantee


def settled(guarantee):
    return guarantee.errors(guarantee.settled)[0]


def test_the_bound_holds_an_unknown_term_and_a_learned_one_of_the_other_sign():
    worst = worst_error(0.9, 0.25, d=2)
    assert worst <= settled(checked("0.9 * x", 0.25)) < 1.9 * worst


@pytest.fixture(scope="module")
def echoing():
    """e+ = 0.75 (0.1 e + the error of ten steps ago)."""
    return checked("0.1 * x + delayed(x, 1.0)", 0.25, state={"initial_std": 1000.0})


def test_the_bound_holds_an_error_that_its_own_past_feeds(echoing):
    assert settled(echoing) >= worst_error(1.1, 0.25, d=2)


def test_the_decay_is_no_faster_than_the_slowest_root(echoing):
    slowest = abs(np.roots([1, -0.075, *[0] * 9, -0.75])).max()
    assert echoing.decay_rate <= -math.log(slowest) / DT


def test_the_complete_steps_make_up_for_a_miss_that_echoes():
    """With a miss in each cycle of the echo, the corrections never meet the error."""
    guarantee = checked("0.01 * x + 4 * delayed(x, 1.0)", 0.875)
    assert guarantee.certificate.penalty > 10
    assert guarantee.irregular_growth >= 4**2


def test_the_alarm_allows_for_a_past_error_beyond_its_scale():
    """The second innovation holds four times the initial error."""
    following, start = "0.01 * x + 4 * delayed(x, 0.2)", {"initial_std": 1e6}
    certificate = checked(following, 0.875, scale=0.5, state=start).certificate
    assert certificate.alarm.start >= 4 * certificate.initial_error[0]


def test_the_transient_holds_the_uncorrected_past():
    guarantee = checked("0.01 * x + 4 * delayed(x, 1.0)", 0.875, state={"initial_std": 1e6})
    assert guarantee.errors(guarantee.initial)[0] >= 0.5 * guarantee.certificate.initial_error[0]


def test_the_bound_holds_a_jump_in_a_delayed_state():
    guarantee = checked("0.5 * x + sign(delayed(x, 0.3))", 0.125, unknown=1e-3)
    assert settled(guarantee) >= worst_error(0.5, 0.125, d=2)


LAWS = {
    "one weight": ((-1, 1), {"hidden": 0, "gain": 1.0, "radius": 1.0}),
    "many weights": ((-1, 1), {"hidden": 8, "gain": 1e9}),
    "far from zero": ((1e4, 1e4 + 1), {"hidden": 0, "gain": 1e9}),
}


@pytest.mark.parametrize("law", LAWS)
def test_the_identifier_keeps_its_bounds_on_samples_that_no_function_fits(law):
    (low, high), settings = LAWS[law]
    identifier = Identifier({"x": (-1, 1)}, {"y": (low, high)}, replay=0, **settings)
    rng, precision = np.random.default_rng(0), identifier.program.precision
    errors, weights = [], []
    for x in rng.uniform(-1, 1, 2000):
        y = (low + high) / 2 + (high - low) * rng.uniform(0.95, 0.99) * np.sign(np.sin(6 * x))
        fitted = float(identifier.step([x], [y])[0])
        errors += [abs(fitted - y)] * (not identifier.status)
        weights.append(np.linalg.norm(identifier.state["output"]))
    bound = identifier.law.error_bounds(precision)[0]
    assert bound / 1e4 < max(errors) <= bound
    assert 1 < max(weights) <= identifier.law.weight_bound(precision)


def test_the_identifier_s_bound_holds_the_rounding_of_large_weights():
    """Opposite values at two close points need large weights that nearly cancel."""
    settings = {"hidden": 4, "gain": 1e9, "radius": 1000.0, "rate": 0.0, "replay": 0}
    identifier = Identifier({"x": (-1, 1)}, {"y": (-1, 1)}, **settings)
    y = (-1.0) ** np.arange(100_000)[:, None]
    x, worst = 0.3 + 0.002 * y, 0.0
    identifier.run(x, y)
    for point, value in zip(x[:200], y, strict=False):
        identifier.step(point, value)
        assert not identifier.status
        worst = max(worst, abs(identifier.evaluate(point) - value).item())
    assert 4e-6 < worst <= identifier.law.error_bounds(identifier.program.precision)[0]

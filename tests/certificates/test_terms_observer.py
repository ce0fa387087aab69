"""Each term of the observer's certificate, against the worst case of a plant that it dominates."""

import math

import numpy as np
import pytest

from rtobs.designs.runtime import Runtime
from rtobs.frame.status import Status
from rtobs.networks.network import Network
from support.specs import model_of
from support.terms import DT, gain, guarantee_of, neuron, observer, scalar, worst_error

# The plant, the network, and an error that some run within the assumptions approaches.
WORST = {
    "disturbance": (scalar("0.9 * x", d=1), gain(0.25), worst_error(0.9, 0.25, d=1)),
    "noise": (scalar("0.9 * x", v=1), gain(0.25), worst_error(0.9, 0.25, v=1)),
    "offset": (scalar("0.9 * x"), gain(0.25, bias=1), worst_error(0.9, 0.25, q=1)),
    # Near x = 0, and near x = pi, the errors are small enough for the sine to be its tangent.
    "highest slope": (
        scalar("0.3 * x + 0.7 * sin(x)", d=1e-4),
        gain(0.0625),
        worst_error(0.999, 0.0625, d=1e-4),
    ),
    "lowest slope": (
        scalar("0.7 * sin(x) - 0.3 * x + u", d=1e-4, inputs={"u": {}}),
        gain(0.0625),
        worst_error(-0.999, 0.0625, d=1e-4),
    ),
    "sensor slope": (
        scalar("x", d=1e-4, measures="x - 0.9 * sin(x)"),
        gain(0.5),
        worst_error(1, 0.5, d=1e-4, sensed=0.101),
    ),
    # The truth rests at 2, and the estimate stays below 0.
    "size": (scalar("0.5 * x + sign(x)"), gain(0.125), worst_error(0.5, 0.125, d=2)),
    "sector": (scalar("x", v=1e-4), neuron(0.25, 1.625), worst_error(1, 1.874, v=1e-4)),
}


@pytest.mark.parametrize("term", WORST)
def test_the_settled_bound_holds_the_worst_error(term):
    model, network, worst = WORST[term]
    assert worst <= observer(model, network).verify().error_bounds["x"] < 10 * worst


@pytest.fixture(scope="module")
def unstable():
    """A missed sample multiplies the error by 1.5, and a used one by 0.75."""
    return observer(scalar("1.5 * x", d=0.01, v=0.001), gain(0.5))


def test_the_transient_is_no_smaller_and_no_faster_than_the_true_one(unstable):
    guarantee = guarantee_of(unstable)
    (start,) = unstable.estimator.certificate.initial_error
    assert start > 1
    assert guarantee.errors(guarantee.initial)[0] >= 0.5 * start
    assert unstable.verify().decay_rate <= -math.log(0.75) / DT


def test_the_complete_steps_make_up_for_a_miss(unstable):
    assert 1.5 * 0.75**unstable.estimator.certificate.penalty < 1


def test_the_peak_holds_a_first_sample_and_then_every_allowed_miss(unstable):
    guarantee, certificate = guarantee_of(unstable), unstable.estimator.certificate
    assert certificate.missed_in_a_row >= 1
    worst = certificate.initial_error[0] * 1.5 ** (certificate.missed_in_a_row - 1)
    after_one = 0.5 * certificate.initial_error[0] * 1.5**certificate.missed_in_a_row
    assert guarantee.errors(guarantee.peak)[0] >= max(worst, after_one)


def test_no_alarm_sounds_on_the_edge_of_the_assumptions():
    """Both sensors read the error, in units a thousand times apart. The truth rests at 0."""
    sensors = {"y": {"measures": "x"}, "fine": {"measures": "1000 * x"}}
    model = model_of({"x": {"next": "3 * x", "noise_std": 0.25, "initial_std": 100.0}}, sensors)
    design = observer(model, Network(output=np.array([[0.75, 0.0]])))
    certificate = design.estimator.certificate
    runtime = Runtime(design, certificate.initial_error)
    missed = range(400, 400 + certificate.missed_in_a_row)
    assert missed
    for k in range(450):
        runtime.correct([], [np.nan] * 2 if k in missed else [0.0, 0.0])
        assert not runtime.status & Status.LARGE_INNOVATION, k
        runtime.predict([])
        runtime.state["x"] += 0.99  # To the error, this is a disturbance.
    runtime.correct([], [1e9, 0.0])
    assert runtime.status & Status.LARGE_INNOVATION


def test_local_sectors_claim_no_start_from_which_the_error_grows():
    """The neuron corrects by less than 0.5, and the plant adds a tenth of the error."""
    model = scalar("1.1 * x", d=1e-3, v=1e-3, state={"initial_std": 10.0})
    design = observer(model, neuron(0.0, 0.5), local=True)
    assert design.verify().regional
    (start,) = design.estimator.certificate.initial_error
    assert 0 < 1.1 * (start - 0.5 * math.tanh(start)) < start


def test_an_angle_claims_no_start_beyond_half_a_turn():
    design = observer(scalar("x", state={"angle": True, "initial_std": 3.0}), gain(0.5))
    assert design.verify().regional
    assert 0 < design.estimator.certificate.initial_error[0] < math.pi

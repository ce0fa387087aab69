"""Each term of the controller's certificate, for x+ = x + u + d under u = -k (x - e)."""

import math

import pytest

from rtobs.certificates.loop import find_contraction
from rtobs.estimators.observer.conclusions import figures_of
from rtobs.estimators.observer.controller.certificate import NetworkController, control_loop
from support.terms import DT, gain, guarantee_of, observer, scalar


def loop_bounds(law, correction=1.0, **keys):
    model = scalar("x + u", inputs={"u": {}}, **keys)
    guarantee = guarantee_of(observer(model, gain(correction)))
    contraction = find_contraction(control_loop(guarantee), law)
    return NetworkController(network=law, contraction=contraction).verify(
        guarantee, figures_of(guarantee).error
    )


@pytest.mark.parametrize(
    ("law", "keys", "worst"),
    [(gain(-0.25), {"d": 1}, 4), (gain(-0.25), {"v": 1}, 1), (gain(-0.25, bias=1), {}, 4)],
    ids=["disturbance", "estimate", "offset"],
)
def test_the_settled_bound_holds_the_worst_state(law, keys, worst):
    assert worst <= loop_bounds(law, 0.96875, **keys).settled[0] < 10 * worst


def test_the_transient_holds_a_distant_start():
    bounds = loop_bounds(gain(-0.0625), 0.5, state={"initial": 1000.0})
    assert bounds.transient[0] >= 1004
    assert bounds.rate <= -math.log(1 - 0.0625) / DT


def test_the_transient_holds_what_the_first_estimate_stirs_up():
    """From x = 4 with e = -3.75 after the first sample, and with the observer's slow decay."""
    bounds = loop_bounds(gain(-1.75), 0.0625)
    assert bounds.transient[0] >= 0.75 * 4 + 1.75 * 3.75
    assert bounds.rate <= -math.log(1 - 0.0625) / DT

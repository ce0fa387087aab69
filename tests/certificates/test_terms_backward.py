"""Each term of the backward recursion, against a system in which it decides the worst case."""

import itertools
from dataclasses import replace
from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pytest

from rtobs.proofs.backward import BackwardTrace, Bounds, Costs, Cycle, _left_over, tighten
from rtobs.proofs.dissipation import Step
from rtobs.proofs.rounding import SLACK

SHAPES = {"clipped": lambda xi: np.clip(xi, -1, 1), "smooth": np.tanh}


def scalar(*rows, low=0.0, high=1.0, shape=None):
    """Each row is (a, b, c) in e+ = a e + b w + c n, where w is a channel of e."""
    sector, seen = (np.array([low]), np.array([high])), np.eye(1, 3)
    steps = [Step(np.array([row], float), seen, *sector) for row in rows]
    return Cycle(steps, np.array([shape == "clipped"]), np.array([shape == "smooth"]))


def known(cycle, settled, transient=0.0, decay=0.99, first=0.0):
    ones = np.ones(cycle.signals.shape[:2])
    return Bounds(settled * ones, transient * ones, decay, np.full(cycle.steps[0].states, first))


def trace(cycle, horizon, before, slope=0.0, lam=1.0, mu=1.0):
    """With `lam` and `mu` as factors that spoil the multipliers."""
    slopes = np.full(cycle.arguments.shape[:2], slope)
    found = cycle.follow(slopes, horizon)
    return BackwardTrace.of(cycle, slopes, lam * found[0], mu * found[1], before)


def settled(cycle, horizon, size, **keys):
    before = known(cycle, size)
    return trace(cycle, horizon, before, **keys).settled(before.settled)[0]


def limit(step):
    error = 0.0
    for _ in range(2000):
        error = step(error)
    return error


WORST = {
    "noise": (scalar((0.5, 0, 1)), 2),
    "highest slope": (scalar((0.5, 1, 1), low=-0.1, high=0.3), 5),
    "lowest slope": (scalar((0.5, -1, 1), low=-0.3, high=0.1), 5),
    "clip's far corner": (scalar((0.9, -0.5, 1), shape="clipped"), 5),
    "clip's top": (scalar((0.5, 0.4, 1), shape="clipped"), 2.8),
    "tanh": (
        scalar((0.9, -0.5, 0.5), shape="smooth"),
        limit(lambda e: 0.9 * e - 0.5 * np.tanh(e) + 0.5),
    ),
    "phases": (scalar((0.1, 0, 1), (2, 0, 0.5)), 3.125),
}


@pytest.mark.parametrize("term", WORST)
def test_the_bound_is_the_worst_error(term):
    cycle, worst = WORST[term]
    assert worst <= tighten(cycle, known(cycle, 100)).settled[:, 0].max() < 1.1 * worst


def test_the_knee_of_a_clip_counts():
    """e+ = 0.9 clip(e) - 0.3 e is largest at e = 1, which is inside the known bound."""
    cycle = scalar((-0.3, 0.9, 0), shape="clipped")
    assert 0.6 <= settled(cycle, 2, 2, slope=1 / 3)[0] < 0.601


def test_the_far_end_of_a_clip_counts():
    """e+ = 0.5 clip(e) - 0.5 e is largest in size at the known bound, e = 3."""
    cycle = scalar((-0.5, 0.5, 0), shape="clipped")
    assert 1 <= settled(cycle, 2, 3, slope=1.0)[0] < 1.001


@pytest.mark.parametrize("reach", [1e-6, 1e-4])
def test_the_gap_of_a_tanh_allows_for_its_rounding(reach, monkeypatch):
    """Where tanh is nearly straight, its gap from a line is no larger than NumPy's error."""
    cycle, tanh = scalar((0, 1, 0), shape="smooth"), np.tanh
    before = known(cycle, reach)
    only = Costs(np.zeros((1, 1, 2, 2)), np.ones((1, 1, 2, 1)))
    with localcontext(prec=60):
        gap = Decimal(reach) - 1 + 2 / ((2 * Decimal(reach)).exp() + 1)
    # The intervals trust NumPy to 64 units in the last place, so it may err by that much.
    monkeypatch.setattr(np, "tanh", lambda xi: tanh(xi) * (1 + 64 * 2.0**-52))
    line = replace(trace(cycle, 1, before, 1.0), noise=0, costs=only)
    assert gap <= replace(line, tail=0 * line.tail).settled(before.settled)[0, 0]


def test_a_short_trace_pays_for_its_tail():
    cycle = scalar((0.5, 0, 1))
    assert 2 <= settled(cycle, 2, 2)[0] < 2.001


@pytest.mark.parametrize("factor", [0.1, 1e30, np.nan])
def test_a_wrong_multiplier_pays_for_what_it_leaves_over(factor):
    assert settled(scalar((0.5, 0, 1)), 30, 2, lam=factor)[0] >= 2
    linear = scalar((0, 0.5, 1), low=1.0)
    assert settled(linear, 30, 2, slope=1.0, mu=factor)[0] >= 2


def test_the_check_pays_for_the_digits_that_its_integers_drop():
    """The noise's weight in the argument is the difference of two that round alike."""
    following = np.array([[0, 0, 0, 1 + 2.0**-40], [0, 0, 0, 1.0]])
    step = Step(following, np.array([[1.0, -1, 0, 0]]), np.zeros(1), np.ones(1))
    cycle = Cycle([step], np.array([False]), np.array([False]))
    assert 2.0**-40 <= settled(cycle, 3, 1.1)[2] < 1e-11


@pytest.mark.parametrize("seed", range(3))
def test_what_is_left_over_is_no_less_than_in_rationals(seed):
    """Three phases, and signals whose sizes lie up to 1e12 apart."""
    rng = np.random.default_rng(seed)
    sizes = 10.0 ** rng.uniform(-6, 6, 4)
    rows = rng.uniform(-0.3, 0.3, (3, 4, 5)) * sizes[:, None] / np.r_[sizes, 1]
    rows[:, 2, 2:4] = rows[:, 3, 3] = 0
    steps = [Step(each[:2], each[2:], np.zeros(2), np.ones(2)) for each in rows]
    cycle, slopes = Cycle(steps, np.zeros(2, bool), np.zeros(2, bool)), rng.random((3, 2))
    lam, mu = cycle.follow(slopes, 6)
    left, used = _left_over(cycle, slopes, lam, mu, sizes)
    exact = np.vectorize(Fraction, otypes=[object])
    lam, phases = exact(np.sign(lam) * used), cycle.phases(6)
    forms = np.concatenate([exact(cycle.signals)[None], lam[:-1] @ exact(rows[phases[1:], :2])])
    nothing = _left_over(cycle, slopes, lam.astype(float), 0 * mu, sizes)
    assert (nothing[1] == used).all()
    forms[..., :2] -= lam
    true = abs(np.concatenate([forms, forms[..., 2:4] * exact(slopes)[phases, None]], axis=-1))
    assert (true <= exact(nothing[0] * SLACK)).all()
    assert (left[..., :2] * sizes[:2] < 1e-7 * sizes[:, None]).all()


# The system, the slope of mu, the horizon, and the true decay from an error of 1.
TRANSIENTS = {
    "first steps": (scalar((0.5, 0, 0)), 0.0, 20, 0.5),
    "tail": (scalar((0.9, 0, 0)), 0.0, 2, 0.9),
    "channel": (scalar((0, 0.9, 0)), 0.0, 40, 0.9),
    "saturated channel": (scalar((0.9, -0.9, 0), low=0.9, shape="clipped"), 1.0, 40, 0.9),
}


@pytest.mark.parametrize("term", TRANSIENTS)
def test_the_transient_holds_the_true_one(term):
    cycle, slope, horizon, decay = TRANSIENTS[term]
    # The bound on the first error is left out where another term must stand alone.
    before = known(cycle, 0, 1, max(decay, 0.6), first=float(term == "first steps"))
    assert 1 <= trace(cycle, horizon, before, slope).transient(before.transient)[0, 0] < 1.001


@pytest.mark.parametrize(("seed", "shape"), [*itertools.product(range(4), SHAPES)])
def test_no_run_of_a_random_cycle_leaves_its_bounds(seed, shape):
    """Two states, two layers of one neuron, and every sign of the noise over twelve steps."""
    rng, steps = np.random.default_rng(seed), []
    for _ in range(1 + seed % 3):
        following, arguments = rng.uniform(-1, 1, (2, 2, 5))
        arguments[0, 2:4] = arguments[1, 3] = 0
        for rows, most in ((arguments, 1), (following, 0.9)):  # So that 10 bounds every signal.
            rows[:, :4] *= most / abs(rows[:, :4]).sum(axis=1, keepdims=True)
        arguments[:, 4], following[:, 4] = 0, following[:, 4] / abs(following[:, 4]).max()
        steps.append(Step(following, arguments, np.zeros(2), np.ones(2)))
    cycle = Cycle(steps, np.full(2, shape == "clipped"), np.full(2, shape == "smooth"))
    bounds = tighten(cycle, known(cycle, 10, 5, 0.9, first=5))
    assert (bounds.settled < 5).all()
    signs = np.array([*itertools.product((-1.0, 1.0), repeat=12)]).T
    for size in (0, 5):
        z = np.zeros((5, signs.shape[1]))
        z[:2] = rng.uniform(-size, size, z[:2].shape)
        for k in range(48):
            phase, z[4] = k % len(steps), signs[k % 12]
            for j in range(2):
                z[2 + j] = SHAPES[shape](steps[phase].arguments[j] @ z)
            allowed = bounds.settled[phase] + bool(size) * 0.9**k * bounds.transient[phase]
            assert (abs(cycle.signals[phase] @ z).max(axis=1) <= allowed).all()
            z[:2] = steps[phase].following @ z

"""Each constraint, on signals from members of its set and from operators outside it.

A constraint is linear in its multipliers, so it holds for all of them if a matrix of integrals
is positive semidefinite, or symmetric for a skew multiplier, at every final time.
"""

import numpy as np
import pytest
from scipy.signal import lfilter

from rtobs.keep_close.system import Obstacle, System
from rtobs.keep_close.uncertainty import (
    Delay,
    Saturation,
    Sector,
    Slope,
    UncertainParameter,
    UnmodelledDynamics,
    constrain_hold,
)
from rtobs.proofs.quadratic import LinearSignal, rows_of

H = 1e-3
T = np.arange(0, 6, H)
RANGED = {"input": "v", "range": (-0.5, 2.0), "nominal": 1.0}


def lag(signal, pole):
    """1 / (s + pole), by the trapezoid rule."""
    return lfilter([H / 2, H / 2], [1 + pole * H / 2, pole * H / 2 - 1], signal)


def inputs():
    rng = np.random.default_rng(0)
    for pitch in (0.7, 3, 12, 31, 60):
        yield 3 * np.sin(pitch * T)
        yield 3 * np.tanh(20 * np.sin(pitch * T)) * (T < 2) * rng.uniform(0.3, 1)
    yield 3 * np.tanh(lag(rng.normal(size=len(T)), 5) * 100)


def worst(system, values):
    """The most negative that the supply can be made, relative to its terms."""
    for name, rate in system.rates.items():
        drive = sum(float(w) * values[other] for other, w in rate.weights.items() if other != name)
        values[name] = lag(drive, -float(rate.weights[name]))
    table, totals = np.array(list(values.values())), {}
    for product in system.supply:
        left, right = (
            rows_of(side, list(values)) @ table for side in (product.left, product.right)
        )
        flow = float(product.weight) * left[:, None] * right * np.exp(system.decay * T)
        part = np.array([np.cumsum(flow, -1), np.cumsum(abs(flow), -1)])[..., 199::200]
        totals[id(product.unknown)] = (
            totals.get(id(product.unknown), (0, 0))[0] + part,
            product.unknown,
        )
    lowest = []
    for (total, size), unknown in totals.values():
        total, skew = (
            total.transpose(2, 0, 1) / (size.max(axis=(0, 1))[:, None, None] + 1e-12),
            (unknown.signs < 0).any(),
        )
        both = total + (-1 if skew else 1) * total.transpose(0, 2, 1)
        lowest.append(-abs(both).max() if skew else np.linalg.eigvalsh(both / 2).min())
    return min(lowest)


def margin(block, operator, decay):
    margins = []
    for v in inputs():
        system = System(decay, pole=2.0)
        deviation = block.constrain(system, LinearSignal.named("v"), reach=3.0)
        (channel,) = system.drivers
        rest = operator(v) - (block.gain + float(deviation.weights.get("v", 0))) * v
        margins.append(worst(system, {"v": v, channel: rest / float(deviation.weights[channel])}))
    return min(margins)


def late(steps):
    return lambda v: np.r_[np.zeros(steps), v[: len(v) - steps]]


def all_pass(size, pole, decay):
    return lambda v: size * (2 * pole * lag(v, pole + decay) - v)


CASES = {
    "sector": (
        Sector(**RANGED),
        [
            lambda v: v * np.where(np.sin(9 * T) > 0, 2, -0.5),
            lambda v: v * (0.75 + 1.25 * np.cos(v)),
        ],
        [lambda v: 2.1 * v, late(300)],
    ),
    "slope": (
        Slope(**RANGED),
        [lambda v: 2.5 * v.clip(-1, 0.3) - 0.5 * v, lambda v: 0.75 * v + 0.25 * np.sin(5 * v)],
        [lambda v: v * np.where(np.sin(3 * T + 0.5) * np.sin(6 * T) > 0, 2, -0.5)],
    ),
    "parameter": (
        UncertainParameter(**RANGED),
        [lambda v: 2 * v, lambda v: -0.5 * v, lambda v: 0.3 * v],
        [lambda v: v * (0.75 + np.sin(T))],
    ),
    "saturation": (
        Saturation(input="v", limits=(-1.0, 2.0)),
        [lambda v: v.clip(-1, 2)],
        [lambda v: v.clip(-0.5, 0.5)],
    ),
    "dynamics": (
        UnmodelledDynamics(input="v", size=0.4, decay=1.0),
        [all_pass(0.4, 0.5, 1), all_pass(-0.4, 20, 1)],
        [all_pass(0.45, 20, 1), lambda v: 0.4 * v * np.sign(np.sin(12 * T))],
    ),
    "shaped dynamics": (
        UnmodelledDynamics(input="v", size=0.4, decay=1.0, corner=5.0),
        [lambda v: all_pass(0.4, 3, 1)(v - 5 * lag(v, 5))],
        [all_pass(0.4, 3, 1)],
    ),
    "delay": (Delay(input="v", longest=0.1), [late(0), late(37), late(100)], [late(130)]),
}


@pytest.mark.parametrize("decay", [0.0, 2.0])
@pytest.mark.parametrize("name", CASES)
def test_members_obey_the_constraints(name, decay):
    block, members, _ = CASES[name]
    assert min(margin(block, member, decay) for member in members) > -2e-3


@pytest.mark.parametrize("name", CASES)
def test_operators_outside_the_set_break_them(name):
    block, _, strangers = CASES[name]
    assert max(margin(block, stranger, 0.0) for stranger in strangers) < -1e-2


def test_a_delays_filter_covers_every_delay_at_every_decay():
    """Under the weight exp(decay t), gains are read along Re s = -decay / 2."""
    delays = np.linspace(0, 1, 21)[:, None]
    for decay in (0, 0.1, 0.5, 1):
        system, s = System(decay, None), 1j * np.geomspace(1e-3, 300, 2000) - decay / 2
        Delay(input="v", longest=1.0).constrain(system, LinearSignal.named("v"), 1.0)
        ((name, rate),), ((bound,),) = system.rates.items(), system.drivers.values()
        (drive, pole), (direct, lagged) = rows_of([rate, bound], ["v", name])
        ratios = abs(np.expm1(-s * delays) / (direct + lagged * drive / (s - pole)))
        assert 0.5 < ratios.max() <= 1 + 1e-9


def test_dynamics_that_ring_on_break_a_decaying_constraint():
    block = UnmodelledDynamics(input="v", size=0.4, decay=1.0)
    assert margin(block, all_pass(0.4, 0.5, 0), 2.0) < -1e-2
    with pytest.raises(Obstacle, match="decays faster"):
        block.constrain(System(2.1, None), LinearSignal.named("v"), 1.0)


@pytest.mark.parametrize(
    ("decay", "steps", "obeys"), [(0, 100, True), (4, 100, True), (0, 140, False)]
)
def test_a_hold_obeys_its_constraints_for_its_own_step(decay, steps, obeys):
    margins = []
    for rate in (*inputs(), np.cos(np.pi / 2 * (np.arange(len(T)) % steps) / steps)):
        x = np.cumsum(rate) * H
        age = x - rate * H / 2 - (x - rate * H)[np.arange(len(T)) // steps * steps]
        system = System(decay, None)
        constrain_hold(system, [LinearSignal.named("age")], [LinearSignal.named("rate")], 0.1)
        margins.append(worst(system, {"age": age, "rate": rate}))
    assert (min(margins) > -2e-3) == obeys

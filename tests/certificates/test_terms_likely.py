"""The likely bounds, against closed forms and against the tails of simulated errors."""

import math

import numpy as np
import pytest
from scipy.linalg import solve_discrete_lyapunov

from rtobs.base.errors import CheckFailed
from rtobs.designs.designer import build
from rtobs.estimators.observer.gaussian import find_likely
from rtobs.networks.network import Layer, Network
from support.specs import model_of
from support.terms import gain, guarantee_of, neuron, observer, scalar

FACTOR = math.sqrt(2 * math.log(2e9))


def with_likely(design, likely):
    certificate = design.estimator.certificate.changed(likely=likely)
    return design.changed(estimator=design.estimator.changed(certificate=certificate))


def likely(model, network):
    design = observer(model, network)
    return with_likely(design, find_likely(guarantee_of(design)))


def spread(slope, used, d=0.0, v=0.0):
    """Of e+ = (1 - used) (slope e + d) - used v, where d and v are four deviations."""
    return math.hypot((1 - used) * d, used * v) / 4 / math.sqrt(1 - ((1 - used) * slope) ** 2)


# A neuron counts at the worse end of its sector.
WORST = {
    "disturbance": (scalar("0.9 * x", d=1), gain(0.25), spread(0.9, 0.25, d=1)),
    "noise": (scalar("0.9 * x", v=1), gain(0.25), spread(0.9, 0.25, v=1)),
    "steep neuron": (scalar("x", v=1e-3), neuron(0.25, 1.5), spread(1, 1.75, v=1e-3)),
    "flat neuron": (scalar("x", d=1e4), neuron(0.125, 0.5), spread(1, 0.125, d=1e4)),
    "phases": (scalar("x", d=4, sensor={"period": 0.5}), gain(1.0), 2),
}


@pytest.mark.parametrize("term", WORST)
def test_the_bound_holds_the_widest_spread(term):
    model, network, deviation = WORST[term]
    bound = likely(model, network).verify().likely_bounds["x"]
    assert FACTOR * deviation <= bound < 1.1 * FACTOR * deviation


def test_noise_that_spreads_within_a_step_counts_with_its_correlation():
    states = {"p": "v", "v": {"rate": "0", "noise_std": 1.0}}
    sensors = {"y": {"measures": "p", "noise_std": 0.5}}
    design = build(model_of(states, sensors, 1.0, estimator={"kind": "luenberger"}))
    used, claim = design.estimator.network.output, design.verify()
    kept = np.eye(2) - used @ np.eye(1, 2)
    added = kept @ [[1 / 3, 1 / 2], [1 / 2, 1]] @ kept.T + 0.25 * used @ used.T
    stds = np.sqrt(np.diag(solve_discrete_lyapunov(kept @ [[1, 1], [0, 1]], added)))
    np.testing.assert_allclose([*claim.typical_errors.values()], stds, 1e-5)
    ratios = np.array([*claim.likely_bounds.values()]) / (FACTOR * stds)
    assert (ratios >= 1).all() and (ratios < 1.01).all()


def test_simulated_tails_are_no_heavier_than_the_proof_says():
    bound = likely(scalar("x", d=4, v=1), neuron(0.125, 0.5)).verify().likely_bounds["x"]
    rng, error = np.random.default_rng(0), np.zeros(100_000)
    for _ in range(40):
        error += rng.standard_normal(error.shape)
        innovation = error + rng.standard_normal(error.shape) / 4
        error -= 0.125 * innovation + 0.5 * np.tanh(innovation)
    for risk in (0.1, 1e-2, 1e-3, 1e-4):
        assert np.mean(abs(error) > bound / FACTOR * math.sqrt(2 * math.log(2 / risk))) <= risk


def test_edited_numbers_fail_or_claim_no_less():
    design = likely(*WORST["disturbance"][:2])
    (step,) = design.estimator.certificate.likely
    narrow = step.changed(matrix=4 * step.matrix)
    for edited in (narrow, narrow.changed(proof=step.proof.changed(growth=100.0))):
        with pytest.raises(CheckFailed, match="likely"):
            with_likely(design, [edited]).verify()
    growing = step.changed(proof=step.proof.changed(growth=1.5))
    with pytest.raises(CheckFailed, match="likely"):
        with_likely(design, [growing]).verify()
    scaled = narrow.changed(proof=step.proof.changed(inputs=4 * step.proof.inputs))
    assert with_likely(design, [scaled]).verify().likely_bounds == pytest.approx(
        design.verify().likely_bounds
    )


RELU = Network(
    layers=[Layer(weights=np.ones((1, 1)), activation="relu")], output=np.array([[0.25, 0.5]])
)
NOT_ODD = {
    "relu": (scalar("x", d=1), RELU),
    "bias": (scalar("x", d=1), gain(0.5, bias=1)),
    "term": (scalar("0.5 * x + 0.1 * cos(x)", d=1), gain(0.5)),
    "angle": (scalar("x", d=0.01, state={"angle": True, "initial_std": 0.1}), gain(0.5)),
}


@pytest.mark.parametrize("cause", NOT_ODD)
def test_there_are_none_where_the_proof_does_not_apply(cause):
    assert likely(*NOT_ODD[cause]).verify().likely_bounds == {}


def test_those_of_an_odd_network_do_not_pass_for_another():
    stored = likely(scalar("x", d=1), neuron(0.25, 0.5)).estimator.certificate.likely
    with pytest.raises(CheckFailed, match="likely"):
        with_likely(observer(*NOT_ODD["relu"]), stored).verify()

"""Over random plants and networks, whatever is certified behaves as its certificate says."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from scipy.linalg import solve_continuous_are

import rtobs
from rtobs.base.errors import CheckFailed, InputError
from rtobs.certificates.sectors import offset
from rtobs.designs.designer import build
from rtobs.networks.importing import network_from_arrays
from support.networks import certified, chain, error_paths, forward, han_observer, linear_model
from support.specs import model_of

ACTIVATIONS = ["relu", "leaky_relu(0.2)", "tanh", "hardtanh", "fal(0.3)", "sigmoid"]


def random_case(seed):
    """From well inside to well outside what can be certified. Every third has no shortcut."""
    rng = np.random.default_rng(seed)
    n, m = rng.integers(1, 5), rng.integers(1, 3)
    a, c = rng.normal(size=(n, n)), rng.normal(size=(m, n))
    gain = solve_continuous_are(a.T, c.T, 30 * np.eye(n), np.eye(m)) @ c.T
    sizes = [m, *rng.integers(m + 1, 6, rng.integers(1, 4)), n]
    weights = [rng.normal(size=(b, a)) / np.sqrt(a) for a, b in pairwise(sizes)]
    weights[-1] *= abs(gain).mean() * 10 ** rng.uniform(-1, 0.5)
    biases = [0.3 * rng.normal(size=len(w)) for w in weights] if seed % 2 else None
    activation = ACTIVATIONS[seed // 3 % len(ACTIVATIONS)]
    if seed % 3:
        return partial(linear_model, a, c), network_from_arrays(weights, biases, activation, gain)
    first = 0.3 * np.linalg.qr(weights[0])[0]
    shift = biases and [biases[0], np.zeros(n)]
    return partial(linear_model, a, c), network_from_arrays(
        [first, gain @ np.linalg.pinv(first)], shift, activation
    )


def assert_claim_holds(design, rng, steps=400):
    claim, guarantee = design.verify(), design.estimator.guarantee(design.model)
    box = design.estimator.certificate.initial_error
    starts = box * rng.choice([-1, 1], (40, len(box)))
    decay = np.exp(-claim.decay_rate * design.model.dt * np.arange(steps))[:, None, None]
    settled, transient = (
        np.array([*claim.error_bounds.values()]),
        np.array([*claim.transient_bounds.values()]),
    )
    paths = error_paths(design, starts, steps, rng)
    assert (abs(paths) <= settled + decay * transient).all()
    # The bounds are loose, so the inequality behind them is checked too, step by step.
    matrix, proof = guarantee.phases[0].matrix, guarantee.phases[0].regular
    scale = 1 if claim.regional else 10.0 ** rng.uniform(-2, 4, (40, 1))
    for size in (0, 1):
        paths = error_paths(design, scale * starts, steps, rng, size)
        levels = np.einsum("kri,ij,krj->kr", paths, matrix, paths)
        quiet = size == 0 and not offset(design.estimator.network).any()
        supply = 1e-20 if quiet else float(proof.supply)
        assert (
            levels[1:] <= np.exp(-2 * claim.decay_rate * design.model.dt) * levels[:-1] + supply
        ).all()


def test_random_designs_decay_at_their_rate_and_stay_within_their_bounds():
    outcomes = []
    for seed in range(36):
        try:
            design = certified(*random_case(seed))
        except CheckFailed:
            outcomes.append("refused")
            continue
        outcomes.append("regional" if design.verify().regional else "global")
        assert_claim_holds(design, np.random.default_rng(seed))
    assert outcomes.count("global") >= 12, outcomes
    assert outcomes.count("regional") >= 3, outcomes
    assert outcomes.count("refused") >= 3, outcomes


@pytest.fixture(scope="module")
def han():
    return certified(chain, han_observer())


def test_han_s_observer_is_certified_in_a_region_that_it_never_leaves(han):
    claim = han.verify()
    assert claim.regional
    assert "within a region" in claim.headline
    assert any("initial error is within" in line for line in claim.assumptions)
    assert han.estimator.certificate.reach[0] > 2  # Well into the part where fal bends.
    assert_claim_holds(han, np.random.default_rng(0), steps=1500)


@pytest.mark.parametrize(
    "changes",
    [
        lambda c: {"reach": None},
        lambda c: {"reach": 0.2 * c.reach},
        lambda c: {"reach": 100 * c.reach},
        lambda c: {"reach": -c.reach},
        lambda c: {"initial_error": 30 * c.initial_error},
    ],
)
def test_an_edited_region_fails_the_check(han, changes):
    certificate = han.estimator.certificate
    edited = han.estimator.changed(certificate=certificate.changed(**changes(certificate)))
    with pytest.raises(CheckFailed):
        han.changed(estimator=edited).verify()


def test_local_sectors_tighten_a_loose_global_certificate():
    gains = np.array([[90.0], [2700], [27000]])
    network = network_from_arrays([[[2.0]], 0.35 * gains], shortcut=0.3 * gains)
    wide, narrow = (certified(chain, network, sectors=key).verify() for key in ("global", "local"))
    assert (wide.regional, narrow.regional) == (False, True)
    assert narrow.decay_rate > 1.5 * wide.decay_rate
    # The backward recursion finds the same final bounds from either ellipsoid.
    assert narrow.error_bounds == pytest.approx(wide.error_bounds, rel=0.05)


def test_a_biased_network_runs_as_given_and_its_offset_is_bounded(tmp_path):
    gains = np.array([[90.0], [2700], [27000]])
    network = network_from_arrays(
        [[[50.0]], 0.002 * gains], [[0.4], [0.0, 0.0, 5.0]], "tanh", gains
    )
    certified(chain, network).save(tmp_path / "design.json")
    design = rtobs.Design.load(tmp_path / "design.json")
    assert "biases" in design.notes[0]
    estimate = rtobs.Runtime(design).correct([0], [0.003])
    assert estimate == pytest.approx(0.001 * forward(network, [0.003])[0], rel=1e-5)
    assert_claim_holds(design, np.random.default_rng(0), steps=1000)
    output = design.estimator.network.output.copy()
    output[2, -1] *= 1000
    edited = design.estimator.changed(network=design.estimator.network.changed(output=output))
    with pytest.raises(CheckFailed):
        design.changed(estimator=edited).verify()


def test_a_biased_network_s_rounding_is_covered_within_ranges():
    ranged = {"rate": "-x", "noise_std": 0.1, "range": [-5, 5]}
    network = network_from_arrays([[[3.0]], [[0.5]]], [[0.2], [0.1]], "leaky_relu", [[5.0]])
    design = certified(partial(model_of, {"x": ranged}), network)
    assert design.estimator.certificate.rounding.output > 0
    assert any("covers the generated code" in line for line in design.verify().conclusions)


def test_a_range_that_the_guards_would_cut_short_is_refused():
    states = {"heat": {"rate": "1e-18 * flux - heat", "noise_std": 0.01, "range": [-10, 100]}}
    tables = {"inputs": {"flux": {"range": [0, 5e19]}}, "estimator": {"kind": "luenberger"}}
    with pytest.raises(InputError, match=r"inputs\.flux\.range: must stay below"):
        build(model_of(states, **tables))


def test_rounding_is_covered_for_the_initial_angles_that_the_claim_allows():
    states = {
        "a": {"rate": "w", "angle": True, "initial_std": 1e-4},
        "w": {"rate": "0", "noise_std": 0.1, "range": [-10, 10], "initial_std": 0.01},
    }
    sensors = {"y": {"measures": "a", "noise_std": 1e-4}}
    design = build(model_of(states, sensors, 0.001, estimator={"kind": "luenberger"}))
    claim, runtime = design.verify(), rtobs.Runtime(design, [6.28, 0])
    assert any("initial estimates are within one turn" in line for line in claim.assumptions)
    errors = [runtime.step([], [6.28]) - [6.28 - 2 * np.pi, 0] for _ in range(300)]
    assert (np.abs(errors) <= [*claim.error_bounds.values()]).all()

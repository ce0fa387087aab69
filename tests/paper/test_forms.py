import numpy as np
import pytest
from scipy.linalg import solve_continuous_lyapunov

import rtobs
from rtobs.base.errors import CheckFailed, InputError
from rtobs.certificates.loop import wiring
from rtobs.designs.designer import build
from rtobs.estimators.observer.baselines import given_baselines
from rtobs.networks.importing import network_from_arrays
from rtobs.targets.catalogue import EXAMPLES
from rtobs.training.starts import around_gain, constructive
from support.networks import certified, chain, forward
from support.specs import model_of


def lmi(network, rates, push, sense, matrix, multipliers):
    """The paper's LMI for x' = rates x + push network(sense x), with sectors [0, 1]."""
    n, k = len(rates), sum(network.widths)
    x, w = np.eye(n, n + k), np.eye(k, n + k, n)
    result, arguments = np.split(wiring(network) @ np.vstack([sense @ x, w]), [len(network.output)])
    half = x.T @ matrix @ (rates @ x + push @ result) + w.T @ np.diag(multipliers) @ (arguments - w)
    return half + half.T


@pytest.mark.parametrize("seed", range(6))
def test_the_constructive_weights_make_the_lmi_diagonally_dominant(seed):
    rng = np.random.default_rng(seed)
    rates, sense, push = rng.normal(size=(3, 3)), np.eye(3), rng.normal(size=(3, 3))
    gain = np.linalg.solve(push, -rates - np.diag(rng.uniform(0.5, 3, 3)))
    weights = around_gain(gain, np.ones(3), [[0, 2], [1]], [4, 3, 2][: 1 + seed % 3], "tanh")
    network = constructive(weights, rates, push, sense)
    assert network.output[:, 3:].any()
    lyapunov = solve_continuous_lyapunov((rates + push @ gain).T, -np.eye(3))
    unit = 0.5 / np.linalg.norm(network.matrices[0], np.inf)
    multiplier = 0.5 / np.linalg.norm(unit * network.matrices[0], 1)
    matrix = -lmi(
        network, rates, push / unit, unit * sense, lyapunov, [multiplier] * sum(network.widths)
    )
    assert (2 * np.diag(matrix) > abs(matrix).sum(axis=1)).all()


@pytest.mark.parametrize(
    ("form", "activation", "widths"),
    [
        ("linear", "relu", [3, 2]),
        ("chain", "tanh", [9, 6]),
        ("shared", "fal", [3, 2]),
        ("mismatched", "leaky_relu", [6, 4]),
    ],
)
def test_each_form_is_constructed_with_both_proofs(form, activation, widths):
    keys = {"form": form, "hidden": [3, 2], "activation": activation, "train": False}
    design = build(chain(estimator=keys | ({} if form == "linear" else {"epsilon": 0.1})))
    network, paper = design.estimator.network, design.estimator.paper
    assert network.widths == widths
    assert np.linalg.matrix_rank(
        network.output / abs(network.output).max(axis=1)[:, None], 1e-6
    ) == (1 if form == "shared" else 3)
    assert paper.longest.step > 0.01
    if form != "linear":
        poles = np.linalg.eigvals(np.eye(3, k=1) - network.output[:, :1] / 0.001 @ np.eye(1, 3))
        assert -60 < poles.real.min() <= poles.real.max() < -10
    # The stored proof, read as a solution of the paper's own inequality.
    proof, step = paper.continuous.contraction, paper.continuous.step
    multipliers = proof.proof.sectors / step / 2
    matrix = lmi(
        network, np.eye(3, k=1), -np.eye(3) / 0.001, np.eye(1, 3), proof.matrix, multipliers
    )
    if activation != "leaky_relu":
        scale = abs(np.diag(matrix)) ** -0.5
        assert np.linalg.eigvalsh(scale[:, None] * matrix * scale).max() < 0
    longer = paper.changed(longest=paper.longest.changed(step=2 * paper.longest.step))
    with pytest.raises(CheckFailed):
        design.changed(estimator=design.estimator.changed(paper=longer)).verify()


def test_separate_networks_get_the_paper_s_scaling():
    networks = [
        network_from_arrays([[[1.0], [0.5]], [[0.1, 0.1 * b]]], shortcut=[[b]])
        for b in (3.0, 3.0, 1.0)
    ]
    design, r = certified(chain, networks, form="chain", epsilon=0.2), 0.03
    paper = [0.2 ** (1 - i) * forward(n, [r / 0.2**2])[0, 0] for i, n in enumerate(networks)]
    assert forward(design.estimator.network, [r])[0] / 0.001 == pytest.approx(paper, rel=1e-6)


@pytest.mark.parametrize(
    ("states", "keys", "message"),
    [
        ({"x": "-x + d", "d": "0"}, {"form": "chain"}, "chain of integrators"),
        ({"x": "-sin(x)"}, {"form": "linear"}, "linear in its states"),
        ({"x": "-x"}, {"form": "mismatched"}, 'rate = "0"'),
        ({"x": "-x"}, {"epsilon": 0.1}, "epsilon is for the extended-state forms"),
        ({"x": "-x"}, {"activation": "fall"}, "Did you mean 'fal'"),
        ({"x": "-x"}, {"activation": "fal(2)"}, "between 0 and 1"),
        ({"x": "-x"}, {"network": "absent.onnx"}, "absent.onnx: cannot be read"),
        ({"x": "-x"}, {"network": network_from_arrays([np.ones((3, 1))])}, "need 1 mapped to 1"),
        (
            {"x": "-x"},
            {"beside": {"a": {"kind": "scheduled", "gains": {"z": ["1"]}}}},
            "z is no state",
        ),
    ],
)
def test_bad_settings_are_refused_by_name(states, keys, message):
    with pytest.raises(InputError, match=message):
        build(model_of(states, estimator=keys))


def test_the_unknown_input_observer_ignores_any_unknown_input():
    model = rtobs.Model.load(EXAMPLES / "vehicle.toml")
    (baseline,) = given_baselines(model).values()
    move, x, rng = (
        np.eye(6) + model.dynamics.held[0].of_state,
        np.zeros(6),
        np.random.default_rng(0),
    )
    runtime = rtobs.Runtime(rtobs.Design(spec=model.spec, estimator=baseline))
    for _ in range(100):
        assert runtime.step([0, 0], x[:4])[:4] == pytest.approx(x[:4], abs=1e-5)
        x = move @ np.r_[x[:4], rng.normal(0, 10, 2)]
    assert abs(x[:4]).max() > 0.05

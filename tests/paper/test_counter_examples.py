"""What the paper certifies wrongly is refused, and what it refuses wrongly is certified."""

from functools import partial

import numpy as np
import pytest
from scipy.linalg import expm, solve_continuous_lyapunov

import rtobs
from rtobs.base.errors import CheckFailed, InputError
from rtobs.certificates.loop import LinearLoop, find_contraction
from rtobs.designs.designer import build
from rtobs.estimators.observer.continuous import paper_proofs
from rtobs.networks.importing import network_from_arrays
from rtobs.targets.catalogue import EXAMPLES
from support.networks import certified, chain, error_paths, forward, han_observer, linear_model
from support.specs import model_of

CHAIN, FIRST = np.eye(3, k=1), np.eye(1, 3)
SOFTENED = network_from_arrays([[[1.0]], [[0.1]]], shortcut=[[1.0]])  # r + 0.1 tanh r


def test_the_printed_sign_passes_the_printed_lmi_but_is_refused():
    a, c, gain = np.array([[0.0, 1], [1, 1]]), np.eye(1, 2), -np.array([[6.0], [12.0]])
    printed = solve_continuous_lyapunov((a + gain @ c).T, -np.eye(2))
    assert np.linalg.eigvalsh(printed).min() > 0
    assert np.linalg.eigvals(a - gain @ c).real.max() > 0  # What equation 5 really does.
    plant = partial(linear_model, a, c)
    with pytest.raises(CheckFailed, match="check its sign"):
        certified(plant, network_from_arrays([gain]), form="linear")
    assert certified(plant, network_from_arrays([-gain]), form="linear").verify().decay_rate > 0


def test_the_continuous_lmi_does_not_certify_euler_steps():
    gains = np.array([[2 / 0.1], [145.25 / 0.1**2], [144.25 / 0.1**3]])
    network = network_from_arrays([[[100.0]], gains * 0.001], shortcut=gains)
    euler = partial(LinearLoop, CHAIN, -np.eye(3), FIRST, np.full(3, 1e-6), np.full(1, 1e-3))
    assert find_contraction(euler(1e-5), network)  # Which proves the continuous LMI.
    error = np.array([[1e-3, 0, 0]])
    for _ in range(3000):
        error = error + 1e-3 * (error @ CHAIN.T - forward(network, error[:, :1]))
    assert abs(error[0, 0]) > 0.1
    assert find_contraction(euler(1e-3), network) is None


def test_a_step_that_is_too_long_is_refused_with_the_longest_that_is_not():
    keys = {"form": "shared", "epsilon": 0.1, "multiples": [2.0, 145.25, 144.25]}
    with pytest.raises(
        CheckFailed, match=r"LMI holds. The largest certified dt is (\S+) s"
    ) as refusal:
        certified(partial(chain, 0.02), SOFTENED, **keys)
    longest = float(str(refusal.value).split("dt is ")[1].split()[0])
    gains = np.array([[20], [14525], [144250]])

    def radius(dt):
        moves = [(np.eye(3) - dt * slope * gains @ FIRST) @ expm(CHAIN * dt) for slope in (1, 1.1)]
        return abs(np.linalg.eigvals(moves)).max()

    assert radius(longest) < 1 < radius(1.25 * longest)
    assert certified(partial(chain, 0.9 * longest), SOFTENED, **keys).verify()


def test_a_shared_network_needs_its_multiples():
    keys = {"form": "shared", "epsilon": 0.1}
    with pytest.raises(CheckFailed):
        certified(chain, SOFTENED, multiples=[1.0, 1.0, 1.0], **keys)
    design = certified(chain, SOFTENED, multiples=[3.0, 3.0, 1.0], **keys)
    r = 0.004
    paper = [
        0.1**power * b * (r / 0.01 + 0.1 * np.tanh(r / 0.01))
        for power, b in ((1, 3), (0, 3), (-1, 1))
    ]
    assert forward(design.estimator.network, [r])[0] / 0.001 == pytest.approx(paper, rel=1e-6)


def test_a_network_certified_for_one_epsilon_is_not_for_every_smaller_one():
    plant = partial(model_of, {"x": "-10 * x + d", "d": {"rate": "0", "noise_std": 1}}, dt=1e-4)
    networks = [network_from_arrays([[[gain]]]) for gain in (-0.5, 1.0)]
    assert certified(plant, networks, form="mismatched", epsilon=0.1).verify()
    with pytest.raises(CheckFailed):
        certified(plant, networks, form="mismatched", epsilon=0.02)


def test_detectable_is_enough():
    plant = partial(linear_model, np.diag([1.0, -2.0]), np.eye(1, 2))
    design = build(plant(estimator={"form": "linear", "train": False}))
    assert 0 < design.verify().decay_rate < 2
    assert design.estimator.paper.continuous


def test_uncertainty_that_hides_behind_the_state_is_named():
    states = {"x": "-x + d1 + d2", "d1": "0", "d2": "0"}
    with pytest.raises(InputError, match=r"extended observability.*d1 and d2"):
        build(model_of(states, estimator={"form": "mismatched"}))


def test_a_pure_fal_observer_has_no_global_certificate_because_it_can_diverge():
    with pytest.raises(CheckFailed, match="global sectors"):
        certified(chain, han_observer(), sectors="global")
    design = certified(chain, han_observer())
    assert paper_proofs(design.model, design.estimator.network).continuous is None
    paths = error_paths(design, np.array([[0, 0, 3e4]]), 6000, np.random.default_rng(0), size=0)
    assert abs(paths[-1000:, 0, 0]).max() > 1


def test_the_vehicle_has_the_corrected_matrices():
    flow = rtobs.Model.load(EXAMPLES / "vehicle.toml").dynamics.flow
    front, rear = (
        flow.of_terms[:, [*map(str, flow.terms)].index(name)] for name in ("front", "rear")
    )
    assert front[[1, 3]] == pytest.approx([123190 / 1670, 0.99 * 123190 / 2100])
    assert rear[[1, 3]] == pytest.approx([104190 / 1670, 1.7 * -104190 / 2100])


def test_the_pendulum_s_extended_state_holds_the_error_in_the_input_gain():
    log = rtobs.simulate(rtobs.Model.load(EXAMPLES / "pendulum-paper.toml"), rows=300)
    acceleration = np.diff(log.truth[:, 1]) / 0.001
    assert acceleration == pytest.approx(log.u[:-1, 0] + log.truth[1:, 2], abs=0.01)
    assert abs(log.u).max() * (1 - 1 / 1.1**3) > 0.1

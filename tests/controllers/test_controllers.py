from functools import partial

import numpy as np
import pytest
from scipy.linalg import expm

import rtobs
from rtobs.base.errors import CheckFailed, InputError
from rtobs.codegen.c_printer import print_c
from rtobs.controllers.simulating import controlled_run
from rtobs.designs.designer import build
from rtobs.estimators.observer.conclusions import figures_of
from rtobs.frame.status import Status
from rtobs.hil.board import load_board
from rtobs.hil.build import Build
from rtobs.model.spec import Parameter, State
from rtobs.networks.importing import network_from_arrays
from rtobs.targets.driving import Driver
from rtobs.targets.modes import Mode
from rtobs.targets.sources import subject_of
from support.boards import needs
from support.misra import ARM, findings
from support.networks import chain, forward, linear_model
from support.specs import model_of

LUENBERGER = {"kind": "luenberger"}
REJECTING = {"kind": "rejecting", "gains": [-25, -10], "limits": [1, 2, 3], "rho": 2}
unstable = partial(linear_model, np.array([[0, 1.0], [4, 0]]), np.eye(1, 2), np.array([[0], [2.0]]))


@pytest.fixture(scope="module")
def balanced():
    observer = {"form": "linear", "train": False}
    return build(unstable(estimator=observer, controller={"kind": "network", "hidden": [3, 2]}))


@pytest.fixture(scope="module")
def rejecting():
    states = {"p": "v", "v": "0.5 * f + d", "d": {"rate": "0", "noise_std": 1.0}}
    simulation = {"states": {"d": {"value": "2.5"}, "p": {"initial_std": 0.1}}}
    tables = {"inputs": {"f": {"range": [-100, 100]}}, "simulation": simulation}
    sensors = {"y": {"measures": "p", "noise_std": 1e-4}}
    return build(
        model_of(states, sensors, 0.002, estimator=LUENBERGER, controller=REJECTING, **tables)
    )


def assert_state_stays_within_bounds(design, rng):
    model, observer = design.model, design.estimator
    bounds = observer.controller.verify(
        guarantee := observer.guarantee(model), figures_of(guarantee).error
    )
    flow, n = model.dynamics.flow, len(model.states)
    rates = np.hstack([flow.of_state, flow.of_terms[:, np.argsort([*map(str, flow.terms)])]])
    step, sense = (
        expm(np.pad(rates, ((0, rates.shape[1] - n), (0, 0))) * model.dt)[:n],
        model.sensing.of_state,
    )
    x = bounds.start * rng.choice([-1, 1], (60, n))
    estimate = x - observer.certificate.initial_error * rng.choice([-1, 1], x.shape)
    sizes = (
        np.r_[observer.certificate.process_bound, model.noise.sensor_bound]
        * (np.arange(60) >= 10)[:, None]
    )
    signs, pace = rng.choice([-1, 1], sizes.shape), np.geomspace(1e-3, 0.5, 60)[:, None]
    matrix, proof = observer.controller.contraction.matrix, observer.controller.contraction.proof
    errors = np.array([*design.verify().error_bounds.values()])
    for k in range(1500):
        fading = np.exp(-bounds.rate * k * model.dt) * bounds.transient
        assert (abs(x) <= bounds.settled + fading).all()
        assert (abs(x[:10]) <= fading + 1e-12).all()  # These have no noise.
        signs = np.where(rng.random(signs.shape) < pace, -signs, signs)
        disturbance, noise = np.hsplit(signs * sizes, [n])
        estimate = estimate + forward(observer.network, (x - estimate) @ sense.T + noise)
        u, settled = (
            forward(observer.controller.network, estimate),
            (abs(x - estimate) <= errors).all(axis=1),
        )
        following, estimate = (
            np.hstack([x, u]) @ step.T + disturbance,
            np.hstack([estimate, u]) @ step.T,
        )
        now, then = (np.einsum("ri,ij,rj->r", a, matrix, a)[settled] for a in (x, following))
        assert (then <= proof.growth * now + float(proof.supply)).all()
        x = following


def test_the_trained_pair_decays_at_its_rate_and_stays_within_its_bounds(balanced):
    assert balanced.estimator.controller.network.widths == [3, 2]
    assert "controlled state decays" in balanced.verify().headline
    assert float(balanced.notes[-1].split("cost is ")[1].split()[0]) < 1.05
    assert_state_stays_within_bounds(balanced, np.random.default_rng(0))


@pytest.mark.parametrize("seed", range(5))
def test_random_plants_under_given_networks_keep_their_bounds(seed):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(3, 3)), rng.normal(size=(3, 3)) + 2 * np.eye(3)
    layers = [rng.normal(size=(4, 3)), 0.1 * np.linalg.solve(b, rng.normal(size=(3, 4)))]
    activation = ["relu", "tanh", "fal", "hardtanh", "leaky_relu"][seed]
    network = network_from_arrays(layers, None, activation, np.linalg.solve(b, -a - 2 * np.eye(3)))
    controller = {"kind": "network", "network": network}
    design = build(
        linear_model(a, rng.normal(size=(2, 3)), b, estimator=LUENBERGER, controller=controller)
    )
    assert_state_stays_within_bounds(design, rng)


def test_an_edited_or_missing_controller_fails_the_check(balanced, tmp_path):
    balanced.save(tmp_path / "design.json")
    design = rtobs.Design.load(tmp_path / "design.json")
    own = design.estimator.controller
    weak = own.changed(network=own.network.changed(output=0.2 * own.network.output))
    assert design.verify()
    for controller in (weak, None):
        with pytest.raises(CheckFailed):
            design.changed(estimator=design.estimator.changed(controller=controller)).verify()


def test_a_network_that_is_too_weak_for_an_unstable_plant_is_refused():
    network = network_from_arrays([[[1.0, 0.5]], [[-1.0]]])
    with pytest.raises(CheckFailed, match="shortcut"):
        build(unstable(estimator=LUENBERGER, controller={"kind": "network", "network": network}))


def test_the_rejecting_law_is_the_paper_s_and_is_safe(rejecting):
    runtime = rtobs.Runtime(rejecting)
    for x in np.random.default_rng(0).normal(0, 2, (30, 3)):
        law = (
            2 * (-25 * np.clip(2 * x[0], -1, 1) - 10 * np.clip(x[1], -2, 2)) - np.clip(x[2], -3, 3)
        ) / 0.5
        assert runtime.call("control", x)[0] == pytest.approx(np.clip(law, -100, 100), abs=1e-4)
        assert runtime.status == Status.OUT_OF_RANGE * (abs(law) > 100)
    assert runtime.call("control", [np.nan, 0, 0])[0] == 0
    assert runtime.status == Status.BAD_INPUT


def test_the_rejecting_law_cancels_a_constant_load(rejecting):
    log = controlled_run(rejecting, rows=2000)
    assert abs(log.truth[-500:, 0]).max() < 1e-3
    assert log.u[-500:].mean() == pytest.approx(-5, abs=0.05)


@pytest.mark.parametrize("name", ["balanced", "rejecting"])
def test_the_target_closes_the_loop_as_python_does(name, request):
    design = request.getfixturevalue(name)
    subject = subject_of(design)
    firmware = Build(design.program(), load_board("cortex-m4f"))
    assert Driver(subject, firmware, mode=Mode.CLOSED_LOOP, steps=400).run().matches
    (log,) = subject.logs
    assert np.array_equal(log.u, controlled_run(design, rows=400).u)
    assert abs(log.truth[-50:, 0]).max() < 0.2


@pytest.mark.parametrize(
    ("plant", "controller", "message"),
    [
        (chain, {"kind": "network"}, "cannot bring every state to rest"),
        (unstable, REJECTING, "chain of integrators"),
        (chain, REJECTING | {"gains": [25, 10]}, "do not stabilise"),
        (chain, REJECTING | {"limits": [1]}, "2 gains and 3 limits"),
        (chain, {"gains": [1]}, 'set kind = "rejecting"'),
        (unstable, {"kind": "network", "tolerances": {"x00": 1}}, "Did you mean 'x0'"),
    ],
)
def test_bad_controllers_are_refused_by_name(plant, controller, message):
    with pytest.raises(InputError, match=message):
        build(plant(controller=controller))


def test_the_rejecting_law_follows_a_settable_gain(rejecting):
    def with_mass(low):
        states = rejecting.spec.states | {"v": State(rate="f / mass + d")}
        mass = Parameter(value=2.0, settable=True, range=(low, 4.0))
        return rtobs.Model(rejecting.spec.changed(states=states, parameters={"mass": mass}))

    runtime, x = rtobs.Runtime(build(with_mass(1.0))), [0.1, -0.2, 0.3]
    [usual] = rtobs.Runtime(rejecting).call("control", x)
    assert runtime.call("control", x)[0] == pytest.approx(usual)
    runtime.set_parameters([3.0])
    assert runtime.call("control", x)[0] == pytest.approx(1.5 * usual)
    with pytest.raises(rtobs.InputError, match="divides by the input's gain"):
        build(with_mass(-1.0))


@needs("cppcheck")
def test_a_controllers_c_keeps_to_the_coding_standard(balanced):
    assert findings(print_c(balanced.program()), ARM) == []

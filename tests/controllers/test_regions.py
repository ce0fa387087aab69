"""Regional certificates: a pendulum under a plain network, and a plant for each term."""

import itertools

import numpy as np
import pytest

import rtobs
from rtobs.base.errors import CheckFailed, InputError
from rtobs.designs.designer import build
from rtobs.estimators.observer.conclusions import figures_of
from rtobs.estimators.observer.controller.certificate import NetworkController
from rtobs.estimators.observer.controller.region_search import find_region
from rtobs.networks.importing import network_from_arrays
from support.loops import apply
from support.specs import model_of
from support.terms import DT, QUIET, gain, guarantee_of, neuron, observer, scalar

TORQUE = 8.0


def plain_network(seed):
    """2-32-32-1 with biases and no shortcut, fitted to a linear law that saturates."""
    rng = np.random.default_rng(seed)
    weights = [rng.uniform(-0.7, 0.7, (32, 2)) * [1, 0.5], rng.uniform(-0.18, 0.18, (32, 32))]
    biases = [rng.uniform(-0.7, 0.7, 32), rng.uniform(-0.18, 0.18, 32)]
    x = np.vstack([[0, 0], rng.uniform(-1, 1, (500, 2)) * [0.6, 1.5]])
    hidden = np.tanh(np.tanh(x @ weights[0].T + biases[0]) @ weights[1].T + biases[1])
    moved, wanted = hidden - hidden[0], 20 * np.tanh(x @ [-1.3, -0.35])
    last = np.linalg.solve(moved.T @ moved + 0.3 * np.eye(32), moved.T @ wanted)
    return network_from_arrays([*weights, [last]], [*biases, [-last @ hidden[0]]])


def pendulum(network, push="torque"):
    states = {
        "angle": {"rate": "speed", "initial_std": 0.1, "range": [-1.5, 1.5]},
        "speed": {"rate": f"9.81 * sin(angle) + {push}", "noise_std": 0.002, "range": [-5, 5]},
    }
    return model_of(
        states,
        {"encoder": {"measures": "angle", "noise_std": 2e-4}},
        0.005,
        inputs={"torque": {"range": [-TORQUE, TORQUE]}},
        estimator={"kind": "luenberger"},
        controller={"kind": "network", "network": network},
    )


@pytest.fixture(scope="module")
def upright(tmp_path_factory):
    path = tmp_path_factory.mktemp("upright") / "design.json"
    build(pendulum(plain_network(0))).save(path)
    design = rtobs.Design.load(path)
    guarantee = design.estimator.guarantee(design.model)
    return design, design.estimator.controller.verify(guarantee, figures_of(guarantee).error)


def swung(x, u, dt=0.005):
    """The differential equation itself, by the midpoint rule in short steps."""

    def rate(x):
        return np.stack([x[..., 1], 9.81 * np.sin(x[..., 0]) + u], -1)

    for _ in range(4):
        x = x + dt / 4 * rate(x + dt / 8 * rate(x))
    return x


def test_the_claim_states_a_useful_region(upright):
    design, bounds = upright
    claim = design.verify()
    assert claim.regional and "from within angle" in claim.headline
    assert not any("needs clipping" in line for line in claim.assumptions)
    assert bounds.transient[0] > 0.15 and (bounds.settled < 0.6 * bounds.transient).all()


def test_the_worst_errors_and_disturbances_keep_the_pendulum_within_its_bounds(upright):
    """From the region's edge. Each step takes the corner of both that raises V the most."""
    design, bounds = upright
    own, turn = design.estimator.controller, np.linspace(0, 2 * np.pi, 24, endpoint=False)
    matrix, proof = own.contraction.matrix, own.contraction.proof
    corners = np.array([*itertools.product([-1, 1], repeat=4)])[:, None]
    errors = corners[..., :2] * bounds.errors
    pushes = corners[..., 2:] * design.estimator.certificate.process_bound

    def size(x):
        return np.einsum("...i,ij,...j", x, matrix, x)

    assert (size(corners[..., :2] * bounds.start) <= own.region.level).all()
    x = np.c_[np.cos(turn), np.sin(turn)] * bounds.transient
    x *= np.sqrt(own.region.level / size(x))[:, None]
    for k in range(500):
        fading = np.exp(-bounds.rate * k * design.model.dt) * bounds.transient
        assert (abs(x) <= np.minimum(bounds.transient, bounds.settled + fading)).all()
        u = apply(own.network, x - errors)[..., 0].clip(-TORQUE, TORQUE)
        options = swung(x + 0 * errors, u) + pushes
        assert (size(options) <= proof.growth * size(x) + float(proof.supply)).all()
        x = options[size(options).argmax(0), np.arange(len(x))]


def test_the_generated_controller_takes_over_after_the_wait(upright):
    """Until then, a torque that cancels gravity holds the pendulum still."""
    design, bounds = upright
    runtime, x = rtobs.Runtime(design), bounds.start * [1, 0]
    runtime.reset(x - design.estimator.certificate.initial_error)
    for k in range(-int(bounds.wait / 0.005) - 1, 1000):
        estimate = runtime.correct([0], [x[0]])
        u = runtime.call("control", estimate)[0] if k >= 0 else [-9.81 * np.sin(x[0])]
        runtime.predict(u)
        x = swung(x, u[0]) if k >= 0 else x
        assert (abs(x) <= bounds.transient).all()
    assert (abs(x) <= bounds.settled).all()


def test_an_input_whose_gain_varies_is_refused():
    with pytest.raises(InputError, match="constant B"):
        build(pendulum(plain_network(0), "cos(angle) * torque"))


def held(following, law, limits=None, correction=0.96875, **keys):
    model = scalar(following, inputs={"u": {"range": limits} if limits else {}}, **keys)
    guarantee = guarantee_of(observer(model, gain(correction)))
    contraction, region = find_region(guarantee, law)
    own = NetworkController(network=law, contraction=contraction, region=region)
    error = figures_of(guarantee).error
    return own, lambda other=own: other.verify(guarantee, error)


OFF_CENTRE = network_from_arrays([[[1.0]], [[-16.0]]], [[2.0], [np.float32(16 * np.tanh(2))]])
DEEP = network_from_arrays([[[0.125]], [[8.0]], [[-1.0]]])
SMALL = {"d": 0.01, "v": 0.01}


@pytest.mark.parametrize(
    ("following", "law", "keys", "least"),
    [
        ("1.25 * x + u", gain(-0.75), SMALL | {"limits": [-1, 3]}, 2),
        ("1.25 * x + u", neuron(0, -1), SMALL, 2),
        ("1.25 * x + u", DEEP, SMALL, 2),
        ("x + u", OFF_CENTRE, {}, 0.1),
        ("x + 0.125 * x**3 + u", gain(-0.5), SMALL | {"state": {"range": [-3, 3]}}, 0.5),
        ("x + u", gain(-0.25), {"d": 1}, 8),
        ("x + u", gain(-0.25), {"v": 1}, 8),
        ("x + u", gain(-0.25, bias=1), {}, 8),
        ("x + u + 1", gain(-0.25), {}, 8),
        ("x + u + 0.5 * sign(x)", gain(-0.25), {}, 8),
    ],
    ids=[
        "clip",
        "neuron",
        "deep",
        "steep",
        "curve",
        "disturbance",
        "estimate",
        "offset",
        "drift",
        "jump",
    ],
)
def test_no_step_from_the_region_breaks_the_inequality(following, law, keys, least):
    own, check = held(following, law, **keys)
    bounds, proof, matrix = check(), own.contraction.proof, own.contraction.matrix.item()
    x = np.sinh(np.linspace(-12, 12, 2001))[:, None, None] / np.sinh(12) * bounds.start
    e, d = (np.array([-1, 1]) * keys.get(key, QUIET) for key in "vd")
    u = apply(law, (x - e[:, None])[..., None])[..., 0].clip(*keys.get("limits", [-1e99, 1e99]))
    after = abs(eval(following, {"x": x, "u": u, "sign": np.sign}) + d)
    assert (matrix * after**2 <= proof.growth * matrix * x**2 + float(proof.supply)).all()
    assert (after <= np.maximum(abs(x), bounds.settled)).all()
    assert least < bounds.start[0] and after.max() <= bounds.transient[0]


def test_a_command_s_reach_covers_the_estimate_s_error():
    own, check = held("x + u", gain(-0.5), v=1, state={"range": [-8, 8]})
    assert 0.5 * (check().transient[0] + 1) <= own.region.reach[-1]


def test_the_wait_outlasts_a_slow_observer_s_first_error():
    bounds = held("x + u", gain(-0.5), correction=0.0625, v=0.01)[1]()
    assert 3.75 * (1 - 0.0625) ** (bounds.wait / DT) + 0.01 <= bounds.errors[0]


def test_a_region_that_claims_more_fails_the_check():
    own, check = held("1.25 * x + u", DEEP, [-4, 4], state={"range": [-2, 2]}, **SMALL)
    region = own.region
    assert 1.5 < check().transient[0] <= 2
    edits = [
        ({"level": 1e-6 * region.level}, "may leave"),
        ({"level": 1.1 * region.level}, "sector"),
        ({"errors": region.errors / 2}, "observer's error"),
        ({"reach": region.reach * [2, 1, 1, 1]}, "ranges"),
        ({"reach": region.reach * [1, 1, 10, 1]}, "need not hold"),
        ({"reach": region.reach[1:]}, "does not fit"),
        *(({"reach": region.reach * (1 - 0.2 * axis)}, "sector") for axis in np.eye(4)),
    ]
    for changes, message in edits:
        with pytest.raises(CheckFailed, match=message):
            check(own.changed(region=region.changed(**changes)))


def test_the_region_ends_before_a_sensor_saturates():
    """Beyond that the samples are dropped, and an unstable plant runs away unseen."""
    law, keys = gain(-0.75), SMALL | {"limits": [-1, 1]}
    bounds = held("1.25 * x + u", law, sensor={"range": [-0.5, 4]}, **keys)[1]()
    assert 0.2 < bounds.start[0] <= bounds.transient[0] < 0.5 - SMALL["v"]
    wide, _ = held("1.25 * x + u", law, **keys)
    _, check = held("1.25 * x + u", law, sensor={"range": [-4, 0.5]}, **keys)
    with pytest.raises(CheckFailed, match="sensor may saturate"):
        check(wide)


def test_the_claim_keeps_misses_and_larger_first_errors_from_the_controller():
    """The observer alone allows both, and either takes its error past what the loop allows."""
    own, check = held("1.25 * x + u", gain(-0.75), [-1, 1], **SMALL)
    design = observer(
        scalar("1.25 * x + u", inputs={"u": {"range": [-1, 1]}}, **SMALL), gain(0.96875)
    )
    claim = design.changed(estimator=design.estimator.changed(controller=own)).verify()
    assert claim.missed_in_a_row and check().errors[0] < 1.25 * SMALL["v"] + SMALL["d"]
    controlled = claim.headline.partition("If no sample is missed")[2]
    assert "controlled state" in controlled and "from an initial error within x" in controlled
    assert "while no sample is missed" in claim.conclusions[-1]
    assert "from an initial error within x" in claim.conclusions[-1]


@pytest.mark.parametrize(
    ("following", "ends"),
    [("x + k * x + u", [0, 0.4]), ("x + k + u", [0, 1])],
    ids=["slope", "drift"],
)
def test_the_loop_is_certified_for_every_value_of_a_settable_parameter(following, ends):
    """The worst disturbance takes x to 0.5 at the spec's own value, and to 2.5 at the other end."""
    settable = {"k": {"value": 0.0, "settable": True, "range": ends}}
    keys = {"state": {"range": [-50, 50]}, "d": 0.25, "parameters": settable}
    _, verified = held(following, gain(-0.5), **keys)
    assert 2.5 <= verified().settled[0] < 5
    with pytest.raises(InputError, match="no settable parameter may change the input's effect"):
        held("x + (1 + k) * u", gain(-0.5), **keys)

"""A plain covariance and a pruned Jacobian must give the exact filter, or not be chosen."""

import casadi
import numpy as np
import pytest

import rtobs
from rtobs.designs.designer import build
from rtobs.designs.runtime import Runtime
from rtobs.frame.status import Status
from rtobs.hil.calls import Calls
from rtobs.hil.session import run_on_board
from support.kalman import cart, log_of

DT, NOISE = 0.01, 0.01


def chain(masses, measures="p{}", **estimator):
    """Masses on sine springs. The positions are listed last, far from their speeds."""
    states = {"load": {"rate": "0", "noise_std": 0.3, "initial_std": 1}}
    for i in range(masses):
        left = f"sin(p{i - 1} - p{i})" if i else "force + load"
        right = f"sin(p{i + 1} - p{i})" if i + 1 < masses else "0"
        rate = f"{left} + {right} - 9 * p{i} - 2 * v{i}"
        states[f"v{i}"] = {"rate": rate, "noise_std": 0.1, "initial_std": 1}
    states |= {f"p{i}": {"rate": f"v{i}", "initial_std": 0.1} for i in range(masses)}
    sensors = {
        f"y{i}": {"measures": measures.format(i), "noise_std": NOISE, "gate": False}
        for i in range(masses)
    }
    spec = {"name": "chain", "dt": DT, "inputs": {"force": {}}, "states": states}
    return designed(spec | {"sensors": sensors}, **estimator)


def designed(spec, **estimator):
    return build(rtobs.Model.from_dict(spec | {"estimator": {"kind": "ekf", **estimator}}))


def textbook(masses, measure, log):
    """A float64 EKF with RK4's exact Jacobian: each row's estimate and standard deviations."""
    x, force = casadi.SX.sym("x", 2 * masses + 1), casadi.SX.sym("force")

    def rates(x):
        v, p = x[1 : masses + 1], x[masses + 1 :]
        springs = casadi.vertcat(
            force + x[0], *(casadi.sin(p[i] - p[i + 1]) for i in range(masses - 1)), 0
        )
        return casadi.vertcat(0, springs[:-1] - springs[1:] - 9 * p - 2 * v, v)

    slopes = [rates(x)]
    for fraction in (0.5, 0.5, 1):
        slopes.append(rates(x + fraction * DT * slopes[-1]))
    moved = x + DT / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
    move = casadi.Function("move", [x, force], [moved, casadi.jacobian(moved, x)])
    seen = measure(x[masses + 1 :])
    sense = casadi.Function("sense", [x], [seen, casadi.jacobian(seen, x)])
    mean, p = np.zeros(2 * masses + 1), np.diag([1.0] * (masses + 1) + [0.01] * masses)
    noise, rows = DT * np.diag([0.09] + [0.01] * masses + [0] * masses), []
    for u, y in zip(log.u, log.y, strict=True):
        expected, c = (part.full()[np.isfinite(y)] for part in sense(mean))
        gain = np.linalg.solve(c @ p @ c.T + NOISE**2 * np.eye(len(c)), c @ p).T
        mean, p = mean + gain @ (y[np.isfinite(y)] - expected[:, 0]), p - gain @ c @ p
        rows.append((mean, np.sqrt(np.diag(p))))
        mean, a = (part.full() for part in move(mean, u))
        mean, p = mean[:, 0], a @ p @ a.T + noise
    return np.swapaxes(rows, 0, 1)


@pytest.mark.parametrize(
    ("masses", "text", "measure"),
    [
        (2, "3 * p{}", lambda p: 3 * p),
        (3, "-40 * p{}", lambda p: -40 * p),  # The first sample leaves almost none of the variance.
        (9, "sin(p{})", casadi.sin),
    ],
    ids=["in registers", "inlined", "in panels"],
)
def test_the_short_cuts_keep_the_exact_filter_through_an_outage(masses, text, measure):
    design = chain(masses, text)
    assert design.estimator.short_cuts.is_plain
    assert design.estimator.short_cuts.pruning.sheared
    log = rtobs.simulate(design.model, rows=700)
    log.y[100:600], log.y[::7, 0] = np.nan, np.nan
    found, (x, std) = Runtime(design).run(log, details=True), textbook(masses, measure, log)
    assert not (found.status & Status.RESET).any()
    np.testing.assert_allclose(found.std, std, rtol=0.01)
    assert (abs(found.x - x) < 0.02 * std).all()


def test_block_moves_keep_every_bit_whichever_function_is_called_first():
    design = chain(6)
    log = rtobs.simulate(design.model, rows=3)
    calls = [Calls.once("init", design.model.initial), Calls({"step": (log.u, log.y)})]
    run = run_on_board(
        design.program(), [*calls, Calls({"correct": (log.u, log.y), "predict": (log.u,)})]
    )
    assert "vstmia" in run.build.library.source
    assert run.matches


def test_a_very_long_outage_ends_as_it_does_for_the_factored_form_in_float64():
    y = NOISE * np.random.default_rng(0).standard_normal((200_100, 1))
    y[50:-50] = np.nan
    log, single = log_of(np.zeros_like(y), y, 3), chain(1)
    assert single.estimator.short_cuts.is_plain
    exact = chain(1, precision="float64", covariance="factored")
    found, expected = (Runtime(each).run(log, details=True) for each in (single, exact))
    np.testing.assert_allclose(found.std, expected.std, rtol=0.02)
    assert (abs(found.x - expected.x) < 0.05 * expected.std).all()


def test_casadi_can_express_the_plain_form():
    design = chain(1)
    functions, runtime = design.to_casadi(), Runtime(design)
    runtime.reset(design.model.initial)
    state = functions["init"](design.model.initial)
    for y in (0.01, 0.03, 0.02):
        state, x = functions["step"](state, 0.5, y)
        np.testing.assert_allclose(x.full()[:, 0], runtime.step([0.5], [y]), atol=1e-5)


def test_a_negative_variance_restarts_the_filter():
    runtime = Runtime(chain(1))
    runtime.state["x_covariance"][0] = -1.0
    runtime.step([0.0], [np.nan])
    assert runtime.status & Status.RESET


WANDERING = {name: {"rate": "0", "noise_std": 1, "initial_std": 1} for name in "ab"}


@pytest.mark.parametrize(
    "spec",
    [
        cart(1e-6, sensor_std=1e-3, p={"initial_std": 1e3}, v={"initial_std": 1e3})[1],
        {"dt": 1.0, "states": WANDERING, "sensors": {"y": {"measures": "a - b", "noise_std": 1}}},
    ],
    ids=["a vague start", "an unseen drift"],
)
def test_states_that_come_to_be_almost_equal_keep_the_factors(spec):
    assert not designed({"name": "hard"} | spec).estimator.short_cuts.is_plain


def test_the_keys_and_float64_forgo_the_short_cuts():
    assert not chain(2, covariance="factored").estimator.short_cuts.is_plain
    assert chain(2, jacobian="exact").estimator.short_cuts.pruning is None
    assert chain(2, precision="float64").estimator.short_cuts.pruning is None


def test_a_link_that_acts_only_far_from_the_typical_points_is_kept():
    states = {
        "p": {"rate": "v", "initial": 0, "initial_std": 0.1},
        "v": {"rate": "-sin(p) - v - 20 * max(w - 500, 0)", "noise_std": 0.1, "initial_std": 0.1},
        "w": {"rate": "-0.01 * w", "noise_std": 0.1, "initial_std": 1},
    }
    sensors = {"y": {"measures": "p", "noise_std": 0.01}}
    design = designed({"name": "stop", "dt": DT, "states": states, "sensors": sensors})
    matrices = design.estimator.short_cuts.pruning.matrices(design.model)
    assert not matrices[len(matrices) // 2][1, 2].equals(0)

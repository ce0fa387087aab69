"""Rotations together with sub-steps, bounds and learned weights."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.spatial.transform import Rotation

import rtobs
from rtobs.designs.design import Design
from rtobs.designs.designer import build
from rtobs.estimators.kalman.kinds import Ekf, Mhe
from rtobs.logs.accuracy import rmse
from support.kalman import log_of


def top(substeps=1, **drag):
    """A body that is spun about a tilted axis, and slowed by an unknown drag."""
    spec = {
        "name": "top",
        "dt": 0.1,
        "substeps": substeps,
        "inputs": {"push": {}},
        "states": {
            "q": {"rotation": True, "rate": "[speed, 1, 0]", "initial_std": 0.1, "noise_std": 0.01},
            "speed": {"rate": "push - drag * speed", "initial": 2.0, "initial_std": 0.2},
            "drag": {"rate": "0", "initial": 1.0, "initial_std": 0.2, **drag},
        },
        "sensors": {"up": {"measures": "unrotate(q, [0, 0, 1])[0:2]", "noise_std": 0.05}},
        "estimator": {"kind": "ekf", "precision": "float64"},
        "simulation": {"duration": 20, "inputs": {"push": "3 * sin(t)"}},
    }
    return rtobs.Model.from_dict(spec)


def test_sub_steps_carry_the_attitude_and_its_covariance():
    def flow(error):
        def rates(_, x):
            w, v, turn = x[0], x[1:4], np.array([x[4], 1, 0])
            return [-v @ turn / 2, *(w * turn + np.cross(v, turn)) / 2, 5 - x[5] * x[4], 0]

        q = Rotation.from_rotvec(error[:3]).as_quat(scalar_first=True)
        x = solve_ivp(rates, (0, 1), [*q, 2 + error[3], 1 + error[4]], rtol=1e-11, atol=1e-12).y[
            :, -1
        ]
        return Rotation.from_quat(x[:4], scalar_first=True), x[4:]

    (q, rest), spread = flow(np.zeros(5)), np.diag([0.1, 0.1, 0.1, 0.2, 0.2])
    moved = [flow(1e-5 * error) for error in spread]
    errors = np.array([np.r_[(p * q.inv()).as_rotvec(), x - rest] for p, x in moved]) / 1e-5
    std = np.sqrt((errors**2).sum(axis=0) + np.repeat([1e-4, 0], [3, 2]))
    log = log_of(np.full((11, 1), 5.0), np.full((11, 2), np.nan), 6)
    run = rtobs.estimate(Design(spec=top(substeps=8).spec, estimator=Ekf()), log, details=True)
    assert (Rotation.from_quat(run.x[-1, :4], scalar_first=True) * q.inv()).magnitude() < 2e-4
    np.testing.assert_allclose(run.std[-1], std, rtol=2e-3)


@pytest.mark.parametrize("estimator", [Ekf(truncate=True), Mhe(horizon=2, iterations=5)])
def test_a_bound_after_a_rotation_holds_its_own_state(estimator):
    model = top(bounds=[0.95, 1.05])
    log = rtobs.simulate(model)
    x = rtobs.estimate(Design(spec=model.spec, estimator=estimator), log).x
    assert abs(x[:, 5] - 1).max() <= 0.05 + 1e-6 and abs(x[:, 4]).max() > 2
    assert np.linalg.norm(model.state_space.difference(x, log.truth)[50:, :3], axis=1).mean() < 0.1


def test_weights_learn_a_noise_that_depends_on_the_attitude_but_not_on_its_sign():
    noisy = {"noise_std": "0.5 if rotate(q, [0, 0, 1])[2] < 0 else 0.01"}
    spec = {
        "name": "tumbler",
        "dt": 0.1,
        "states": {
            "q": {"rotation": True, "rate": "[2, 0, 0]", "noise_std": 0.03, "initial_std": 0.1}
        },
        "sensors": {"side": {"measures": "rotate(q, [0, 1, 0])", "noise_std": 0.1, "gate": False}},
        "estimator": {"kind": "ekf", "weights": "residual", "hidden": [1]},
        "simulation": {"duration": 40, "sensors": {"side": noisy}},
    }
    model = rtobs.Model.from_dict(spec)
    *logs, unseen = (rtobs.simulate(model, seed) for seed in range(4))
    learned, fixed = build(model, logs), Design(spec=model.spec, estimator=Ekf())
    ours, plain = (rtobs.estimate(design, unseen).x for design in (learned, fixed))
    assert rmse(model, ours, unseen.truth)["q"] < 0.8 * rmse(model, plain, unseen.truth)["q"]
    np.testing.assert_allclose(rtobs.estimate(learned, unseen, [-1, 0, 0, 0]).x, -ours, atol=1e-4)

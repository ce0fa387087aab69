"""Rotation states, noise on inputs and sensors that are formulas, against filters in NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import rtobs
from rtobs.base.errors import InputError
from rtobs.codegen.matrices import nonzero
from rtobs.designs.design import Design
from rtobs.estimators.kalman.kinds import Ekf, Mhe
from rtobs.estimators.kalman.slopes import substep_jacobian
from rtobs.logs.accuracy import rmse
from rtobs.model.model import Model
from support.inertial import attitude, navigate, navigation, orient


def estimates(model, log, estimator=None):
    return rtobs.estimate(Design(spec=model.spec, estimator=estimator or Ekf()), log, details=True)


@pytest.fixture(scope="module")
def flight():
    return rtobs.simulate(navigation())


@pytest.fixture(scope="module")
def waving():
    return rtobs.simulate(attitude())


@pytest.fixture(scope="module")
def oriented(waving):
    return estimates(attitude(), waving)


def test_navigation_is_the_textbook_error_state_filter(flight):
    run, (x, std) = estimates(navigation(), flight), navigate(flight.u, flight.y, flight.u[:, 6])
    np.testing.assert_allclose(run.x, x, atol=1e-8)
    np.testing.assert_allclose(run.std, std, rtol=1e-7)
    ratio = navigation().state_space.difference(run.x, flight.truth) / run.std
    assert 0.5 < np.sqrt(np.mean(ratio**2)) < 1.6


def test_a_late_fix_has_the_accuracy_that_arrives_with_it(flight):
    y, accuracy = flight.y.copy(), np.roll(flight.u[:, 6], -5)
    y[:, :3] = np.roll(y[:, :3], 5, axis=0)
    late = estimates(navigation(delay=0.05), replace(flight, y=y))
    np.testing.assert_allclose(late.x[-1], navigate(flight.u, flight.y, accuracy)[0][-1], atol=1e-8)


def test_attitude_starts_by_itself_and_is_the_textbook_filter(waving, oriented):
    assert waving.y.shape[1] == 0 and not oriented.status.any()
    gaps = attitude().state_space.difference(oriented.x, orient(waving.u))
    assert abs(gaps).max() < 1e-8
    assert rmse(attitude(), oriented.x, waving.truth)["q"] < 0.02
    angles = Rotation.from_quat(oriented.x[:, :4], scalar_first=True).as_euler("xyz")
    strength = np.linalg.norm(waving.u[:, 6:], axis=1)
    np.testing.assert_allclose(oriented.outputs, np.c_[angles, strength / strength[0]], atol=1e-9)


def test_the_mhe_agrees_with_the_ekf(waving, oriented):
    run = estimates(attitude(), waving, Mhe(horizon=3, iterations=1))
    gaps = attitude().state_space.difference(run.x, oriented.x)
    assert 0 < abs(gaps / oriented.std).max() < 0.1


def test_a_sign_flip_in_the_truth_is_harmless(waving, oriented):
    flipped = waving.truth.copy()
    flipped[::3, :4] *= -1
    turns = (Rotation.from_quat(x[60:, :4], scalar_first=True) for x in (oriented.x, flipped))
    angle = (next(turns) * next(turns).inv()).magnitude()
    assert rmse(attitude(), oriented.x, flipped)["q"] == pytest.approx(np.sqrt(np.mean(angle**2)))


def test_a_steady_turn_is_exact_at_any_step():
    spec = {
        "name": "spin",
        "dt": 1.0,
        "states": {"q": {"rotation": True, "rate": "[1, -2, 0.5]", "initial_std": 0}},
        "sensors": {"up": {"measures": "unrotate(q, [0, 0, 1])", "noise_std": 0.1}},
    }
    log = rtobs.simulate(Model.from_dict(spec), rows=20)
    exact = Rotation.from_rotvec(np.outer(log.t, [1, -2, 0.5]))
    assert (
        Rotation.from_quat(log.truth, scalar_first=True) * exact.inv()
    ).magnitude().max() < 1e-13


def test_the_jacobian_is_as_sparse_as_one_derived_by_hand():
    jacobian = substep_jacobian(navigation().dynamics)
    assert all(entry.equals(1) for entry in np.diag(jacobian))
    # The diagonal, position by velocity, two cross products, and a rotation matrix.
    assert nonzero(jacobian).sum() == 12 + 3 + 2 * 6 + 9


def test_the_slope_by_a_quaternion_follows_from_that_by_a_correction():
    space, rng = attitude().state_space, np.random.default_rng(0)
    x, slope = space.normalised(rng.normal(size=9)), rng.normal(size=8)
    nudged = [slope @ space.difference(x + 1e-7 * unit, x) / 1e-7 for unit in np.eye(9)]
    np.testing.assert_allclose(space.by_value(x, slope), nudged, atol=1e-5)


@pytest.mark.parametrize("keys", [{"kind": "luenberger"}, {"certify": True}])
def test_what_cannot_take_a_rotation_says_so(keys):
    with pytest.raises(InputError, match="estimate a rotation"):
        rtobs.design(attitude(**keys))

"""The description of an LMI and its two solvers, against closed forms and each other."""

import numpy as np
import pytest
from scipy.linalg import solve_discrete_lyapunov

from rtobs.proofs import lmi
from rtobs.proofs.barrier import follow_path, is_interior
from rtobs.proofs.dense_unknown import DenseInequality


@pytest.fixture
def barrier_alone(monkeypatch):
    monkeypatch.setattr(lmi, "solve_with_cvxpy", lambda *_: pytest.fail("CVXPY was asked"))


def gramian(size, radius=0.9, noise=1.0, seed=0):
    """The least trace of Y > A Y A' + noise I, and A."""
    move = np.random.default_rng(seed).normal(size=(size, size))
    move *= radius / abs(np.linalg.eigvals(move)).max()
    unknowns, eye = lmi.Unknowns(), np.eye(size)
    y = unknowns.symmetric(size)
    required = [
        lmi.inequality((1, eye, y), (-1, move, y), constant=-noise * eye),
        lmi.inequality((1, eye, y)),
        lmi.bounded(np.diag(y), 1e3 if noise else 4.0 * size),
    ]
    cost = np.zeros(unknowns.size)
    cost[y] = eye
    return cost, required, move


def test_terms_mean_what_their_formulas_say():
    rng, unknowns = np.random.default_rng(0), lmi.Unknowns()
    p, d, y = unknowns.symmetric(3), unknowns.vector(2), unknowns.vector(6).reshape(3, 2)
    skew, signs = unknowns.symmetric(3, diagonal=False), np.tri(3) - np.tri(3).T
    x, (a, b), (c, e) = rng.normal(size=17), rng.normal(size=(2, 4, 3)), rng.normal(size=(2, 4, 2))
    found = lmi.inequality((2, c, d, e), (-3, a, p), (1, a, y, c), (signs, a, skew, b))
    whole = 2 * c * x[d] @ e.T - 3 * a @ x[p] @ a.T + a @ x[y] @ c.T + a @ (signs * x[skew]) @ b.T
    np.testing.assert_allclose(found.linear(x), (whole + whole.T) / 2, atol=1e-12)


@pytest.mark.parametrize("size", [1, 3, 11])
def test_both_solvers_reach_the_solution_of_the_lyapunov_equation(size, request):
    cost, required, move = gramian(size, seed=size)
    assert isinstance(required[0], DenseInequality) == (size == 11)
    least = np.trace(solve_discrete_lyapunov(move, np.eye(size)))
    assert cost @ lmi.solve_with_cvxpy(cost, required) == pytest.approx(least, rel=1e-5)
    request.getfixturevalue("barrier_alone")
    x = lmi.minimise(cost, required, lmi.find_interior(required, 0 * cost), 1e-4)
    assert is_interior(required, x)
    assert least < cost @ x < 1.0002 * least


@pytest.mark.parametrize("seed", range(4))
def test_the_solvers_agree_on_random_problems(seed):
    rng, unknowns = np.random.default_rng(seed), lmi.Unknowns()
    p, y = unknowns.symmetric(3), unknowns.vector(6).reshape(3, 2)
    a, b, c = (rng.normal(size=(9, k)) for k in (3, 3, 2))
    required = [lmi.inequality((w, a, p, b), (1, b, y, c), constant=np.eye(9)) for w in (1, -2)]
    cost = 10 * rng.normal(size=unknowns.size)
    ours, least = follow_path(cost, required, 0 * cost, 1e-3)
    assert least < cost @ lmi.solve_with_cvxpy(cost, required) < cost @ ours < 0.999 * least


@pytest.mark.parametrize("noise", [0.0, 1.0])
@pytest.mark.parametrize("radius", [1.0001, 1.5])
def test_an_infeasible_problem_is_not_solved_twice(barrier_alone, noise, radius):
    cost, required, _ = gramian(4, radius, noise)
    assert lmi.find_interior(required, cost) is None


def test_cvxpy_rescues_problems_that_have_no_central_path():
    # x0 > 2 + 1 / x1 and x0 > 3. Nothing bounds x1, and x2 is in no inequality at all.
    x0, x1, one, axes = np.array([0]), np.array([1]), np.eye(1), np.eye(2)
    coupled = (1, axes[:, :1], x0), (1, axes[:, 1:], x1)
    required = [
        lmi.inequality(*coupled, constant=np.array([[-2.0, 1], [1, 0]])),
        lmi.inequality((1, one, x0), constant=-3),
    ]
    cost, guess, far = np.eye(3)[0], np.zeros(3), np.array([50.0, 1, 0])
    loose = [f.loosened(3) for f in required]
    assert follow_path(np.eye(4)[3], loose, np.r_[guess, 9], None)[0][-1] > 0
    assert is_interior(required, lmi.find_interior(required, guess))
    assert follow_path(cost, required, far, 0.01)[0][0] > 4
    x = lmi.minimise(cost, required, far, 0.01)
    assert is_interior(required, x)
    assert 3 < x[0] < 3.03

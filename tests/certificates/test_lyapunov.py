from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import solve_discrete_lyapunov

from rtobs.certificates.claim import at_least, at_most
from rtobs.proofs.dissipation import Step
from rtobs.proofs.exact import Exact, is_positive_definite
from rtobs.proofs.lyapunov import find_cycle
from rtobs.proofs.recursion import cycle_by_recursion


@given(st.integers(0, 10**6), st.integers(2, 12))
def test_definiteness_is_proven_at_any_scaling_and_never_wrongly(seed, size):
    rng = np.random.default_rng(seed)
    scale = np.diag(10.0 ** rng.uniform(-12, 12, size))
    root = Exact(rng.normal(size=(size, size - 1)))
    singular, identity = root @ root.T, Exact(np.eye(size))
    for shift, definite in ((1e-9, True), (0, False), (Fraction(-1, 10**40), False)):
        assert is_positive_definite(scale @ (singular + identity * shift) @ scale) == definite


@given(st.floats(1e-30, 1e30))
def test_printed_bounds_are_still_bounds(number):
    assert float(at_least(number)) <= number <= float(at_most(number)) <= 1.011 * number


@pytest.mark.parametrize(("gain", "exists"), [(1.39, True), (1.41, False)])
def test_a_scalar_loop_is_certified_exactly_up_to_its_closed_form_limit(gain, exists):
    # e+ = 0.5 e - gain w + d, with w between 0 and e, contracts by 0.9 only if gain < 1.4.
    rows = np.array([[0.5, -gain, 1.0]]), np.array([[1.0, 0.0, 0.0]])
    sector = np.zeros(1), np.ones(1)
    found = find_cycle([Step(*rows, *sector)], 0.81)
    assert (found is not None) == exists
    if found:
        (matrix,), (proof,) = found
        step = Step(*map(Exact, rows), *sector)
        assert proof.holds(step, matrix, matrix)
        assert not proof.changed(growth=0.79).holds(step, matrix, matrix)
        assert not proof.changed(inputs=proof.inputs / 2).holds(step, matrix, matrix)


def test_a_search_that_starts_on_the_boundary_still_ends_at_tight_bounds():
    # A slow observer of a double integrator. Newton's system is singular at the start, so it takes
    # the second solver to leave it.
    rows = np.array(
        [
            [9.98586786e-1, 9.98586764e-3, 2.30613740e-3, 0, -5.65285608e-3],
            [-9.99293115e-5, 9.99999001e-1, -2.30776860e-7, 0.4, -3.99717246e-4],
        ]
    )
    rest, growth = (np.zeros((0, 5)), np.zeros(0), np.zeros(0)), 0.9998586
    (matrix,), (proof,) = find_cycle([Step(rows, *rest)], growth)
    assert proof.holds(Step(Exact(rows), Exact(rest[0]), *rest[1:]), matrix, matrix)
    # The second input dwarfs the others, and for one input the least ellipsoid is its Gramian.
    gramian = solve_discrete_lyapunov(rows[:, :2] / growth**0.5, np.outer(rows[:, 3], rows[:, 3]))
    ratios = np.diag(np.linalg.inv(matrix)) * float(proof.supply) / np.diag(gramian)
    assert ((ratios > 1) & (ratios < 1.03)).all()


def test_the_recursion_comes_close_to_the_solver_where_channels_decide():
    """Prices that leave out what the channels feed back find no proof here."""
    rng, n, ends = np.random.default_rng(0), 4, np.ones(3)
    seen = np.pad(rng.normal(size=(3, n)), ((0, 0), (0, 5)))
    parts = (
        0.7 * np.linalg.qr(rng.normal(size=(n, n)))[0],
        rng.normal(size=(n, 3)),
        rng.random((n, 2)),
    )
    step = Step(np.hstack(parts), seen, -0.14 * ends, 0.14 * ends)
    found = [search([step], 0.95, evenly=True) for search in (cycle_by_recursion, find_cycle)]
    (matrix,), (proof,) = found[0]
    exact = Step(Exact(step.following), Exact(seen), step.low, step.high)
    assert proof.holds(exact, matrix, matrix)
    ours, best = (np.diag(np.linalg.inv(p[0])) * float(q[0].supply) for p, q in found)
    assert (ours < 1.05 * best).all()

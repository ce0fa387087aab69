"""The semidefinite solver. What it returns is a candidate, until `exact` has checked it."""

import warnings
from typing import Any

import cvxpy as cp


def solve(objective: Any, constraints: list[Any], **options: Any) -> bool:
    """Minimise; on True the variables hold a candidate."""
    problem = cp.Problem(cp.Minimize(objective), constraints)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # "May be inaccurate" is for the exact check to judge.
        try:
            problem.solve(**{"solver": cp.CLARABEL, **options})
        except cp.SolverError:
            return False
    return bool(problem.status in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE))

"""The problem that this backend hands to acados."""

from dataclasses import dataclass

from rtobs.codegen.expr import Exprs


@dataclass(frozen=True)
class StagedProblem:
    """From x[0] = 0, with x[k+1] = following(x[k], u[k], p[k]), minimise the sum over the stages of

        |residuals|^2 / 2 + penalties @ max(-margins, 0)

    Every solve starts from x = u = 0, so the parameters carry any warm start.
    """

    stages: int
    iterations: int
    x: Exprs
    u: Exprs
    p: Exprs
    following: Exprs
    residuals: Exprs
    margins: Exprs
    penalties: list[float]

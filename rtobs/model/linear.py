"""Split equations into a linear part and other terms, and discretise the linear part exactly."""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from flint import arb, arb_mat, ctx
from numpy.typing import NDArray

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.codegen.expr import Expr, Exprs, as_exprs, constant
from rtobs.codegen.graph import ordered, symbols_in


def summands(expression: Expr, *, steady: Container[Expr] = ()) -> dict[Expr, Any]:
    """The expression as a weighted sum of terms that are no sums. The constant term is 1.

    A weight is a number, or an expression of the `steady` nodes.
    """
    weights: dict[Expr, Any] = {expression: 1.0}
    terms = dict[Expr, Any]()

    def is_weight(node: Expr) -> bool:
        return node.is_constant or node in steady

    def add(to: dict[Expr, Any], node: Expr, factor: Any, weight: Any) -> None:
        factor = factor.data if isinstance(factor, Expr) and factor.is_constant else factor
        to[node] = to.get(node, 0.0) + factor * weight

    for node in reversed(ordered([expression])):
        weight = weights.pop(node, 0.0)
        if weight == 0:
            continue
        if is_weight(node):
            add(terms, constant(1), node, weight)
        elif node.op in ("add", "sub", "neg"):
            signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[node.op]
            for sign, arg in zip(signs, node.args, strict=True):
                add(weights, arg, sign, weight)
        elif node.op == "mul" and any(map(is_weight, node.args)):
            other, factor = sorted(node.args, key=is_weight)
            add(weights, other, factor, weight)
        else:
            terms[node] = weight
    return {term: weight for term, weight in reversed(terms.items()) if weight != 0}


@dataclass(frozen=True)
class LinearForm:
    """of_state @ x + of_terms @ terms; the terms are inputs, 1 and whatever is not linear."""

    x: Exprs
    of_state: Floats
    of_terms: Floats
    terms: Exprs

    @classmethod
    def of(cls, expressions: Iterable[Expr], x: Exprs) -> "LinearForm":
        rows = [summands(expression) for expression in expressions]
        states = set(x)
        terms = list(dict.fromkeys(term for row in rows for term in row if term not in states))
        weights = np.array([[row.get(term, 0.0) for term in (*x, *terms)] for row in rows])
        return cls(x, weights[:, : len(x)], weights[:, len(x) :], as_exprs(terms))

    @property
    def is_linear(self) -> bool:
        return symbols_in(self.terms).isdisjoint(self.x)

    def expressions(self) -> Exprs:
        weights = np.hstack([self.of_state, self.of_terms])
        return as_exprs(weights @ np.concatenate([self.x, self.terms]))


def hold(form: LinearForm, dt: float, discrete: NDArray[np.bool_]) -> tuple[LinearForm, Floats]:
    """The change over one step with the terms held, and a bound on each coefficient's error.

    A continuous row of `form` is a rate. A discrete row is already a change, and its state stays
    put during the step. Ball arithmetic also makes the result the same on every machine.
    """
    n = len(form.x)
    weights = np.hstack([form.of_state, form.of_terms])
    rates = np.where(discrete[:, None], 0.0, weights)
    with ctx.workprec(160):
        block = np.block([[rates[:, :n], np.eye(n)], [np.zeros((n, 2 * n))]])
        exponential = (arb_mat(block.tolist()) * arb(dt)).exp()
        integral = arb_mat([[exponential[i, n + j] for j in range(n)] for i in range(n)])
        balls = (integral * arb_mat(rates.tolist())).entries()
        middles = [0.0 if ball.contains(0) else float(ball) for ball in balls]
        gaps = [
            float((ball - middle).abs_upper()) for ball, middle in zip(balls, middles, strict=True)
        ]
    change = np.where(discrete[:, None], weights, np.reshape(middles, weights.shape))
    if not np.isfinite([change, np.reshape(gaps, weights.shape)]).all():
        raise InputError("dt: the model grows without bound within one step. Shorten dt.")
    errors = np.where(discrete[:, None], 0.0, 2 * np.reshape(gaps, weights.shape))
    return LinearForm(form.x, change[:, :n], change[:, n:], form.terms), errors


def majorant(rates: Floats) -> Floats:
    """With its off-diagonal entries made positive, a matrix's exponential bounds the original's."""
    return np.where(np.eye(len(rates), dtype=bool), rates, abs(rates))


def accumulated_noise(rates: Floats, density: Floats, dt: float) -> Floats:
    """The covariance after `dt` of x' = rates @ x + white noise of the given density matrix."""
    # A short step, then doubled. Unlike a norm or a matrix exponential's solve, this pace and these
    # series treat every entry alike in any units.
    pace = float(abs(np.linalg.eigvals(abs(rates))).max())
    doublings = math.ceil(math.log2(max(1.0, 2 * pace * dt)))
    step = rates * (dt / 2**doublings)
    transition = power = np.eye(len(rates))
    covariance = term = density * (dt / 2**doublings)
    for k in range(1, 2 * len(rates) + 30):
        power, term = step @ power / k, (step @ term + term @ step.T) / (k + 1)
        if (transition + power == transition).all() and (covariance + term == covariance).all():
            break
        transition, covariance = transition + power, covariance + term
    for _ in range(doublings):
        covariance = covariance + transition @ covariance @ transition.T
        transition = transition @ transition
    return np.asarray((covariance + covariance.T) / 2)

"""One step's process noise, in the factors that a filter takes."""

from collections import defaultdict
from typing import Any

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.expr import Exprs, as_exprs
from rtobs.codegen.graph import numbers, ordered, substitute, symbols_in
from rtobs.codegen.matrices import Pattern, nonzero
from rtobs.estimators.kalman.equations import Split
from rtobs.estimators.kalman.gaussian import LEAST_VARIANCE, Factors
from rtobs.estimators.kalman.identities import with_rational_turns
from rtobs.estimators.kalman.slopes import input_slopes
from rtobs.model.entries import whole_name
from rtobs.model.model import Model

# Of each state's own variance: rounding must not make a covariance indefinite.
_JITTER = 1e-13
_POLYNOMIAL = ("const", "symbol", "add", "sub", "neg", "mul")


class ProcessNoise(Split):
    """The covariance of one step's noise: the states' own, and what noisy inputs bring.

    Unless the levels are `fixed`, each entry of an input may come to have its own.
    """

    def __init__(self, model: Model, fixed: bool = True, rational: bool = False) -> None:
        self.noisy = np.flatnonzero(model.noise.input_std).tolist()
        formulas, columns = model.formulas, _input_columns(model, self.noisy, fixed)
        if rational:
            columns = with_rational_turns(columns, model.dynamics.defined)
        parts = formulas.process_factors, formulas.input_factors[self.noisy], columns.ravel()
        super().__init__(np.concatenate(parts), model, "noise")
        self._driven = nonzero(columns)
        self.sources = [] if model.noise.follows_parameters else model.noise.unit_covariances()
        for source in self.sources:
            spread = np.diag(source)
            if np.count_nonzero(spread) > 1:
                source += np.diag(_JITTER * spread)
        # A term near the least variance is later raised to it, so it must not load other states.
        self._least = 1e3 * LEAST_VARIANCE[model.precision.bits]

    def links(self) -> Pattern:
        return np.asarray(self._driven @ self._driven.T)

    def at(self, point: Exprs, terms: Exprs) -> tuple[Exprs, Exprs, Exprs]:
        """The factors on the states' and the noisy inputs' noise, and how the latter spreads."""
        n, values = len(self._driven), substitute(self.expressions, self.bind(point, terms))
        own, inputs, columns = np.split(values, [n, n + len(self.noisy)])
        return own, inputs, columns.reshape(self._driven.shape)

    def factors(self, variances: Exprs, parameters: Exprs) -> Factors:
        """U D U', with U unit upper triangular."""
        n = len(variances)
        rest, upper = as_exprs(np.zeros((n, n))), as_exprs(np.eye(n))
        if self.model.noise.follows_parameters:
            rest = self.model.noise.step_covariance(variances)
            rest = substitute(rest, self.model.bind(p=parameters))
            # It is worked out on the target, in the filter's own precision.
            rest[np.diag_indices(n)] *= 1 + 16 * self.model.precision.roundoff
        for variance, source in zip(variances, self.sources, strict=False):
            rest[source != 0] += source[source != 0] * variance
        for j in reversed(range(n)):
            rows = [i for i in range(j) if not rest[i, j].equals(0)]
            upper[rows, j] = rest[rows, j] * ops.select(
                rest[j, j] > self._least, 1 / rest[j, j], 0.0
            )
            rest[np.ix_(rows, rows)] -= np.outer(upper[rows, j], rest[rows, j])
        return Factors(upper, as_exprs(np.diag(rest)))


def _input_columns(model: Model, noisy: list[int], fixed: bool) -> Exprs:
    """Noise that is alike on a vector's axes stays so in any frame, so it need not be rotated."""
    dynamics, u = model.dynamics.defined, model.u[noisy]
    if not noisy:
        return np.empty((dynamics.space.error_size, 0), object)
    columns = input_slopes(dynamics, u)
    if not (fixed and dynamics.rotations):
        return columns
    alike, held = defaultdict[Any, list[int]](list), input_slopes(dynamics, u, half_way=False)
    for k, i in enumerate(noisy):
        name = model.inputs[i]
        level = model.spec.inputs[name].noise_std, model.formulas.input_factors[i]
        alike[whole_name(name), level].append(k)
    for group in alike.values():
        if (steady := _unrotated(model, held[:, group])) is not None:
            columns[:, group] = steady
    return columns


def _unrotated(model: Model, columns: Exprs) -> Exprs | None:
    """Constant columns with the same covariance at every point, if there are such.

    Polynomials that agree at random points are equal, which other functions need not be.
    """
    if any(node.op not in _POLYNOMIAL for node in ordered(columns.flat)):
        return None
    rng, others = np.random.default_rng(0), symbols_in(columns.flat) - {*model.x}

    def at(x: Any) -> Any:
        values = dict(zip(sorted(others, key=str), rng.normal(size=len(others)), strict=True))
        return numbers(columns, model.bind(x) | values)

    upright = np.zeros(len(model.x))
    upright[[*model.dynamics.rotations]] = 1.0
    steady = at(upright)
    sizes = np.linalg.norm(steady, axis=1)
    for _ in range(3):
        tried = at(model.state_space.normalised(rng.normal(size=len(model.x))))
        if (abs(tried @ tried.T - steady @ steady.T) > 1e-12 * np.outer(sizes, sizes)).any():
            return None
    return as_exprs(steady)

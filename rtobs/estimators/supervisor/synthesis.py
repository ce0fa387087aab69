"""Find the observer's gains and Lyapunov matrices. Nothing here is trusted: `proof` checks it.

Given the multipliers, the best solution of the periodic LMI is the fixed point of a Riccati
recursion. So the solver is asked only for multipliers, and a linear model needs none.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from rtobs.base.floats import Floats
from rtobs.estimators.supervisor.multipliers import Equation, find_multipliers
from rtobs.estimators.supervisor.plant import Stage

_LOSSES = (0.9, 0.75, *(2 ** (-k / 2) for k in range(2, 6)), *(2.0**-k for k in range(3, 22)))
_MOST_DOUBLINGS = 48


@dataclass(frozen=True)
class Solution:
    """Lists have an entry per stage; a covariance is the inverse of P before its stage."""

    contraction: float
    covariances: list[Floats]
    multipliers: list[Floats]
    gains: list[Floats]

    @property
    def size(self) -> float:
        """The mean logarithm of the squared error bounds, up to a constant."""
        variances = np.max([np.diag(covariance) for covariance in self.covariances], axis=0)
        return float(np.log(variances / (1 - self.contraction)).mean())


def synthesise(
    stages: Sequence[Stage], equations: dict[int | None, Equation], any_will_do: bool = False
) -> Solution | None:
    """The solution with about the tightest error bounds, or None if none is found."""
    cycle = [equations[stage.sensor] for stage in stages]
    none = [np.zeros(0)] * len(cycle)

    def attempt(loss: float) -> Solution | None:
        nominal = _riccati(cycle, loss, none)
        multipliers = nominal and find_multipliers(cycle, 1.1 * loss, nominal.covariances)
        return _riccati(cycle, loss, multipliers) if multipliers else None

    best = None
    for loss in _LOSSES:
        found = _riccati(cycle, loss, none)
        if found and best and found.size > best.size:
            break
        best = found or best
    if best is None or not any(equation.states for equation in cycle):
        return best
    # Uncertain slopes may allow only a slower decay. Find one, then halve it while that pays.
    loss, best = min(1 - best.contraction, 0.8), None
    while loss >= _LOSSES[-1]:
        found = attempt(loss)
        if found and any_will_do:
            return found
        if best and (not found or found.size > best.size):
            break
        best, loss = found, loss / (2 if found else 32 if any_will_do else 4)
    return best


def _riccati(cycle: list[Equation], loss: float, multipliers: list[Floats]) -> Solution | None:
    """V loses the share `loss` each step. Without multipliers, the ellipsoids are ignored."""
    steps = sum(equation.is_step for equation in cycle)
    slack = 1 + 0.02 * loss * steps / len(cycle)  # It makes each inequality strict.
    size = cycle[0].centre.shape[1]
    maps = []
    for equation, values in zip(cycle, multipliers, strict=True):
        spread, charge = equation.spread(1 / values), equation.charge(values)
        if equation.is_step:
            kept = 1 - loss
            maps.append((equation.centre * (slack / kept) ** 0.5, -charge / kept, slack * spread))
        else:
            learnt = equation.centre.T @ equation.centre / spread - charge
            maps.append((np.eye(size) * slack**0.5, learnt, np.zeros((size, size))))
    try:
        with np.errstate(all="raise", under="ignore"):
            covariances, gains = [_fixed_point(reduce(_compose, maps))], []
            for equation, values in zip(cycle, multipliers, strict=True):
                kept = 1 - loss if equation.is_step else 1.0
                weight = kept * np.linalg.inv(covariances[-1]) - equation.charge(values)
                np.linalg.cholesky(weight)
                after, gain = _through(equation, np.linalg.inv(weight).astype(float), 1 / values)
                covariances.append(slack * (after + after.T) / 2)
                gains.append(gain)
            # The cycle must close on its first matrix with some of the slack to spare.
            np.linalg.cholesky(covariances[0] * slack**0.5 - covariances.pop())
    except (np.linalg.LinAlgError, FloatingPointError):
        return None
    return Solution(1 - loss, covariances, multipliers, gains)


def _through(equation: Equation, covariance: Floats, sizes: Floats) -> tuple[Floats, Floats]:
    centre, spread = equation.centre, equation.spread(sizes)
    if equation.is_step:
        return centre @ covariance @ centre.T + spread, np.zeros(0)
    gain = covariance @ centre.T / (centre @ covariance @ centre.T + spread)
    left = np.eye(len(gain)) - gain @ centre
    return left @ covariance @ left.T + gain @ spread @ gain.T, gain.ravel()


_Map = tuple[Floats, Floats, Floats]
"""(A, G, H) stands for X -> H + A X (I + G X)^-1 A'."""


def _compose(first: _Map, second: _Map) -> _Map:
    (a1, g1, h1), (a2, g2, h2) = first, second
    between = np.linalg.inv(np.eye(len(a1)) + h1 @ g2)
    return a2 @ between @ a1, g1 + a1.T @ g2 @ between @ a1, h2 + a2 @ between @ h1 @ a2.T


def _fixed_point(cycle: _Map) -> Floats:
    for _ in range(_MOST_DOUBLINGS):
        before, cycle = np.diag(cycle[2]), _compose(cycle, cycle)
        if np.allclose(np.diag(cycle[2]), before, rtol=1e-13, atol=0):
            break
    return (cycle[2] + cycle[2].T) / 2

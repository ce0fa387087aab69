"""The search of `lyapunov` for long cycles and many states, where its solver takes minutes.

Given the multipliers, the least Y of the dual inequality obeys a Lyapunov recursion, to which each
channel adds a term. The multipliers have closed forms in the cost's derivative by Y, its price,
and the two are refined in turn. That is optimal without channels; with them, it can miss a proof
that has little room to spare.
"""

from collections.abc import Sequence

import numpy as np

from rtobs.base.floats import Floats
from rtobs.proofs.dissipation import Step, StepProof

_MOST_SWEEPS, _PRICED_SWEEPS, _DIVERGED = 200, 60, 1e8
_NEGLIGIBLE = 1e-100  # Smaller products would reach the slow, subnormal numbers.
_SLACK, _RIDGE, _LEAST_SHARE = 0.03, 1e-4, 1e-5


def periodic_sums(moves: Floats, added: Floats) -> Floats:
    """The periodic Y[k] = moves[k] Y[k - 1] moves[k]' + added[k], for a stable cycle.

    Further axes after the first hold several such problems.
    """
    moves, added, span = moves.copy(), added.copy(), 1
    while span < len(moves):
        added[span:] += moves[span:] @ added[:-span] @ moves[span:].mT
        moves[span:] = moves[span:] @ moves[:-span]
        span *= 2
    # Doubling sums only positive terms, so it keeps its accuracy at any scaling of the states.
    product, last = moves[-1], added[-1]
    for _ in range(60):
        product, last = product @ product, last + product @ last @ product.mT
        if (abs(product) < _NEGLIGIBLE).all():
            break
    return np.asarray(moves @ last @ moves.mT + added)


def cycle_by_recursion(
    steps: Sequence[Step], growth: float, evenly: bool
) -> tuple[list[Floats], list[StepProof]] | None:
    """Unless `evenly`, V shrinks by more than `growth` in steps that bring more noise."""
    try:
        with np.errstate(all="raise", under="ignore"):
            return _solved(steps, growth, evenly)
    except (np.linalg.LinAlgError, FloatingPointError):
        return None


def _solved(
    steps: Sequence[Step], growth: float, evenly: bool
) -> tuple[list[Floats], list[StepProof]] | None:
    rows, n = np.array([step.centred for step in steps]), steps[0].states
    moves, pushes = rows[:, :n, :n], rows[:, :, steps[0].inputs]
    typical = periodic_sums(moves / growth**0.5, pushes[:, :n] @ pushes[:, :n].mT)
    cost = np.eye(n) / np.diagonal(typical, axis1=1, axis2=2).max(axis=0)
    backwards = np.roll(moves, -1, axis=0)[::-1].mT / growth**0.5
    prices = np.zeros((len(rows), rows.shape[1], rows.shape[1]))
    prices[:, :n, :n] = periodic_sums(backwards, cost + 0 * moves)[::-1]
    _price_arguments(rows, prices, np.zeros((len(rows), rows.shape[1] - n, rows.shape[1])))
    totals = np.sqrt(np.sum(pushes * (prices @ pushes), axis=1)).sum(axis=1)
    growths = growth ** (1 + (not evenly) * (totals - totals.min()) / (2 * totals.mean()))
    carried, losses = rows[:, :, :n] / growths[:, None, None] ** 0.5, 1 - growths[:, None, None]
    slack = 1 + _SLACK * losses
    loose = carried[:, :n] * slack**0.5
    if abs(np.linalg.eigvals(_product(loose))).max() >= 1:
        return None

    def shared() -> tuple[Floats, Floats]:
        """The inputs' multipliers that suit the prices, and what the inputs then add."""
        needs = np.sqrt(abs(np.sum(pushes * (prices @ pushes), axis=1)))
        totals = needs.sum(axis=1)
        needs += _LEAST_SHARE * totals[:, None] + 1e-12 * totals.max()
        inputs = (1 - growths)[:, None] * needs / needs.sum(axis=1, keepdims=True)
        return inputs, (pushes / inputs[:, None]) @ pushes.mT

    inputs, noise = shared()
    first = periodic_sums(loose, noise[:, :n, :n])
    ridge, extra = _RIDGE * losses * first * np.eye(n), 0 * first
    for sweep in range(_MOST_SWEEPS):
        spreads = periodic_sums(loose, slack * (noise[:, :n, :n] + ridge + extra))
        linear = carried @ np.roll(spreads, 1, axis=0) @ carried.mT + noise
        extra, sectors, pulls = _through_channels(rows, linear, prices, n)
        sizes = np.sqrt(np.diagonal(spreads, axis1=1, axis2=2))
        outer = sizes[:, None] * sizes[:, :, None]
        room = spreads / slack**0.2 - linear[:, :n, :n] - extra
        if np.linalg.eigvalsh(room / outer).min() > 0:
            matrices = np.linalg.inv(spreads / outer) / outer
            proofs = [
                StepProof(growth=g, sectors=4 / ((step.high - step.low) ** 2 * t), inputs=shares)
                for step, g, t, shares in zip(steps, growths.tolist(), sectors, inputs, strict=True)
            ]
            return list((matrices + matrices.mT) / 2), proofs
        if np.sum(cost * spreads) > _DIVERGED * np.sum(cost * first):
            break
        if sweep < _PRICED_SWEEPS:
            _price_arguments(rows, prices, pulls)
            beyond = carried.mT @ prices @ carried
            beyond -= carried[:, :n].mT @ prices[:, :n, :n] @ carried[:, :n]
            later = (cost + np.roll(beyond, -1, axis=0))[::-1]
            prices[:, :n, :n] = periodic_sums(backwards, later)[::-1]
            _price_arguments(rows, prices, pulls)
            inputs, noise = shared()
    return None


def _price_arguments(rows: Floats, prices: Floats, pulls: Floats) -> None:
    """The derivative of `_through_channels`: an argument costs what its channel does."""
    n = prices.shape[1] - pulls.shape[1]
    prices[:, n:] = prices[:, :, n:] = 0
    for j in reversed(range(n, rows.shape[1])):
        prices[:, j] = prices[:, :, j] = (prices @ pulls[:, j - n, :, None])[..., 0]
        prices[:, j, j] = _priced(prices, rows[:, :, j])


def _product(moves: Floats) -> Floats:
    product = moves[0]
    for move in moves[1:]:
        product = move @ product
    return np.asarray(product)


def _priced(prices: Floats, vectors: Floats) -> Floats:
    return np.asarray(np.sum(vectors * (prices @ vectors[:, :, None])[:, :, 0], axis=1))


def _through_channels(
    rows: Floats, linear: Floats, prices: Floats, n: int
) -> tuple[Floats, Floats, Floats]:
    """What the channels add to Y, by Schur complements in turn; their T; and the pivots."""
    extra, sectors = 0 * linear, np.zeros((len(rows), rows.shape[1] - n))
    whole, pulls = abs(np.sum(prices * linear, axis=(1, 2))), np.zeros_like(linear[:, n:])
    for j in range(n, rows.shape[1]):
        column, effect = linear[:, :, j] + extra[:, :, j], rows[:, :, j]
        own = column[:, j].copy()
        column[:, n : j + 1] = 0
        # The floors serve a channel that has no effect, or no argument, in some step.
        size = np.maximum(own, 1e-12 * own.max() or 1e-30)
        price = np.maximum(prices[:, j, j], 1e-18 * whole / size)
        gap = np.sqrt(abs(_priced(prices, column)) / price) + 1e-3 * size
        sectors[:, j - n], pulls[:, j - n] = own + gap, column / gap[:, None]
        extra += column[:, None] * pulls[:, j - n, :, None]
        extra += effect[:, None] * (effect * (own + gap)[:, None])[:, :, None]
    return extra[:, :n, :n], sectors, pulls

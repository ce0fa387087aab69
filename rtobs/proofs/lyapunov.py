"""Search for the matrices and multipliers of `dissipation`. Nothing here is trusted.

The search uses the dual inequality, R diag(Y / growth, T, N) R' < diag(Y+, T), where R is the
centred step and Y, T and N are the inverses of P and of the multipliers. Inputs then add nothing
to its size, and the squared error bounds are Y's diagonal.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.linalg import eigvalsh

from rtobs.base.floats import Floats
from rtobs.proofs.barrier import Indices, Inequality, is_interior
from rtobs.proofs.dissipation import Step, StepProof
from rtobs.proofs.lmi import Term, Unknowns, bounded, find_interior, inequality, minimise
from rtobs.proofs.recursion import cycle_by_recursion, periodic_sums

_SHARES_OF_DECAY = (1.0, 0.6, 0.35, 0.2, 0.07, 0.01)
# The solver goes first up to the first sizes, and is the second resort up to the others.
_FEW_STEPS, _FEW_STATES, _MOST_STEPS = 20, 16, 200
_REUSE_MAY_COST = 1.5
_SPREAD_MARGIN = 0.002
_ROOM = 1e6  # A channel or an input with no effect would otherwise let its variable run away.


def slowest_decay(steps: Sequence[Step]) -> float:
    """Per step of the cycle, with every channel in the middle of its sector."""
    n = steps[0].states
    product = np.eye(n)
    for step in steps:
        product = step.centred[:n, :n] @ product
    if not np.isfinite(product).all():
        return -np.inf
    return float(-np.log(max(abs(np.linalg.eigvals(product)).max(), 1e-3)) / len(steps))


def growths_to_try(steps: Sequence[Step]) -> list[float]:
    """The fastest first. Half of a linear system's decay gives its tightest bounds."""
    ends = {id(s): (replace(s, high=s.low), replace(s, low=s.high)) for s in steps}
    lowest, highest = zip(*(ends[id(step)] for step in steps), strict=True)
    at_the_ends = min(slowest_decay(lowest), slowest_decay(highest))
    decay = min(0.5 * min(slowest_decay(steps), 1.0), 0.7 * at_the_ends)
    return [math.exp(-2 * share * decay) for share in _SHARES_OF_DECAY if decay > 1e-11]


def find_cycle(
    steps: Sequence[Step],
    growth: float,
    tight: bool = True,
    evenly: bool = True,
    hasty: bool = False,
) -> tuple[list[Floats], list[StepProof]] | None:
    """P after each step of a cycle, and each step's proof; if `tight`, for the least bounds.

    Unless `evenly`, a step may have a smaller growth, and a supply that is larger in proportion.
    If `hasty`, the solver is no second resort.
    """
    if slowest_decay(steps) <= -np.log(growth) / 2:
        return None
    if len(steps) > _FEW_STEPS or steps[0].states > _FEW_STATES:
        found = cycle_by_recursion(steps, growth, evenly)
        if found or hasty or len(steps) > _MOST_STEPS:
            return found
    inputs = steps[0].inputs
    # With these sizes, the inputs' multipliers can sum to 1 - growth, so that V settles at 1.
    input_size = np.sqrt((inputs.stop - inputs.start) / (1 - growth))
    roots = _typical_roots(steps, growth, input_size)
    return _solved_cycle(steps, growth, roots, input_size, tight, shared=True)


def _solved_cycle(
    steps: Sequence[Step],
    growth: float,
    roots: Sequence[Floats],
    input_size: float,
    tight: bool,
    shared: bool,
) -> tuple[list[Floats], list[StepProof]] | None:
    """The inputs' scaled multipliers are at most 1: on average if `shared`, or else each."""
    n, inputs, variables = steps[0].states, steps[0].inputs, Unknowns()
    spreads = [variables.symmetric(n) for _ in steps]
    sectors = [variables.vector(len(step.low)) for step in steps]
    guess = np.ones(variables.size)
    shares = variables.vector(inputs.stop - inputs.start)
    each = np.eye(len(shares))
    least = inequality((1.0, each, shares), constant=-each)
    quiet, driven, scales = [], [_harmonic(shares, len(shares)) if shared else least], []
    cost = np.zeros(variables.size)
    for k, step in enumerate(steps):
        rows, scale = _scaled(step, roots[k - 1], roots[k], np.full(len(shares), input_size))
        terms = (-1 / growth, rows[:, :n], spreads[k - 1]), (1.0, np.eye(len(rows), n), spreads[k])
        quiet.append(_contraction(step, rows, sectors[k], shares[:0], *terms))
        driven.append(_contraction(step, rows, sectors[k], shares, *terms))
        directions = roots[k] / np.linalg.norm(roots[k], axis=1, keepdims=True)
        np.add.at(cost, spreads[k], directions.T @ directions)
        guess[spreads[k]] = np.eye(n)
        scales.append(scale)
    positive = [inequality((1.0, np.eye(n), spread)) for spread in spreads]
    sizes = [np.r_[np.diag(y), t] for y, t in zip(spreads, sectors, strict=True)]
    # Without inputs the inequalities have no scale, so a solution is sought near 1 and then grown.
    shape = find_interior([*quiet, *positive, *(bounded(v, 4.0 * len(v)) for v in sizes)], guess)
    grown = () if shape is None else (np.r_[4.0**k * shape, 0 * shares + 2] for k in range(30))
    start = next((x for x in grown if is_interior(driven, x)), None)
    if start is None:
        return None
    limits = [bounded(v, _ROOM * start[v].sum()) for v in (*sizes, shares)]
    x = minimise(cost, [*driven, *positive, *limits], start) if tight else start
    inverses = [np.linalg.inv(root) for root in roots]
    matrices = [a.T @ np.linalg.solve(x[y], a) for a, y in zip(inverses, spreads, strict=True)]
    proofs = [
        _proof(step, growth, scale**2 * x[own], input_size**2 * x[shares])
        for step, scale, own in zip(steps, scales, sectors, strict=True)
    ]
    return [(matrix + matrix.T) / 2 for matrix in matrices], proofs


def find_spreads(steps: Sequence[Step]) -> tuple[list[Floats], list[StepProof]] | None:
    """As `find_cycle`, but for V+ <= V + |inputs|^2, with the least diagonal of P's inverse."""
    n, ones = steps[0].states, np.ones(steps[0].inputs.stop - steps[0].inputs.start)
    decay = slowest_decay(steps)
    if not decay > 1e-9:
        return None
    roots = _typical_roots(steps, math.exp(-_SPREAD_MARGIN * min(decay, 1)), 1 + _SPREAD_MARGIN)
    if not len(steps[0].low):
        inverses = [np.linalg.inv(root) for root in roots]
        matrices = [inverse.T @ inverse for inverse in inverses]
        proofs = [StepProof(growth=1.0, sectors=ones[:0], inputs=ones)] * len(steps)
        return [(matrix + matrix.T) / 2 for matrix in matrices], proofs
    if len(steps) > _FEW_STEPS or n > _FEW_STATES:
        return None
    return _solved_cycle(steps, 1.0, roots, 1.0, True, shared=False)


def find_growths(step: Step, matrices: Sequence[Floats], level: float) -> list[StepProof] | None:
    """`find_growth` into each P of a cycle. In a long one, neighbours share a proof, scaled."""
    proofs, solved = list[StepProof](), 0
    for k, after in enumerate(matrices):
        if k and len(matrices) > _FEW_STEPS:
            rise = _times_above(after, matrices[solved])
            cost = rise * _times_above(matrices[solved - 1], matrices[k - 1])
            if max(rise, cost) < _REUSE_MAY_COST:
                known = proofs[solved]
                sectors, inputs = rise * known.sectors, rise * known.inputs
                proofs.append(StepProof(growth=cost * known.growth, sectors=sectors, inputs=inputs))
                continue
        proof, solved = find_growth(step, matrices[k - 1], after, level), k
        if proof is None:
            return None
        proofs.append(proof)
    return proofs


def _times_above(matrix: Floats, other: Floats) -> float:
    return 1.0001 * float(eigvalsh(matrix, other, check_finite=False)[-1])


def find_growth(step: Step, before: Floats, after: Floats, level: float) -> StepProof | None:
    """For given P: the proof with the least growth + sum(inputs) / level."""
    n, variables = step.states, Unknowns()
    roots = [np.linalg.inv(np.linalg.cholesky(matrix)).T for matrix in (before, after)]
    sizes = np.full(step.inputs.stop - step.inputs.start, level**-0.5)
    rows, scale = _scaled(step, roots[0], roots[1], sizes)
    shrink, least = variables.vector(1), variables.vector(1)
    sectors, shares = variables.vector(len(step.low)), variables.vector(len(sizes))
    state = -1.0, rows[:, :n], np.repeat(shrink, n)
    inequalities = [
        _contraction(step, rows, sectors, shares, state, fixed=1.0),
        _harmonic(np.r_[shrink, shares], least),
        bounded(np.r_[shrink, sectors, shares], _ROOM * variables.size),
    ]
    cost = np.zeros(variables.size)
    cost[least] = -1
    start = find_interior(inequalities, np.full(variables.size, 0.01))
    if start is None:
        return None
    x = minimise(cost, inequalities, start, tolerance=1e-4)
    return _proof(step, 1 / x[shrink][0], scale**2 * x[sectors], sizes**2 * x[shares])


def _proof(step: Step, growth: float, sectors: Floats, inputs: Floats) -> StepProof:
    radius = (step.high - step.low) / 2
    return StepProof(growth=float(growth), sectors=1 / (radius**2 * sectors), inputs=1 / inputs)


def _contraction(
    step: Step, rows: Floats, sectors: Indices, shares: Indices, *states: Term, fixed: float = 0.0
) -> Inequality:
    return inequality(
        *states,
        (1.0, np.eye(len(rows))[:, step.channels], sectors),
        (-1.0, rows[:, step.channels], sectors),
        (-1.0, rows[:, step.inputs][:, : len(shares)], shares),
        constant=np.diag(fixed * (np.arange(len(rows)) < step.states)),
    )


def _harmonic(variables: Indices, limit: Indices | int) -> Inequality:
    """The sum of their inverses is below a number, or below the inverse of a variable."""
    size = len(variables)
    axes, ones, last = np.eye(size + 1), np.r_[np.ones(size), 0], np.eye(size + 1)[:, -1:]
    diagonal = 1.0, axes[:, :size], variables
    if isinstance(limit, int):
        border = last * ones + (last * ones).T + limit * last * last.T
        return inequality(diagonal, constant=border)
    both = ones[:, None] + last
    return inequality(diagonal, (1.0, both, limit), (-1.0, ones[:, None], limit))


def _scaled(step: Step, before: Floats, after: Floats, sizes: Floats) -> tuple[Floats, Floats]:
    """The centred step between whitened states, with channels of size about 1, and their scale."""
    n, rows = step.states, step.centred.copy()
    rows[:, :n] = rows[:, :n] @ before
    rows[:, step.inputs] *= sizes
    rows[:n] = np.linalg.solve(after, rows[:n])
    scale = np.ones(len(step.low))
    for j in range(len(scale)):
        scale[j] = np.linalg.norm(rows[n + j]) or 1.0
        rows[n + j] /= scale[j]
        rows[:, n + j] *= scale[j]
    return rows, scale


def _typical_roots(steps: Sequence[Step], growth: float, input_size: float) -> list[Floats]:
    """Cholesky factors of Y for the middle of the sectors, which is near the answer."""
    n = steps[0].states
    moves = np.array([step.centred[:n, :n] for step in steps]) / np.sqrt(growth)
    pushes = input_size * np.array([step.centred[:n, step.inputs] for step in steps])
    return list(
        np.linalg.cholesky(periodic_sums(moves, pushes @ pushes.mT) * (1 + 1e-9 * np.eye(n)))
    )

"""Choose the predictor's memory, the terms' scales and sizes, and how firmly they are held."""

from dataclasses import replace

import numpy as np

from rtobs.base.errors import CheckFailed
from rtobs.designs.tuning.learning.free_terms import FreeNetwork, FreeTable, FreeTerm
from rtobs.designs.tuning.learning.problem import Problem
from rtobs.designs.tuning.learning.regression import Point

SHORTEST_MEMORY, MEMORY_STEP = 16, 4
WIDTHS = 3, 6, 12
CLEARLY = 0.02
"""The share of the error that a larger network, or any term at all, must save."""
_LEVELLED, _DRIFTING = np.log(1.5), np.log(3)
_FIRST_STRENGTH, _STRENGTH_STEP = 3e-3, 3.0
_ITERATIONS, _MOST_STARTS = 25, 10
_WORK = 4e6  # Rows times calls times numbers, over the starts of one size. So designs repeat.


def best_fit(problem: Problem, widths_are_given: dict[str, bool]) -> tuple[Point, float]:
    """The fit, and the predictor's memory in rows. The terms come with only an offset each."""
    position, held = np.zeros(problem.size), np.full(len(problem.terms), np.inf)
    setting, path = problem.settled(position, problem.rough_path(position), SHORTEST_MEMORY)
    point = Point(problem, position, held, setting, path)
    longest = max(len(path.x) / problem.rows.is_first.sum() / MEMORY_STEP, SHORTEST_MEMORY)
    steps = int(np.log(longest / SHORTEST_MEMORY) / np.log(MEMORY_STEP) + 1.01)
    memories = [SHORTEST_MEMORY * MEMORY_STEP**k for k in range(steps)]
    if not np.isfinite(point.settled(SHORTEST_MEMORY).score):
        raise CheckFailed(
            "The model cannot follow the logs, so nothing can be learned from them. Check its"
            " units, its signs and its parameters' values."
        )
    has_networks = any(isinstance(term, FreeNetwork) for term in problem.terms)
    # Tables move first, or the parameters would strain to make up for them.
    has_tables = any(isinstance(term, FreeTable) for term in problem.terms)
    ladder = []
    for memory in memories:
        point = point.settled(memory).settled(memory)
        point = point if has_tables else point.descended(_ITERATIONS)
        ladder.append(point)
    # Where errors grow with the memory, the plant sums them up, and long runs would drown detail.
    levels_off = len(ladder) > 1 and ladder[-1].score < ladder[-2].score + _LEVELLED
    point, memory = (ladder[-1], memories[-1]) if levels_off else (ladder[0], memories[0])
    if has_tables:
        point = _with_tables(_started(point, FreeTable, _scaled(point, FreeTable)), memory)
    if has_networks:
        point = _with_networks(point, memory, widths_are_given)
    bar = point.score + _DRIFTING
    for longer in memories[memories.index(memory) + 1 :]:
        tried = point.settled(longer).descended(_ITERATIONS).settled(longer)
        if not tried.score < bar:
            break
        point, memory = tried, longer
    return point, memory


def _scaled(point: Point, kind: type) -> list[FreeTerm]:
    """A change of 1 in a term of this kind is then about as large as the present errors."""
    problem, effects = point.problem, np.linalg.norm(point.jacobian, axis=0)
    scales = np.divide(1, effects, out=np.zeros_like(effects), where=effects > 1e-100)
    terms = list(problem.terms)
    for k, term in enumerate(terms):
        if isinstance(term, kind):
            arguments = problem.predictor.arguments(point.path, term.name)
            terms[k] = term.fitted_to(arguments.reshape(-1, term.arity), scales[problem.part(k)])
    return terms


def _started(point: Point, kind: type, terms: list[FreeTerm] | Problem, seed: int = 0) -> Point:
    """With the terms of this kind set free. They start with no effect, so the path stays."""
    problem = (
        terms if isinstance(terms, Problem) else point.problem.with_terms(terms, point.position)
    )
    rng, is_new = np.random.default_rng(seed), [isinstance(term, kind) for term in problem.terms]
    numbers = [
        term.start(rng) if is_new[k] else point.position[point.problem.part(k)]
        for k, term in enumerate(problem.terms)
    ]
    position = np.concatenate([np.zeros(problem.free), *numbers])
    strengths = np.where(is_new, _FIRST_STRENGTH, point.strengths)
    return Point(problem, position, strengths, point.setting, point.path)


def _with_tables(point: Point, memory: float) -> Point:
    tables = np.flatnonzero(np.isfinite(point.strengths))
    point = point.descended(_ITERATIONS // 4)
    for _ in range(2):
        point = point.settled(memory)
        strengths, best = point.strengths, point.held_out_score
        for group in [tables, *tables]:
            for factor in (1 / _STRENGTH_STEP, _STRENGTH_STEP):
                for _ in range(8):
                    tried = strengths.copy()
                    tried[group] = np.maximum(tried[group] * factor, _weakest(point))
                    score = point.problem.score(point.held_out_residuals(tried), point.setting)
                    if not score < best - 1e-4:
                        break
                    strengths, best = tried, score
        point = replace(point, strengths=strengths).descended(_ITERATIONS // 4)
    return point


def _with_networks(physics: Point, memory: float, is_given: dict[str, bool]) -> Point:
    scaled, best = _scaled(physics, FreeNetwork), list[Point]()
    for width in WIDTHS[: 1 if all(is_given.values()) else None]:
        terms = [
            replace(term, hidden=(width,))
            if isinstance(term, FreeNetwork) and not is_given[term.name]
            else term
            for term in scaled
        ]
        problem = physics.problem.with_terms(terms, physics.position, same_shapes=not best)
        work = len(physics.path.x) * len(problem.equations.calls) * problem.size
        starts = range(int(np.clip(_WORK / work, 1 + (work < 4 * _WORK), _MOST_STARTS)))
        found = [_relaxed(_started(physics, FreeNetwork, problem, seed), memory) for seed in starts]
        found.sort(key=_merit)
        # The better half stands for a size, since the best alone may be luck.
        if best and not _usual_merit(found) < _usual_merit(best) - CLEARLY - _doubt(best[0]) / 4:
            break
        best = found
    return _most_typical([a for a in best if _merit(a) <= _merit(best[0]) + _doubt(best[0])])


def _relaxed(point: Point, memory: float) -> Point:
    """Loosen the networks' prior step by step, for as long as that helps."""
    is_network = np.array([isinstance(term, FreeNetwork) for term in point.problem.terms])
    weakest = _weakest(point)
    strength, best = max(_FIRST_STRENGTH, weakest), None
    while True:
        strengths = np.where(is_network, strength, point.strengths)
        point = replace(point, strengths=strengths).settled(memory).descended(_ITERATIONS)
        if best and not _merit(point) < _merit(best) - CLEARLY / 4:
            return best
        if strength <= weakest:
            return point.settled(memory).descended(_ITERATIONS)
        strength, best = max(strength / _STRENGTH_STEP, weakest), point


def _most_typical(points: list[Point]) -> Point:
    """Of fits that the logs cannot tell apart, the one that agrees best with the others elsewhere.

    Each runs freely through the logs' inputs in reverse, which is as rich but is new to it.
    """
    if len(points) < 3:
        return points[0]
    errors = np.array([point.problem.reversed_errors(point.position) for point in points])
    weights = points[0].setting.weights[::-1]
    errors = np.where(weights > 0, np.nan_to_num(errors, nan=1e30, posinf=1e30, neginf=1e30), 0.0)
    distances = (((errors - np.median(errors, axis=0)) * weights) ** 2).sum(axis=(1, 2))
    return points[int(distances.argmin())]


def _weakest(point: Point) -> float:
    """The prior that would be right if all the errors were independent."""
    return 1 / int(np.count_nonzero(point.setting.weights))


def _merit(point: Point) -> float:
    """One Newton step can overstate a network's held-out error, and the fit understates it."""
    return (point.held_out_score + point.score) / 2


def _usual_merit(ranked: list[Point]) -> float:
    return float(np.mean([_merit(point) for point in ranked[: (len(ranked) + 1) // 2]]))


def _doubt(point: Point) -> float:
    """How little the logs say about which of two fits is better."""
    return max(point.held_out_score - point.score, 0.0) / 3

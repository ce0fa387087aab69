"""Choose the predictor's memory, the terms' scales and sizes, and how firmly they are held."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from rtobs.base.errors import CheckFailed
from rtobs.designs.tuning.learning.consensus import can_invent_logs, taught, with_invented_logs
from rtobs.designs.tuning.learning.free_terms import FreeNetwork, FreeTable, FreeTerm
from rtobs.designs.tuning.learning.problem import LearningProblem
from rtobs.designs.tuning.learning.regression import Iterate

SHORTEST_MEMORY, MEMORY_STEP = 16, 4
WIDTHS = 3, 6, 12
CLEARLY = 0.02
"""The share of the error that a larger network, or any term at all, must save."""
_LEVELLED, _DRIFTING = np.log(10), np.log(3)
_FIRST_STRENGTH, _STRENGTH_STEP = 3e-3, 3.0
_ITERATIONS, _MOST_STARTS, _FEWEST_VOTERS = 25, 16, 6
_ANCHORS, _SCOUTS, _ASTRAY = 5, 2, np.log(1.1)
_INVENTED_LOGS, _PUPILS = (3, 10), 2
_UNRESTS, _UNREST_ROUNDS, _CALMLY = np.geomspace(1e-3, 1e3, 19).tolist(), 3, np.log(1.1)
_AVERAGED_ROWS = 4000
_WORK = 5e6  # Rows times calls times numbers, over the starts of one size. So designs repeat.


@dataclass(frozen=True)
class _Candidate:
    point: Iterate
    merit: float
    """The logarithm of the error to expect of it."""


def _merit(candidate: _Candidate) -> float:
    return candidate.merit


def best_fit(problem: LearningProblem, widths_are_given: dict[str, bool]) -> tuple[Iterate, float]:
    """The fit, and the predictor's memory in rows. The terms come with only an offset each."""
    position, held = np.zeros(problem.size), np.full(len(problem.terms), np.inf)
    setting, path = problem.settled(position, problem.rough_path(position), SHORTEST_MEMORY)
    point = Iterate(problem, position, held, setting, path)
    longest = max(len(path.x) / problem.rows.is_first.sum() / MEMORY_STEP, SHORTEST_MEMORY)
    steps = int(np.log(longest / SHORTEST_MEMORY) / np.log(MEMORY_STEP) + 1.01)
    memories = [SHORTEST_MEMORY * MEMORY_STEP**k for k in range(steps)]
    if not np.isfinite(point.settled(SHORTEST_MEMORY).score):
        raise CheckFailed(
            "The model cannot follow the logs, so nothing can be learned from them. Check its"
            " units, its signs and its parameters' values."
        )
    point = _with_least_unrest(point, memories[-1])
    has_networks = any(isinstance(term, FreeNetwork) for term in problem.terms)
    # Tables move first, or the parameters would strain to make up for them.
    has_tables = any(isinstance(term, FreeTable) for term in problem.terms)
    ladder = []
    for memory in memories:
        point = point.settled(memory).settled(memory)
        point = point if has_tables else point.descended(_ITERATIONS)
        ladder.append(point)
        if not point.score < ladder[0].score + _LEVELLED:
            break
    # Where errors grow with the memory, the plant sums them up, and long runs would drown detail.
    levels_off = ladder[-1].score < ladder[0].score + _LEVELLED
    point, memory = (ladder[-1], memories[-1]) if levels_off else (ladder[0], memories[0])
    if has_tables:
        point = _with_tables(_started(point, FreeTable, _scaled(point, FreeTable)), memory)
    if has_networks:
        point = _with_networks(point, memory, widths_are_given)
    for _ in range(_UNREST_ROUNDS):  # What the terms now explain, the disturbances need not.
        if (calmer := _with_least_unrest(point, memory)).setting.unrest >= point.setting.unrest:
            break
        point = calmer.descended(_ITERATIONS).refreshed(memory).descended(_ITERATIONS)
    bar = point.score + _DRIFTING
    for longer in memories[memories.index(memory) + 1 :]:
        if not (tried := point.settled(longer)).score < bar:
            break
        point, memory = tried.descended(_ITERATIONS // 2).settled(longer), longer
    return _centred(point, memory), memory


def _with_least_unrest(point: Iterate, memory: float) -> Iterate:
    """With the least noise of the disturbances that predicts nearly as well as any.

    The spec's may be far off. A disturbance that is too quick makes up for any term, which then
    bends to steady the predictor, and one that is too slow leaves its own motion to the terms.
    """
    if not point.problem.is_disturbance.any():
        return point
    tried = [point.settled(memory, unrest).refreshed(memory) for unrest in _UNRESTS]
    bar = min(each.score for each in tried) + _CALMLY
    return next(each for each in tried if each.score <= bar)


def _centred(point: Iterate, memory: float) -> Iterate:
    """With each term's changes as large upwards as downwards, unless the logs show otherwise.

    A load or a bias that has no truth can make up for any offset, and would then be off by it. The
    mean of the changes would depend on where the logs happened to dwell.
    """
    problem = point.problem
    for k, term in enumerate(problem.terms):
        at = problem.predictor.arguments(point.path, term.name).reshape(-1, term.arity)
        at, numbers = at[:: 1 + len(at) // _AVERAGED_ROWS], point.position[problem.part(k)]
        changes = term.linearised(numbers, at)[0] - term.linearised(0 * numbers, at)[0]
        for output in np.flatnonzero(changes.any(axis=0)).tolist():
            position = point.position.copy()
            middle = np.percentile(changes[:, output], [5, 95]).mean()
            position[problem.part(k)] -= middle * term.offset(output)
            if (tried := point.moved(position)).score < point.score + CLEARLY / 2:
                point = tried.refreshed(memory)
    return point


def _scaled(point: Iterate, kind: type) -> list[FreeTerm]:
    """A change of 1 in a term of this kind is then about as large as the present errors."""
    problem, effects = point.problem, np.linalg.norm(point.jacobian, axis=0)
    scales = np.divide(1, effects, out=np.zeros_like(effects), where=effects > 1e-100)
    terms = list(problem.terms)
    for k, term in enumerate(terms):
        if isinstance(term, kind):
            arguments = problem.predictor.arguments(point.path, term.name)
            terms[k] = term.fitted_to(arguments.reshape(-1, term.arity), scales[problem.part(k)])
    return terms


def _started(
    point: Iterate, kind: type, terms: list[FreeTerm] | LearningProblem, seed: int = 0
) -> Iterate:
    """With the terms of this kind set free. They start with no effect, so the path stays."""
    problem = (
        terms
        if isinstance(terms, LearningProblem)
        else point.problem.with_terms(terms, point.position)
    )
    rng, is_new = np.random.default_rng(seed), [isinstance(term, kind) for term in problem.terms]
    numbers = [
        term.start(rng) if is_new[k] else point.position[point.problem.part(k)]
        for k, term in enumerate(problem.terms)
    ]
    position = np.concatenate([np.zeros(problem.free), *numbers])
    strengths = np.where(is_new, _FIRST_STRENGTH, point.strengths)
    return Iterate(problem, position, strengths, point.setting, point.path)


def _with_tables(point: Iterate, memory: float) -> Iterate:
    """From a loose prior, since a firm one would give up on the logs that are furthest off."""
    tables, weakest = np.flatnonzero(np.isfinite(point.strengths)), _weakest(point)
    strengths = np.where(np.isfinite(point.strengths), weakest, np.inf)
    for _ in range(2):
        point = replace(point, strengths=strengths).descended(_ITERATIONS // 6).refreshed(memory)
    best = point.typical_held_out(strengths)
    for group in [tables, *tables]:
        for factor in (1 / _STRENGTH_STEP, _STRENGTH_STEP):
            for _ in range(8):
                tried = strengths.copy()
                tried[group] = np.maximum(tried[group] * factor, weakest)
                if not (score := point.typical_held_out(tried)) < best - CLEARLY / 10:
                    break
                strengths, best = tried, score
    return replace(point, strengths=strengths).descended(_ITERATIONS // 4).refreshed(memory)


def _with_networks(physics: Iterate, memory: float, is_given: dict[str, bool]) -> Iterate:
    """Of many starts at each size, the smallest network that is about as good as any."""
    sizes = [_searched(physics, memory, is_given, WIDTHS[0], _MOST_STARTS)]
    if (moved := _anchored(physics, memory, is_given, min(sizes[0], key=_merit))) is not physics:
        physics, sizes = moved, [_searched(moved, memory, is_given, WIDTHS[0], _MOST_STARTS)]
    for width in WIDTHS[1:] * (not all(is_given.values())):
        sizes.append(_searched(physics, memory, is_given, width, _MOST_STARTS))
        lowest = [min(found.point.score for found in size) for size in sizes[-2:]]
        if not lowest[1] < lowest[0] - CLEARLY:
            break
    every = [found for size in sizes for found in size]
    can_vote = len(every) >= _FEWEST_VOTERS and _runs_freely(min(every, key=_merit))
    judged = _with_disagreement(every) if can_vote else every
    if can_vote and (pupil := _smallest_pupil(every, judged, memory)):
        return pupil
    bar = min(map(_merit, judged)) + CLEARLY
    good = [found for found in judged if found.merit <= bar]
    return min(good, key=lambda found: (found.point.problem.size, found.merit)).point


def _anchored(
    physics: Iterate, memory: float, is_given: dict[str, bool], best: _Candidate
) -> Iterate:
    """With other parameters, if networks beside them do clearly better than the `best`.

    Alone, they may have gone far astray to make up for a large term. So the spec's are tried, and
    then those towards which the best network pulls them.
    """
    free = physics.problem.free
    for attempt in range(_ANCHORS * bool(free)):
        target = (best.point.problem.origin + best.point.position[:free]) * bool(attempt)
        tried = physics.moved(np.r_[target - physics.problem.origin, physics.position[free:]])
        tried = tried.settled(memory).settled(memory)
        if np.isfinite(tried.score):
            scout = min(_searched(tried, memory, is_given, WIDTHS[0], _SCOUTS), key=_merit)
            if scout.merit < best.merit - _ASTRAY:
                physics, best = tried, scout
        if attempt and physics is not tried:
            break
    return physics


def _searched(
    physics: Iterate, memory: float, is_given: dict[str, bool], width: int, most: int
) -> list[_Candidate]:
    """From up to so many random starts, with the parameters held near those of `physics`."""
    terms = [
        replace(term, hidden=(width,))
        if isinstance(term, FreeNetwork) and not is_given[term.name]
        else term
        for term in _scaled(physics, FreeNetwork)
    ]
    problem = physics.problem.with_terms(terms, physics.position, same_shapes=width == WIDTHS[0])
    work = _work(problem)
    count = int(np.clip(_WORK / work, 1 + (work < _WORK), _MOST_STARTS))
    iterations = _ITERATIONS // (1 + (count < _FEWEST_VOTERS))
    starts = (_started(physics, FreeNetwork, problem, seed) for seed in range(min(count, most)))
    return [found for start in starts for found in _relaxed(start, memory, iterations)]


def _smallest_pupil(
    voters: list[_Candidate], pupils: list[_Candidate], memory: float
) -> Iterate | None:
    """That can follow the better voters' consensus as closely as the best of them predicts."""
    voters, pupils = sorted(voters, key=_merit), sorted(pupils, key=_merit)
    sizes = sorted({found.point.problem.size for found in pupils})
    by_size = [[a.point for a in pupils if a.point.problem.size == size] for size in sizes]
    problem, (fewest, most) = by_size[0][0].problem, _INVENTED_LOGS
    count = min(int(_WORK / _work(problem) / 4), most)
    if count < fewest or not can_invent_logs(problem):
        return None
    rows = with_invented_logs([a.point for a in voters[: max(len(voters) // 3, 3)]], count)
    for points in by_size:
        results = [taught(point, rows, memory) for point in points[:_PUPILS]]
        score, point = min(results, key=lambda result: result[0])
        if score < voters[0].merit and point.score < pupils[0].merit:
            return point
    return None


def _work(problem: LearningProblem) -> int:
    return len(problem.rows.log) * len(problem.equations.calls) * problem.size


def _runs_freely(candidate: _Candidate) -> bool:
    problem, point = candidate.point.problem, candidate.point
    residuals = problem.residuals(problem.free_run(point.position), point.setting)
    return bool(problem.score(residuals, point.setting) < candidate.merit + _DRIFTING)


def _relaxed(point: Iterate, memory: float, iterations: int) -> Iterator[_Candidate]:
    """Loosen the networks' prior step by step, for as long as that helps."""
    is_network = np.array([isinstance(term, FreeNetwork) for term in point.problem.terms])
    weakest, best = _weakest(point), np.inf
    firmest = max(_FIRST_STRENGTH, 2 * weakest)
    rungs = 2 + (firmest > _STRENGTH_STEP**2 * weakest)
    for strength in np.geomspace(firmest, weakest, rungs):
        strengths = np.where(is_network, strength, point.strengths)
        point = replace(point, strengths=strengths).refreshed(memory).descended(iterations)
        # One Newton step overstates a network's held-out error, and the fit understates it.
        merit = (point.held_out_score + point.score) / 2
        yield _Candidate(replace(point), merit)  # The copy does not keep the Jacobian.
        if not merit < best - CLEARLY / 2:
            return
        best = merit


def _with_disagreement(candidates: list[_Candidate]) -> list[_Candidate]:
    """Their merits, with an error added for how far each is from the better ones elsewhere.

    Each runs freely through the logs' inputs in reverse, which are as rich but are new to it.
    """
    merits = np.array([candidate.merit for candidate in candidates])
    best = candidates[merits.argmin()].point
    weights = best.setting.weights
    runs = (a.point.problem.free_run(a.point.position, order=-1) for a in candidates)
    errors = np.array([(run.errors[::-1] * weights)[weights > 0] for run in runs])
    errors = np.nan_to_num(errors, nan=1e30, posinf=1e30, neginf=1e30)
    usual = np.median(errors[merits <= np.median(merits)], axis=0)
    squares = ((errors - usual) ** 2).sum(axis=1) * np.exp(2 * best.setting.offset)
    merits = np.log(np.exp(2 * merits) + squares) / 2
    return [replace(a, merit=merit) for a, merit in zip(candidates, merits, strict=True)]


def _weakest(point: Iterate) -> float:
    """The prior that would be right if all the errors were independent."""
    return 1 / int(np.count_nonzero(point.setting.weights))

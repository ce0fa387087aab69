"""Teach one network what many fits agree on, on inputs that the logs do not have.

Fits that match a short log equally well differ elsewhere, and their median is better than most.
"""

from collections.abc import Sequence

import numpy as np

from rtobs.base.floats import Floats
from rtobs.designs.tuning.learning.problem import LearningProblem
from rtobs.designs.tuning.learning.regression import Iterate
from rtobs.designs.tuning.learning.rows import Rows

_ROUNDS, _ITERATIONS = 3, 15
_STOP_SHARE, _STOP_RATIO = 0.01, 3


def can_invent_logs(problem: LearningProblem) -> bool:
    """Memories would have to follow the new inputs, and rotations have no median."""
    model = problem.model
    return bool(model.inputs) and not (problem.equations.memories or model.state_space.rotations)


def taught(pupil: Iterate, rows: Rows, memory: float) -> tuple[float, Iterate]:
    """Its score on these rows once it is fitted to them, and that fit on its own rows again."""
    problem = pupil.problem.on(rows)
    start = problem.settled(
        pupil.position, problem.free_run(pupil.position), memory, pupil.setting.unrest
    )
    point = Iterate(problem, pupil.position, pupil.strengths, *start)
    for _ in range(_ROUNDS):
        point = point.descended(_ITERATIONS).settled(memory)
    return point.score, pupil.moved(point.position).settled(memory)


def with_invented_logs(voters: Sequence[Iterate], count: int) -> Rows:
    """The logs, and so many copies with new inputs and the median of the voters' free runs."""
    problem, rng = voters[0].problem, np.random.default_rng(0)
    rows, model = problem.rows, problem.model
    inputs, logged, states = len(model.inputs), len(model.sensors), len(model.states)
    copies = [rows.given.copy() for _ in range(count)]
    for given in copies:
        for own in (rows.log == k for k in range(rows.log[-1] + 1)):
            u = _surrogate(given[own, :inputs], rng)
            u = np.hstack([u, *[np.r_[u[1:], u[-1:]]] * model.inputs_act_before])
            given[own, : u.shape[1]] = u
    invented = rows.repeated(copies)
    runs = [voter.problem.on(invented).free_run(voter.position).errors for voter in voters]
    usual = np.median(np.nan_to_num(runs, posinf=1e30, neginf=-1e30), axis=0)
    for errors, j in zip(usual.T, problem.columns, strict=True):
        if logged <= j < len(model.measures):
            continue  # A sensor with a `value` has no samples.
        column = j - logged - states if j < logged else j - len(model.measures) - states
        values = invented.given[:, column] - errors
        invented.given[:, column] = np.clip(values, *_stops(rows.given[:, column]))
    return rows.repeated([rows.given, *np.split(invented.given, count)])


def _surrogate(u: Floats, rng: np.random.Generator) -> Floats:
    """The same values in another order, with about the same spectrum and cross-spectra."""
    spectrum = np.fft.rfft(u - u.mean(axis=0), axis=0)
    turned = spectrum * np.exp(2j * np.pi * rng.random((len(spectrum), 1)))
    ranks = np.fft.irfft(turned, len(u), axis=0).argsort(axis=0).argsort(axis=0)
    return np.take_along_axis(np.sort(u, axis=0), ranks, axis=0)


def _stops(samples: Floats) -> tuple[float, float]:
    """An extreme at which a signal dwells again and again, as when a tank is full, is a limit."""
    samples = samples[np.isfinite(samples)]
    values, counts = np.unique(samples, return_counts=True)

    def is_stop(end: int) -> bool:
        arrivals = np.count_nonzero(np.diff((samples == values[end]).astype(int)) > 0)
        least = max(_STOP_SHARE * len(samples), _STOP_RATIO * counts[1:-1].max())
        return bool(arrivals > 1 and counts[end] >= least)

    if len(values) < 3:
        return -np.inf, np.inf
    return values[0] if is_stop(0) else -np.inf, values[-1] if is_stop(-1) else np.inf

"""Learn a spec's terms, keep those that help on held-out rows, and say what was found."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.base.progress import progress
from rtobs.codegen.expr import Expr
from rtobs.codegen.graph import symbols_in
from rtobs.designs.tuning.filter_fit import Tuned
from rtobs.designs.tuning.learning.choosing import CLEARLY, WIDTHS, best_fit
from rtobs.designs.tuning.learning.equations import Equations
from rtobs.designs.tuning.learning.free_terms import FreeNetwork, FreeTable, FreeTerm
from rtobs.designs.tuning.learning.problem import LearningProblem
from rtobs.designs.tuning.learning.regression import Iterate, Refits
from rtobs.designs.tuning.learning.rows import Rows
from rtobs.designs.tuning.learning.unseen import as_if_unseen
from rtobs.designs.tuning.variables import Variables
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.model.spec import MOST_SUBSTEPS, Spec
from rtobs.training.data import Dataset
from rtobs.training.loss import mean_log

MOST_NUMBERS = 2500
MARGIN = 0.05
"""A network's limits lie this share of an argument's span beyond what training saw."""
_LONGEST_START = 0.05  # Of a log.
_GROUPS, _REFIT_ITERATIONS = 4, 12
_WILDER = np.log(1.5)
_SHOWN_ROWS = 4000


@dataclass(frozen=True)
class LearnedTerm:
    name: str
    is_kept: bool
    missed_with: dict[str, Floats]
    missed_without: dict[str, Floats]
    """The errors of prediction on held-out rows. All else is refitted without the term."""
    arguments: Floats
    """Some of the points at which the logs call it."""
    argument_names: list[str]

    @property
    def error_with(self) -> dict[str, float]:
        return _sizes(self.missed_with)

    @property
    def error_without(self) -> dict[str, float]:
        return _sizes(self.missed_without)


def _sizes(errors: dict[str, Floats]) -> dict[str, float]:
    return {name: float(np.sqrt(np.nanmean(own**2))) for name, own in errors.items()}


@dataclass(frozen=True)
class Learned:
    spec: Spec
    """With the learned terms, and the parameters that were fitted beside them."""
    given: Spec
    terms: list[LearnedTerm]
    parameters: list[Tuned]
    memory: float
    by_log: bool
    """Whether whole logs were held out, or blocks of rows."""
    unseen: Sequence[Log] = ()
    """If noise levels need them, the logs with the networks' errors on rows left out."""

    def onto(self, spec: Spec) -> Spec:
        """Another spec for the same plant."""
        own = self.spec
        return spec.changed(tables=own.tables, networks=own.networks, parameters=own.parameters)

    def notes(self) -> list[str]:
        return [
            f"{term.name} does not help on held-out rows, so it stays"
            f" {'as given' if term.name in self.spec.tables else 'zero'}."
            for term in self.terms
            if not term.is_kept
        ]

    def settled(self) -> Spec:
        """With nothing to fit that has been fitted here."""
        return _fitting_only(
            self.spec, {*self.spec.parameters} - {t.variable.name for t in self.parameters}
        )


def free_terms(model: Model) -> list[FreeTerm]:
    """Those that are still to be learned."""
    terms: list[FreeTerm] = [FreeTable(n, t) for n, t in model.spec.tables.items() if t.fit]
    for name, term in model.spec.networks.items():
        if not term.weights and (calls := model.scope.terms[name].arguments):
            shape = len(calls[0]), term.outputs or 1, tuple(term.hidden or WIDTHS[:1])
            terms.append(FreeNetwork(name, *shape, term.activation or "tanh"))
    return terms


def learn(data: Dataset, can_filter: bool) -> Learned | None:
    """None if no equation or sensor has a term to learn."""
    model, terms = data.model, free_terms(data.model)
    if not terms:
        return None
    if not can_filter:
        raise InputError(
            f"{terms[0].name}: tables and networks are learned only for a model that an EKF suits."
            " Learn it in such a spec first, or give its values."
        )
    spec, dynamics = model.spec, model.dynamics
    paces = (log.timed(model)[:, -1] / model.dt for log in data.logs if spec.varying_dt)
    if any(abs(pace - 1).max() > 0.01 for pace in paces):
        raise InputError(
            f"varying_dt: {terms[0].name} can be learned only from rows that are dt apart."
            " Remove the key to learn it, or resample the logs."
        )
    given = spec.substeps if spec.integrator in (None, "rk4") else None
    substeps = given or ceil(min(dynamics.needed_substeps(dynamics.samples), MOST_SUBSTEPS))
    outputs, free = (
        {term.name: term.outputs for term in terms},
        [n for n, p in spec.parameters.items() if p.fit],
    )
    equations = Equations(model, free, outputs, max(substeps, 1))
    # Parameters of noise and of memories are left to the tuning of the filter.
    named = symbols_in([*equations.rows, *(a for call in equations.calls for a in call.arguments)])
    named -= symbols_in(memory.rule for memory in equations.memories.values())
    if (used := [str(node) for node in equations.p if node in named]) != free:
        equations = Equations(model, used, outputs, max(substeps, 1))
    if not (terms := [t for t in terms if any(call.term == t.name for call in equations.calls)]):
        return None
    if (count := sum(term.most_numbers for term in terms)) > MOST_NUMBERS:
        raise InputError(
            f"The tables and networks to learn have {count:,} numbers, and the limit is"
            f" {MOST_NUMBERS:,}. Make them smaller, or load a network from a file."
        )
    with progress("Learning tables and networks"), np.errstate(all="ignore"):
        rows, variables = Rows.of(data, equations.memories), Variables(_fitting_only(spec, {*used}))
        is_given = {
            t.name: bool(spec.networks[t.name].hidden) for t in terms if t.name in spec.networks
        }
        point, memory = best_fit(
            LearningProblem(model, variables, equations, rows, terms), is_given
        )
        point, found, refits = _pruned(point, memory)
        # With truth, the restarts of the noise fit already keep a filter from trusting its model.
        is_blind = all(np.isnan(log.truth).all() for log in data.logs)
        has_network = any(term.is_kept and term.name in spec.networks for term in found)
        unseen = as_if_unseen(data.logs, point, refits, memory) if is_blind and has_network else []
        parameters = _parameters(point)
        return Learned(_spec_at(point), spec, found, parameters, memory, rows.by_log, unseen)


def _pruned(point: Iterate, memory: float) -> tuple[Iterate, list[LearnedTerm], Refits]:
    """Without the terms that do not help, and with its refits."""
    problem, found = point.problem, []
    score, missed, refits = _held_out(point)
    for k, term in enumerate(problem.terms):
        position, strengths = point.position.copy(), point.strengths.copy()
        position[problem.part(k)], strengths[k] = 0.0, np.inf
        if isinstance(term, FreeNetwork):
            position[: problem.free] = 0.0  # Where the physics alone had them.
        without = replace(point.moved(position), strengths=strengths).refreshed(memory)
        without = without.descended(_REFIT_ITERATIONS // 3).refreshed(memory)
        rival, rival_missed, rival_refits = _held_out(without)
        # A table is computed either way, so it need only help at all.
        is_kept = not rival < score + CLEARLY * isinstance(term, FreeNetwork)
        is_kept &= not _swing(point) > _swing(without) + _WILDER
        arguments = problem.predictor.arguments(point.path, term.name).reshape(-1, term.arity)
        shown = arguments[:: 1 + len(arguments) // _SHOWN_ROWS]
        first = next(call for call in problem.equations.calls if call.term == term.name)
        names = [_title(argument, k) for k, argument in enumerate(first.arguments, 1)]
        found.append(LearnedTerm(term.name, is_kept, missed, rival_missed, shown, names))
        if not is_kept:
            point, score, missed = without.descended(_REFIT_ITERATIONS), rival, rival_missed
            refits = rival_refits
    return point, found, refits


def _swing(point: Iterate) -> float:
    """The mean logarithm of the disturbances' spreads. A term should not add to them."""
    spreads = point.path.x[:, point.problem.is_disturbance].std(axis=0)
    return mean_log(spreads) if len(spreads) else 0.0


def _title(argument: Expr, number: int) -> str:
    names = sorted({str(node).removeprefix("acting ") for node in symbols_in([argument])})
    if argument.op == "symbol":
        return names[0]
    names = [name for name in names if " " not in name][:3]  # Without other calls' results.
    return f"argument {number}" + f", from {' and '.join(names)}" * bool(names)


def _held_out(point: Iterate) -> tuple[float, dict[str, Floats], Refits]:
    """Tables are so nearly linear that one Newton step refits them."""
    problem, refits = point.problem, Refits()
    if any(isinstance(term, FreeNetwork) for term in problem.terms):
        refits, residuals = point.refits(_GROUPS, _REFIT_ITERATIONS), np.zeros_like(point.residuals)
        for rows, refit in refits:
            residuals[rows] = refit.residuals[rows]
    else:
        residuals = point.held_out_residuals()
    return problem.score(residuals, point.setting), problem.errors(residuals, point.setting), refits


def _spec_at(point: Iterate) -> Spec:
    problem, spec = point.problem, point.problem.model.spec
    tables, networks = dict(spec.tables), dict(spec.networks)
    for k in np.flatnonzero(np.isfinite(point.strengths)).tolist():
        term, numbers = problem.terms[k], point.position[problem.part(k)]
        if isinstance(term, FreeTable):
            tables[term.name] = term.entry(numbers)
            continue
        (low, high), given = _span_seen(point, term.name), networks[term.name]
        margin = MARGIN * (high - low) + 1e-6 * np.maximum(abs(high), 1e-30)
        networks[term.name] = given.changed(
            hidden=[*term.hidden],
            activation=term.activation,
            weights=term.network(numbers),
            limits=given.limits or [*map(tuple, np.c_[low - margin, high + margin].tolist())],
        )
    spec = spec.changed(tables=tables, networks=networks)
    return problem.variables.spec_at(problem.parameters(point.position), spec)


def _span_seen(point: Iterate, term: str) -> tuple[Floats, Floats]:
    """Of its arguments, but for where they still show the guess that a log started from."""
    problem, path, rows = point.problem, point.path, point.problem.rows
    firsts = np.flatnonzero(rows.is_first)
    ends = firsts + (_LONGEST_START * np.bincount(rows.log)).astype(int)
    is_early, restart = np.arange(len(rows.log)) < ends[rows.log], rows.restart.copy()
    restart[firsts, 1:] = path.x[ends]
    other = problem.predictor.run(problem.values(point.position), restart, point.setting.gains)
    seen, otherwise = (problem.predictor.arguments(each, term) for each in (path, other))
    is_guess = abs(seen - otherwise) > MARGIN * np.ptp(seen[~is_early], axis=(0, 1))
    seen = np.where(is_guess & is_early[:, None, None], np.nan, seen)
    return np.nanmin(seen, axis=(0, 1)), np.nanmax(seen, axis=(0, 1))


def _parameters(point: Iterate) -> list[Tuned]:
    variables, position = point.problem.variables, point.problem.parameters(point.position)
    values, slopes = variables.stored(position), variables.slopes(position)
    spreads, shared = point.parameter_spreads(), point.shared_parameters().tolist()
    own = np.flatnonzero(variables.is_parameter)
    errors = np.where(shared, 0.0, spreads * slopes[own]).tolist()
    return [
        Tuned(variables.entries[i], values[i], errors[k] or None, bool(spreads[k]), shared[k])
        for k, i in enumerate(own)
    ]


def _fitting_only(spec: Spec, names: set[str]) -> Spec:
    lines = {
        n: p.changed(fit=False) if p.fit and n not in names else p
        for n, p in spec.parameters.items()
    }
    return spec.changed(parameters=lines)

"""Fit the parameters of a custom estimator to the truth of its states and outputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import minimize

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.base.progress import progress
from rtobs.codegen.expr import Expr
from rtobs.designs.design import Design
from rtobs.designs.runtime import Runtime
from rtobs.designs.tuning.filter_fit import Tuned
from rtobs.designs.tuning.learning.learner import free_terms
from rtobs.designs.tuning.search import TRUTH_PRIOR
from rtobs.designs.tuning.tuner import Build, Fit
from rtobs.designs.tuning.variables import Variables
from rtobs.estimators.custom import Custom
from rtobs.logs.log import Log
from rtobs.logs.reading import read_logs
from rtobs.model.log_settings import Column
from rtobs.model.model import Model
from rtobs.model.spec import State
from rtobs.training.data import Dataset
from rtobs.training.loss import Batch, Score

REACH = np.log(1000)
_STRIDES = np.log(3) * np.array([1, -1, 2, -2, 4, -4])
_FAILED, _NO_EFFECT = 1e3, 1e-3


def fit_custom(model: Model, sources: Any, build: Build) -> Fit:
    if terms := free_terms(model):
        raise InputError(
            f"{terms[0].name}: a custom estimator cannot learn it. Learn it with"
            ' kind = "ekf" first, or give its values.'
        )
    reader, names = _reading_outputs(model)
    logs = [_widened(log, len(reader.states)) for log in read_logs(reader, sources)]
    data, variables = Dataset(reader, logs), Variables(model.spec)
    training, held = (data.batch(part, by_run=True) for part in (False, True))
    if not (training.has_truth and held.has_truth):
        raise InputError(
            "A custom estimator is fitted to the truth, and the logs have none. Add a column named"
            " after a state or an output, or design without --log."
        )

    def score(design: Design) -> Score:
        found = held.score(_run(Runtime(design), held), held.y)
        return replace(found, rmse={names.get(n, n): size for n, size in found.rmse.items()})

    before, notes = build(model, []), [note for log in logs for note in log.notes]
    design, position, is_felt = before, np.zeros(len(variables)), variables.is_parameter
    if variables.is_parameter.any():
        with progress("Fitting parameters"), np.errstate(all="ignore"):
            position, is_felt = _search(variables, training)
        design = build(Model(variables.spec_at(position), model.source), [])
    own, tried = score(before), score(design)
    if not (is_tuned := tried.loss < own.loss):
        design, tried, position = before, own, 0 * position
        notes += ["No values do better on held-out samples, so the spec's are kept."] * len(
            variables.entries[:1]
        )
    values = variables.stored(position)
    found = [
        Tuned(variables.entries[k], values[k], None, bool(is_felt[k]))
        for k in np.flatnonzero(variables.is_parameter)
    ]
    narrow = [replace(log, truth=log.truth[:, : len(model.states)]) for log in logs]
    design = design.changed(notes=[*notes, *design.notes])
    return Fit(design, before, tried, own, None, Dataset(model, narrow), None, is_tuned, found)


def _search(variables: Variables, batch: Batch) -> tuple[Floats, Any]:
    """The best position, and which of its entries affect the error at all."""
    bounds = np.clip(variables.bounds(), -REACH, REACH) * variables.is_parameter[:, None]
    error = _error(variables, bounds, batch)

    def cost(position: Floats) -> float:
        return error(position) + TRUTH_PRIOR * float((np.hypot(position, 1) - 1).sum())

    position, axes = np.zeros(len(variables)), np.eye(len(variables))[variables.is_parameter]
    for axis in [*axes, *axes]:  # Strides cross plateaus, and leave values that are unstable.
        tries = (np.clip(position + stride * axis, *bounds.T) for stride in (0, *_STRIDES))
        position = min(tries, key=cost)
    options = {"maxfev": 150 * len(axes), "xatol": 1e-2, "fatol": 1e-4, "adaptive": len(axes) > 2}
    simplex = position + np.vstack([0 * position, 0.5 * np.eye(len(position))])
    options |= {"initial_simplex": simplex}
    position = minimize(cost, position, method="Nelder-Mead", bounds=bounds, options=options).x
    best, is_felt = error(position), np.zeros(len(position), bool)
    for axis in axes:
        tries = (np.clip(position + side * axis, *bounds.T) for side in (1, -1))
        is_felt[axis > 0] = max(abs(error(a) - best) for a in tries) > _NO_EFFECT
    return position * is_felt, is_felt


def _error(variables: Variables, bounds: Floats, batch: Batch) -> Callable[[Floats], float]:
    """One build serves all positions, since its parameters are settable."""
    spec, free = variables.spec, np.flatnonzero(variables.is_parameter)
    names, (low, high) = [variables.entries[k].name for k in free], map(variables.values, bounds.T)
    lines = {n: p.changed(settable=False, range=None) for n, p in spec.parameters.items()}
    for name, k in zip(names, free, strict=True):
        lines[name] = lines[name].changed(settable=True, range=(float(low[k]), float(high[k])))
    substeps = Model(spec, free=names).dynamics.substeps
    spec = spec.changed(parameters=lines, substeps=spec.substeps or 4 * substeps)
    runtime = Runtime(Design(spec=spec.in_precision("float64"), estimator=Custom()))

    def error(position: Floats) -> float:
        values = np.clip(variables.values(position), low, high)[free].tolist()
        try:
            runtime.set_parameters(dict(zip(names, values, strict=True)))
        except InputError:
            return _FAILED
        return min(batch.loss(_run(runtime, batch))[0], _FAILED)

    return error


def _run(runtime: Runtime, batch: Batch) -> Floats:
    """The states, and then the outputs."""
    laid_out, parts = Log(np.zeros(len(batch.u)), batch.u, batch.y, batch.truth), []
    for _, rows in batch.runs:
        runtime.reset()
        run = runtime.run(laid_out[rows])
        parts.append(run.x if run.outputs is None else np.hstack([run.x, run.outputs]))
    return np.vstack(parts).astype(float)


def _reading_outputs(model: Model) -> tuple[Model, dict[str, str]]:
    """With one more state for each output, to hold its truth; and the outputs by those states."""
    spec, names = model.spec, {f"truth_of_output_{k}": n for k, n in enumerate(model.outputs)}
    states, columns = dict(spec.states), dict(spec.log.columns)
    for own, name in names.items():
        states[own] = State(next=own, angle=_is_angle(model.formulas.outputs[name]))
        if name not in model.inputs:
            columns[own] = Column(column=name)
    return Model(spec.changed(states=states, log=spec.log.changed(columns=columns))), names


def _is_angle(formula: Expr) -> bool:
    """As `atan2`, `euler` and `wrap` give."""
    turns = formula.args[-1].args[-1:] if formula.op == "sub" else ()
    return formula.op == "atan2" or any(node.op == "nearest" for node in turns)


def _widened(log: Log, columns: int) -> Log:
    missing = np.full((len(log), columns - log.truth.shape[1]), np.nan)
    return replace(log, truth=np.hstack([log.truth, missing]))

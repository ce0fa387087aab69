"""From a model, and perhaps logs, to a checked design."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from threadpoolctl import threadpool_limits

from rtobs.base.errors import CheckFailed, InputError
from rtobs.base.floats import Floats
from rtobs.base.records import located
from rtobs.certificates.budget import budgeted_bounds, require_within_budget
from rtobs.codegen.precision import FLOAT64
from rtobs.designs.assumption_check import assumption_notes
from rtobs.designs.budget import fits_budget
from rtobs.designs.design import Design
from rtobs.designs.envelope_check import envelope_notes, require_lasting_start
from rtobs.designs.precision import before_runaway, before_saturation, check_precision
from rtobs.estimators.estimator import checked_kind, own_keys, unused_keys
from rtobs.logs.log import Log
from rtobs.logs.reading import read_logs
from rtobs.model.integrators import with_integrator
from rtobs.model.model import Model
from rtobs.model.stiffness import (
    logged_substeps,
    pacing_inputs,
    substep_note,
    with_varying_substeps,
)
from rtobs.model.typical import is_unsized, logged_span, regressors, span
from rtobs.simulation.simulator import Simulator

if TYPE_CHECKING:
    from rtobs.designs.tuning.tuner import Fit

MOST_SIMULATED_ROWS = 200_000
_MISJUDGED = 30
_MORE_BITS = 17, 20, 24


def design(model: Model, logs: Any = ()) -> Design:
    """Tune or train the spec's estimator, on the logs if there are any, and certify it.

    `logs` is anything that `read_logs` takes. A narrower design is replayed in float64 too.
    """
    if recordings := read_logs(model, logs):
        # Only `tune` reads the truth of a custom estimator's outputs.
        return tune(model, recordings if model.spec.sensors else logs).design
    with designing(model):
        result = build(model)
        runs = [] if model.precision is FLOAT64 else [_simulated(result)]
        result = _precise_enough(result, runs)
        return _with_assumption_notes(result, [], runs)


def _precise_enough(design: Design, logs: Sequence[Log], initials: Sequence[Floats] = ()) -> Design:
    """As it is, or with the fewest more `bits` that its fixed point needs."""
    spec, given = design.spec, own_keys(design.model)
    has_bits = design.model.precision.is_fixed and "bits" in design.estimator.Settings.model_fields
    notes = design.notes
    for bits in _MORE_BITS if has_bits and "bits" not in given else ():
        with suppress(CheckFailed):
            check_precision(design, logs, initials)
            return design
        design = Design(
            spec=spec.changed(estimator=spec.estimator.changed(bits=bits)),
            estimator=design.estimator,
            notes=[*notes, f"Its accuracy needs bits = {bits}, which lengthens the step."],
        )
    check_precision(design, logs, initials)
    return design


def _simulated(design: Design) -> Log:
    model = design.model
    simulator = Simulator(model)
    if model.precision.is_fixed and not model.spec.simulation:  # Outliers would hide the rounding.
        simulator.plant.settings = simulator.plant.settings.changed(outliers=None)
    run = simulator.run(rows=min(simulator.rows, MOST_SIMULATED_ROWS))
    return run if model.spec.simulation else before_saturation(design, before_runaway(model, run))


def _with_assumption_notes(
    design: Design, logs: Sequence[Log], simulated: Sequence[Log] = ()
) -> Design:
    """The user's [simulation] stands in for missing truth. An invented run would show nothing."""
    model, claim = design.model, design.verify()
    notes = assumption_notes(model, claim, logs, "the logs")
    lacks_truth = all(np.isnan(log.truth).all() for log in logs)
    if claim and claim.disturbance_bounds and lacks_truth and model.spec.simulation:
        with suppress(InputError):  # A design does not depend on its [simulation].
            runs = simulated or [_simulated(design)]
            notes += assumption_notes(model, claim, runs, "the simulation")
    if own_keys(model).get("envelope"):
        with suppress(InputError):
            runs = simulated or [_simulated(design)]
            require_lasting_start(design, runs[0])
            notes += envelope_notes(design, logs or runs, "a log" if logs else "the simulation")
    return design.changed(notes=[*design.notes, *notes]) if notes else design


def tune(model: Model, logs: Any) -> "Fit":
    """As `design` with logs, but with the scores and residuals from before and after."""
    from rtobs.designs.tuning.custom_fit import fit_custom  # Only tuning needs the optimisers.
    from rtobs.designs.tuning.tuner import Tuner

    recordings = read_logs(model, logs) if model.spec.sensors else []
    with designing(model):
        checked_kind(model)
        model.periods.require_clear()
        if model.spec.sensors:
            model = _with_logged_substeps(_with_logged_sizes(model, recordings), recordings)
            fit = Tuner(model, recordings, build).tune(model)
        else:
            fit = fit_custom(with_varying_substeps(model), logs, build)
        result = _precise_enough(fit.design, fit.data.logs, fit.data.initials)
        return replace(fit, design=_with_assumption_notes(result, fit.data.logs))


def build(model: Model, logs: Sequence[Log] = ()) -> Design:
    """The kind's own design step and its check, with the spec's noise levels as they stand."""
    with designing(model):
        model.periods.require_clear()
        kind = checked_kind(model)
        is_proven = own_keys(model).get("certify") or own_keys(model).get("envelope")
        if kind.supports.exponential and not is_proven:
            model = with_integrator(with_varying_substeps(model), kind.supports.covariance)
        budgeted_bounds(model)  # A misspelt name is refused before any long work.
        designed = kind.design(model, logs, partial(fits_budget, model))
        substeps = [substep_note(model.adjustable)] if _takes_substeps(model) else []
        of_spec = [*model.timing_notes(), *_unlearned(model), *unused_keys(model)]
        result = Design(
            spec=model.spec,
            estimator=designed.estimator,
            baselines=designed.baselines,
            notes=[*of_spec, *designed.notes, *substeps],
        )
        require_within_budget(model, result.verify())
    return result


def _unlearned(model: Model) -> list[str]:
    return [
        f"The network {name} is zero, since no log has taught it anything."
        for name, term in model.spec.networks.items()
        if not term.weights
    ]


def _takes_substeps(model: Model) -> bool:
    is_told = checked_kind(model).supports.covariance or model.spec.varying_substeps
    return is_told and not model.adjustable.dynamics.is_exact


def _with_logged_sizes(model: Model, logs: Sequence[Log]) -> Model:
    """For the inputs whose size shapes the design, and those whose size was guessed wrongly."""
    inputs, telling = dict(model.spec.inputs), {*pacing_inputs(model), *regressors(model)}
    for name, column in zip(model.inputs, np.vstack([log.u for log in logs]).T, strict=True):
        if is_unsized(inputs[name]) and (seen := logged_span(column)):
            misjudged = np.abs(seen).max() / np.abs(span(model.sized_inputs[name])).max()
            if name in telling or not 1 / _MISJUDGED < misjudged < _MISJUDGED:
                inputs[name] = inputs[name].changed(typical=seen)
    if inputs == model.spec.inputs:
        return model
    return model.changed(inputs=inputs)


def _with_logged_substeps(model: Model, logs: Sequence[Log]) -> Model:
    if model.spec.substeps or not _takes_substeps(model):
        return model
    count = max(logged_substeps(model.adjustable, log.u, log.y, log.truth) for log in logs)
    if count <= model.adjustable.dynamics.substeps:
        return model
    return model.changed(substeps=count)


@contextmanager
def designing(model: Model) -> Iterator[None]:
    # The matrices are small, so BLAS threads only fight over the cores.
    with located(model.source), threadpool_limits(1):
        yield

"""From a model, and perhaps logs, to a checked design."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from threadpoolctl import threadpool_limits

from rtobs.base.records import located
from rtobs.codegen.precision import FLOAT64
from rtobs.designs.budget import fits_budget
from rtobs.designs.design import Design
from rtobs.designs.precision import before_runaway, before_saturation, check_precision
from rtobs.estimators.estimator import checked_kind, own_keys
from rtobs.logs.log import Log
from rtobs.logs.reading import read_logs
from rtobs.model.integrators import with_integrator
from rtobs.model.model import Model
from rtobs.model.stiffness import logged_substeps, substep_note
from rtobs.simulation.simulator import Simulator

if TYPE_CHECKING:
    from rtobs.designs.tuning.tuner import Fit

MOST_SIMULATED_ROWS = 200_000


def design(model: Model, logs: Any = ()) -> Design:
    """Tune or train the spec's estimator, on the logs if there are any, and certify it.

    `logs` is anything that `read_logs` takes. A narrower design is replayed in float64 too.
    """
    if recordings := read_logs(model, logs):
        # Only `tune` reads the truth of a custom estimator's outputs.
        return tune(model, recordings if model.spec.sensors else logs).design
    with designing(model):
        result = build(model)
        if model.precision is not FLOAT64:
            simulator = Simulator(model)
            run = simulator.run(rows=min(simulator.rows, MOST_SIMULATED_ROWS))
            if not model.spec.simulation:
                run = before_saturation(result, before_runaway(model, run))
            check_precision(result, [run])
    return result


def tune(model: Model, logs: Any) -> "Fit":
    """As `design` with logs, but with the scores and residuals from before and after."""
    from rtobs.designs.tuning.custom_fit import fit_custom  # Only tuning needs the optimisers.
    from rtobs.designs.tuning.tuner import Tuner

    recordings = read_logs(model, logs) if model.spec.sensors else []
    with designing(model):
        checked_kind(model)
        model.periods.require_clear()
        if model.spec.sensors:
            model = _with_logged_substeps(model, recordings)
            fit = Tuner(model, recordings, build).tune(model)
        else:
            fit = fit_custom(model, logs, build)
        check_precision(fit.design, fit.data.logs, fit.data.initials)
    return fit


def build(model: Model, logs: Sequence[Log] = ()) -> Design:
    """The kind's own design step and its check, with the spec's noise levels as they stand."""
    with designing(model):
        model.periods.require_clear()
        kind = checked_kind(model)
        is_proven = own_keys(model).get("certify") or own_keys(model).get("envelope")
        if kind.supports.exponential and not is_proven:
            model = with_integrator(model, kind.supports.covariance)
        designed = kind.design(model, logs, partial(fits_budget, model))
        substeps = [substep_note(model.adjustable)] if _takes_substeps(model) else []
        result = Design(
            spec=model.spec,
            estimator=designed.estimator,
            baselines=designed.baselines,
            notes=[*model.timing_notes(), *_unlearned(model), *designed.notes, *substeps],
        )
        result.verify()
    return result


def _unlearned(model: Model) -> list[str]:
    return [
        f"The network {name} is zero, since no log has taught it anything."
        for name, term in model.spec.networks.items()
        if not term.weights
    ]


def _takes_substeps(model: Model) -> bool:
    return checked_kind(model).supports.covariance and not model.adjustable.dynamics.is_exact


def _with_logged_substeps(model: Model, logs: Sequence[Log]) -> Model:
    if model.spec.substeps or not _takes_substeps(model):
        return model
    count = max(logged_substeps(model.adjustable, log.u, log.y, log.truth) for log in logs)
    if count <= model.adjustable.dynamics.substeps:
        return model
    return Model(model.spec.changed(substeps=count), model.source)


@contextmanager
def designing(model: Model) -> Iterator[None]:
    # The matrices are small, so BLAS threads only fight over the cores.
    with located(model.source), threadpool_limits(1):
        yield

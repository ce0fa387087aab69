"""From a model, and perhaps logs, to a checked design."""

from collections.abc import Sequence

from threadpoolctl import threadpool_limits

from rtobs.codegen.records import located
from rtobs.designs.design import Design
from rtobs.estimators.estimator import kind_named, own_keys
from rtobs.logs.log import Log
from rtobs.model.model import Model


def design(model: Model, logs: Sequence[Log] = ()) -> Design:
    """Tune or train the spec's estimator, on the logs if there are any, and certify it."""
    # The matrices are small, so BLAS threads only fight over the cores.
    with located(model.source), threadpool_limits(1):
        kind = kind_named(model.spec.estimator.kind)
        kind.Settings.parse(own_keys(model), "estimator")
        designed = kind.design(model, logs)
        notes = [
            *model.timing_notes(),
            *(note for log in logs for note in log.notes),
            *designed.notes,
        ]
        result = Design(
            spec=model.spec, estimator=designed.estimator, baselines=designed.baselines, notes=notes
        )
        result.verify()
    return result

"""How a design file of an earlier format becomes one of the next.

Where a default has changed, the old value is written out, so that the design behaves as it did.
These functions see raw JSON, which may be damaged: they leave whatever they cannot read to the
validation that follows.
"""

from typing import Any

from rtobs.base.errors import InputError
from rtobs.base.stored_file import Json
from rtobs.model.linear import summands
from rtobs.model.model import Model
from rtobs.model.spec import Spec


def to_version_2(design: Json) -> Json:
    """Edits the design in place, one change of default at a time."""
    spec = _table(design, "spec")
    _keep_the_start(spec)
    _keep_every_sample(spec)
    _keep_ignoring_bounds(spec)
    _keep_the_exact_filter(spec)
    _keep_runge_kutta(spec)
    _keep_learning_from_each_sample(spec)
    _keep_inputs_within_one(spec)
    _keep_certified_sensors_unwrapped(design)
    return design


def _keep_the_start(spec: Json) -> None:
    for state in _entries(spec, "states"):
        state.setdefault("initial", 0.0)
        state.setdefault("initial_std", 1.0)


def _keep_every_sample(spec: Json) -> None:
    if _table(spec, "estimator").get("kind") in ("ekf", "mhe"):
        for sensor in _entries(spec, "sensors"):
            sensor.setdefault("gate", False)


def _keep_ignoring_bounds(spec: Json) -> None:
    if (estimator := _table(spec, "estimator")).get("kind") == "ekf":
        estimator.setdefault("truncate", False)


def _keep_the_exact_filter(spec: Json) -> None:
    if (estimator := _table(spec, "estimator")).get("kind") in ("ekf", "mhe"):
        estimator.setdefault("covariance", "factored")
        estimator.setdefault("jacobian", "exact")
    if estimator.get("kind") == "ekf":
        estimator.setdefault("late_samples", "replay")
        estimator.setdefault("underweight", False)


def _keep_runge_kutta(spec: Json) -> None:
    if _table(spec, "estimator").get("kind") in ("ekf", "mhe"):
        spec.setdefault("integrator", "rk4")


def _keep_learning_from_each_sample(spec: Json) -> None:
    if (estimator := _table(spec, "estimator")).get("kind") == "adaptive":
        estimator.setdefault("samples", "each")


def _keep_inputs_within_one(spec: Json) -> None:
    for line in _entries(spec, "inputs"):
        if not line.get("range"):
            line.setdefault("typical", [-1.0, 1.0])


def _keep_certified_sensors_unwrapped(design: Json) -> None:
    """A certificate took a sensor to wrap only if it was marked, or read an angle unscaled."""
    estimator, spec = _table(design, "estimator"), _table(design, "spec")
    if not (estimator.get("certificate") or estimator.get("supervisor")):
        return
    try:
        model = Model(Spec.parse(spec))
    except InputError:
        return
    angles = [
        x for x, state in zip(model.x, model.spec.states.values(), strict=True) if state.angle
    ]
    rows = zip(
        _entries(spec, "sensors"), model.written_measures, model.periods.sensors, strict=True
    )
    for sensor, measure, period in rows:
        unscaled = any(abs(summands(measure).get(x, 0)) == 1 for x in angles)
        if period and not (sensor.get("angle") or unscaled):
            sensor["wraps"] = False


def _table(parent: Json, key: str) -> Json:
    """The table itself, or an empty one that belongs to nothing."""
    table: Any = parent.get(key)
    return table if isinstance(table, dict) else {}


def _entries(parent: Json, key: str) -> list[Json]:
    return [entry for entry in _table(parent, key).values() if isinstance(entry, dict)]

"""How a design file of an earlier format becomes one of the next.

Where a default has changed, the old value is written out, so that the design behaves as it did.
These functions see raw JSON, which may be damaged: they leave whatever they cannot read to the
validation that follows.
"""

from typing import Any

from rtobs.base.stored_file import Json


def to_version_2(design: Json) -> Json:
    """Edits the design in place, one change of default at a time."""
    spec = _table(design, "spec")
    _keep_the_start(spec)
    _keep_every_sample(spec)
    _keep_ignoring_bounds(spec)
    _keep_the_exact_filter(spec)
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
    if (estimator := _table(spec, "estimator")).get("kind") == "ekf":
        estimator.setdefault("covariance", "factored")
        estimator.setdefault("jacobian", "exact")


def _table(parent: Json, key: str) -> Json:
    """The table itself, or an empty one that belongs to nothing."""
    table: Any = parent.get(key)
    return table if isinstance(table, dict) else {}


def _entries(parent: Json, key: str) -> list[Json]:
    return [entry for entry in _table(parent, key).values() if isinstance(entry, dict)]

"""What makes a design costly, for the advice that follows a missed budget."""

from typing import Any

from rtobs.base.errors import counted
from rtobs.designs.design import Design
from rtobs.estimators.estimator import own_keys
from rtobs.estimators.kalman.kinds import Ekf

# Keys of [estimator] that size a kind's work and memory, each with its least value.
_SIZES = {"horizon": 1, "iterations": 1, "hidden": 0, "resonators": 0, "cells": 0, "replay": 0}


def savings(design: Design, of_time: bool) -> list[str]:
    """Changes that would save time, or else memory. Those that multiply the cost come first."""
    model, options = design.model, []
    steps, name = max(zip(model.sensor_delay, model.spec.sensors, strict=True), default=(0, ""))
    lags = isinstance(design.estimator, Ekf) and design.estimator.short_cuts.lagging
    if steps and of_time and isinstance(design.estimator, Ekf) and not lags:
        options.append('try `late_samples = "behind"`')
    if steps and not (of_time and lags):
        options.append(f"shorten `sensors.{name}.delay` from {counted(steps, 'step')}")
    takes_substeps = design.estimator.supports.covariance  # The others solve their linear part.
    if of_time and takes_substeps and (count := model.dynamics.substeps) > 1:
        options.append(f"lower `substeps` from {count:,} if the plant allows")
    if keys := [key for key in _sizing_keys(design) if of_time or key != "iterations"]:
        options.append(f"shrink {' or '.join(f'`{key}`' for key in keys)} under [estimator]")
    counts = {"states": len(model.states), "sensors": len(model.spec.sensors)}
    if many := [f"{count} {name}" for name, count in counts.items() if count > 1]:
        options.append(f"model fewer than its {' or '.join(many)}")
    return options


def _sizing_keys(design: Design) -> list[str]:
    """Those that its kind has, and that act on this design."""
    estimator = design.estimator
    asked: dict[str, Any] = dict(estimator.Settings.parse(own_keys(design.model), "estimator"))
    if asked.get("weights", "mlp") != "mlp" or asked.get("network"):
        del asked["hidden"]  # It has no network, or one that was imported.
    chosen = {key: getattr(estimator, key, asked[key]) for key in _SIZES if key in asked}
    return [
        key
        for key, value in chosen.items()
        if value != _SIZES[key] and (value is not None or key != "resonators")
    ]

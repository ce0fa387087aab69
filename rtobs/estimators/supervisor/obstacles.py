"""Say why a model has no certificate, by finding single changes that would give it one."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from rtobs.codegen.graph import symbols_in
from rtobs.model.linear import LinearForm
from rtobs.model.model import Model
from rtobs.model.spec import Sensor, Spec

_MOST_TRIALS, _MOST_NAMED, _MOST_WORK = 24, 3, 500_000
_Remedies = Iterator[tuple[str, Spec]]


def name_obstacle(model: Model, is_solvable: Callable[[Model], bool]) -> str:
    # Each trial is a whole design, so a large model or a long cycle gets fewer.
    work = math.lcm(*model.sensor_every) * max(len(model.states), 5) ** 4
    trials = min(_MOST_TRIALS, max(2, _MOST_WORK // work))
    remedies = [*_faster(model), *_narrower(model), *_more_sensors(model)]
    working = (text for text, spec in remedies[:trials] if is_solvable(Model(spec)))
    found = list(islice(working, _MOST_NAMED))
    problem = (
        "No certificate: no fixed gains shrink the error for every slope that the model can have."
    )
    if found:
        return f"{problem} Gains exist if you {'; or '.join(found)}."
    return (
        f"{problem} None of the changes tried was enough. The slopes vary with"
        f" {', '.join(_curved(model)) or 'nothing'}: narrow those ranges, or add sensors."
    )


def _faster(model: Model) -> _Remedies:
    for name, every in zip(model.sensors, model.sensor_every, strict=True):
        if every > 1:
            changed = _with(model.spec, "sensors", name, period=None)
            yield f"shorten sensors.{name}.period (tried: every step)", changed


def _narrower(model: Model) -> _Remedies:
    for name in _curved(model):
        table = "states" if name in model.states else "inputs"
        entry = getattr(model.spec, table)[name]
        if table == "states":
            middle, half = entry.initial, entry.initial_std or 1.0
        else:
            middle, half = 0.0, 1.0
        if entry.range:
            low, high = entry.range
            middle = middle if table == "states" and low < middle < high else (low + high) / 2
            half = min((high - low) / 20, middle - low, high - middle)
        if middle - half < middle + half:
            changed = _with(model.spec, table, name, range=(middle - half, middle + half))
            verb = "narrow" if entry.range else "set"
            yield (
                f"{verb} {table}.{name}.range (tried: [{middle - half:g}, {middle + half:g}])",
                changed,
            )


def _more_sensors(model: Model) -> _Remedies:
    for name, node, std in zip(model.states, model.x, model.noise.initial_std, strict=True):
        if not any(node is measure for measure in model.measures):
            sensor = Sensor(measures=name, noise_std=float(std or 1.0) / 10)
            sensors = {**model.spec.sensors, f"{name}_sensor_on_trial": sensor}
            yield f"add a sensor that measures {name}", model.spec.changed(sensors=sensors)


def _curved(model: Model) -> list[str]:
    """The signals in terms that are not linear in the state."""
    terms = LinearForm.of([*model.dynamics.equations, *model.measures], model.x).terms
    named = symbols_in(term for term in terms if not symbols_in([term]).isdisjoint(model.x))
    return [str(node) for node in (*model.x, *model.u) if node in named]


def _with(spec: Spec, table: str, name: str, **changes: Any) -> Spec:
    entries = getattr(spec, table)
    return spec.changed(**{table: {**entries, name: entries[name].changed(**changes)}})

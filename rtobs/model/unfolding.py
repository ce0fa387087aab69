"""From a spec as it is written to one of scalars, in which each entry of a vector has a line.

An entry keeps its vector's formulas, and `Scope.expression` picks its part of them. The result is
itself a valid spec, and is what a design stores.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rtobs.base.errors import InputError
from rtobs.codegen.expr import symbol
from rtobs.model.algebra import shape as shape_of
from rtobs.model.entries import Shape, described, entry_names, shapes_of
from rtobs.model.scope import Scope
from rtobs.model.spec import MOST_DEFINITIONS, MOST_SIGNALS, Spec

Tables = dict[str, Any]
_PAIRS = ("range", "bounds")
_ADDITIONS = {
    "simulation": ("parameters", "signals", "inputs", "states", "sensors"),
    "controller": ("law", "tolerances"),
    "budget": ("error",),
}


def unfolded_spec(written: Mapping[str, Any]) -> Spec:
    tables = dict(written)
    for key in ("parameters", "inputs", "states"):
        _unfold(tables, key, key, {})
    _unfold(tables, "sensors", "sensors", _sensor_shapes(tables))
    names = (tables.get(key) for key in ("parameters", "inputs", "states", "sensors"))
    shapes = shapes_of(str(n) for table in names if isinstance(table, dict) for n in table)
    for outer, keys in _ADDITIONS.items():
        if isinstance(tables.get(outer), dict):
            tables[outer] = dict(tables[outer])
            for key in keys:
                _unfold(tables[outer], key, f"{outer}.{key}", shapes)
    spec = Spec.parse(tables)
    return spec.changed(log=spec.log.unfolded([*spec.inputs, *spec.sensors, *spec.states]))


def _sensor_shapes(tables: Tables) -> dict[str, Shape]:
    """A sensor has the shape of what it measures, which takes the rest of the model to tell."""
    sensors = tables.get("sensors")
    draft = {key: table for key, table in tables.items() if key not in _ADDITIONS}
    if isinstance(sensors, dict):
        draft["sensors"] = {name: _first_entry(line) for name, line in sensors.items()}
    spec = Spec.parse(draft)
    scope = Scope(spec, {name: symbol(name) for name in (*spec.states, *spec.inputs)})
    shapes = {}
    for name, sensor in spec.sensors.items():
        key, given = f"sensors.{name}.measures", tables["sensors"][name]
        if isinstance(given, dict) and isinstance(given["measures"], list):
            shapes[name] = _list_shape(key, given["measures"])
        elif "[" not in name:
            shapes[name] = shape_of(scope.term(key, sensor.measures))
        if len(shapes.get(name, ())) > 1:
            raise InputError(f"{key}: is {described(shapes[name])}. Measure a number or a vector.")
    return shapes


def _first_entry(line: Any) -> Any:
    if not isinstance(line, dict):
        return line
    return {k: v[0] if _is_listed(k, v) and v else v for k, v in line.items() if k != "size"}


def _unfold(tables: Tables, key: str, place: str, shapes: Mapping[str, Shape]) -> None:
    if not isinstance(table := tables.get(key), dict):
        return
    lines: Tables = {}
    for name, line in table.items():
        where = f"{place}.{name}"
        shape = _shape(where, line, shapes.get(name), key == "parameters")
        if not shape:
            lines[name] = line
            continue
        for index, entry in zip(np.ndindex(shape), entry_names(name, shape), strict=True):
            if entry in table and place == key:
                raise InputError(f"{place}.{entry}: is an entry of {name} already; remove it.")
            lines.setdefault(entry, _entry(where, "", line, shape, index))
        if len(lines) > MOST_DEFINITIONS:
            raise InputError(f"{place}: the limit is {MOST_DEFINITIONS:,} entries.")
    tables[key] = lines


def _shape(where: str, line: Any, known: Shape | None, is_parameter: bool) -> Shape:
    if isinstance(line, dict) and "size" in line:
        size = line["size"]
        if type(size) is not int or not 1 <= size <= MOST_SIGNALS:
            raise InputError(f"{where}.size: must be a whole number from 1 to {MOST_SIGNALS}.")
        if known not in (None, (size,)):
            raise InputError(f"{where}.size: is {size}, but this is {described(known or ())}.")
        return (size,)
    if known is not None:
        return known
    value = line.get("value") if is_parameter and isinstance(line, dict) else line
    return _list_shape(where, value) if is_parameter and isinstance(value, list) else ()


def _list_shape(where: str, values: list[Any]) -> Shape:
    widths = {len(row) if isinstance(row, list) else None for row in values}
    if len(widths) != 1 or 0 in widths:
        raise InputError(f"{where}: give a list of numbers, or a list of rows of one length.")
    width = widths.pop()
    return (len(values), width) if width else (len(values),)


def _is_listed(key: str, value: Any) -> bool:
    """Whether each entry has a value of its own."""
    return isinstance(value, list) and (
        key not in _PAIRS or any(isinstance(item, list | tuple) for item in value)
    )


def _entry(where: str, key: str, value: Any, shape: Shape, index: Shape) -> Any:
    if isinstance(value, dict):
        keys = (k for k in value if k != "size")
        return {k: _entry(f"{where}.{k}", k, value[k], shape, index) for k in keys}
    for size, i in zip(shape, index, strict=True):
        if _is_listed(key, value):
            if len(value) != size:
                raise InputError(
                    f"{where}: has {len(value)} entries, for {described(shape)}. Give one value"
                    " for all, or one for each."
                )
            value = value[i]
    return value

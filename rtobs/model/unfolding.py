"""From a spec as it is written to one of scalars, in which each entry of a vector has a line.

An entry keeps its vector's formulas, and `Scope.expression` picks its part of them. The result is
itself a valid spec, and is what a design stores.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rtobs.base.errors import InputError
from rtobs.codegen.expr import constant, symbol
from rtobs.model.algebra import shape as shape_of
from rtobs.model.entries import Shape, described, entry_names, shapes_of
from rtobs.model.formulas import Formulas, check_delay_input
from rtobs.model.memories import Memories
from rtobs.model.scope import Scope
from rtobs.model.spec import MOST_DEFINITIONS, MOST_SIGNALS, Parameter, Spec, error_states

Tables = dict[str, Any]
_PAIRS = ("range", "typical", "bounds")
_ADDITIONS = {
    "simulation": ("parameters", "signals", "inputs", "states", "sensors"),
    "controller": ("law", "tolerances"),
    "budget": ("error",),
}


def unfolded_spec(written: Mapping[str, Any]) -> Spec:
    tables = dict(written)
    rotations = _rotations(tables.get("states"))
    for key in ("parameters", "inputs", "states"):
        _unfold(tables, key, key, {}, rotations)
    _unfold(tables, "sensors", "sensors", _sensor_shapes(tables), ())
    names = (tables.get(key) for key in ("parameters", "inputs", "states", "sensors"))
    shapes = shapes_of(str(n) for table in names if isinstance(table, dict) for n in table)
    for outer, keys in _ADDITIONS.items():
        if isinstance(tables.get(outer), dict):
            tables[outer] = dict(tables[outer])
            for key in keys:
                _unfold(tables[outer], key, f"{outer}.{key}", shapes, rotations)
    spec = _with_constants(_with_longest_delays(Spec.parse(tables)))
    return spec.changed(log=spec.log.unfolded([*spec.inputs, *spec.logged_sensors, *spec.states]))


def _sensor_shapes(tables: Tables) -> dict[str, Shape]:
    """A sensor has the shape of what it measures, which takes the rest of the model to tell."""
    sensors = tables.get("sensors")
    draft = {key: table for key, table in tables.items() if key not in _ADDITIONS}
    if isinstance(sensors, dict):
        draft["sensors"] = {
            name: _formulas_apart(_first_entry(line)) for name, line in sensors.items()
        }
    spec = Spec.parse(draft)
    scope, shapes = _scope(spec), {}
    for name, sensor in spec.sensors.items():
        key, given = f"sensors.{name}.measures", tables["sensors"][name]
        if isinstance(given, dict) and isinstance(given["measures"], list):
            shapes[name] = _list_shape(key, given["measures"])
        elif "[" not in name:
            shapes[name] = shape_of(scope.term(key, sensor.measures))
        if len(shapes.get(name, ())) > 1:
            raise InputError(f"{key}: is {described(shapes[name])}. Measure a number or a vector.")
    return shapes


def _scope(spec: Spec) -> Scope:
    """In which a parameter is a symbol if anything can change it."""
    true = spec.simulation.parameters if spec.simulation else {}
    free = [n for n, p in spec.parameters.items() if n in true or p != Parameter(value=p.value)]
    values = {name: symbol(name) for name in (*spec.states, *spec.inputs, *free)}
    return Scope(spec, values, memories=Memories(spec.dt))


def _formulas_apart(line: Any) -> Any:
    """A formula moves to a key of its own, so that `noise_std` and `initial` are always numbers."""
    if not isinstance(line, dict):
        return line
    if isinstance(line.get("noise_std"), str):
        line = line | {"noise_factor": line["noise_std"], "noise_std": 1.0}
    if isinstance(line.get("initial"), str):
        line = line | {"initial_formula": line["initial"], "initial": 0.0}
    if isinstance(line.get("delay"), str):
        line = line | {"delay_input": line["delay"], "delay": 0.0}
    return line


def _with_longest_delays(spec: Spec) -> Spec:
    sensors = {
        name: sensor.changed(delay=check_delay_input(spec, name, sensor.delay_input))
        for name, sensor in spec.sensors.items()
        if sensor.delay_input
    }
    return spec.changed(sensors=spec.sensors | sensors) if sensors else spec


def _with_constants(spec: Spec) -> Spec:
    """A formula that never changes becomes its number, which every kind can take."""
    tables = {key: dict(getattr(spec, key)) for key in ("inputs", "states", "sensors")}
    lines = [(key, *item) for key, table in tables.items() for item in table.items()]
    if not any(line.noise_factor or getattr(line, "initial_formula", None) for *_, line in lines):
        return spec
    formulas = Formulas(spec, _scope(spec))
    factors = [*formulas.input_factors, *formulas.process_factors, *formulas.sensor_factors]
    noises = dict(
        zip([*spec.inputs, *error_states(spec.states), *spec.sensors], factors, strict=True)
    )
    starts = {[*spec.states][i]: start for i, start in formulas.starts.items()}
    for key, name, line in lines:
        keys, factor = line.model_dump(exclude_unset=True), noises.get(name, constant(1))
        if line.noise_factor and factor.is_constant:
            keys |= {"noise_std": line.noise_std * factor.data, "noise_factor": None}
        if name in starts and starts[name].is_constant:
            keys |= {"initial": starts[name].data, "initial_formula": None}
        tables[key][name] = line.parse(keys, key, name)
    return spec.changed(**tables)


def _rotations(states: Any) -> list[str]:
    lines = states.items() if isinstance(states, dict) else ()
    return [
        n for n, s in lines if isinstance(s, dict) and s.get("rotation") is True and "[" not in n
    ]


def _quaternion(where: str, line: Any, is_new: bool) -> list[Any]:
    """Its four lines. Only `initial` and `value` are quaternions; the rest is about three axes."""
    if not isinstance(line, dict):
        raise InputError(f"{where}: must be a table, such as {{ key = value }}.")
    if "size" in line or type(line.get("initial")) in (int, float):
        raise InputError(f"{where}: a rotation takes no size, and its initial is [w, x, y, z].")
    whole = {key: line[key] for key in ("initial", "value") if key in line}
    axes = {key: value for key, value in line.items() if key not in whole}
    lines = []
    for i in range(4):
        entry = _entry(where, "", axes, (3,), (max(i - 1, 0),)) | _entry(
            where, "", whole, (4,), (i,)
        )
        if is_new and isinstance(entry.get("initial"), str):
            entry["initial_formula"] = entry.pop("initial")
        lines.append({"initial": float(i == 0)} | entry if is_new else entry)
    return lines


def _first_entry(line: Any) -> Any:
    if not isinstance(line, dict):
        return line
    return {k: v[0] if _is_listed(k, v) and v else v for k, v in line.items() if k != "size"}


def _unfold(
    tables: Tables, key: str, place: str, shapes: Mapping[str, Shape], rotations: Collection[str]
) -> None:
    if not isinstance(table := tables.get(key), dict):
        return
    lines: Tables = {}
    own = _rotations(table) if key == "states" else []
    for name, line in table.items():
        where = f"{place}.{name}"
        shape = _shape(where, line, shapes.get(name), key == "parameters")
        if key == "states" and (name in own or name in rotations):
            shape, entries = (4,), _quaternion(where, line, name in own)
        elif not shape or (key == "error" and name in rotations):
            lines[name] = line
            continue
        else:
            entries = [_entry(where, "", line, shape, index) for index in np.ndindex(shape)]
        for entry, own_line in zip(entry_names(name, shape), entries, strict=True):
            if entry in table and place == key:
                raise InputError(f"{place}.{entry}: is an entry of {name} already; remove it.")
            lines.setdefault(entry, own_line)
        if len(lines) > MOST_DEFINITIONS:
            raise InputError(f"{place}: the limit is {MOST_DEFINITIONS:,} entries.")
    takes_formulas = place in ("inputs", "states", "sensors")
    tables[key] = {n: _formulas_apart(v) for n, v in lines.items()} if takes_formulas else lines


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

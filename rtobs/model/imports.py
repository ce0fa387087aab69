"""Models from CasADi expressions and python-control systems, by way of a spec."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rtobs.base.errors import InputError, suggest
from rtobs.model.model import Model
from rtobs.model.spec import MOST_DEFINITIONS

_SAME_NAME = "sqrt sin cos tan asin acos atan exp log tanh sinh cosh floor ceil sign"
_CASADI_FORMS = {name.upper(): f"{name}({{0}})" for name in _SAME_NAME.split()} | {
    "ASSIGN": "{0}",
    "ADD": "{0} + {1}",
    "SUB": "{0} - {1}",
    "MUL": "{0} * {1}",
    "DIV": "{0} / {1}",
    "NEG": "-{0}",
    "SQ": "{0}**2",
    "TWICE": "2 * {0}",
    "INV": "1 / {0}",
    "POW": "{0}**{1}",
    "CONSTPOW": "{0}**{1}",
    "FABS": "abs({0})",
    "FMIN": "min({0}, {1})",
    "FMAX": "max({0}, {1})",
    "ATAN2": "atan2({0}, {1})",
    "HYPOT": "hypot({0}, {1})",
    "ASINH": "-log(hypot({0}, 1) - {0}) if {0} < 0 else log(hypot({0}, 1) + {0})",
    "ACOSH": "log({0} + sqrt({0}**2 - 1))",
    "ATANH": "log((1 + {0}) / (1 - {0})) / 2",
    "LOG1P": "log(1 + {0})",
    "EXPM1": "tanh({0} / 2) * (exp({0}) + 1)",
    "FMOD": "sign({0}) * (abs({0}) % abs({1}))",
    "COPYSIGN": "-abs({0}) if {1} < 0 else abs({0})",
    "LT": "{0} < {1}",
    "LE": "{0} <= {1}",
    "EQ": "{0} == {1}",
    "NE": "{0} != {1}",
    "NOT": "not {0}",
    "AND": "{0} and {1}",
    "OR": "{0} or {1}",
    "IF_ELSE_ZERO": "{1} if {0} else 0",
}


def from_casadi(
    x: Any, u: Any, *, measures: Mapping[str, Any], rate: Any = None, next: Any = None, **spec: Any
) -> Model:
    """x' = rate(x, u), or x[k+1] = next(x, u), and one entry of `measures` per sensor.

    `x` and `u` are vectors of SX or MX symbols, whose names the model takes; `u` may be None.
    Other keywords are the spec's: `name`, `dt`, and by name under `states`, `inputs` and
    `sensors`, keys such as `noise_std`.
    """
    import casadi

    if (rate is None) == (next is None):
        raise InputError("Give one of rate (continuous time) and next (discrete time).")
    arguments = [x, type(x)(0, 1) if u is None else u]
    outputs = casadi.vertcat(next if rate is None else rate, *measures.values())
    try:
        function = casadi.Function("model", arguments, [casadi.densify(outputs)]).expand()
    except RuntimeError as error:
        raise InputError(f"CasADi cannot write the model in terms of x and u: {error}") from None
    names = [_symbol_names(argument) for argument in arguments]
    if outputs.numel() != len(names[0]) + len(measures):
        raise InputError("Give one equation for each state, and one scalar for each sensor.")
    definitions, texts = _definitions(function, names)
    spec["define"] = {**spec.get("define", {}), **definitions}
    return _assemble(
        names[0], names[1], list(measures), "next" if rate is None else "rate", texts, spec
    )


def _symbol_names(vector: Any) -> list[str]:
    import casadi

    if isinstance(vector, casadi.SX):
        return [entry.name() for entry in vector.elements()]
    parts = [part for part in vector.primitives() if part.numel()]
    return [p.name() + f"_{i}" * (p.numel() > 1) for p in parts for i in range(p.numel())]


def _definitions(function: Any, names: list[list[str]]) -> tuple[dict[str, str], list[str]]:
    import casadi

    if function.n_instructions() > 3 * MOST_DEFINITIONS:
        raise InputError(f"The model has more than the limit of {MOST_DEFINITIONS:,} operations.")
    codes = {getattr(casadi, key): key[3:] for key in dir(casadi) if key.startswith("OP_")}
    definitions: dict[str, str] = {}
    slots: dict[int, str] = {}
    texts = [""] * function.nnz_out(0)
    for k in range(function.n_instructions()):
        op = codes[function.instruction_id(k)]
        sources, targets = function.instruction_input(k), function.instruction_output(k)
        if op == "OUTPUT":
            texts[targets[1]] = slots[sources[0]]
        elif op == "INPUT":
            slots[targets[0]] = names[sources[0]][sources[1]]
        elif op == "CONST":
            slots[targets[0]] = f"({function.instruction_constant(k)!r})"
        elif op in _CASADI_FORMS:
            definitions[f"_{k}"] = _CASADI_FORMS[op].format(*(slots[slot] for slot in sources))
            slots[targets[0]] = f"_{k}"
        else:
            raise InputError(
                f"CasADi's operation {op.lower()} is not supported. Write it another way."
            )
    return definitions, texts


def from_state_space(system: Any, **spec: Any) -> Model:
    """From a python-control `StateSpace`. Labels become names: `x[0]` is `x0`.

    Keywords are the spec's, as for `from_casadi`. A discrete system brings its own `dt`.
    """
    if not hasattr(system, "A"):
        raise InputError("Give a state-space system, such as control.ss(system).")
    labels = system.state_labels, system.input_labels, system.output_labels
    x, u, y = ([label.replace("[", "").replace("]", "") for label in group] for group in labels)
    if system.dt and system.dt is not True and spec.setdefault("dt", system.dt) != system.dt:
        raise InputError(f"dt: the system is sampled every {system.dt:g} s. Leave dt out.")
    texts = [
        " + ".join(f"{float(w)!r} * {name}" for w, name in zip(row, x + u, strict=True) if w) or "0"
        for row in np.block([[system.A, system.B], [system.C, system.D]])
    ]
    return _assemble(x, u, y, "next" if system.dt else "rate", texts, spec)


def _assemble(
    x: list[str], u: list[str], y: list[str], key: str, texts: list[str], spec: dict[str, Any]
) -> Model:
    tables: dict[str, dict[str, dict[str, Any]]] = {
        "states": {name: {key: text} for name, text in zip(x, texts, strict=False)},
        "inputs": {name: {} for name in u},
        "sensors": {
            name: {"measures": text} for name, text in zip(y, texts[len(x) :], strict=True)
        },
    }
    if len({*x, *u}) != len(x) + len(u):
        raise InputError("Two states or inputs have the same name. Rename one.")
    for table, entries in tables.items():
        for name, keys in spec.pop(table, {}).items():
            if name not in entries:
                raise InputError(f"{table}.{name}: unknown name. {suggest(name, entries)}")
            entries[name] |= keys
    return Model.from_dict({"name": "model", **spec, **tables})

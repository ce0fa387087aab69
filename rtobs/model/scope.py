"""What the names in a spec's expressions stand for."""

import math
from collections.abc import Mapping
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any, Protocol

import numpy as np

from rtobs.base.errors import InputError
from rtobs.base.records import located
from rtobs.codegen import ops
from rtobs.codegen.expr import Expr, Value, as_expr, symbol
from rtobs.codegen.numeric import Curve, Surface
from rtobs.model.algebra import OnArrays, Term, shape
from rtobs.model.delays import Delays
from rtobs.model.entries import described, shapes_of, split, whole_name
from rtobs.model.language import FUNCTIONS, Function, parse
from rtobs.model.memories import Memories
from rtobs.model.spec import Parameter, Table
from rtobs.model.terms import MOST_ARGUMENTS, NetworkTerm, TermCalls

_ANY_COUNT = tuple(range(1, MOST_ARGUMENTS + 1))


class Declarations(Protocol):
    """What a scope needs of a spec."""

    @property
    def dt(self) -> float: ...
    @property
    def parameters(self) -> Mapping[str, Parameter]: ...
    @property
    def tables(self) -> Mapping[str, Table]: ...
    @property
    def define(self) -> Mapping[str, str]: ...
    @property
    def states(self) -> Mapping[str, object]: ...
    @property
    def sensors(self) -> Mapping[str, object]: ...
    @property
    def networks(self) -> Mapping[str, NetworkTerm]: ...


class Scope:
    """The spec's constants, tables and definitions, over the given values.

    `definitions` adds or replaces some, each as (its key in the file, its text). Those and the
    `values` and `functions` hide the spec's own entries of the same name. `delays` gathers delayed
    states. The functions with a memory exist only where `memories` is there to gather them.
    """

    def __init__(
        self,
        spec: Declarations,
        values: Mapping[str, "Value | Term"],
        definitions: Mapping[str, tuple[str, str]] | None = None,
        delays: Delays | None = None,
        memories: Memories | None = None,
        functions: Mapping[str, Function] | None = None,
    ) -> None:
        known = {name: parameter.value for name, parameter in spec.parameters.items()}
        given = {"dt": spec.dt, "pi": math.pi, **known, **values}
        hidden = set(map(whole_name, [*values, *(definitions or {})]))
        own = {n: (f"define.{n}", text) for n, text in spec.define.items() if n not in hidden}
        definitions = {**own, **(definitions or {})}
        shapes = shapes_of([*given, *definitions])
        self._shapes = shapes_of(spec.sensors) | shapes
        self._terms: dict[str, Term] = {}
        # Definitions replace the NaNs; they are here so that they are suggested.
        self.values: dict[str, Any] = {n: np.empty(s, object) for n, s in shapes.items() if s}
        for name, value in (given | dict.fromkeys(definitions, math.nan)).items():
            self._set(name, value if isinstance(value, np.ndarray) else as_expr(value))
        self.delays = delays or Delays(map(symbol, spec.states), spec.dt)
        self.memories = memories or Memories(spec.dt)
        self.terms = {n: TermCalls(n, term) for n, term in spec.networks.items()}
        self.tables = {name: _interpolated(table) for name, table in spec.tables.items()}
        self.functions: Mapping[str, Function] = {
            **FUNCTIONS,
            **(memories.functions if memories else {}),
            "delayed": ((2, 3), self.delays.call),
            **{name: _interpolation(table) for name, table in self.tables.items()},
            **{name: (_ANY_COUNT, OnArrays(calls)) for name, calls in self.terms.items()},
            **(functions or {}),
        }
        for name, whole in self.values.items():
            if isinstance(whole, np.ndarray) and None in whole.flat:
                raise InputError(f"{name}: some of its entries are missing. Give them all.")
        self._define(definitions)

    def term(self, key: str, text: str) -> Term:
        """A number, a vector or a matrix."""
        if text not in self._terms:
            with located(_as_written(key)):
                self._terms[text] = parse(text).build(self.values, self.functions)
        return self._terms[text]

    def expression(self, key: str, text: str, per_axis: bool = False) -> Expr:
        """A number. Under the key of an entry, such as states.v[1].rate, that entry of a vector.

        `per_axis` is for a rotation, whose entries 1 to 3 take the three of a vector.
        """
        term = self.term(key, text)
        if isinstance(term, Expr):
            return term
        name, index = next((split(part) for part in key.split(".") if "[" in part), ("", ()))
        needed = (3,) if per_axis else self._shapes.get(name, ())
        if shape(term) != needed:
            raise InputError(
                f"{_as_written(key)}: {text!r:.120} is {described(shape(term))}, but"
                f" {described(needed)} is needed."
            )
        entry: Expr = term[index[0] - 1 if per_axis else index]
        return entry

    def _set(self, name: str, value: Term) -> None:
        self.values[name] = value
        whole, index = split(name)
        if index:
            self.values[whole][index] = value

    def _define(self, definitions: Mapping[str, tuple[str, str]]) -> None:
        parsed, entries = {}, dict[str, list[str]]()
        for name, (key, text) in definitions.items():
            with located(_as_written(key)):
                parsed[name] = parse(text)
            entries.setdefault(whole_name(name), []).append(name)
        needs = {
            name: [entry for used in tree.names for entry in entries.get(used, ())]
            for name, tree in parsed.items()
        }
        try:
            order = list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            circle = error.args[1][::-1]
            raise InputError(
                f"{definitions[circle[0]][0]}: is circular: {' uses '.join(circle[:12])}."
                " Break the circle, or make one of them a state."
            ) from None
        for name in order:
            build = self.expression if "[" in name else self.term
            self._set(name, build(*definitions[name]))


def _interpolated(table: Table) -> Curve | Surface:
    x, y = tuple(table.x), tuple(table.y)
    return Curve(x, y) if table.z is None else Surface(x, y, tuple(np.ravel(table.z).tolist()))


def _interpolation(table: Curve | Surface) -> Function:
    if isinstance(table, Curve):
        return 1, partial(ops.interp, table)
    return 2, partial(ops.interp2, table)


def _as_written(key: str) -> str:
    return ".".join(map(whole_name, key.split(".")))

"""What the names in a spec's expressions stand for."""

import math
from collections.abc import Mapping
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Protocol

from rtobs.base.errors import InputError
from rtobs.base.records import located
from rtobs.codegen import ops
from rtobs.codegen.expr import Expr, Value, as_expr, symbol
from rtobs.codegen.numeric import Curve
from rtobs.model.delays import Delays
from rtobs.model.language import FUNCTIONS, Function, parse
from rtobs.model.spec import Parameter, Table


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


class Scope:
    """The spec's constants, tables and definitions, over the given values.

    `definitions` adds or replaces some, each as (its key in the file, its text). Those and the
    `values` hide the spec's own entries of the same name. `delays` gathers delayed states.
    """

    def __init__(
        self,
        spec: Declarations,
        values: Mapping[str, Value],
        definitions: Mapping[str, tuple[str, str]] | None = None,
        delays: Delays | None = None,
    ) -> None:
        known = {name: parameter.value for name, parameter in spec.parameters.items()}
        given = {"dt": spec.dt, "pi": math.pi, **known, **values}
        self.values = {name: as_expr(value) for name, value in given.items()}
        self.delays = delays or Delays(map(symbol, spec.states), spec.dt)
        curves = {name: Curve(tuple(t.x), tuple(t.y)) for name, t in spec.tables.items()}
        self.functions: Mapping[str, Function] = {
            **FUNCTIONS,
            "delayed": ((2, 3), self.delays.call),
            **{name: (1, partial(ops.interp, curve)) for name, curve in curves.items()},
        }
        own = {n: (f"define.{n}", text) for n, text in spec.define.items() if n not in values}
        self._define({**own, **(definitions or {})})

    def expression(self, key: str, text: str) -> Expr:
        with located(key):
            return parse(text).build(self.values, self.functions)

    def _define(self, definitions: Mapping[str, tuple[str, str]]) -> None:
        parsed = {}
        for name, (key, text) in definitions.items():
            with located(key):
                parsed[name] = parse(text)
            self.values[name] = as_expr(math.nan)  # Replaced below; here so that it is suggested.
        needs = {name: [n for n in tree.names if n in parsed] for name, tree in parsed.items()}
        try:
            order = list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            circle = error.args[1][::-1]
            raise InputError(
                f"{definitions[circle[0]][0]}: is circular: {' uses '.join(circle[:12])}."
                " Break the circle, or make one of them a state."
            ) from None
        for name in order:
            with located(definitions[name][0]):
                self.values[name] = parsed[name].build(self.values, self.functions)

"""A function of several results that the graph calls as one piece, such as a network.

The graph then stays small, and the generated code can be a loop.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from rtobs.codegen.expr import Expr, Exprs, apply, as_exprs, symbol

if TYPE_CHECKING:
    from rtobs.codegen.program import Program


class Subroutine(ABC):
    """Its results are its `outputs`, and then their Jacobian row by row."""

    name: str
    inputs: int
    outputs: int
    is_looped: bool
    """Otherwise its `formulas` are printed, as far as they are used."""

    @cached_property
    def formals(self) -> Exprs:
        return as_exprs([symbol(f"%argument{k}") for k in range(self.inputs)])

    def __call__(self, *arguments: Expr) -> Exprs:
        return as_exprs(
            [apply("call", *arguments, data=Result(self, i)) for i in range(self.outputs)]
        )

    @abstractmethod
    def formulas(self, with_slopes: bool) -> Exprs:
        """Over `formals`."""

    @abstractmethod
    def record(self, program: "Program", arguments: Exprs, with_slopes: bool) -> Exprs: ...

    @abstractmethod
    def evaluate(self, arguments: list[Any], with_slopes: bool) -> list[Any]:
        """On numbers and NumPy arrays."""

    @abstractmethod
    def is_held(self, arguments: Exprs) -> Expr:
        """Whether these arguments are at the limits to which callers hold them."""


@dataclass(frozen=True)
class Result:
    """The data of a `call` node."""

    routine: Subroutine
    index: int

    @property
    def is_slope(self) -> bool:
        return self.index >= self.routine.outputs

    @property
    def formula(self) -> Expr:
        formula: Expr = self.routine.formulas(self.is_slope)[self.index]
        return formula

    def slope(self, position: int) -> "Result":
        """Of an output."""
        routine = self.routine
        return Result(routine, routine.outputs + self.index * routine.inputs + position)

    def value(self, *arguments: Any) -> Any:
        return np.asarray(self.routine.evaluate([*arguments], self.is_slope)[self.index])[()]

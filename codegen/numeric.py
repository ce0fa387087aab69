"""What each operation means on numbers and NumPy arrays. Each takes the node's data first."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

Rules = Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class Curve:
    """Linear interpolation through points, extended along the end segments."""

    x: tuple[float, ...]
    y: tuple[float, ...]

    @cached_property
    def slopes(self) -> tuple[float, ...]:
        return tuple(float(slope) for slope in np.diff(self.y) / np.diff(self.x))

    def segment(self, at: Any) -> Any:
        return np.searchsorted(self.x[1:-1], at, side="right")

    def slope(self, at: Any) -> Any:
        return np.take(self.slopes, self.segment(at))

    def value(self, at: Any) -> Any:
        segment = self.segment(at)
        return np.take(self.y, segment) + self.slope(at) * (at - np.take(self.x, segment))


def without_data(functions: Rules) -> dict[str, Callable[..., Any]]:
    """Adapt plain functions to rules, whose first argument is the node's data."""
    return {op: lambda _, *args, f=function: f(*args) for op, function in functions.items()}


NUMERIC: Rules = without_data(
    {
        "add": np.add,
        "sub": np.subtract,
        "mul": np.multiply,
        "div": np.divide,
        "neg": np.negative,
        "abs": np.abs,
        "sqrt": np.sqrt,
        "lt": np.less,
        "le": np.less_equal,
        "eq": np.equal,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "xor": np.bitwise_xor,
        "not": np.logical_not,
        "shl": np.left_shift,
        "shr": np.right_shift,
        "select": np.where,
        "cast": np.asarray,
        "min": lambda a, b: np.where(a < b, a, b),
        "max": lambda a, b: np.where(a > b, a, b),
        "sign": np.sign,
        "floor": np.floor,
        "nearest": np.rint,
        "sin": np.sin,
        "cos": np.cos,
        "tan": np.tan,
        "exp": np.exp,
        "log": np.log,
        "pow": np.power,
        "tanh": np.tanh,
        "atan2": np.arctan2,
    }
) | {
    "const": lambda number: number,
    "lookup": np.take,
    "interp": Curve.value,
    "interp_slope": Curve.slope,
}

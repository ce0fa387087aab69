"""What each operation means on numbers and NumPy arrays. Each takes the node's data first."""

from collections.abc import Callable, Mapping, Sequence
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


@dataclass(frozen=True)
class Surface:
    """Bilinear interpolation on a grid, extended along the edge cells; or a derivative of that.

    `z` has a row for each x. `order` says whether it is differentiated by x, and by y.
    """

    x: tuple[float, ...]
    y: tuple[float, ...]
    z: tuple[float, ...]
    order: tuple[int, int] = (0, 0)

    @cached_property
    def axes(self) -> list[Curve]:
        """From a value to its place on the grid."""
        return [Curve(knots, tuple(map(float, range(len(knots))))) for knots in (self.x, self.y)]

    def corners(self, i: Any, j: Any) -> list[Any]:
        """The indices in `z` of a cell's four values."""
        first = i * len(self.y) + j
        return [first, first + len(self.y), first + 1, first + (len(self.y) + 1)]

    def within(self, corners: Sequence[Any], offsets: Sequence[Any], scales: Sequence[Any]) -> Any:
        """In one cell, given the distances from its first corner and its sides' reciprocals."""

        def along(axis: int, low: Any, high: Any) -> Any:
            slope = (high - low) * scales[axis]
            return slope if self.order[axis] else low + slope * offsets[axis]

        return along(1, along(0, *corners[:2]), along(0, *corners[2:]))

    def value(
        self,
        *at: Any,
        take: Callable[..., Any] = np.take,
        segment: Callable[..., Any] = Curve.segment,
    ) -> Any:
        cell = [segment(axis, value) for axis, value in zip(self.axes, at, strict=True)]
        return self.within(
            [take(self.z, index) for index in self.corners(*cell)],
            [value - take(axis.x, k) for value, axis, k in zip(at, self.axes, cell, strict=True)],
            [take(axis.slopes, k) for axis, k in zip(self.axes, cell, strict=True)],
        )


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
    "call": lambda result, *arguments: result.value(*arguments),
    "interp": Curve.value,
    "interp2": Surface.value,
    "interp_slope": Curve.slope,
}

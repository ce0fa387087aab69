"""A vector or a matrix is held as its entries, which are named like `v[0]` and `m[0][1]`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rtobs.base.errors import InputError

Shape = tuple[int, ...]


def split(name: str) -> tuple[str, Shape]:
    """The vector's name and the index. A plain name has an empty index."""
    whole, *index = name.replace("]", "").split("[")
    return (whole, tuple(map(int, index))) if all(map(str.isdecimal, index)) else (name, ())


def whole_name(name: str) -> str:
    return name.partition("[")[0]


def entry_names(name: str, shape: Shape) -> list[str]:
    return [name + "".join(f"[{i}]" for i in index) for index in np.ndindex(shape)]


def shapes_of(names: Iterable[str]) -> dict[str, Shape]:
    """Of each number, vector and matrix that these are the entries of."""
    shapes: dict[str, Shape] = {}
    for whole, index in map(split, names):
        shapes[whole] = max(shapes.get(whole, ()), tuple(i + 1 for i in index))
    return shapes


def by_entry(values: Mapping[str, Any], names: Iterable[str], key: str) -> dict[str, Any]:
    """A vector may be given whole, as a list or as one number for all its entries."""
    shapes, entries = shapes_of(names), dict[str, Any]()
    for name, value in values.items():
        shape = shapes.get(name, ())
        if np.shape(value) not in ((), shape):
            raise InputError(f"{key}: {name} must be {described(shape)}.")
        entries |= dict(
            zip(entry_names(name, shape), np.broadcast_to(value, shape).flat, strict=True)
        )
    return entries


def described(shape: Shape) -> str:
    if len(shape) == 2:
        return f"a {shape[0]} by {shape[1]} matrix"
    return f"a vector of {shape[0]}" if shape else "a number"

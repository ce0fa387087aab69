"""Vectors and matrices in formulas. They are arrays of scalar expressions, so zeros are free."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.expr import Expr, Exprs
from rtobs.model.entries import Shape, described

MOST_PRODUCTS = 100_000
Term = Expr | Exprs
"""A number, a vector or a matrix."""


class ShapeError(Exception):
    """Says what was needed and what was given. The parser adds the expression."""

    def __init__(self, need: str, *given: Term) -> None:
        super().__init__(f"{need}, not {' and '.join(described(shape(g)) for g in given)}")


@dataclass(frozen=True)
class OnArrays:
    """A function that takes whole vectors. Any other is applied entry by entry.

    `sizes`, if given, has the length of each argument.
    """

    build: Callable[..., Term]
    sizes: tuple[int, ...] = ()

    def __call__(self, *arguments: Term) -> Term:
        if self.sizes and [shape(a) for a in arguments] != [(size,) for size in self.sizes]:
            need = " and ".join(described((size,)) for size in self.sizes)
            raise ShapeError(f"needs {need}", *arguments)
        return self.build(*arguments)


def shape(term: Term) -> Shape:
    return () if isinstance(term, Expr) else term.shape


def entrywise(function: Callable[..., Any], *arguments: Term) -> Term:
    """A number goes with every entry; vectors and matrices must have one shape."""
    shapes = {shape(argument) for argument in arguments} - {()}
    if len(shapes) > 1:
        raise ShapeError("needs equal shapes", *arguments)
    with np.errstate(all="ignore"):
        result: Term = (np.frompyfunc(function, len(arguments), 1) if shapes else function)(
            *arguments
        )
    return result


def stacked(*items: Term) -> Exprs:
    """Numbers make a vector, and vectors of one length the rows of a matrix."""
    shapes = {shape(item) for item in items}
    if len(shapes) != 1 or len(*shapes) > 1:
        distinct = {shape(item): item for item in items}.values()
        raise ShapeError("needs numbers, or rows of one length", *distinct or [np.empty(0)])
    return np.array(items, dtype=object)


def product(a: Term, b: Term) -> Term:
    if isinstance(a, Expr) or isinstance(b, Expr) or a.shape[-1] != b.shape[0]:
        raise ShapeError("needs as many columns on the left as rows on the right", a, b)
    if a.size * b.size > MOST_PRODUCTS * len(b):
        raise ShapeError(f"may take up to {MOST_PRODUCTS:,} products", a, b)
    result: Term = a @ b
    return result


def dot(a: Term, b: Term) -> Expr:
    if shape(a) != shape(b) or len(shape(a)) > 1:
        raise ShapeError("needs two vectors of one length", a, b)
    return ops.dot(np.ravel(np.asarray(a)), np.ravel(np.asarray(b)))


def norm(v: Term) -> Expr:
    if len(shape(v)) > 1:
        raise ShapeError("needs a vector", v)
    return abs(v) if isinstance(v, Expr) else ops.sqrt(ops.dot(v, v))


def cross(a: Exprs, b: Exprs) -> Exprs:
    """Of expressions or of numbers, along the last axis."""
    ahead, behind = [1, 2, 0], [2, 0, 1]
    return np.asarray(a[..., ahead] * b[..., behind] - a[..., behind] * b[..., ahead])


def transpose(m: Term) -> Term:
    if isinstance(m, Expr) or m.ndim != 2:
        raise ShapeError("needs a matrix", m)
    return m.T

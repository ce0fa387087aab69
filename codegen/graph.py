"""Walks over expression graphs. None recurses, so depth is no limit."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.expr import Expr, Exprs, Value, apply, as_expr
from rtobs.codegen.numeric import NUMERIC, Rules

Result = TypeVar("Result")


def ordered(roots: Iterable[Expr], known: Container[Expr] = ()) -> list[Expr]:
    """Every node below the roots, after its arguments, stopping at `known` nodes.

    The deepest argument goes first, which keeps few values alive at once.
    """
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen and node not in known:
            seen.add(node)
            stack.append((node, True))
            stack += [(arg, False) for arg in sorted(node.args, key=lambda arg: -arg.depth)[::-1]]
    return order


def symbols_in(roots: Iterable[Expr]) -> set[Expr]:
    return {node for node in ordered(roots) if node.op == "symbol"}


def fold(
    roots: Iterable[Expr], results: dict[Expr, Result], visit: Callable[..., Result]
) -> list[Result]:
    """Extend `results` with `visit(node, *results of its arguments)`; return the roots' results."""
    roots = list(roots)
    for node in ordered(roots, results):
        results[node] = visit(node, *(results[arg] for arg in node.args))
    return [results[root] for root in roots]


def evaluate(
    roots: Iterable[Expr], values: Mapping[Expr, Any], rules: Rules = NUMERIC
) -> list[Any]:
    """Interpret the graph: on numbers and NumPy arrays, or on whatever `rules` work with."""
    with np.errstate(all="ignore"):
        return fold(roots, dict(values), lambda node, *args: rules[node.op](node.data, *args))


def numbers(roots: Exprs, values: Mapping[Expr, float]) -> Floats:
    """An array of expressions at one point."""
    return np.array(evaluate(roots.flat, values), dtype=float).reshape(roots.shape)


def rebuild(node: Expr, *args: Expr) -> Expr:
    return node if args == node.args else apply(node.op, *args, data=node.data)


def substitute(roots: Exprs, replacements: Mapping[Expr, Value]) -> Exprs:
    """The array with each key, a symbol or any other node, replaced."""
    results = {old: as_expr(new, old.type) for old, new in replacements.items()}
    return np.array(fold(roots.flat, results, rebuild), dtype=object).reshape(roots.shape)

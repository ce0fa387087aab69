"""Recognise what is written for the sake of floating point, and has a better form in integers."""

import math
from collections import Counter

from rtobs.codegen import ops
from rtobs.codegen.expr import REAL, Expr, apply
from rtobs.codegen.graph import ordered, rebuild


def for_integers(node: Expr, *args: Expr) -> Expr:
    """It brings in one operation: `fraction(x)` is x less the nearest whole number."""
    node = rebuild(node, *args)
    if node.op == "lt" and node.args[0].is_constant and node.args[1].op == "abs":
        limit, value = node.args[0], node.args[1].args[0]
        return (value < -limit) | (value > limit)
    if node.type is not REAL or node.op not in ("add", "sub", "tan", "pow"):
        return node
    a, b = node.args[0], node.args[-1]
    if node.op == "tan":
        return ops.sin(a) / ops.cos(a)
    if node.op == "pow":
        return ops.exp(b * ops.log(a))
    if node.op == "add":
        return 2 * ops.maximum(a, 0) if b is abs(a) else node
    if a.op == b.op == "abs" and _difference(a.args[0], b.args[0]) == 2:
        return 2 * ops.clip(_less_one(a.args[0]), -1, 1)
    period, turns = (b.args[0].data, b.args[1]) if _is_scaling(b) else (1.0, b)
    if turns.op in ("nearest", "floor"):
        centred = turns.args[0] - (0.5 if turns.op == "floor" else 0.0)
        centre = _difference(a, period * centred)
        if centre is not None:
            return period * apply("fraction", centred) + centre
    return node


def _is_scaling(node: Expr) -> bool:
    return node.op == "mul" and node.args[0].is_constant


def _less_one(node: Expr) -> Expr:
    return node.args[0] if node.op == "add" and node.args[1].equals(1) else node - 1


def _difference(a: Expr, b: Expr) -> float | None:
    """a - b, if that is a constant."""
    weights: Counter[Expr] = Counter()
    sizes: Counter[Expr] = Counter()
    offset = 0.0

    def give(node: Expr, weight: float) -> None:
        weights[node] += weight  # type: ignore[assignment]
        sizes[node] += abs(weight)  # type: ignore[assignment]

    give(a, 1)
    give(b, -1)
    for node in reversed(ordered([a, b])):
        weight = weights[node]
        if abs(weight) <= 1e-15 * sizes[node]:
            continue
        if node.is_constant:
            offset += weight * node.data
        elif _is_scaling(node):
            give(node.args[1], weight * node.args[0].data)
        elif node.op in _SIGNS:
            for arg, sign in zip(node.args, _SIGNS[node.op], strict=True):
                give(arg, sign * weight)
        else:
            return None
    return offset if math.isfinite(offset) else None


_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}

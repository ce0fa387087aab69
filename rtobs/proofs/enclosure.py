"""Rigorous ranges of expressions and of their slopes over a box."""

from collections.abc import Iterable, Mapping

import numpy as np

from rtobs.codegen.expr import Expr
from rtobs.codegen.graph import ordered, symbols_in
from rtobs.proofs.intervals import Interval, enclose

PIECES = 1024
JUMPS = frozenset({"sign", "floor", "nearest", "lt", "le", "eq"})


def grid(expression: Expr, box: Mapping[Expr, Interval]) -> dict[Expr, Interval]:
    """The box of the expression's symbols, with its bounded sides cut into an array of cells."""
    return cut_up({node: box[node] for node in sorted(symbols_in([expression]), key=str)}, PIECES)


def cut_up(box: Mapping[Expr, Interval], most_cells: int) -> dict[Expr, Interval]:
    """Every bounded side in as many parts as the others, and in no more than `PIECES`."""
    bounded = [node for node, side in box.items() if side.is_finite]
    cuts = min(PIECES, int(most_cells ** (1 / len(bounded)) + 1e-9)) if bounded else 1
    pieces = dict(box)
    if cuts > 1:
        cells = np.indices([cuts] * len(bounded)).reshape(len(bounded), -1)
        for node, cell in zip(bounded, cells, strict=True):
            edges = np.linspace(box[node].low, box[node].high, cuts + 1)
            pieces[node] = Interval(edges[cell], edges[cell + 1])
    return pieces


def hull(cells: Interval) -> Interval:
    return Interval(float(np.min(cells.low)), float(np.max(cells.high)))


def value_range(expression: Expr, box: Mapping[Expr, Interval]) -> Interval:
    """Tighter than one interval pass over the whole box."""
    return hull(enclose([expression], grid(expression, box))[0])


def may_jump(roots: Iterable[Expr], moving: Iterable[Expr], box: Mapping[Expr, Interval]) -> bool:
    """Whether a root may be discontinuous in the `moving` symbols, so that no slope bounds it."""
    depends = set(moving)
    for node in ordered(roots):
        if depends.isdisjoint(node.args):
            continue
        depends.add(node)
        if node.op in JUMPS:
            outcomes = value_range(node, box)
            if outcomes.low != outcomes.high:
                return True
        elif node.op == "atan2":
            y, x = (value_range(arg, box) for arg in node.args)
            if not (x.low > 0 or y.low > 0 or y.high < 0):
                return True
    return False

"""Derivatives of expressions. Jumps, such as that of `sign`, count as flat."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.expr import REAL, Expr, Exprs, Value, apply, constant
from rtobs.codegen.graph import ordered, substitute

FLAT = frozenset({"sign", "floor", "nearest", "cast", "from_bits", "lookup", "interp_slope"})


def chain(node: Expr, position: int, change: Expr) -> Expr:
    """`change` times the derivative of `node` by its argument at `position`."""
    if node.op in FLAT or node.type is not REAL or node.args[position].type is not REAL:
        return constant(0)
    a, b, first = node.args[0], node.args[-1], position == 0
    slope: Value
    match node.op:
        case "select" | "min" | "max":
            # Choosing, not multiplying by zero, keeps a NaN on the unused side out.
            taken = a if node.op == "select" else a < b if node.op == "min" else a > b
            if position == len(node.args) - 2:
                return ops.select(taken, change, 0.0)
            return ops.select(taken, 0.0, change)
        case "add" | "copy":
            slope = 1
        case "sub":
            slope = 1 if first else -1
        case "neg":
            slope = -1
        case "mul":
            slope = b if first else a
        case "div":
            slope = 1 / b if first else -(node * (1 / b))
        case "abs":
            return ops.select(a < 0, -change, change)
        case "sqrt":
            slope = 0.5 / node
        case "sin":
            slope = ops.cos(a)
        case "cos":
            slope = -ops.sin(a)
        case "tan":
            slope = 1 + node * node
        case "tanh":
            slope = 1 - node * node
        case "exp":
            slope = node
        case "log":
            slope = 1 / a
        case "pow":
            slope = b * ops.power(a, b - 1) if first else node * ops.log(a)
        case "atan2":
            slope = (b if first else -a) / (a * a + b * b)
        case "interp":
            slope = apply("interp_slope", a, data=node.data)
        case "call" if not node.data.is_slope:
            slope = apply("call", *node.args, data=node.data.slope(position))
        case "call":
            formals = node.data.routine.formals
            curvature = jacobian([node.data.formula], formals[position : position + 1])[0]
            slope = substitute(curvature, dict(zip(formals, node.args, strict=True)))[0]
        case "interp2":
            order = node.data.order
            raised = replace(node.data, order=(1, order[1]) if first else (order[0], 1))
            slope = 0 if order[position] else ops.interp2(raised, a, b)
        case _:
            raise NotImplementedError(f"No derivative of {node.op}.")
    return slope * change


def jacobian(outputs: Iterable[Expr], inputs: Iterable[Expr]) -> Exprs:
    """Entry (i, j) is d outputs[i] / d inputs[j]; a structural zero is the constant 0.

    The inputs must be distinct, and none may be computed from another.
    """
    outputs, inputs = list(outputs), list(inputs)
    rows: dict[Expr, dict[int, Expr]] = {node: {j: constant(1)} for j, node in enumerate(inputs)}
    for node in ordered(outputs, rows):
        row: dict[int, Expr] = {}
        for position, arg in enumerate(node.args):
            for j, change in rows[arg].items():
                row[j] = row.get(j, 0) + chain(node, position, change)
        rows[node] = {j: entry for j, entry in row.items() if not entry.equals(0)}
    result = np.full((len(outputs), len(inputs)), constant(0), dtype=object)
    for i, output in enumerate(outputs):
        for j, entry in rows[output].items():
            result[i, j] = entry
    return result

"""Equations that stay finite at and beyond the edges of their functions' domains."""

from collections.abc import Mapping

from rtobs.base.floats import LEAST_LOGGED
from rtobs.codegen import ops
from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.codegen.graph import fold, ordered, rebuild
from rtobs.proofs.intervals import EVERYTHING, Interval, enclose

_PARTIAL = ("sqrt", "pow", "log", "div")


def everywhere_defined(equations: Exprs, box: Mapping[Expr, Interval]) -> Exprs:
    """A root or a power of a negative number is 0, and so is a quotient by exactly 0.

    Values within the domain are unchanged. An estimate may stray past its range, so the `box`
    only spares divisors their test.
    """
    risky = [node for node in ordered(equations) if node.op in _PARTIAL]
    operands = [node.args[node.op == "div"] for node in risky]
    within = dict(zip(risky, enclose(operands, box), strict=True))
    anywhere = dict(zip(risky, enclose(operands, dict.fromkeys(box, EVERYTHING)), strict=True))

    def guarded(node: Expr, *args: Expr) -> Expr:
        plain = rebuild(node, *args)
        match node.op:
            case "div" if not (within[node].low > 0 or within[node].high < 0):
                return ops.select(ops.equal(args[1], 0), 0.0, plain)
            # An enclosure of a sum of squares starts a rounding error below zero.
            case "sqrt" if not anywhere[node].low > -1e-300:
                return ops.sqrt(ops.maximum(args[0], 0.0))
            case "pow" if not anywhere[node].low > 0 and not args[0].is_constant:
                return ops.select(args[0] > 0, plain, 0.0)
            case "log" if not anywhere[node].low > 0:
                return ops.log(ops.maximum(args[0], LEAST_LOGGED))
        return plain

    return as_exprs(fold(equations, {}, guarded))

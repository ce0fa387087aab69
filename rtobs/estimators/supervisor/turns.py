"""What an expression does when one of its symbols gains a whole turn."""

from collections.abc import Iterable
from fractions import Fraction

from rtobs.codegen.expr import Expr
from rtobs.codegen.graph import fold

Turns = Fraction | None


def turns_gained(roots: Iterable[Expr], angle: Expr) -> list[Turns]:
    """For each root, k such that it gains 2 pi k when `angle` gains 2 pi; None if none is found."""
    start: dict[Expr, Turns] = {angle: Fraction(1)}
    return fold(roots, start, _visit)


def _visit(node: Expr, *gains: Turns) -> Turns:
    known = [gain for gain in gains if gain is not None]
    if len(known) < len(gains):
        return None
    if not any(known):
        return Fraction(0)
    match node.op:
        case "add":
            return known[0] + known[1]
        case "sub":
            return known[0] - known[1]
        case "neg":
            return -known[0]
        case "mul" if node.args[0].is_constant:
            return Fraction(node.args[0].data) * known[1]
        case "sin" | "cos" | "tan" if known[0].denominator == 1:
            return Fraction(0)
    return None

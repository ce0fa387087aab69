"""The parts of expressions that name only parameters, which need no work in a step."""

from collections.abc import Collection, Iterable

from rtobs.codegen.expr import REAL, Expr, Exprs, as_exprs, constant
from rtobs.codegen.graph import fold, ordered, rebuild

_ONE = constant(1)


def steady_nodes(roots: Iterable[Expr], parameters: Collection[Expr]) -> set[Expr]:
    """Those below the roots that are made of constants and these parameters alone."""
    steady = set(parameters)
    for node in ordered(roots):
        if node.op != "symbol" and steady.issuperset(node.args):
            steady.add(node)
    return steady


def gathered(expressions: Exprs, parameters: Collection[Expr]) -> Exprs:
    """With each product's parameters in one coefficient, so that none divides a signal."""
    steady = steady_nodes(expressions.flat, parameters)

    def parts(node: Expr, *args: tuple[Expr, Expr]) -> tuple[Expr, Expr]:
        if node in steady and node.type is REAL:
            return node, _ONE
        if node.op in ("mul", "div", "neg") and node.type is REAL:
            coefficients, rests = zip(*args, strict=True)
            if node.op == "neg":
                return coefficients[0], -rests[0]
            return rebuild(node, *coefficients), rebuild(node, *rests)
        return _ONE, rebuild(node, *map(whole, args))

    def whole(pair: tuple[Expr, Expr]) -> Expr:
        return pair[1] if pair[0] is _ONE else pair[0] * pair[1]

    return as_exprs([*map(whole, fold(expressions.flat, {}, parts))]).reshape(expressions.shape)

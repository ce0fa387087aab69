"""Tell a kink from a jump: `x if x > 0 else 0.3 * x` switches, but its slopes still bound it."""

import math
from collections.abc import Iterator, Mapping
from itertools import product

from rtobs.codegen import ops
from rtobs.codegen.expr import BOOL, Expr, as_exprs, constant, symbol
from rtobs.codegen.graph import fold, ordered, rebuild, substitute, symbols_in
from rtobs.proofs.enclosure import may_jump, value_range
from rtobs.proofs.intervals import Interval

_COMPARISONS = ("lt", "le", "eq")
_LAST_DIGITS = 2.0**-48  # 0.3 * 3 meets 0.9, although their doubles differ.
_NEAR = 2.0**-24
_MOST_AT_ONE_PLACE, _MOST_SIZES = 4, 2

_Sum = dict[Expr, float]
"""Weights of terms. The constant term is 1."""


def is_continuous(root: Expr, moving: set[Expr], box: Mapping[Expr, Interval]) -> bool:
    """True only if, wherever a comparison or a sign switches, every outcome gives one value.

    The place of a switch must be linear in some moving symbol, apart from `abs`.
    """
    switches = {
        node: node.args[0] - node.args[1] if node.op != "sign" else node.args[0]
        for node in ordered([root])
        if node.op in (*_COMPARISONS, "sign") and not moving.isdisjoint(symbols_in([node]))
    }
    # Each has its own stand-in, or two could cancel and hide what they multiply.
    names = {node: symbol(f"?{k}") for k, node in enumerate(switches)}
    fixed = {node: ops.equal(name, 0.0) for node, name in names.items() if node.type is BOOL}
    rest = substitute(as_exprs([root]), names | fixed)
    if may_jump(rest, moving, {**box, **dict.fromkeys(names.values(), Interval(-1.0, 1.0))}):
        return False
    for node, gap in switches.items():
        outcomes = value_range(node, box)
        for place in _places(gap, moving) if outcomes.low != outcomes.high else ():
            if place is None or not _agrees(root, switches, node, place):
                return False
    return True


def _places(gap: Expr, moving: set[Expr]) -> Iterator[dict[Expr, Expr] | None]:
    """Substitutions that cover all zeros of the gap. None for one that cannot be solved for."""
    sizes = [node for node in ordered([gap]) if node.op == "abs"][:_MOST_SIZES]
    for signs in product((1.0, -1.0), repeat=len(sizes)):
        opened = {node: sign * node.args[0] for node, sign in zip(sizes, signs, strict=True)}
        terms = _as_sum(substitute(as_exprs([gap]), opened)[0], {})
        inner = symbols_in(term for term in terms if term.op != "symbol")
        free = [term for term in terms if term in moving and term not in inner]
        if free and moving.isdisjoint(inner):
            weight = -terms.pop(free[0])
            yield {free[0]: _written({term: each / weight for term, each in terms.items()})}
        else:
            yield None


def _agrees(
    root: Expr, switches: Mapping[Expr, Expr], switch: Expr, place: Mapping[Expr, Expr]
) -> bool:
    here = [node for node, gap in switches.items() if node is switch or _vanishes(gap, place)]
    if len(here) > _MOST_AT_ONE_PLACE:
        return False
    choices = [
        [constant(False, BOOL), constant(True, BOOL)]
        if node.type is BOOL
        else [constant(-1.0), constant(0.0), constant(1.0)]
        for node in here
    ]
    first, *others = (
        _as_sum(root, {**place, **dict(zip(here, outcomes, strict=True))})
        for outcomes in product(*choices)
    )
    finite = all(math.isfinite(weight) for each in (first, *others) for weight in each.values())
    return finite and not any(_added(first, other, -1.0) for other in others)


def _vanishes(gap: Expr, place: Mapping[Expr, Expr]) -> bool:
    """There or very near: a place is rounded, and (25.1 - 25) - 0.1 is not 0 in doubles."""
    ((name, value),) = place.items()
    nudge = _NEAR * abs(_as_sum(value, {}).get(constant(1), 0.0))
    sums = [_as_sum(gap, {name: value + step}) for step in (0.0, -nudge, nudge)]
    if any(set(each) - {constant(1)} for each in sums):
        return not sums[0]
    values = [each.get(constant(1), 0.0) for each in sums]
    return min(values) <= 0 <= max(values)


def _as_sum(root: Expr, replacements: Mapping[Expr, Expr]) -> _Sum:
    """After the replacements, with like terms gathered at every level."""

    def visit(node: Expr, *args: _Sum) -> _Sum:
        if node.op in ("add", "sub"):
            return _added(args[0], args[1], 1.0 if node.op == "add" else -1.0)
        if node.op == "neg":
            return _added({}, args[0], -1.0)
        for factor, other in (args, args[::-1]) if node.op == "mul" else ():
            if set(factor) <= {constant(1)}:
                return _added({}, other, factor.get(constant(1), 0.0))
        if node.op == "select" and (condition := _written(args[0])).is_constant:
            return args[1] if condition.data else args[2]
        return _term(rebuild(node, *map(_written, args)))

    known = {old: _as_sum(new, {}) for old, new in replacements.items()}
    return fold([root], known, visit)[0]


def _term(node: Expr) -> _Sum:
    if node.is_constant and node.type is not BOOL:
        return {constant(1): float(node.data)} if node.data else {}
    return {node: 1.0}


def _added(first: _Sum, second: _Sum, factor: float) -> _Sum:
    total = dict(first)
    for term, weight in second.items():
        total[term] = first.get(term, 0.0) + factor * weight
        if math.isfinite(weight) and abs(total[term]) <= _LAST_DIGITS * abs(factor * weight):
            del total[term]
    return total


def _written(terms: _Sum) -> Expr:
    if [*terms.values()] == [1.0]:
        return next(iter(terms))
    return ops.dot(terms.values(), terms)

"""Each operation on reals, in integers. NaN becomes a condition that travels beside the value."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

import numpy as np

from rtobs.codegen.expr import BOOL, REAL, Expr, constant
from rtobs.codegen.fixed.arithmetic import Fixed, Sum, aligned, product, scaled_product
from rtobs.codegen.fixed.kernels import Kernels, with_room
from rtobs.codegen.fixed.scales import ABSURD, power_above
from rtobs.codegen.fixed.whole import TRUE, Whole, choose, whole
from rtobs.codegen.graph import fold, rebuild
from rtobs.codegen.names import identifier
from rtobs.codegen.numeric import Curve, Surface


@dataclass(frozen=True)
class Plain:
    """An integer or a condition. It is `doubtful` if exact arithmetic might give another."""

    code: Expr
    doubtful: bool = False


Lowered = Sum | Plain


def implied(condition: Expr, truth: bool) -> dict[Expr, Expr]:
    """The conditions whose values follow from this one's."""
    facts = {} if condition.is_constant else {condition: constant(truth, BOOL)}
    if condition.op == "not":
        return facts | implied(condition.args[0], not truth)
    if condition.op == ("and" if truth else "or"):
        return facts | implied(condition.args[0], truth) | implied(condition.args[1], truth)
    return facts


def given(condition: Expr, facts: Mapping[Expr, Expr]) -> Expr:
    return fold([condition], dict(facts), rebuild)[0]


def either(a: Fixed, b: Fixed, chosen: Whole) -> Fixed:
    """`chosen` is one of the two, which have the same unit."""
    grain = min((each.grain for each in (a, b) if not each.whole.code.is_constant), default=0.0)
    wraps = all(each.wraps or each.whole.code.is_constant for each in (a, b))
    wraps &= a.wraps or b.wraps
    error, is_product = max(a.error, b.error), a.is_product or b.is_product
    return Fixed(chosen, a.unit, error, grain, wraps, is_product, a.rounds or b.rounds)


class Operations:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def lower(self, node: Expr, *args: Lowered) -> Lowered:
        if node.is_constant:
            if node.type is not REAL:
                return Plain(node)
            return Sum(missing=TRUE) if math.isnan(node.data) else Sum({}, node.data)
        sums = [arg for arg in args if isinstance(arg, Sum)]
        plain = [arg for arg in args if isinstance(arg, Plain)]
        if not sums:
            code = rebuild(node, *(arg.code for arg in plain))
            return Plain(code, any(arg.doubtful for arg in plain))
        if node.op == "select":
            return _selected(plain[0], *sums)
        missing = reduce(or_, dict.fromkeys(each.missing for each in sums))
        if node.type is BOOL:
            result = compared(node.op, *sums)
            return replace(result, code=~missing & result.code)
        if node.op in ("min", "max"):
            return _extreme(node.op, *sums)
        value = self._real(node, *sums)
        return replace(value if isinstance(value, Sum) else Sum.of(value), missing=missing)

    def _real(self, node: Expr, *args: Sum) -> Sum | Fixed:
        a, b, kernels = args[0], args[-1], self.kernels
        match node.op:
            case "copy":
                return a
            case "add":
                return a + b
            case "sub":
                return a - b
            case "neg":
                return a * -1.0
            case "mul":
                return _times(a, b)
            case "div":
                return _times(a, kernels.reciprocal(b.fixed))
            case "abs":
                x = with_room(a.fixed).fixed
                return replace(x, whole=abs(x.whole), wraps=False)
            case "sign":
                x = a.fixed
                sign = choose(x.whole.below(0), -1, choose(x.whole.below(1), 0, 1))
                return Fixed(sign, 1.0, 2.0 * (x.error > 0))
            case "floor":
                return _floor(a)
            case "nearest":  # It only serves to wrap, so `a` will cancel.
                return a - Sum.of(a.in_turns(1.0))
            case "fraction":
                return a.in_turns(1.0)
            case "sin" | "cos":
                return kernels.sin(a + Sum({}, math.pi / 2 * (node.op == "cos")))
            case "tanh":
                return kernels.tanh(a)
            case "exp":
                return kernels.exp(a)
            case "log":
                return kernels.log(a.fixed)
            case "sqrt":
                return kernels.sqrt(a.fixed)
            case "atan2":
                return kernels.atan2(a, b)
            case "interp":
                return self._curve(node.data, a.fixed)
            case "interp2" if node.data.order == (0, 0):
                return self._surface(node.data, a.fixed, b.fixed)
        raise NotImplementedError(f"Fixed point has no {node.op}.")

    def _curve(self, curve: Curve, x: Fixed) -> Fixed:
        segment, offset = self._segment(curve, x)
        rise = product(self._taken(curve.slopes, segment), offset)
        value = (Sum.of(self._taken(curve.y, segment)) + rise).fixed
        values = curve.value(_corners(curve, x))
        return value.known(values.min(), values.max())

    def _surface(self, surface: Surface, *at: Fixed) -> Fixed:
        cell, shares = [], []
        for axis, x in zip(surface.axes, at, strict=True):
            segment, offset = self._segment(axis, x)
            cell.append(segment)
            shares.append(product(self._taken(axis.slopes, segment), offset).fixed)
        z = [Sum.of(self._taken(surface.z, index)) for index in surface.corners(*cell)]

        def along(axis: int, low: Sum, high: Sum) -> Sum:
            return Sum.of((low + product((high - low).fixed, shares[axis])).fixed)

        value = along(1, along(0, *z[:2]), along(0, *z[2:])).fixed
        values = surface.value(*np.meshgrid(*map(_corners, surface.axes, at)))
        return value.known(values.min(), values.max())

    def _segment(self, curve: Curve, x: Fixed) -> tuple[Whole, Fixed]:
        """By a binary search of fixed length; and how far x lies into it."""
        total = Sum.of(x)
        x = total.in_unit(power_above((total + Sum({}, max(map(abs, curve.x)))).finest))
        name = self._name(curve.x)
        knots = [round(knot / x.unit) for knot in curve.x]
        first, count = whole(0), len(curve.slopes)
        while count > 1:
            probe = first + count // 2
            first = choose(x.whole.below(self.kernels.entry(name, knots, probe)), first, probe)
            count -= count // 2
        widest = max(int(np.diff(knots).max()), x.whole.high - knots[-2])
        # Only the first segment reaches below its knot, and only the last beyond the next.
        offset = x.whole - self.kernels.entry(name, knots, first)
        offset = offset.known(min(x.whole.low - knots[0], 0), widest)
        # Near a knot, the neighbouring segment's line may be followed a little too far.
        return first, Fixed(offset, x.unit, 3 * (x.error + x.unit), x.grain)

    def _name(self, values: Sequence[float]) -> str:
        known = self.kernels.program.names.lookups()
        return identifier(f"table_{known.get(tuple(values), '')}")

    def _taken(self, values: Sequence[float], index: Whole) -> Fixed:
        sizes = [abs(value) for value in values if value] or [1.0]
        unit = power_above(max(sizes)) / 2**29
        entry = self.kernels.entry(
            self._name(values), [round(value / unit) for value in values], index
        )
        return Fixed(entry, unit, unit / 2, min(sizes) / 2**14)


def compared(op: str, a: Sum, b: Sum) -> Plain:
    """Without regard to missing values."""
    if a is b:
        return Plain(constant(op != "lt", BOOL))
    if op == "eq":
        below, above = compared("le", a, b), compared("le", b, a)
        return Plain(below.code & above.code, below.doubtful or above.doubtful)
    if not a.terms and not b.terms:
        return Plain(constant(a.offset < b.offset or (op == "le" and a.offset == b.offset), BOOL))
    if not a.terms:
        opposite = compared("le" if op == "lt" else "lt", b, a)
        return replace(opposite, code=~opposite.code)
    if b.terms:
        x, y = aligned(a, b)
        code = x.whole.below(y.whole) if op == "lt" else ~y.whole.below(x.whole)
        return Plain(code, x.error + y.error > 0)
    x, limit = a.fixed, min(max(b.offset, -ABSURD), ABSURD)
    # The limit is rounded as a value would be, so that a signal at its limit is within it.
    place, doubt = round(limit / x.unit) if x.error else limit / x.unit, x.error + x.unit
    least_above = math.ceil(place) if op == "lt" else math.floor(place) + 1
    is_near = x.error > 0 and x.low - doubt <= limit <= x.high + doubt
    return Plain(x.whole.below(least_above), is_near)


def _selected(condition: Plain, a: Sum, b: Sum) -> Sum:
    test = condition.code
    if test.is_constant and not condition.doubtful:
        return a if test.data else b
    lost_a, lost_b = given(a.missing, implied(test, True)), given(b.missing, implied(test, False))
    missing = lost_a if lost_a is lost_b else (test & lost_a) | (~test & lost_b)
    if TRUE in (lost_a, lost_b):
        return replace(b if lost_a is TRUE else a, missing=missing)
    x, y = aligned(a, b)
    value = either(x, y, choose(test, x.whole, y.whole))
    jump = max(x.high - y.low, y.high - x.low) if condition.doubtful else 0.0
    return Sum.of(replace(value, error=value.error + jump), missing)


def _extreme(op: str, a: Sum, b: Sum) -> Sum:
    """As in floating point, the result is `b` if either is missing."""
    is_first = compared("lt", *((a, b) if op == "min" else (b, a)))
    if is_first.code.is_constant and not is_first.doubtful:
        value = a if is_first.code.data else b
    else:
        x, y = aligned(a, b)
        value = Sum.of(
            either(x, y, (Whole.at_most if op == "min" else Whole.at_least)(x.whole, y.whole))
        )
    return _selected(Plain(a.missing), b, replace(value, missing=b.missing))


def _times(a: Sum, b: Sum) -> Sum:
    if not a.terms or not b.terms:
        weight, other = (a.offset, b) if not a.terms else (b.offset, a)
        return (
            scaled_product(weight, *other.factors) if other.factors and weight else other * weight
        )
    return replace(product(a.fixed, b.fixed), factors=(a.fixed, b.fixed))


def _floor(a: Sum) -> Fixed:
    x = a.in_unit(power_above(a.finest))
    places = max(-round(math.log2(x.unit)), 0)
    return Fixed(x.whole >> places, x.unit * 2**places, math.ceil(x.error))


def _corners(curve: Curve, x: Fixed) -> np.ndarray:
    """Where something that is linear between the knots can be largest or least."""
    low, high = x.low - x.error, x.high + x.error
    return np.clip([low, *curve.x, high], low, high)

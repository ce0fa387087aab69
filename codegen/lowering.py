"""Reduce a program to what the printers know: basic operations, lookups and kernel calls."""

from dataclasses import dataclass
from functools import partial

from rtobs.codegen import ops
from rtobs.codegen.expr import INT, REAL, Expr, constant, symbol
from rtobs.codegen.graph import rebuild
from rtobs.codegen.kernels.catalogue import KERNELS
from rtobs.codegen.kernels.polynomials import rounding_shift
from rtobs.codegen.numeric import Curve
from rtobs.codegen.precision import Precision
from rtobs.codegen.program import Program
from rtobs.codegen.schedule import schedule
from rtobs.codegen.statements import Block, Function, If, Let, Memory, Store, walk

KERNEL_RESULT = Memory("result", (), REAL, "output")


@dataclass(frozen=True)
class LoweredKernel:
    name: str
    arguments: list[Expr]
    body: Block
    """It stores to `KERNEL_RESULT`."""


@dataclass(frozen=True)
class Lowered:
    """Scheduled bodies in an order where callees come first, and all that they refer to."""

    bodies: dict[Function, Block]
    kernels: list[LoweredKernel]
    lookups: dict[tuple[float, ...], str]


def lower(program: Program) -> Lowered:
    rewrite = partial(_expand, program.precision)
    bodies = {function: schedule(function.body, rewrite) for function in program.functions.values()}
    nodes = [s.node for body in bodies.values() for s in walk(body) if isinstance(s, Let)]
    called = {node.op for node in nodes}
    kernels = [_lower_kernel(name, program.precision) for name in KERNELS if name in called]
    tables = dict.fromkeys(node.data for node in nodes if node.op == "lookup")
    lookups = {values: f"lookup_{index}" for index, values in enumerate(tables)}
    return Lowered(bodies, kernels, lookups)


def _lower_kernel(name: str, precision: Precision) -> LoweredKernel:
    arguments = [symbol(argument) for argument in KERNELS[name].arguments]
    result = KERNELS[name].build(precision, *arguments)
    return LoweredKernel(name, arguments, schedule(_branches(result), given=arguments))


def _branches(value: Expr) -> Block:
    """A kernel's last choice becomes a branch, so that a special case costs the others nothing."""
    if value.op != "select":
        return [Store(KERNEL_RESULT, constant(0, INT), value)]
    return [If(value.args[0], _branches(value.args[1]), _branches(value.args[2]))]


def _expand(precision: Precision, node: Expr, *args: Expr) -> Expr:
    if not args:
        return node
    a, b = args[0], args[-1]
    match node.op:
        case "min":
            return ops.select(a < b, a, b)
        case "max":
            return ops.select(a > b, a, b)
        case "sign":
            return ops.select(a > 0, 1.0, ops.select(a < 0, -1.0, a))
        case "nearest":
            return (a + rounding_shift(precision)) - rounding_shift(precision)
        case "floor":
            return _floor(a, 2.0**precision.fraction_bits)
        case "pow":
            return ops.select(ops.equal(b, 0), 1.0, ops.exp(b * ops.log(a)))
        case "interp_slope":
            return ops.lookup(node.data.slopes, _segment(node.data, a))
        case "interp":
            curve, segment = node.data, _segment(node.data, a)
            rise = ops.lookup(curve.slopes, segment) * (a - ops.lookup(curve.x, segment))
            return ops.lookup(curve.y, segment) + rise
    return rebuild(node, *args)


def _floor(x: Expr, all_whole_from: float) -> Expr:
    shift = ops.select(x < 0, -all_whole_from, all_whole_from)
    near = ops.select(abs(x) < all_whole_from, (x + shift) - shift, x)
    return ops.select(near > x, near - 1, near)


def _segment(curve: Curve, x: Expr) -> Expr:
    """A binary search of fixed length."""
    first, count = constant(0, INT), len(curve.slopes)
    while count > 1:
        probe = first + count // 2
        first = ops.select(x >= ops.lookup(curve.x, probe), probe, first)
        count -= count // 2
    return first

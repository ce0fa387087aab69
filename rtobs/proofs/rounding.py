"""Bounds on the floating-point error of generated code."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.derivatives import chain
from rtobs.codegen.expr import REAL, Expr, apply, constant, symbol
from rtobs.codegen.graph import fold
from rtobs.codegen.kernels.catalogue import KERNELS
from rtobs.codegen.precision import Precision
from rtobs.proofs.enclosure import JUMPS, grid, hull
from rtobs.proofs.intervals import Interval, enclose, enclose_node, outward

# Bounds are sums and products of positive doubles; this factor covers their own rounding.
SLACK = 1 + 2.0**-30
_EXACT = frozenset({"neg", "abs", "min", "max"})
_Rounded = tuple[Interval, Any]


def product_error(weights: Floats, sizes: Floats, errors: Floats, precision: Precision) -> Floats:
    """Of `weights @ v`, summed in any order, where |v| <= sizes and v is off by `errors`.

    It allows for the weights being rounded, and merged with a constant factor of v.
    """
    operations = weights.shape[1] + 4
    carried = abs(weights) @ (errors + 1.01 * operations * precision.roundoff * (sizes + errors))
    underflow = precision.smallest_normal * (operations + np.sum(sizes + errors))
    return np.asarray(SLACK * (carried + underflow))


def expression_error(
    expression: Expr,
    box: Mapping[Expr, Interval],
    precision: Precision,
    errors: Mapping[Expr, float] | None = None,
) -> tuple[Interval, float]:
    """A range for the computed value, and its largest distance from the exact one.

    The symbols may be off by `errors`, but both versions of each must lie in the box. The result
    is NaN or infinite where no bound can be given.
    """
    cells = {}
    for node, cell in grid(expression, box).items():
        error, side = (errors or {}).get(node, 0.0), box[node]
        low, high = outward(cell.low - error, cell.high + error)
        cells[node] = Interval(np.maximum(low, side.low), np.minimum(high, side.high)), error
    with np.errstate(all="ignore"):
        ((values, error),) = fold([expression], cells, partial(_round_node, precision))
    return hull(values), SLACK * float(np.max(error))


def _round_node(precision: Precision, node: Expr, *args: _Rounded) -> _Rounded:
    """An interval that holds both the exact and the computed value, and their distance."""
    if node.is_constant:
        stored = float(precision.round(node.data))
        ends = np.sort([stored, node.data])
        return Interval(*ends), abs(stored - node.data)
    ranges, errors = zip(*args, strict=True)
    values = enclose_node(node, *ranges)
    # An operand that overflowed may be NaN, which even tanh or a clip can pass on.
    width = np.where(np.isfinite(sum(errors)), values.high - values.low, np.inf)
    if node.op in JUMPS or node.type is not REAL:
        return values, np.where(sum(errors) > 0, width, 0.0)
    if node.op == "select":
        return values, np.where(errors[0] > 0, width, np.maximum(errors[1], errors[2]))
    if node.op == "call":
        sizes, worst = (
            np.array([*map(np.max, part)]) for part in ([r.magnitude for r in ranges], errors)
        )
        error = node.data.routine.rounding(node.data.index, sizes, worst, precision)
        return Interval(*outward(values.low - error, values.high + error)), error
    stand_ins = [symbol(f"operand {index}") for index in range(len(args))]
    general = apply(node.op, *stand_ins, data=node.data)
    slopes = [chain(general, general.args.index(name), constant(1)) for name in stand_ins]
    gains = enclose(slopes, dict(zip(stand_ins, ranges, strict=True)))
    carried = sum(np.where(e > 0, g.magnitude * e, 0) for g, e in zip(gains, errors, strict=True))
    carried = np.fmin(carried, width)
    if node.op == "atan2":
        carried = np.where(width > np.pi, width, carried)  # It may cross its cut.
    own = _own_error(node, ranges, values.magnitude, precision)
    low, high = outward(values.low - own, values.high + own)
    if node.op not in KERNELS and node.op not in ("interp", "interp2"):
        low = np.where(values.low >= 0, np.maximum(low, 0), low)  # Rounding never changes a sign.
    return Interval(low, high), carried + own


def _own_error(node: Expr, ranges: tuple[Interval, ...], size: Any, precision: Precision) -> Any:
    if node.op in _EXACT:
        return 0.0
    units, reach = size, np.inf
    if node.op in KERNELS:
        kernel = KERNELS[node.op]
        units, reach = kernel.absolute + kernel.relative * size, kernel.reach
    elif node.op == "pow":
        units = 16 * (1 + size) * (1 + np.log1p(size))  # Through exp and log.
    elif node.op == "interp":
        x, y, slope = (np.abs(part).max() for part in (node.data.x, node.data.y, node.data.slopes))
        units = 16 * (y + slope * (x + ranges[0].magnitude))
    elif node.op == "interp2":
        # Each factor is how many cells' widths the rounding of that coordinate is relative to.
        units = 32 * np.abs(node.data.z).max()
        for axis, side in zip(node.data.axes, ranges, strict=True):
            units = units * (1 + max(axis.slopes) * (np.abs(axis.x).max() + side.magnitude))
    within = (np.maximum(ranges[0].magnitude, ranges[-1].magnitude) <= reach) & (size < 1e37)
    return np.where(within, units * precision.roundoff + precision.smallest_normal, np.inf)

"""The pass on bare expressions: its bounds hold, nothing overflows, and C gives Python's bits."""

import math

import numpy as np
import pytest

from rtobs.base.errors import InputError
from rtobs.codegen import ops
from rtobs.codegen.expr import INT, as_exprs, symbol
from rtobs.codegen.fixed.kernels import ERRORS
from rtobs.codegen.fixed.lowering import quantise
from rtobs.codegen.fixed.real_units import decoded, encoded
from rtobs.codegen.fixed.scales import LARGEST, MISSING, Scale
from rtobs.codegen.fixed.whole import Whole
from rtobs.codegen.graph import evaluate, substitute
from rtobs.codegen.numba_printer import Compiled
from rtobs.codegen.numeric import Curve, Surface
from rtobs.codegen.precision import FIXED32
from rtobs.codegen.program import Program
from support.host_c import HostC

A, B, C = NAMES = [symbol(name) for name in "abc"]
TRAPPING = ("-std=c99", "-O0", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error")
CURVE = Curve((-2.0, -0.5, 0.1, 1.0, 3.0), (1.0, -1.0, 0.3, 0.35, 4.0))
SURFACE = Surface((-1.0, 0.0, 2.0), (0.0, 1.5), (1.0, 2.0, -1.0, 0.5, 3.0, 3.5))
SATURATED = 8


def lowered(formulas, grain=2.0**-28, out=None):
    """Each of a, b and c is from -4 to 4."""
    program = Program("formulas", FIXED32)
    program.scales = {"v": [Scale.filling(3.9, grain)] * 3} | ({"out": out} if out else {})

    def work(v, out):
        out.write(substitute(as_exprs(formulas), dict(zip(NAMES, v.read(), strict=True))))

    program.function("work", work, {"v": 3}, {"out": len(formulas)})
    return quantise(program, SATURATED)


def run(program, values):
    compiled = Compiled(program)
    status, (out,) = compiled.run(
        "work", compiled.new_state(), len(values), encoded(program, "v", values)
    )
    return status, decoded(program, "out", out)


def misses(result, formulas, values):
    status, found = run(result.program, values)
    assert not status.any()
    exact = evaluate(formulas, dict(zip(NAMES, values.T, strict=True)))
    gaps = found - np.column_stack(np.broadcast_arrays(*exact))
    for gap, scale in zip(gaps.T, result.program.scales["out"], strict=True):
        if scale.wraps:
            gap -= scale.unit * 2**32 * np.rint(gap / (scale.unit * 2**32))
    return abs(gaps)


def test_each_kernel_keeps_to_its_stated_error_and_comes_near_it():
    positive = ops.maximum(A, 0.004)
    cases = [
        ("sin", ops.sin(2 * A), 1),
        ("sin", ops.cos(2 * A), 1),
        ("tanh", ops.tanh(4 * A), 1),
        ("atan2", ops.atan2(A, B), 1),
        ("log", ops.log(positive), 1),
        ("exp", ops.exp(A), np.exp),
        ("sqrt", ops.sqrt(positive), lambda a: np.sqrt(np.maximum(a, 0.004))),
        ("reciprocal", 1 / positive, lambda a: 1 / np.maximum(a, 0.004)),
    ]
    formulas, rng = [formula for _, formula, _ in cases], np.random.default_rng(0)
    values = rng.uniform(-4, 4, (100_000, 3)) * 10 ** rng.uniform(-3, 0, (100_000, 1)).round()
    values = np.rint(values * 2**28) / 2**28
    gaps = misses(lowered(formulas), formulas, values)
    for (name, _, size), gap in zip(cases, gaps.T, strict=True):
        worst = np.max(gap / (size(values[:, 0]) if callable(size) else size))
        assert ERRORS[name] / 3 < worst <= ERRORS[name], name


def random_formula(rng, depth):
    if depth == 0:
        return NAMES[rng.integers(3)]
    x, y = (random_formula(rng, rng.integers(max(depth - 2, 0), depth)) for _ in range(2))
    k = float(rng.normal() * 10 ** rng.uniform(-3, 2))
    choices = [
        lambda: k * x + y,
        lambda: x - (1 + k / 1000) * y + k,
        lambda: x * y,
        lambda: k * (x * y) + x,
        lambda: x * x,
        lambda: x / (y * y + abs(k) + 0.5),
        lambda: ops.sqrt(abs(x)),
        lambda: ops.sin(x) * ops.cos(y),
        lambda: ops.tanh(x),
        lambda: ops.exp(ops.clip(x, -3, 2)),
        lambda: ops.log(ops.clip(x, 0.5, 40)),
        lambda: ops.atan2(x, abs(y) + 1),
        lambda: ops.minimum(x, k * y),
        lambda: abs(x + 1) - abs(x - 1),
        lambda: ops.select(x < y, k, y),
        lambda: ops.select(x < y, k, 0.0) * y,
        lambda: ops.sign(x) + ops.floor(y),
        lambda: ops.interp(CURVE, x),
        lambda: ops.interp2(SURFACE, x, y),
    ]
    return choices[rng.integers(len(choices))]()


@pytest.mark.parametrize("seed, grain", [(0, 2.0**-12), (1, 2.0**-20), (2, 2.0**-30)])
def test_random_formulas_keep_to_their_bounds_and_never_overflow(seed, grain, tmp_path):
    rng, formulas = np.random.default_rng(seed), []
    while len(formulas) < 24:
        formula = random_formula(rng, 1 + len(formulas) % 3)
        try:
            lowered([formula], grain)
        except InputError:  # A divisor's rounding may be too coarse to keep it from zero.
            continue
        formulas.append(formula)
    result = lowered(formulas, grain)
    values = np.clip(rng.normal(0, 2.5, (20_000, 3)), -4 + 1e-8, 4 - 1e-8)
    values[::3] *= 10 ** rng.uniform(-6, 0, values[::3].shape)
    shares = misses(result, formulas, values).max(axis=0) / result.errors["work", "out"]
    assert shares.max() <= 1 and np.median(shares) > 0.05

    words = rng.integers(MISSING, LARGEST, (300, 3))
    edges = rng.choice([MISSING, -LARGEST, -1, 0, 1, LARGEST], words.shape)
    words = np.where(rng.random(words.shape) < 0.6, edges, words)
    both = HostC(result.program, tmp_path, TRAPPING), Compiled(result.program)
    ours, theirs = (each.run("work", each.new_state(), len(words), words) for each in both)
    np.testing.assert_array_equal(ours[1], theirs[1])


def test_weights_near_one_have_room_for_their_two_parts():
    formulas = [weight * A + 0.801 * B + 0.3 * C for weight in np.linspace(0.751, 1.249, 20)]
    result, values = lowered(formulas), np.array([[3.99, 3.99, 3.99], [-3.99, 3.99, -3.99]])
    assert (misses(result, formulas, values) <= result.errors["work", "out"]).all()


def test_an_operation_that_could_overflow_cannot_be_built():
    x = Whole(symbol("x", INT), -(2**16), 2**15)
    assert (x * 2**14).low == -(2**30)
    with pytest.raises(OverflowError):
        x * x


def test_a_store_saturates_and_flags_and_a_missing_value_stays_missing():
    out = [Scale.within(-1, 2, 0.0), Scale.turning(math.tau, 0.0), Scale.filling(99, 0.0)]
    program = lowered([A, ops.wrap(3 * B), B * C], out=out).program
    values = np.array([[0.5, 2, 1], [3, 0, np.nan], [-1e9, -3, np.inf]])
    status, found = run(program, values)
    assert status.tolist() == [0, SATURATED, SATURATED]
    wanted = [[0.5, 6 - math.tau, 2], [2, 0, np.nan], [-1, math.tau - 9, np.nan]]
    np.testing.assert_allclose(found, wanted, atol=1e-6)


@pytest.mark.parametrize("order", [("coarse", "fine"), ("fine", "coarse")])
def test_a_field_has_one_scale_whichever_function_stores_it(order):
    program, units = Program("kept", FIXED32), {"coarse": 2.0**-8, "fine": 2.0**-20}
    kept = program.state("kept")
    for name in order:
        program.scales[f"s->{name}"] = [Scale(units[name], 0.0, -(2**20), 2**20)]
        source = program.state(name)
        program.function(f"take_{name}", lambda source=source: kept.set(source.get()))
    result = quantise(program, SATURATED).program
    compiled = Compiled(result)
    for name in order:
        state = compiled.new_state()
        state[name] = round(0.75 / units[name])
        compiled.call(f"take_{name}", state)
        assert state["kept"] * result.scales["s->kept"][0].unit == 0.75


def test_a_divisor_that_may_be_zero_is_refused():
    with pytest.raises(InputError, match="a divisor can be anything from -4 to 4"):
        lowered([1 / A])

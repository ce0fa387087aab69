from functools import cache

import mpmath
import numpy as np
import pytest

from rtobs.codegen.c_printer import print_c
from rtobs.codegen.expr import apply
from rtobs.codegen.kernels.catalogue import KERNELS
from rtobs.codegen.kernels.exponential import TANH_RATIONALS, tanh_within
from rtobs.codegen.numba_printer import Compiled
from rtobs.codegen.precision import FLOAT32, FLOAT64
from rtobs.codegen.program import Program

both_precisions = pytest.mark.parametrize("precision", [FLOAT32, FLOAT64], ids=lambda p: p.name)


@cache
def all_kernels(precision):
    def trace(given, results):
        for index, (name, kernel) in enumerate(KERNELS.items()):
            results[index] = apply(name, *given.read()[: len(kernel.arguments)])

    program = Program("kernels", precision)
    program.function("all", trace, {"given": 2}, {"results": len(KERNELS)})
    return Compiled(program)


def computed(name, precision, first, second=1.0):
    compiled, given = all_kernels(precision), np.column_stack(np.broadcast_arrays(first, second))
    _, (results,) = compiled.run("all", compiled.new_state(), len(given), given)
    return results[:, list(KERNELS).index(name)].astype(float)


@both_precisions
@pytest.mark.parametrize("name", KERNELS)
def test_error_against_mpmath_is_within_the_stated_bound(name, precision):
    kernel, rng = KERNELS[name], np.random.default_rng(1)
    reach = min(kernel.reach, 1e37)
    sizes = np.exp(rng.uniform(np.log(1e-37), np.log(reach), 1000))
    sizes = np.r_[sizes, rng.uniform(0, min(reach, 20), 2000), rng.uniform(0, reach, 1000)]
    signs = rng.choice([1] if name == "log" else [-1, 1], len(sizes))
    points = precision.round([sizes * signs, sizes * rng.normal(size=len(sizes))])
    with mpmath.workdps(40):
        for got, point in zip(computed(name, precision, *points), points.T, strict=True):
            exact = getattr(mpmath, name)(*point[: len(kernel.arguments)])
            allowed = (kernel.absolute + kernel.relative * abs(exact)) * precision.roundoff
            assert abs(got - exact) <= allowed + precision.smallest_normal, point


@both_precisions
def test_special_values(precision):
    inf, nan = np.inf, np.nan
    expected = {
        "exp": ([-inf, -1e4, 0, 1e4, inf, nan], [0, 0, 1, inf, inf, nan]),
        "log": ([-1, 0, 1, inf, nan], [nan, -inf, 0, inf, nan]),
        "tanh": ([-inf, 0, 1e30, nan], [-1, 0, 1, nan]),
        "sin": ([0, inf, nan], [0, nan, nan]),
        "cos": ([0, inf, nan], [1, nan, nan]),
    }
    for name, (points, values) in expected.items():
        np.testing.assert_array_equal(computed(name, precision, points), values, name)
    angles = computed("atan2", precision, [0, 0, inf, nan, 1], [0, -1, 1, 1, nan])
    np.testing.assert_allclose(angles, [0, np.pi, np.pi / 2, nan, nan], rtol=1e-7)
    tiny = precision.smallest_normal / 1024
    assert computed("log", precision, [tiny]) == pytest.approx(np.log(tiny), rel=1e-6)


@both_precisions
def test_huge_angles_stay_bounded(precision):
    for name in ("sin", "cos"):
        assert np.abs(computed(name, precision, np.geomspace(1e4, 1e37, 20000))).max() < 1.0001


@both_precisions
def test_tanh_is_inside_its_sector(precision):
    for numerator, denominator, reach in TANH_RATIONALS[precision.bits]:
        assert reach >= 1
        assert all(0 < p <= q for p, q in zip(numerator, denominator, strict=False))
        assert len(numerator) <= len(denominator) and min(denominator) > 0
    points = precision.round(np.geomspace(1e-40, 1e3, 100000))
    ratio = computed("tanh", precision, points) / points
    assert ratio.min() >= 0 and ratio.max() <= 1


def test_each_shorter_tanh_keeps_the_stated_error_within_its_reach():
    reaches = [reach for *_, reach in TANH_RATIONALS[32]]

    def trace(given, results):
        pairs = zip(given.read(), reaches, strict=True)
        results.write([tanh_within(FLOAT32, x, reach) for x, reach in pairs])

    program = Program("shorter", FLOAT32)
    program.function("all", trace, {"given": len(reaches)}, {"results": len(reaches)})
    compiled, points = (
        Compiled(program),
        FLOAT32.round(np.linspace(-1, 1, 200_000)[:, None] * reaches),
    )
    _, (got,) = compiled.run("all", compiled.new_state(), len(points), points)
    assert abs(got / np.tanh(points) - 1).max() <= KERNELS["tanh"].relative * FLOAT32.roundoff


@both_precisions
def test_a_length_is_compared_without_its_root_and_with_the_same_result(precision):
    program, limits = Program("near", precision), [0.035, 0.5, 3.0, 0.0, -1.0]

    def trace(v, r):
        length = apply("sqrt", v[0] * v[0] + v[1] * v[1])
        r.write([apply("select", length < limit, 1.0, 0.0) for limit in limits])

    program.function("run", trace, {"v": 2}, {"r": len(limits)})
    assert "sqrt" not in print_c(program).source
    angles, limits = np.linspace(0, 1.5, 200), np.array(limits, precision.dtype)
    v = np.concatenate([limit * np.c_[np.cos(angles), np.sin(angles)] for limit in limits])
    v, compiled = v.astype(precision.dtype), Compiled(program)
    found = compiled.run("run", compiled.new_state(), len(v), v)[1][0]
    np.testing.assert_array_equal(found, np.sqrt((v * v).sum(axis=1))[:, None] < limits)

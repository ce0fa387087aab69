import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rtobs.certificates.assumptions import shifts
from rtobs.certificates.channels import analyse_term
from rtobs.codegen import ops
from rtobs.codegen.expr import as_exprs, symbol
from rtobs.codegen.graph import evaluate, substitute
from rtobs.codegen.numba_printer import Compiled
from rtobs.codegen.numeric import Curve
from rtobs.codegen.precision import FLOAT32
from rtobs.codegen.program import Program
from rtobs.model.language import FUNCTIONS, parse
from rtobs.proofs.enclosure import may_jump, value_range
from rtobs.proofs.intervals import EVERYTHING, Interval, enclose
from rtobs.proofs.rounding import expression_error

A, B = symbol("a"), symbol("b")
CURVE = Curve((-1.0, 0.0, 0.5, 2.0), (1.0, -1.0, 0.3, 0.4))
TEXTS = [
    "sin(a - b) * cos(3 * b)",
    "tan(a / 4) + tanh(a * b)",
    "exp(a) / (1 + b**2)",
    "log(4 + a) * sqrt(abs(b))",
    "atan2(a, b)",
    "(a + 3.5)**1.7 - b**3",
    "min(a, b) * max(a, 0.5)",
    "sign(a) * b + floor(b)",
    "a * a if a > b and b < 1 else -b",
    "curve(a + b) * a",
]


def expression(text):
    functions = FUNCTIONS | {"curve": (1, lambda x: ops.interp(CURVE, x))}
    return parse(text).build({"a": A, "b": B}, functions)


sides = st.tuples(st.floats(-3, 3), st.floats(-3, 3)).map(lambda ends: Interval(*sorted(ends)))


def points(side, seed, count=300):
    return np.r_[side, np.random.default_rng(seed).uniform(*side, count)]


@settings(max_examples=150)
@given(st.sampled_from(TEXTS), sides, sides)
def test_an_enclosure_holds_every_sample(text, a, b):
    low, high = value_range(expression(text), {A: a, B: b})
    (values,) = evaluate([expression(text)], {A: points(a, 0), B: points(b, 1)})
    assert low <= values.min() and values.max() <= high


@given(st.floats(0.01, 50), st.sampled_from(["sin", "cos", "exp", "log", "sqrt", "tanh"]))
def test_ends_are_rounded_outward(x, name):
    ((low, high),) = enclose([expression(f"{name}(a) / b")], {A: Interval(x, x), B: Interval(3, 3)})
    with mpmath.workdps(40):
        assert float(low) < getattr(mpmath, name)(x) / 3 < float(high)


@pytest.mark.parametrize("text", ["sin(1 / a)", "tanh(sqrt(a))", "cos(tan(2 * a))", "sign(log(a))"])
def test_an_undefined_value_is_never_hidden(text):
    assert not value_range(expression(text), {A: Interval(-1, 1)}).is_finite


def test_jumps_count_only_where_the_box_reaches_them():
    wide, positive = {A: Interval(-1, 1), B: Interval(-1, 1)}, {A: Interval(1, 2), B: EVERYTHING}
    for text in ("sign(a)", "1 if a > 0 else b", "atan2(b, a)"):
        assert may_jump([expression(text)], [A], wide)
        assert not may_jump([expression(text)], [A], positive)
    assert not may_jump([expression("a * sign(b)")], [A], wide)


@settings(max_examples=80)
@given(st.sampled_from(TEXTS), sides, sides)
def test_a_channel_holds_for_any_estimate_even_outside_the_box(text, a, b):
    term = analyse_term(expression(text), as_exprs([A, B]), {A: a, B: b}, FLOAT32)
    truth = np.array([points(a, 0), points(b, 1)])
    estimate = truth + np.random.default_rng(2).normal(size=truth.shape) * np.geomspace(
        1e-3, 10, 302
    )
    (true,) = evaluate([expression(text)], {A: truth[0], B: truth[1]})
    (seen,) = evaluate([term.at(as_exprs([A, B]), {})], {A: estimate[0], B: estimate[1]})
    if term.slopes is None:
        assert not (abs(true - seen) > term.size).any()
    else:
        ends = np.array(term.slopes).T[:, :, None] * (term.directions @ (truth - estimate))
        assert (ends.min(axis=0).sum(axis=0) - 1e-9 <= true - seen).all()
        assert (true - seen <= ends.max(axis=0).sum(axis=0) + 1e-9).all()


def test_a_function_of_a_difference_has_one_slope():
    box = {A: EVERYTHING, B: EVERYTHING}
    term = analyse_term(expression("sin(2 * a - 2 * b)"), as_exprs([A, B]), box, FLOAT32)
    np.testing.assert_array_equal(term.directions, [[1, -1]])
    np.testing.assert_allclose(term.slopes, [[-2, 2]], rtol=1e-6)


def test_periodic_terms_are_recognised():
    texts = {
        "sin(2 * a + b) * b": True,
        "sin(a / 2)": False,
        "a * cos(a)": False,
        "sin(a * b)": False,
    }
    assert {text: shifts([expression(text)], A, 2 * np.pi) == [0] for text in texts} == texts
    in_degrees = [
        expression("sin(a * 3.141592653589793 / 180)"),
        expression("sin(a)"),
        expression("a / 2"),
    ]
    assert shifts(in_degrees, A, 360) == [0, None, 180]


def test_rounding_bounds_hold_for_the_compiled_code_and_are_not_idle():
    roots, program = as_exprs([expression(text) for text in TEXTS]), Program("errors", FLOAT32)

    def trace(v, r):
        r.write(substitute(roots, {A: v[0], B: v[1]}))

    program.function("run", trace, {"v": 2}, {"r": len(TEXTS)})
    compiled, box = Compiled(program), {A: Interval(-2.0, 3.0), B: Interval(0.25, 2.0)}
    given = FLOAT32.round([points(box[A], 0, 20000), points(box[B], 1, 20000)])
    _, (computed,) = compiled.run("run", compiled.new_state(), given.shape[1], given.T)
    exact = evaluate(roots, {A: given[0], B: given[1]})
    for text, root, got, true in zip(TEXTS, roots, computed.T, exact, strict=True):
        values, bound = expression_error(root, box, FLOAT32)
        assert values.low <= got.min() and got.max() <= values.high, text
        assert abs(got - true).max() <= bound < 1e-3, text

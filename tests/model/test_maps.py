"""Tables over two variables, against SciPy's interpolation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import RegularGridInterpolator

import rtobs
from rtobs.codegen import ops
from rtobs.codegen.casadi_printer import sx_function
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import as_exprs, symbol
from rtobs.codegen.graph import evaluate, substitute
from rtobs.codegen.numba_printer import Compiled
from rtobs.codegen.numeric import Surface
from rtobs.codegen.precision import FLOAT32
from rtobs.codegen.program import Program
from rtobs.proofs.intervals import Interval, enclose
from rtobs.proofs.rounding import expression_error

X, Y = (-1.0, 0.2, 0.5, 3.0), (10.0, 12.0, 30.0)
Z = np.random.default_rng(0).normal(size=(4, 3))
SCIPY = RegularGridInterpolator((X, Y), Z, bounds_error=False, fill_value=None)
A, B = symbol("a"), symbol("b")
VALUE = ops.interp2(Surface(X, Y, tuple(Z.ravel().tolist())), A, B)
ALL = as_exprs([VALUE, *jacobian([VALUE], [A, B])[0]])
POINTS = np.random.default_rng(1).uniform([-2, 5], [4, 35], (300, 2)).astype("f").astype(float)


def test_values_and_slopes_are_scipys_in_every_form():
    steps = 1e-7 * np.eye(2)
    slopes = [(SCIPY(POINTS + h) - SCIPY(POINTS - h)) / 2e-7 for h in steps]
    expected = np.array([SCIPY(POINTS), *slopes])
    np.testing.assert_allclose(
        evaluate(ALL, {A: POINTS[:, 0], B: POINTS[:, 1]}), expected, atol=1e-6
    )
    function = sx_function("map", {"at": as_exprs([A, B])}, {"all": ALL})
    np.testing.assert_allclose(function(POINTS.T).full(), expected, atol=1e-6)

    program = Program("map", FLOAT32)
    program.function(
        "run",
        lambda at, out: out.write(substitute(ALL, {A: at[0], B: at[1]})),
        {"at": 2},
        {"out": 3},
    )
    compiled = Compiled(program)
    (found,) = compiled.run("run", compiled.new_state(), len(POINTS), POINTS)[1]
    np.testing.assert_allclose(found.T, expected, atol=1e-5)
    _, allowed = expression_error(VALUE, {A: Interval(-2, 4), B: Interval(5, 35)}, FLOAT32)
    assert 0 < abs(found[:, 0] - expected[0]).max() <= allowed < 0.01


@given(st.integers(0, 10_000))
def test_enclosures_hold_and_are_tight(seed):
    sides = np.sort(np.random.default_rng(seed).uniform([-2, 5], [4, 35], (2, 2)), axis=0).T
    near = [np.add.outer(knots, [-1e-9, 1e-9]).ravel() for knots in (X, Y)]
    grid = np.meshgrid(*(np.clip([*side, *k], *side) for side, k in zip(sides, near, strict=True)))
    found = enclose(ALL, {A: Interval(*sides[0]), B: Interval(*sides[1])})
    for values, (low, high) in zip(evaluate(ALL, {A: grid[0], B: grid[1]}), found, strict=True):
        assert low <= values.min() <= low + 1e-6 and high - 1e-6 <= values.max() <= high


def cell(**table):
    return {
        "name": "cell",
        "dt": 0.1,
        "tables": {"volts": {"x": [0, 0.5, 1], "y": [0, 40], **table}},
        "inputs": {"amps": {"range": [-1, 1]}, "celsius": {"range": [0, 40]}},
        "states": {
            "charge": {
                "rate": "0.01 * amps",
                "noise_std": 0.001,
                "initial": 0.5,
                "initial_std": 0.1,
            }
        },
        "sensors": {"meter": {"measures": "volts(charge, celsius)", "noise_std": 0.01}},
        "estimator": {"kind": "luenberger"},
    }


def test_an_observer_with_a_map_is_certified_and_has_the_targets_bits():
    design = rtobs.design(rtobs.Model.from_dict(cell(z=[[3, 3.1], [3.5, 3.7], [4.1, 4.2]])))
    log = rtobs.simulate(design.model, seed=1, rows=500)
    assert design.verify().decay_rate > 0 and rtobs.run_hil(design, log=log).passed
    assert abs(rtobs.estimate(design, log).x - log.truth)[200:].mean() < 0.02


def test_one_number_fills_a_map_and_a_transposed_one_is_refused():
    assert rtobs.Model.from_dict(cell(z=2)).spec.tables["volts"].z == [[2, 2]] * 3
    with pytest.raises(rtobs.InputError, match="3 rows, one for each x"):
        rtobs.Model.from_dict(cell(z=[[1, 2, 3], [4, 5, 6]]))

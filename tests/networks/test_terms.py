"""Networks in a model's equations, against NumPy and against the same network as a formula."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rtobs
from rtobs.codegen.c_printer import print_c
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import as_exprs, symbol
from rtobs.codegen.graph import evaluate, substitute
from rtobs.codegen.numba_printer import Compiled
from rtobs.codegen.precision import FLOAT32
from rtobs.codegen.program import Program
from rtobs.networks.term import NetworkRoutine
from rtobs.proofs.intervals import Interval, enclose
from rtobs.proofs.rounding import expression_error


def layers(*sizes, scale=1.0):
    rng = np.random.default_rng(sizes)
    weights = [rng.normal(size=(b, a)) / np.sqrt(a) for a, b in pairwise(sizes)]
    biases = [0.3 * rng.normal(size=b) for b in sizes[1:]]
    weights[-1], biases[-1] = scale * weights[-1], scale * biases[-1]
    return weights, biases


def forward(weights, biases, x):
    for w, b in zip(weights[:-1], biases, strict=False):
        x = np.tanh(x @ w.T + b)
    return x @ weights[-1].T + biases[-1]


def called(sizes):
    names = as_exprs([symbol(f"a{k}") for k in range(sizes[0])])
    outputs = NetworkRoutine("net", rtobs.network_from_arrays(*layers(*sizes)), None)(*names)
    return names, as_exprs([*outputs, *jacobian(outputs, names).flat])


@pytest.mark.parametrize("sizes", [(2, 3, 2), (3, 24, 12, 2)])
def test_values_and_slopes_are_numpys_and_rounding_is_bounded(sizes):
    names, results = called(sizes)
    x = np.random.default_rng(0).uniform(-2, 2, (200, sizes[0])).astype("f").astype(float)
    slopes = [forward(*layers(*sizes), x + 1e-20j * e).imag / 1e-20 for e in np.eye(sizes[0])]
    expected = np.hstack([forward(*layers(*sizes), x), np.stack(slopes, -1).reshape(len(x), -1)])
    np.testing.assert_allclose(
        evaluate(results, dict(zip(names, x.T, strict=True))), expected.T, atol=1e-12
    )

    def run(a, out):
        out.write(substitute(results, dict(zip(names, a.read(), strict=True))))

    program = Program("net", FLOAT32)
    program.function("run", run, {"a": len(names)}, {"out": len(results)})
    compiled = Compiled(program)
    (found,) = compiled.run("run", compiled.new_state(), len(x), x)[1]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    _, allowed = expression_error(results[0], dict.fromkeys(names, Interval(-2.0, 2.0)), FLOAT32)
    assert 0 < abs(found - expected)[:, 0].max() <= allowed < 1e-3


@given(st.integers(0, 10_000), st.sampled_from([0.01, 1.0, np.inf]))
def test_enclosures_hold(seed, width):
    (names, results), rng = called((2, 5, 4, 2)), np.random.default_rng(seed)
    centres = rng.normal(size=2)
    box = {name: Interval(c - width, c + width) for name, c in zip(names, centres, strict=True)}
    points = centres[:, None] + min(width, 5) * rng.uniform(-1, 1, (2, 300))
    values = evaluate(results, dict(zip(names, points, strict=True)))
    for found, (low, high) in zip(values, enclose(results, box), strict=True):
        assert low <= found.min() and found.max() <= high
        assert high - low < (0.1 if width < 1 else 100)


def spring(folder, kind, sizes, **keys):
    weights, biases = layers(*sizes, scale=0.5)
    arrays = {
        f"{key}{k}": a for key, part in (("W", weights), ("b", biases)) for k, a in enumerate(part)
    }
    np.savez(folder / "drag.npz", **arrays)
    return {
        "name": "spring",
        "dt": 0.01,
        "networks": {"drag": {"file": str(folder / "drag.npz"), "activation": "tanh", **keys}},
        "inputs": {"push": {"range": [-1, 1]}},
        "states": {
            "x": {"rate": "v", "range": [-4, 4], "initial_std": 0.1},
            "v": {"rate": "push - 4 * x - v + drag([x, v])", "noise_std": 0.1, "range": [-8, 8]},
        },
        "sensors": {"ruler": {"measures": "x", "noise_std": 0.01}},
        "estimator": {"kind": kind},
    }


@pytest.mark.parametrize("kind", ["mhe", "luenberger"])
def test_a_loaded_term_acts_as_its_formula_and_outlives_its_file(kind, tmp_path):
    spec = spring(tmp_path, kind, (2, 30, 1))
    rtobs.design(rtobs.Model.from_dict(spec)).save(tmp_path / "design.json")
    (tmp_path / "drag.npz").unlink()
    design = rtobs.Design.load(tmp_path / "design.json")
    log = rtobs.simulate(design.model, seed=1, rows=300)
    if kind == "luenberger":
        assert design.verify().decay_rate > 0 and rtobs.run_hil(design, log=log).passed
        return
    (inner, outer), (offsets, last) = layers(2, 30, 1, scale=0.5)
    neurons = zip(outer[0], inner, offsets, strict=True)
    formula = " + ".join(f"{o} * tanh({a} * x + {b} * v + {c})" for o, (a, b), c in neurons)
    spec["states"]["v"]["rate"] = f"push - 4 * x - v + {formula} + {last[0]}"
    written = rtobs.design(rtobs.Model.from_dict(spec | {"networks": {}}))
    np.testing.assert_allclose(
        rtobs.estimate(design, log).x, rtobs.estimate(written, log).x, atol=2e-3
    )


def test_a_large_term_stays_a_loop_in_a_filter(tmp_path):
    spec = spring(tmp_path, "ekf", (6, 32, 32, 6))
    spec["define"] = {"all": "drag(x, v, push, x * v, sin(x), 1)"}
    spec["states"]["v"]["rate"] = "push - 4 * x - v + all[0] - all[5]"
    design = rtobs.design(rtobs.Model.from_dict(spec))
    assert print_c(design.program()).source.count("\n") < 4000
    assert rtobs.run_hil(design, steps=20).passed


def test_beyond_its_limits_a_term_is_held_and_flagged(tmp_path):
    spec = spring(tmp_path, "ekf", (2, 3, 1), limits=[[-1, 1], [-2, 2]])
    spec["outputs"] = {"force": "drag(x, v)"}
    runtime = rtobs.Runtime(rtobs.design(rtobs.Model.from_dict(spec)))
    for x, is_beyond in ((0.5, False), (3.0, True)):
        runtime.reset([x, 0.0])
        runtime.predict([0.0])
        assert bool(runtime.status & rtobs.Status.BEYOND_TRAINING) == is_beyond
        expected = forward(*layers(2, 3, 1, scale=0.5), np.array([min(x, 1), 0]))
        assert runtime.call("outputs", [0.0], [x, 0.0])[0] == pytest.approx(expected, abs=1e-6)


def test_a_wrong_count_of_arguments_is_named(tmp_path):
    with pytest.raises(rtobs.InputError, match=r"states.v.rate: drag takes 3 number"):
        rtobs.Model.from_dict(spring(tmp_path, "ekf", (3, 3, 1)))

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtobs.codegen import ops
from rtobs.codegen.c_printer import print_c
from rtobs.codegen.dense import dense, entries, layer
from rtobs.codegen.expr import INT, as_exprs, symbol
from rtobs.codegen.graph import evaluate
from rtobs.codegen.names import c_prefix, comment, distinct_constants
from rtobs.codegen.numba_printer import Compiled
from rtobs.codegen.precision import FLOAT32, FLOAT64
from rtobs.codegen.program import Program
from rtobs.hil.calls import Calls
from rtobs.hil.session import run_on_board
from support.boards import needs
from support.host_c import COMPILER, STRICT, ZIG, HostC, assert_same_bits, write_c
from support.operations import every_operation, operations_program


@pytest.mark.parametrize("precision", [FLOAT32, FLOAT64], ids=lambda p: p.name)
def test_every_operation_agrees_across_backends_and_with_numpy(precision, tmp_path):
    rng, program = np.random.default_rng(0), operations_program(precision)
    ordinary = precision.round(rng.normal(0, 2, (500, 2)))
    patterns = rng.integers(0, 2**precision.bits, (3000, 2), dtype=f"uint{precision.bits}")
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, precision.smallest_normal / 3, 1, 4]
    pairs = np.stack(np.meshgrid(special, special), -1).reshape(-1, 2)
    inputs = np.concatenate([ordinary, pairs], dtype=precision.dtype)
    inputs = np.concatenate([inputs, patterns.view(precision.dtype)])
    compiled = Compiled(program)
    _, (results,) = compiled.run("run", compiled.new_state(), len(inputs), inputs)
    a, b = symbol("a"), symbol("b")
    expected = evaluate(every_operation(a, b), {a: ordinary[:, 0], b: ordinary[:, 1]})
    tolerance = 2000 * precision.roundoff
    np.testing.assert_allclose(results[:500].T, expected, rtol=tolerance, atol=tolerance)
    builds = [
        (COMPILER, ["-std=c99", "-O0", "-DEVERY_PORTABLE"]),
        (COMPILER, ["-std=gnu11", "-O3", "-march=native"]),  # Would fuse, were it not pinned.
        (ZIG, ["-x", "c++", "-O2", "-march=native"]),
    ]
    for compiler, flags in builds:
        host = HostC(program, tmp_path, flags, compiler)
        assert_same_bits(host.run("run", host.new_state(), len(inputs), inputs)[1][0], results)


def test_loops_both_ways_over_stage_data_solve_a_tridiagonal_system(tmp_path):
    size, program = 12, Program("sweeps", FLOAT64)
    stages, solves = program.state("stages", size, 2), program.state("solves", kind=INT)

    def solve(diagonal, right, x):
        last = program.local("last", 2, initial=0.0)
        with program.loop(size) as k:
            pivot = diagonal[k] - last[0]
            with program.when(pivot < 3):
                program.flag(2)
            last.write([1 / pivot, (right[k] - last[1]) / pivot])
            stages.at(k).write(last.read())
        after = program.local("after", initial=0.0)
        with program.loop(size, reverse=True) as k:
            after.set(stages[k, 1] - stages[k, 0] * after.get())
            x[k] = after.get()
        solves.set(solves.get() + 1)

    program.function("solve", solve, {"diagonal": size, "right": size}, {"x": size})
    right = np.random.default_rng(0).normal(size=size)
    for backend in (Compiled(program), HostC(program, tmp_path)):
        state = backend.new_state()
        for middle, flags in ((4.0, 0), (3.0, 2)):
            matrix = middle * np.eye(size) + np.eye(size, k=1) + np.eye(size, k=-1)
            status, (x,) = backend.call("solve", state, np.diag(matrix), right)
            np.testing.assert_allclose(x, np.linalg.solve(matrix, right))
            assert status == flags
        assert state["solves"] == 2


def test_a_large_callee_is_called_and_its_flags_and_writes_are_seen(tmp_path):
    program = Program("calls", FLOAT64)
    total = program.state("total")

    def large(v):
        total.set(total.get() + ops.total(ops.sin(v[0] + k) for k in range(200)))
        program.flag(4)

    def outer(v, r):
        r[0] = total.get()
        program.call(callee, v.part(1, 1))
        r[1] = total.get()
        program.flag(1)

    callee = program.function("large", large, {"v": 1}, public=False)
    program.function("outer", outer, {"v": 2}, {"r": 2})
    assert "calls_large(s, &v[1])" in print_c(program).source
    for backend in (Compiled(program), HostC(program, tmp_path)):
        status, (r,) = backend.call("outer", backend.new_state(), [0.0, 0.5])
        assert status == 5
        np.testing.assert_allclose(r, [0, np.sin(0.5 + np.arange(200)).sum()], atol=1e-12)


@pytest.mark.parametrize("shape", [(2, 4), (3, 4), (18, 1), (17, 16), (5, 43), (35, 27)])
def test_dense_layers_match_numpy(shape, tmp_path):
    rng, program = np.random.default_rng(0), Program("layer", FLOAT32)
    weights, v = rng.normal(size=shape), rng.normal(size=(50, shape[1]))

    def trace(v, r):
        r.write(dense(program, weights, v.read(), ops.tanh))

    program.function("run", trace, {"v": shape[1]}, {"r": shape[0]})
    backends = Compiled(program), HostC(program, tmp_path)
    results = [backend.run("run", backend.new_state(), 50, v)[1][0] for backend in backends]
    assert_same_bits(*results)
    np.testing.assert_allclose(results[0], np.tanh(v @ weights.T), atol=1e-5)


@pytest.mark.parametrize("size", [0.05, 0.15, 0.4, 3.0])
def test_layers_that_share_a_loop_match_numpy_even_where_every_neuron_saturates(size):
    rng, program = np.random.default_rng(0), Program("layers", FLOAT32)
    shapes = (16, 2), (18, 17), (5, 19), (3, 8)
    first, second, third, last = (size * rng.uniform(-1, 1, shape) for shape in shapes)
    second[0, :-1], second[0, -1] = size * np.sign(first[:, 0]), size  # This sum reaches its bound.
    v = np.r_[rng.normal(size=(50, 2)), [[1e9, 0], [-1e9, 0]]]

    def trace(v, r):
        one, w = as_exprs([1.0]), layer(program, first, [v.read()], ops.tanh)
        w = layer(program, second, [w, one], ops.tanh)
        w = layer(program, third, [w, one], ops.sigmoid)
        r.write(entries(layer(program, last, [v.read() * 1e-9, w, one])))

    program.function("run", trace, {"v": 2}, {"r": 3})
    compiled, ones = Compiled(program), np.ones(len(v))
    _, (result,) = compiled.run("run", compiled.new_state(), len(v), v)
    w = np.tanh(np.c_[np.tanh(v @ first.T), ones] @ second.T)
    w = 1 / (1 + np.exp(-np.c_[w, ones] @ third.T))
    np.testing.assert_allclose(result, np.c_[v * 1e-9, w, ones] @ last.T, atol=2e-5 * size)


def test_rounding_errors_and_nan_tests_are_not_simplified_away():
    program = Program("careful", FLOAT32)

    def trace(v, r):
        r.write([(v[0] + v[1] - v[0]) - v[1], ops.select(ops.is_nan(v[2]), 1.0, 0.0), v[2] - v[2]])

    program.function("run", trace, {"v": 3}, {"r": 3})
    compiled = Compiled(program)
    _, (r,) = compiled.call("run", compiled.new_state(), [2.0**30, 1, np.nan])
    np.testing.assert_array_equal(r, [-1, 1, np.nan])


def test_a_value_cannot_leave_its_loop():
    program = Program("leak", FLOAT32)

    def trace(v, r):
        with program.loop(2) as k:
            inside = v[k]
        r[0] = inside

    program.function("run", trace, {"v": 2}, {"r": 1})
    with pytest.raises(ValueError, match="left its loop"):
        print_c(program)


def test_wrong_shapes_are_refused_before_any_memory_is_touched():
    compiled = Compiled(operations_program(FLOAT32))
    with pytest.raises(ValueError, match="shape"):
        compiled.run("run", compiled.new_state(), 10, np.zeros((9, 2)))


@pytest.mark.parametrize("flag", ["-ffast-math", "-ffinite-math-only"])
def test_fast_math_is_refused(flag, tmp_path):
    source = write_c(operations_program(FLOAT32), tmp_path)
    command = [*COMPILER, *STRICT, flag, "-c", source, "-o", tmp_path / "o.o"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and "without fast-math" in done.stderr


def test_keils_default_mode_is_refused(tmp_path):
    source = write_c(operations_program(FLOAT32), tmp_path)
    command = [*COMPILER, "-D__ARMCC_VERSION=6220000", "-c", source, "-o", tmp_path / "o.o"]
    assert "-ffp-mode=full" in subprocess.run(command, capture_output=True, text=True).stderr
    subprocess.run([*command, "-DEVERY_FP_MODE_FULL"], check=True)


@needs("gcc")
def test_gcc_neither_fuses_vectors_nor_shortens_constants(tmp_path):
    program = Program("alternating", FLOAT64)

    def run(v, r):
        a = v.read()
        r.write([a[0] * a[2] - a[4], a[1] * a[3] + a[5], 0.1 * a[6]])

    program.function("run", run, {"v": 7}, {"r": 3})
    flags = ["-O3", "-ftree-slp-vectorize", "-march=native", "-fsingle-precision-constant"]
    host, v = HostC(program, tmp_path, flags), np.random.default_rng(0).normal(size=(200, 7))
    a = v.T
    expected = np.c_[a[0] * a[2] - a[4], a[1] * a[3] + a[5], 0.1 * a[6]]
    assert_same_bits(host.run("run", host.new_state(), len(v), v)[1][0], expected)


def test_printed_c_is_the_same_in_another_process():
    script = (
        "import sys; sys.path[:0] = sys.argv[1:]; from test_printers import *;"
        "print(print_c(operations_program(FLOAT32)).fingerprint)"
    )
    folders = [Path(__file__).parent, Path(__file__).parent.parent]
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", script, *folders], env=environment)
    assert int(printed) == print_c(operations_program(FLOAT32)).fingerprint


@given(st.lists(st.text(min_size=1), max_size=5), st.text("*/?\\\n a"))
def test_any_text_is_safe_in_c(names, text):
    constants = distinct_constants(names)
    assert len(set(constants)) == len(names)
    assert all(f"P_{name}".isidentifier() and name.isascii() for name in constants)
    assert all(c_prefix(name).isidentifier() for name in names)
    assert not any(mark in comment(text) for mark in ("*/", "/*", "??", "\n"))


def test_inlining_a_call_changes_no_bit():
    program = Program("halves", FLOAT32)
    kept = program.state("kept")
    first = program.function("first", lambda v: kept.set(0.1 * v[0]), {"v": 1})
    second = program.function("second", lambda r: r.write(0.3 * kept.get()), None, {"r": 1})

    def both(v, r):
        program.call(first, v)
        program.call(second, r)

    program.function("both", both, {"v": 1}, {"r": 1})
    compiled, v = Compiled(program), np.random.default_rng(0).normal(size=(100, 1)).astype("f4")
    _, (r,) = compiled.run("both", compiled.new_state(), 100, v)
    assert_same_bits(r, np.float32(0.3) * (np.float32(0.1) * v))


@pytest.mark.parametrize(("precision", "board"), [(FLOAT32, "cortex-m4f"), (FLOAT64, "cortex-m7")])
def test_block_loads_give_the_same_bits_on_arm(precision, board):
    rng, program = np.random.default_rng(0), Program("blocks", precision)

    def trace(v, r):
        layer = v.read()
        for width in (5, 19, 23, 7, 2):
            layer = dense(program, rng.normal(size=(width, len(layer))), layer, ops.tanh)
        r.write(layer - [0.3, 0.7] * layer[::-1] + [ops.exp(layer[0]), ops.sqrt(abs(layer[1]))])

    program.function("run", trace, {"v": 3}, {"r": 2})
    assert "BLOCKS_LOAD" in print_c(program).source
    assert run_on_board(program, [Calls({"run": (rng.normal(size=(100, 3)),)})], board).matches

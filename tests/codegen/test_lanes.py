import numpy as np
import pytest

from rtobs.codegen import ops
from rtobs.codegen.numba_printer import Compiled
from rtobs.codegen.precision import FLOAT32, FLOAT64
from rtobs.codegen.program import Program
from support.host_c import HostC, assert_same_bits


@pytest.mark.parametrize(("size", "precision"), [(7, FLOAT64), (29, FLOAT32)])
def test_lanes_do_what_a_loop_does_along_rows_and_columns(size, precision, tmp_path):
    program = Program("lanes", precision)

    def trace(given, result):
        a, b = given.part(0, size, size), result.part(0, size, size)
        with program.loop(size) as j, program.lanes(size) as i:
            b[i, j] = ops.select(a[j, j] > 0, -a[i, j], a[i, j] / a[j, j])
        with program.loop(size) as j, program.lanes(size, below=j) as i:
            b[j, i] = b[j, i] * a[i, j] - 0.1

    program.function("run", trace, {"given": size**2}, {"result": size**2})
    a = np.random.default_rng(0).normal(size=(size, size)).astype(precision.dtype)
    expected = np.where(a.diagonal() > 0, -a, a / a.diagonal())
    expected = np.where(np.tri(size, k=-1), expected * a.T - 0.1, expected)
    for backend in (Compiled(program), HostC(program, tmp_path)):
        _, (result,) = backend.call("run", backend.new_state(), a.ravel())
        assert_same_bits(result, expected.ravel())


def test_lanes_that_store_to_one_place_are_refused():
    program = Program("shared", FLOAT32)

    def trace(given, total):
        with program.lanes(4) as i:
            total[0] = total[0] + given[i]

    program.function("run", trace, {"given": 4}, {"total": 1})
    with pytest.raises(ValueError, match="store to one place"):
        Compiled(program)

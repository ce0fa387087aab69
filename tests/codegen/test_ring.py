import numpy as np
import pytest

from rtobs.codegen.numba_printer import Compiled
from rtobs.codegen.precision import FLOAT32
from rtobs.codegen.program import Program
from rtobs.codegen.ring import Ring


@pytest.mark.parametrize("size", [1, 5])
def test_a_ring_is_a_delay_line_for_fixed_and_varying_ages(size):
    program = Program("line", FLOAT32)
    ring, rows = Ring(program, size, "newest", ""), program.state("rows", size)

    def step(given, past):
        ring.advance()
        rows[ring.slot()] = given[0]
        past.write([rows[ring.slot(age)] for age in (size - 1, program.as_index(given[1]))])

    program.function("step", step, inputs={"given": 2}, outputs={"past": 2})
    compiled, count = Compiled(program), np.arange(1, 41)
    ages = np.random.default_rng(0).integers(size, size=40)
    _, (past,) = compiled.run("step", compiled.new_state(), 40, np.c_[count, ages])
    np.testing.assert_array_equal(past, np.c_[count - (size - 1), count - ages].clip(0))

"""Stores may wait for their block, but never past a load that could see them."""

import numpy as np

from rtobs.codegen.c_printer import print_c
from rtobs.codegen.expr import INT
from rtobs.codegen.precision import FLOAT32
from rtobs.codegen.program import Program
from rtobs.hil.calls import Calls
from rtobs.hil.session import run_on_board


def test_blocks_keep_the_order_of_loads_and_stores_that_may_meet():
    program = Program("moves", FLOAT32)
    rows, place = program.state("rows", 24), program.constants("places", [0, 2, 5], kind=INT)

    def run(given, found):
        rows.write(np.tile(given.read(), 3))
        with program.loop(3) as k:
            for i in range(8):  # Each may read what the one before has just written.
                rows[i + 1] = rows[place[k] + i] * 3 + 1
            for i in range(8):
                rows[place[k] + 10 + i] = rows[place[k] + 10 + i] * 2 - given[0]
        found.write(rows.read() + 1)

    program.function("run", run, {"given": 8}, {"found": 24})
    given = np.arange(8.0)
    expected = np.tile(given + 1, 3)
    for first in (0, 2, 5):
        for i in range(8):
            expected[i + 1] = expected[first + i] * 3 + 1
        expected[first + 10 : first + 18] = expected[first + 10 : first + 18] * 2 - 1
    done = run_on_board(program, [Calls.once("run", given + 1)])
    assert "MOVES_READ8(&s->rows" in print_c(program).source
    assert done.matches
    np.testing.assert_array_equal(done.outputs("run")[0][0], expected + 1)

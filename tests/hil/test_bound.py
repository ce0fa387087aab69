from dataclasses import replace

import numpy as np
import pytest

from rtobs.codegen import ops
from rtobs.codegen.c_printer import print_c
from rtobs.codegen.expr import INT
from rtobs.codegen.precision import FLOAT32
from rtobs.codegen.program import Program
from rtobs.hil.board import load_board
from rtobs.hil.bound import call_bound
from rtobs.hil.build import Build
from rtobs.hil.calls import Calls
from rtobs.hil.cycles import priced_code
from rtobs.hil.knowledge import Unbounded
from rtobs.hil.session import emulate
from support.boards import counter, needs

SWITCHES = 6
EVERY_PATH = (np.arange(2**SWITCHES)[:, None] >> np.arange(SWITCHES) & 1).astype(float)


def bound(build, *functions):
    code = priced_code(build.firmware, build.board.core)
    names = (f"{build.library.name}_{function}" for function in functions)
    return call_bound(code, build.board.flash_wait_states, *names)


def cycles(build, function, rows, cold):
    emulator, target = emulate(build, [])
    if cold:
        emulator.meter.keep_cold()
    target.run(Calls({function: [rows]}))
    return emulator.take_calls()[:, 2]


def random_program(seed, functions):
    """Nested loops, tables and branches. Each branch has an input of its own as its switch."""
    program = Program("random", FLOAT32)
    for number in range(functions):

        def step(v, r, number=number):
            rng, unused = np.random.default_rng([seed, number]), list(range(SWITCHES))
            total = program.local("total", initial=v[0] + 0.3)
            table = program.constants("table", rng.uniform(0.5, 1, 256))

            def body(depth, index):
                for choice in rng.integers(4, size=rng.integers(2, 4)):
                    if choice == 0 and depth < 3:
                        with program.loop(int(rng.integers(2, 12)), bool(rng.integers(2))) as turn:
                            body(depth + 1, index + turn * int(rng.integers(1, 8)))
                    elif choice == 1 and unused:
                        with program.when(v[unused.pop()] > 0.5):
                            body(depth + 1, index)
                        if rng.integers(2):
                            with program.otherwise():
                                body(depth + 1, index)
                    else:
                        for weight in rng.uniform(0.1, 0.4, rng.integers(1, 12)):
                            total.set(total.get() * float(weight) + table[index])
                        total.set(1 / (1 + ops.sqrt(total.get())))

            body(0, 0)
            r[0] = total.get()

        program.function(f"f{number}", step, {"v": SWITCHES}, {"r": 1})
    return program


@pytest.mark.parametrize(
    ("seed", "board", "compiler"),
    [
        (0, "cortex-m4f", None),
        (1, "cortex-m7", None),
        (2, "cortex-m33", None),
        pytest.param(3, "cortex-m4f", "arm-none-eabi-gcc", marks=needs("arm-none-eabi-gcc")),
    ],
)
def test_no_path_of_a_random_program_outlasts_the_bound_and_one_comes_close(seed, board, compiler):
    build = Build(random_program(seed, 3), load_board(board), compiler)
    for name in build.program.functions:
        warm, cold = (cycles(build, name, EVERY_PATH, cold).max() for cold in (False, True))
        assert warm <= cold <= bound(build, name) <= 1.2 * cold


@pytest.mark.parametrize("may_be_overwritten", [False, True])
def test_a_second_call_is_spared_only_the_work_that_the_first_rules_out(may_be_overwritten):
    program = Program("pair", FLOAT32)
    pending = program.state("pending", 2, kind=INT)

    def first(v, r):
        pending[0] = 0
        if may_be_overwritten:
            pending[program.as_index(v[0])] = 1
        r[0] = v[0]

    def second(v, r):
        r[0] = v[0]
        with program.when(pending[0] > 0), program.loop(50):
            r[0] = ops.sqrt(r[0])

    for work in (first, second):
        program.function(work.__name__, work, {"v": 1}, {"r": 1})
    build = Build(program, load_board())
    alone = [bound(build, name) for name in program.functions]
    together = bound(build, "first", "second")
    assert together == (sum(alone) if may_be_overwritten else alone[1]) > 700


def written_in_c(board, statements):
    """Code that the printer would not write. `n` is the input's bits; `sink` is volatile."""
    program = Program("own", FLOAT32)
    program.function("run", lambda v, r: r.write([v[0]]), {"v": 1}, {"r": 1})
    library = print_c(program)
    head, tail = library.source.rsplit("return ", 1)
    bits = "union { float f; uint32_t u; } in; volatile uint32_t sink = 1; in.f = v[0];"
    source = f"{head}{{ {bits} {{ uint32_t n = in.u; {statements} }} }} return {tail}"
    return Build(program, load_board(board), library=replace(library, source=source))


INTEGER_LOOPS = """
    for (int i = 0; i < 40; i++) {
        for (int j = i; j > 2; j -= 3) sink += (uint32_t)((int64_t)(int32_t)n * j >> 20);
        if (n == 0x3f800000u + (uint32_t)i) break;
        if (n & 1u) sink = sink * sink + 7u;
    }
"""


@pytest.mark.parametrize("board", ["cortex-m0plus", "rv32imc", "cortex-m4f"])
def test_integer_code_with_a_triangular_loop_and_an_early_exit_is_bounded(board):
    build = written_in_c(board, INTEGER_LOOPS)
    words = np.array([0x3F80_0000, 0x3F80_0011, 0x4000_0000, 0x4000_0001], np.uint32)
    runs = cycles(build, "run", words.view(np.float32)[:, None], cold=True)
    assert runs[0] < runs[1] < runs[2] < runs[3] <= bound(build, "run") <= 1.3 * runs[3]


@pytest.mark.parametrize(
    "statements",
    [
        "for (uint32_t i = 0; i < n >> 24; i++) sink++;",
        # The count is known until a store, at an index that the data choose, may change it.
        "volatile uint32_t counts[2] = {3, 3}; counts[n & 1u] = 9;"
        " for (uint32_t i = 0; i < counts[0]; i++) sink++;",
    ],
)
def test_a_loop_that_the_data_count_has_no_bound_and_is_named(statements):
    with pytest.raises(Unbounded, match="a loop in own_run depends on the data"):
        bound(written_in_c("cortex-m4f", statements), "run")


def test_software_floating_point_has_no_bound():
    with pytest.raises(Unbounded, match="in software"):
        bound(Build(counter(), load_board("rv32imc")), "step")


def straight(lines):
    """So many lines of flash, each of four wide instructions of one cycle."""
    return written_in_c("cortex-m4f", f'__asm__ volatile(".rept {4 * lines}; nop.w; .endr");')


def test_code_runs_from_the_cache_while_it_fits_and_then_at_the_speed_of_flash():
    for lines, warm_per_line in ((50, 4), (200, 6)):
        build, rows = straight(lines), np.zeros((3, 1))
        warm, cold = (cycles(build, "run", rows, cold)[-1] for cold in (False, True))
        assert 0 < warm - warm_per_line * lines < 30 and 0 < cold - 6 * lines < 30
        assert bound(build, "run") == cold


def test_a_table_beyond_the_data_cache_waits_once_for_each_line():
    def cost(words):
        table = f'static const volatile int __attribute__((section(".rodata.t"))) t[{words}];'
        loop = f"for (int i = 0; i < {words}; i++) sink = (uint32_t)t[i];"
        build = written_in_c("cortex-m4f", table + loop)
        emulator, _ = emulate(build, [Calls({"run": [np.zeros((3, 1))]})])
        _, without_waits, with_them = emulator.take_calls()[-1]
        return with_them - without_waits

    assert cost(16) == 0 and cost(400) == pytest.approx(5 * 400 / 4, abs=10)


def test_wait_states_follow_the_clock_unless_a_board_states_them():
    board = load_board()
    waits = [board.overridden(clock_mhz=mhz).flash_wait_states for mhz in (16, 30, 31, 84, 168)]
    assert waits == [0, 0, 1, 2, 5]  # ST's table for an STM32F4 at 3.3 V.
    assert board.overridden(flash_wait_states=3).overridden(clock_mhz=20).flash_wait_states == 3

import numpy as np
import pytest

from rtobs.base.errors import CheckFailed, InputError
from rtobs.codegen.precision import FLOAT32, FLOAT64
from rtobs.codegen.program import Program
from rtobs.hil.board import load_board
from rtobs.hil.build import Build
from rtobs.hil.calls import Calls
from rtobs.hil.firmware import firmware_sources
from rtobs.hil.session import run_on_board
from rtobs.hil.toolchain import run_tool
from support.boards import arithmetic, awkward_pairs, counter, counting, edited_board, needs
from support.host_c import assert_same_bits

BUILT_IN = ["cortex-m0plus", "cortex-m4f", "cortex-m7", "cortex-m33", "rv32imc", "host"]


def assert_ieee(run, pairs):
    assert run.matches, run.error or run.first_mismatch
    assert run.greeting.arithmetic == 0
    a, b = pairs.T
    with np.errstate(all="ignore"):
        expected = np.column_stack([a + b, a - b, a * b, a / b, np.sqrt(a)])
    assert_same_bits(run.outputs("run")[0][:, :5], expected)


@pytest.mark.parametrize("precision", [FLOAT32, FLOAT64], ids=lambda p: p.name)
@pytest.mark.parametrize("board", BUILT_IN)
def test_every_board_gives_the_bits_of_python_and_of_numpy(board, precision):
    pairs = awkward_pairs(precision, 400)
    assert_ieee(run_on_board(arithmetic(precision), [Calls({"run": [pairs]})], board), pairs)


@needs("arm-none-eabi-gcc")
@pytest.mark.parametrize("precision", [FLOAT32, FLOAT64], ids=lambda p: p.name)
@pytest.mark.parametrize("board", ["cortex-m0plus", "cortex-m4f"])
def test_the_users_gcc_replaces_zig(board, precision):
    pairs = awkward_pairs(precision, 400)
    calls = [Calls({"run": [pairs]})]
    run = run_on_board(arithmetic(precision), calls, board, compiler="arm-none-eabi-gcc")
    assert_ieee(run, pairs)
    assert "gcc" in run.build.toolchain.version and 1000 < run.flash_bytes < 20_000


def test_a_target_that_flushes_subnormals_is_caught(tmp_path):
    board = edited_board(tmp_path, "cortex-m4f", "rtobs_cortex_m.c", '"r"(0)', '"r"(1 << 24)')
    pairs = [[1.0, 2.0], [1e-30, 1e-10], [3.0, 4.0]]
    run = run_on_board(arithmetic(FLOAT32), [Calls({"run": [pairs]})], board)
    assert (run.matches, run.mismatches) == (False, 1)
    assert (run.first_mismatch.row, run.first_mismatch.place) == (1, "r[2]")


def test_status_flags_arrive_whole():
    run = run_on_board(counter(), [Calls.once("init"), Calls({"step": [[[0, 0], [0, 1e5]]]})])
    assert run.matches and run.status("step").tolist() == [0, 0x4000_0001]


def shuffler(size):
    program = Program("shuffler", FLOAT32)
    table = program.constants("table", np.arange(size) + 0.5)

    def run(v, r):
        scratch = program.local("scratch", size)
        with program.loop(size) as k:
            scratch[k] = v[k] * table[k]
        with program.loop(size) as k:
            r[k] = scratch[size - 1 - k]

    program.function("run", run, {"v": size}, {"r": size})
    return program


@pytest.mark.parametrize("board", ["cortex-m4f", "rv32imc"])
def test_flash_and_stack_grow_with_tables_and_locals_and_frames_grow_to_fit(board):
    small, large = (
        run_on_board(shuffler(size), [Calls({"run": [np.ones((3, size))]})], board)
        for size in (100, 1500)
    )
    assert small.matches and large.matches
    assert 400 <= small.stack_bytes < 520 and 6000 <= large.stack_bytes < 6120
    assert large.flash_bytes - small.flash_bytes == pytest.approx(4 * 1400, abs=64)


@pytest.mark.parametrize(
    "base", ["cortex-m4f", "rv32imc", pytest.param("stm32f405", marks=needs("qemu-system-arm"))]
)
def test_a_stack_overflow_is_named(base, tmp_path):
    (tmp_path / "mine.toml").write_text(f'base = "{base}"\nmemory = {{ stack_bytes = 2048 }}')
    run = run_on_board(shuffler(1500), [Calls.once("run", np.ones(1500))], tmp_path / "mine.toml")
    assert run.error.cause == "fault" and "stack overflow" in str(run.error)


def test_firmware_too_large_for_the_board_fails_with_advice(tmp_path):
    (tmp_path / "tiny.toml").write_text('base = "cortex-m4f"\nmemory = { flash_bytes = 4096 }')
    with pytest.raises(CheckFailed, match="does not fit tiny"):
        run_on_board(shuffler(1500), [], tmp_path / "tiny.toml")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('base = "cortex-m4"', "Did you mean 'cortex-m4f'"),
        ('base = "host"\nclock_mz = 4', "Did you mean 'clock_mhz'"),
        ('base = "cortex-m4f"\nclock_mhz = nan', "clock_mhz"),
        ('base = "cortex-m4f"\ncore = "z80"', "core: unknown"),
        ('base = "cortex-m4f"\nsources = ["uart.c"]', "'uart.c' is not beside"),
        ('sources = ["rtobs_boot.c"]\ncore = "cortex-m7"', "memory: is missing"),
        ("base = ", "not valid TOML"),
    ],
)
def test_a_bad_board_file_names_the_file_and_the_key(text, complaint, tmp_path):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=rf"mine\.toml: .*{complaint}"):
        load_board(tmp_path / "mine.toml")


def test_a_board_file_saved_on_windows_is_the_same_board(tmp_path):
    (tmp_path / "mine.toml").write_bytes(b'\xef\xbb\xbfbase = "cortex-m7"\r\nclock_mhz = 480\r\n')
    board = load_board(tmp_path / "mine.toml")
    assert (board.core, board.clock_mhz, board.tested) == ("cortex-m7", 480, "not by rtobs")


def test_wrong_calls_are_refused_by_name():
    with pytest.raises(InputError, match="Did you mean 'step'"):
        run_on_board(counter(), [Calls.once("stop")], "host")
    with pytest.raises(InputError, match=r"shapes \[\(4, 2\)\], not \[\(4, 3\)\]"):
        run_on_board(counter(), [Calls({"step": [np.zeros((4, 3))]})], "host")
    with pytest.raises(InputError, match="real hardware"):
        run_on_board(counter(), counting(1), "nucleo-f446re")


@pytest.mark.parametrize("system", ["x86_64-windows-gnu", "aarch64-macos"])
def test_the_host_port_compiles_for_other_systems(system, tmp_path):
    build = Build(counter(), load_board("host"))
    for name, text in firmware_sources(build.program, build.library, build.board).items():
        (tmp_path / name).write_text(text)
    command = [*build.toolchain.command, "-target", system, "-Wall", "-Werror"]
    run_tool([*command, "-c", "rtobs_host.c", "-o", "port.o"], tmp_path)
    assert b"rtobs_clock_now" in (tmp_path / "port.o").read_bytes()

"""Ports with the faults of real boards: each must be named, and no time believed."""

import sys
from pathlib import Path

import pytest

from rtobs.base.errors import InputError
from rtobs.hil import link
from rtobs.hil.board import load_board
from rtobs.hil.build import Build
from rtobs.hil.latency import Latency
from rtobs.hil.probes import arithmetic_fault
from rtobs.hil.session import run_build, run_on_board
from rtobs.targets.hil import run_hil
from support.boards import counter, counting, edited_board, needs
from support.serial_device import Device

DESIGN = Path(__file__).parent.parent / "stored" / "luenberger.json"
NOW = "(uint32_t)now.tv_sec * 1000000000u + (uint32_t)now.tv_nsec"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (NOW, f"0u - ({NOW})", "counts down"),
        (NOW, f"({NOW}) & 0xffffffu", "wraps before"),
        (NOW, f"({NOW}) / 8u", "runs at about"),
        ("*hertz = 1000000000u", "*hertz = 1000000u", "runs at no less than"),
    ],
)
def test_a_wrong_clock_times_nothing(old, new, words, tmp_path, monkeypatch):
    monkeypatch.setattr("rtobs.hil.probes._LONGEST_CHECK", 0.2)
    board = edited_board(tmp_path, "host", "rtobs_host.c", old, new)
    (failure,) = run_hil(DESIGN, board=board, steps=50).failures
    assert failure.startswith("Latency") and words in failure


def test_firmware_without_the_probes_is_served_and_its_calls_are_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(link, "_WITH_PROBES", b"")
    run = run_on_board(counter(), counting(50), "host")
    assert run.matches and run.greeting.arithmetic is None and not Latency(run).clock_fault
    board = edited_board(tmp_path, "host", "rtobs_host.c", NOW, f"0u - ({NOW})")
    assert "counts down" in Latency(run_on_board(counter(), counting(50), board)).clock_fault


@pytest.mark.parametrize(
    ("fpscr", "words"), [("1 << 24", "flushes subnormal"), ("3 << 22", "does not round")]
)
def test_a_wrong_mode_of_the_fpu_is_named(fpscr, words, tmp_path):
    board = edited_board(tmp_path, "cortex-m4f", "rtobs_cortex_m.c", '"r"(0)', f'"r"({fpscr})')
    checks = run_hil(DESIGN, board=board, steps=50).page.checks
    (detail,) = (check.detail for check in checks if check.name == "Arithmetic")
    assert words in detail and "NaN" not in detail and "fuses" not in detail


@needs("arm-none-eabi-gcc")
def test_routines_that_take_nan_for_infinity_are_named(tmp_path):
    (tmp_path / "rom.c").write_text(
        "unsigned __real___aeabi_fadd(unsigned a, unsigned b);\n"
        "unsigned __wrap___aeabi_fadd(unsigned a, unsigned b) {\n"
        "    return __real___aeabi_fadd(a << 1 > 0xff000000u ? a & 0xff800000u : a, b);\n}\n"
    )
    sources = [path.name for path in load_board("cortex-m0plus").sources]
    (tmp_path / "rom.toml").write_text(f'base = "cortex-m0plus"\nsources = {[*sources, "rom.c"]}')
    build = Build(counter(), load_board(tmp_path / "rom.toml"), "arm-none-eabi-gcc")
    build.toolchain.command.append("-Wl,--wrap=__aeabi_fadd")
    fault = arithmetic_fault(run_build(build, counting(3)).greeting.arithmetic, 32)
    assert "NaN" in fault and "pico_set_float_implementation" in fault


@needs("arm-none-eabi-gcc")
def test_gcc_builds_a_design_with_loops_that_fill_and_copy():
    design = DESIGN.with_name("adaptive.json")
    assert run_hil(design, compiler="arm-none-eabi-gcc", steps=5).summary["mismatches"] == 0


def test_a_slow_boot_is_not_blamed_on_the_baud_rate():
    noise = "import os, sys; os.write(1, bytes(range(128, 200))); sys.stdin.buffer.read()"
    board = load_board("host")
    assert board.boot_seconds > 10
    with Device([sys.executable, "-Sc", noise]) as device:
        run = run_on_board(counter(), [], board.overridden(boot_seconds=1.5), device.port)
    assert run.error.cause == "silent" and "raise boot_seconds" in str(run.error)


@pytest.mark.parametrize(("baud", "words"), [(3_000_000, "below 16"), (300, "16 bits")])
def test_a_baud_rate_that_the_stm32_cannot_make_does_not_build(baud, words):
    with pytest.raises(InputError, match=words):
        Build(counter(), load_board("nucleo-f446re").overridden(baud=baud)).firmware  # noqa: B018

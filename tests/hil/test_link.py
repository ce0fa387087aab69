"""The link, on a real pseudo-terminal, against the real server."""

import sys

import numpy as np
import pytest

from rtobs.base.errors import InputError
from rtobs.hil import emulator, link, messages
from rtobs.hil.board import load_board
from rtobs.hil.build import Build
from rtobs.hil.ports import open_port
from rtobs.hil.session import run_build, run_on_board
from support.boards import counter, counting, edited_board, needs
from support.serial_device import Device


@pytest.fixture(scope="module")
def build():
    return Build(counter(), load_board("host"))


def impatient(**changes):
    return Build(counter(), load_board("host").overridden(boot_seconds=1.5, **changes))


def assert_counted(run, rows):
    assert not run.mismatches
    np.testing.assert_array_equal(run.outputs("step")[0][:, 0], np.arange(1, rows + 1))


@pytest.mark.parametrize(("faults", "rows"), [(0.01, 100_000), (0.15, 3000)])
def test_no_step_is_lost_or_applied_twice_on_a_bad_wire(build, faults, rows):
    with Device([build.firmware], faults=faults) as device:
        run = run_build(build, counting(rows), device.port)
    assert run.error is None
    assert_counted(run, rows)
    for wire in (device.up, device.down):
        assert all(wire.injected[fault] for fault in ("lost", "repeated", "corrupted"))


def test_sequence_numbers_wrap(build, monkeypatch):
    monkeypatch.setattr(link.secrets, "randbits", lambda bits: 2**bits - 4)
    with Device([build.firmware], faults=0.05) as device:
        assert_counted(run_build(build, counting(500), device.port), 500)


def test_a_reset_on_opening_with_boot_text_and_one_byte_fragments(build):
    text = b"ets Jul 29 2019\r\nrst:0x1 (POWERON_RESET)\r\n\x00\xff\x03ab\x00\x07unfinished"
    with Device([build.firmware], boot_seconds=0.6, boot_text=text, one_byte_at_a_time=True) as d:
        run = run_build(build, counting(200), d.port)
    assert run.matches
    assert_counted(run, 200)


def test_the_next_request_is_sent_while_a_reply_arrives(build):
    overlaps = []

    class Watching(Device):
        def relay(self):
            super().relay()
            overlaps.append(bool(self.up.queue and self.down.queue))

    with Watching([build.firmware], baud=115200, latency=0.016) as device:
        assert_counted(run_build(build, counting(600), device.port), 600)
    assert any(overlaps)


@pytest.mark.parametrize(
    ("mishap", "cause", "words"),
    [("reboot", "reboot", "rebooted"), ("hang", "hang", "hangs"), ("unplug", "unplugged", "cable")],
)
def test_a_mishap_is_named_and_the_results_so_far_are_kept(build, mishap, cause, words):
    with Device([build.firmware], boot_text=b"boot\r\n", mishap=mishap, mishap_after=12) as device:
        run = run_build(build, counting(50_000), device.port)
    assert (run.matches, run.error.cause) == (False, cause) and words in str(run.error)
    kept = len(run.status("step"))
    assert 0 < kept < 50_000
    assert_counted(run, kept)


def test_steps_that_suddenly_turn_slow_are_no_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(link, "PATIENCE_SECONDS", 1.0)
    slow = """static unsigned n; const struct timespec pause = {0, 100000000};
        if (++n > 24 && n % 2 == 0) nanosleep(&pause, NULL);
        clock_gettime(CLOCK_MONOTONIC, &now);"""
    read = "clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);"
    board = edited_board(tmp_path, "host", "rtobs_host.c", read, slow)
    run = run_on_board(counter(), counting(20), board)
    assert run.matches and np.median(run.ticks("step")) > 1e8
    assert_counted(run, 20)


def test_a_wrong_baud_rate_is_named_and_the_right_one_works(build):
    with Device([build.firmware], baud=57600) as device:
        assert run_build(impatient(), counting(5), device.port).error.cause == "baud"
    with Device([build.firmware], baud=57600) as device:
        assert run_build(impatient(baud=57600), counting(5), device.port).matches


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import sys; sys.stdin.buffer.read()", "silent"),
        (
            "import time\nwhile True: print('temperature 21.5', flush=True); time.sleep(0.05)",
            "stale",
        ),
        ("import os\nwhile True: os.write(1, os.read(0, 99))", "echo"),
    ],
)
def test_a_port_with_something_else_on_it_is_named(code, cause):
    with Device([sys.executable, "-Sc", code]) as device:
        assert run_build(impatient(), counting(5), device.port).error.cause == cause


def test_stale_firmware_is_refused_before_any_step(build, monkeypatch):
    with Device([build.firmware]) as device:
        run = run_on_board(counter(gain=0.25), counting(5), "host", device.port)
    assert run.error.cause == "stale" and not run.traces
    monkeypatch.setattr(messages, "VERSION", 2)
    assert "protocol version 1" in str(run_build(build, counting(5)).error)


def test_a_busy_or_absent_port_is_bad_input(build, tmp_path):
    with Device([build.firmware]) as device, open_port(device.port, 115200):  # noqa: SIM117
        with pytest.raises(InputError, match="is busy"):
            run_build(build, counting(5), device.port)
    with pytest.raises(InputError, match="plugged in"):
        run_build(build, counting(5), str(tmp_path / "ttyACM9"))


WRITE = "size_t rtobs_port_write(const uint8_t *bytes, size_t count)\n{"


@needs("qemu-system-arm")
def test_a_hard_fault_is_reported_by_the_firmware_itself(tmp_path):
    read = "    *bytes = (uint8_t)UART_DATA;"
    trap = 'static unsigned n; if (++n == 2000) __asm__ volatile("udf 0");'
    board = edited_board(tmp_path, "mps2-an386", "rtobs_mps2.c", read, trap + read)
    run = run_on_board(counter(), counting(1000), board)
    assert run.error.cause == "fault"
    assert "in rtobs_port_read" in str(run.error) and "undefined instruction" in str(run.error)
    assert_counted(run, len(run.cost("step").instructions))


@pytest.mark.parametrize(
    ("cause", "code"), [("fault", "*(volatile int *)4 = 0;"), ("hang", "for (;;) {}")]
)
def test_the_built_in_emulator_says_where_firmware_stopped(cause, code, tmp_path, monkeypatch):
    monkeypatch.setattr(emulator, "HANG_SECONDS", 1.0)
    broken = f"{WRITE} static unsigned n; if (++n > 5) {code}"
    board = edited_board(tmp_path, "cortex-m4f", "rtobs_emulated.c", WRITE, broken)
    run = run_on_board(counter(), counting(1000), board)
    assert run.error.cause == cause and "in rtobs_port_write" in str(run.error)
    assert_counted(run, len(run.cost("step").instructions))

"""Run firmware in QEMU, whose UART is a real pseudo-terminal."""

import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rtobs.base.errors import InputError
from rtobs.hil.board import Board

_PROGRAMS = {"arm": "qemu-system-arm", "riscv": "qemu-system-riscv32"}


@contextmanager
def running_qemu(firmware: Path, board: Board) -> Iterator[str]:
    """Yield the name of the pseudo-terminal."""
    core, settings = board.processor, board.qemu
    assert core and settings
    program = _PROGRAMS[core.family]
    if not shutil.which(program):
        raise InputError(f"{board.name} needs {program}. Install it, or use --board {board.core}.")
    command = [program, "-machine", settings.machine, "-kernel", str(firmware)]
    command += ["-display", "none", "-monitor", "none", "-nic", "none"]
    command += [*["-serial", "null"] * settings.uart, "-serial", "pty"]
    # Virtual time then depends only on the instructions that have run.
    command += ["-icount", f"shift={settings.icount_shift},sleep=off"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, errors="replace", **pipes) as process:  # type: ignore[call-overload]
        try:
            printed = ""
            for line in process.stdout:
                if found := re.search(r"char device redirected to (\S+)", line):
                    yield found[1]
                    return
                printed += line
            raise InputError(f"{program} did not start: {printed.strip()}")
        finally:
            process.kill()

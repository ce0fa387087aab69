"""The Nucleo's image in Renode, which models what QEMU does not: the clock tree and DWT."""

import subprocess
import time
from contextlib import contextmanager

import numpy as np
import pytest

from rtobs.codegen.precision import FLOAT64
from rtobs.hil.board import load_board
from rtobs.hil.build import Build
from rtobs.hil.calls import Calls
from rtobs.hil.latency import Latency
from rtobs.hil.session import run_build
from support.boards import arithmetic, needs

# Renode's own STM32F4 downloads a description of the registers, and has no DWT.
PLATFORM = """
flash: Memory.MappedMemory @ sysbus 0x08000000 { size: 0x80000 }
sram: Memory.MappedMemory @ sysbus 0x20000000 { size: 0x20000 }
nvic: IRQControllers.NVIC @ sysbus 0xE000E000 { systickFrequency: 168000000; IRQ -> cpu@0 }
cpu: CPU.CortexM @ sysbus { cpuType: "cortex-m4f"; nvic: nvic }
dwt: Miscellaneous.DWT @ sysbus 0xE0001000 { frequency: 168000000 }
rtc: Timers.STM32F4_RTC @ sysbus 0x40002800
rcc: Miscellaneous.STM32F4_RCC @ sysbus 0x40023800 { rtcPeripheral: rtc }
usart2: UART.STM32_UART @ sysbus <0x40004400, +0x100>
"""


@contextmanager
def running_renode(firmware, folder, chip):
    port = folder / "uart"
    (folder / "board.repl").write_text(PLATFORM)
    (folder / "run.resc").write_text(
        f"mach create\nmachine LoadPlatformDescription @{folder}/board.repl\n"
        f'sysbus Tag <0xE0042000, 0xE0042003> "IDCODE" {chip:#x}\n'
        f'emulation CreateUartPtyTerminal "line" "{port}"\nconnector Connect usart2 line\n'
        f"sysbus LoadELF @{firmware}\ncpu VectorTableOffset 0x08000000\n"
        "cpu PerformanceInMips 168\nstart\n"
    )
    command = ["renode", "--disable-gui", "--console", folder / "run.resc"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + 120
            while not port.exists():
                assert process.poll() is None and time.monotonic() < deadline, log.name
                time.sleep(0.1)
            yield str(port)
        finally:
            process.kill()


@needs("renode")
@pytest.mark.parametrize(("chip", "mhz"), [(0x421, 168), (0x433, 84)], ids=["F446", "F401"])
def test_the_nucleo_image_locks_its_pll_and_is_timed_by_dwt(chip, mhz, tmp_path):
    board = load_board("nucleo-f446re").overridden(real_time=False, boot_seconds=60.0)
    build = Build(arithmetic(FLOAT64), board)
    with running_renode(build.firmware, tmp_path, chip) as port:
        run = run_build(build, [Calls({"run": [np.linspace(1, 2, 40).reshape(20, 2)]})], port)
    assert run.matches, run.error
    assert (run.greeting.clock, run.greeting.clock_hertz) == ("DWT", mhz * 10**6)
    # Renode takes one cycle for each instruction, and the built-in emulator counts those.
    cycles = Latency(run).timing(["run"]).cycles
    assert cycles == pytest.approx(run.cost("run").instructions, rel=0.05)

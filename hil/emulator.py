"""The built-in emulator: firmware in Unicorn, behind a pyserial port."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
import unicorn
from unicorn import arm_const, riscv_const

from rtobs.base.floats import Floats
from rtobs.hil.board import Board, load_board
from rtobs.hil.cycles import priced_code
from rtobs.hil.image import PAGE
from rtobs.hil.messages import LinkError
from rtobs.hil.meter import Meter
from rtobs.hil.ports import VirtualPort

HANG_SECONDS = 10.0
_UART, _SYSTEM_CONTROL = 0x4000_0000, 0xE000_E000
_RECEIVE_COUNT, _TRANSMIT_COUNT = 4, 12


class Emulator(VirtualPort):
    """The core runs while the host reads, and sleeps once it has nothing left to do."""

    def __init__(self, firmware: Path, board: Board, entries: list[str]) -> None:
        super().__init__()
        core, memory = board.processor, load_board(str(board.core)).memory
        memory = board.memory if board.runner == "builtin" else memory
        assert core and memory
        code = priced_code(firmware, str(board.core))
        self.image, self.meter = code.image, Meter(code, board.flash_wait_states, entries)
        self._thumb, self._stack_floor = core.family == "arm", memory.ram_origin
        engine: Any
        if self._thumb:
            engine = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB)
            engine.ctl_set_cpu_model(getattr(arm_const, core.unicorn))
            engine.mem_map(_SYSTEM_CONTROL, PAGE)
            engine.reg_write(arm_const.UC_ARM_REG_SP, int.from_bytes(self.image.text[:4], "little"))
        else:
            engine = unicorn.Uc(unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV32)
            engine.ctl_set_cpu_model(getattr(riscv_const, core.unicorn))
        executable = unicorn.UC_PROT_READ | unicorn.UC_PROT_EXEC
        writable = unicorn.UC_PROT_READ | unicorn.UC_PROT_WRITE
        code_bytes = self.meter.constants.start - memory.flash_origin
        engine.mem_map(memory.flash_origin, code_bytes, executable)
        engine.mem_map(memory.ram_origin, -(-memory.ram_bytes // PAGE) * PAGE, writable)
        engine.mem_write(memory.flash_origin, self.image.flash[:code_bytes])
        engine.mmio_map(_UART, PAGE, self._read_register, None, self._write_register, None)
        self.meter.attach(engine)
        self._engine, self._next = engine, int(self.image.elf["e_entry"])
        self._registers: dict[int, int] = {}
        self._to_core = bytearray()
        self._calls: list[Floats] = []

    def write(self, data: bytes) -> int:
        self._to_core += data
        return len(data)

    def word(self, name: str) -> int:
        """The value of one of the firmware's 32-bit variables."""
        (found,) = self.image.elf.get_section_by_name(".symtab").get_symbol_by_name(name)
        return int.from_bytes(self._engine.mem_read(found["st_value"], 4), "little")

    def take_calls(self) -> Floats:
        """`Meter.finished_calls`, since this was last asked."""
        calls, self._calls = self._calls, []
        return np.vstack([np.zeros((0, 3)), *calls])

    def fill(self) -> None:
        if not self._to_core:
            return
        hung = threading.Event()

        def interrupt() -> None:
            hung.set()
            self._engine.emu_stop()

        watchdog = threading.Timer(HANG_SECONDS, interrupt)
        watchdog.start()
        try:
            self._engine.emu_start(self._next | self._thumb, 0)
        except unicorn.UcError as error:
            pointer = arm_const.UC_ARM_REG_SP if self._thumb else riscv_const.UC_RISCV_REG_SP
            overflowed = self._engine.reg_read(pointer) <= self._stack_floor
            reason = "a stack overflow. Raise the board's stack_bytes" if overflowed else error
            raise LinkError("fault", f"The firmware faulted {self._place()}: {reason}.") from None
        finally:
            watchdog.cancel()
        if hung.is_set():
            raise LinkError("hang", f"The firmware hangs {self._place()}.")
        self._next = self._program_counter()
        self._calls.append(self.meter.finished_calls())

    def _program_counter(self) -> int:
        register = arm_const.UC_ARM_REG_PC if self._thumb else riscv_const.UC_RISCV_REG_PC
        return int(self._engine.reg_read(register))

    def _place(self) -> str:
        address = self._program_counter()
        return f"at {address:#010x}, in {self.image.function_at(address) or 'no known function'}"

    def _read_register(self, _engine: Any, offset: int, _size: int, _data: None) -> int:
        return self._registers.get(offset, 0)

    def _write_register(self, engine: Any, offset: int, _size: int, value: int, _: None) -> None:
        if offset == _RECEIVE_COUNT:
            taken = bytes(self._to_core[:value])
            del self._to_core[:value]
            engine.mem_write(self._registers[offset - 4], taken)
            value = len(taken)
        elif offset == _TRANSMIT_COUNT:
            self.received += engine.mem_read(self._registers[offset - 4], value)
        self._registers[offset] = value

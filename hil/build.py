"""Build a program for a board, and size the library by itself."""

from functools import cached_property
from pathlib import Path

from rtobs.codegen.c_printer import CLibrary, print_c
from rtobs.codegen.program import Program
from rtobs.hil.board import Board, load_board
from rtobs.hil.firmware import DIVISION, LINKER_SCRIPT, division_source, firmware_sources
from rtobs.hil.image import CONSTANTS, PAGE, Image
from rtobs.hil.signature import signatures
from rtobs.hil.toolchain import Toolchain


class Build:
    def __init__(
        self,
        program: Program,
        board: Board,
        compiler: str | None = None,
        library: CLibrary | None = None,
        tolerance: float = 0.0,
    ) -> None:
        """A `library` from another generator need only agree with the program to a `tolerance`."""
        self.program, self.board, self.tolerance = program, board, tolerance
        self.library, self.toolchain = library or print_c(program), Toolchain(board, compiler)
        self.state_bytes = program.layout().itemsize
        self.is_flashed = False

    @cached_property
    def firmware(self) -> Path:
        return self._link(self.board)

    @cached_property
    def emulated_firmware(self) -> Path:
        """The same object file behind the built-in emulator's port."""
        if self.board.runner == "builtin":
            return self.firmware
        return self._link(load_board(str(self.board.core)))

    def flash_bytes(self) -> int | None:
        """Code and constants of the library, with the compiler's helpers."""
        if not self.board.core:
            return None
        kept = [f"{self.library.name}_{name}" for name in signatures(self.program)]
        script = self._sources(load_board(self.board.core))[LINKER_SCRIPT]
        script = script.replace("*(.vectors)", f"*({' '.join(f'.text.{name}' for name in kept)})")
        files = {LINKER_SCRIPT: script.replace("rtobs_reset", kept[0])}
        flags = [f"-Wl,--entry={kept[0]}"]
        return len(Image(self.toolchain.link(files, self._objects, flags)).flash)

    @cached_property
    def _objects(self) -> list[Path]:
        objects = [self.toolchain.compile(self.library.files, f"{self.library.name}.c")]
        if self.board.core and self.toolchain.is_zig:
            objects.append(self.toolchain.compile({DIVISION: division_source()}, DIVISION))
        return objects

    def _sources(self, board: Board) -> dict[str, str]:
        files = firmware_sources(self.program, self.library, board)
        del files[f"{self.library.name}.c"]
        return files

    def _link(self, board: Board) -> Path:
        flags = ["-Wl,--entry=rtobs_reset"] if board.core else []
        files = self._sources(board)
        if board.runner == "builtin":
            # The library comes first, so that the server cannot shift it among the lines of flash.
            # The meter watches reads of constants by the page, so they lie apart.
            code = ". = ALIGN(32); *object.o(.text .text.*) *(.text "
            constants = f". = ALIGN({PAGE}); {CONSTANTS} = .; *object.o(.rodata*) *(.rodata "
            script = files[LINKER_SCRIPT].replace("*(.text ", code, 1)
            files[LINKER_SCRIPT] = script.replace("*(.rodata ", constants, 1)
        return self._with_library(files, flags)

    def _with_library(self, files: dict[str, str], flags: list[str]) -> Path:
        return self.toolchain.link(files, self._objects, flags)

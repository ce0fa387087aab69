"""HIL firmware whose MHE is solved by acados: for this computer, or for a Cortex-M7."""

import copy
from functools import cached_property
from pathlib import Path

from rtobs.acados.generating import AcadosLibrary
from rtobs.base.errors import InputError
from rtobs.codegen.acados.cross import cross_built
from rtobs.codegen.c_printer import templates
from rtobs.hil.board import Board, load_board
from rtobs.hil.build import Build
from rtobs.hil.calls import Calls
from rtobs.hil.image import Image
from rtobs.hil.session import emulate
from rtobs.hil.toolchain import run_tool

# The two solvers stop at different points of the same problem.
TOLERANCE = 1e-3
ARM_GCC = "arm-none-eabi-gcc"
_SYSTEM = "rtobs_acados_system.c"
_HEAP_MARGIN = 4096


class AcadosBuild(Build):
    """Its `program` is the default backend's in float64, against which it is compared."""

    def __init__(self, design: object, board: Board, compiler: str | None = None) -> None:
        self.solver, core = AcadosLibrary(design), board.processor
        if board.runner != "process" and not (core and "double" in core.cycles and board.memory):
            raise InputError(
                f"--backend acados needs double precision, which {board.name} lacks. Use --board"
                " host or cortex-m7."
            )
        compiler = compiler or (ARM_GCC if core else None)
        super().__init__(self.solver.twin, board, compiler, self.solver.front, TOLERANCE)
        self.state_bytes = self.solver.program.layout().itemsize
        self._heap_bytes = 0

    def flash_bytes(self) -> int | None:
        """The firmware's, less the serial server's."""
        if not self.board.core:
            return None
        plain = Build(self.program, self.board, self.toolchain.command[0])
        server = len(Image(plain.firmware).flash) - (plain.flash_bytes() or 0)
        return len(Image(self.firmware).flash) - server

    @cached_property
    def _prefix(self) -> Path:
        root = self.solver.acados.root
        if not self.board.core:
            return root
        command = [word for word in self.toolchain.command if word not in ("-g", "-ffreestanding")]
        return cross_built(root, command, run_tool)

    def _link(self, board: Board) -> Path:
        if board.core and not self._heap_bytes:
            self._heap_bytes = self._measured_heap()
            self.state_bytes += self._heap_bytes
        return super()._link(board)

    def _measured_heap(self) -> int:
        """acados asks for all its memory in the first step, so one in the emulator sizes it."""
        trial, model = copy.copy(self), self.solver.model
        trial.board = load_board(str(self.board.core))
        assert trial.board.memory
        trial._heap_bytes = trial.board.memory.ram_bytes // 2
        first = Calls.once("step", [0.0] * len(model.inputs), [0.0] * len(model.sensors))
        emulator, _ = emulate(trial, [Calls.once("init", model.initial), first])
        return emulator.word("rtobs_heap_used") + _HEAP_MARGIN

    def _with_library(self, files: dict[str, str], flags: list[str]) -> Path:
        files, include = files | self.solver.files, self._prefix / "include"
        folders = (
            include,
            *(include / name for name in ("acados", "blasfeo/include", "hpipm/include")),
        )
        flags = [*flags, "-std=gnu11", "-Iacados_generated", *(f"-I{folder}" for folder in folders)]
        flags += [f"-L{self._prefix / 'lib'}", "-lacados", "-lhpipm", "-lblasfeo", "-lm"]
        if not self.board.core:
            return self.toolchain.link(files, [], [*flags, f"-Wl,-rpath,{self._prefix / 'lib'}"])
        files[_SYSTEM] = (
            templates("rtobs.acados").get_template("system.c.j2").render(size=self._heap_bytes)
        )
        flags += [f"-D{self.library.name.upper()}_THREAD_LOCAL="]
        flags += ["-Wl,--start-group", "-lc_nano", "-lnosys", "-lgcc", "-Wl,--end-group"]
        return self.toolchain.link(files, [], flags)

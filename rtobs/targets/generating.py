"""`generate`: a design's C library, and a board's firmware project."""

from pathlib import Path
from typing import Any

from rtobs.base.errors import InputError, suggest
from rtobs.base.outputs import OutputFolder
from rtobs.codegen.c_printer import print_c
from rtobs.hil.board import Board, load_board
from rtobs.hil.build import Build
from rtobs.hil.project import board_files, library_files
from rtobs.targets.sources import subject_of

BACKENDS = ("c", "acados")


def generate(
    design: Any,
    output: str | Path,
    *,
    board: str | Path | Board | None = None,
    backend: str = "c",
    baud: int | None = None,
    clock_mhz: float | None = None,
    compiler: str | None = None,
) -> list[Path]:
    """Recheck the certificate of a design, or of its file, and write its C. Return the files."""
    if backend not in BACKENDS:
        raise InputError(f"--backend: unknown {backend!r}. {suggest(backend, BACKENDS)}")
    if board is None and (baud, clock_mhz, compiler) != (None, None, None):
        raise InputError("--baud, --clock-mhz and --cc concern the firmware, so give --board too.")
    subject, folder = subject_of(design), OutputFolder(Path(output))
    chosen = None if board is None else load_board(board).overridden(baud=baud, clock_mhz=clock_mhz)
    subject.design.verify()
    if backend == "acados":
        if chosen:
            raise InputError(
                "--backend acados builds for this computer only, so it takes no --board."
            )
        from rtobs.acados.generating import AcadosLibrary

        return folder.write(AcadosLibrary(subject.design).files())
    program = subject.design.program()
    files: dict[str, str | bytes] = dict(library_files(print_c(program)))
    if chosen:
        files |= board_files(Build(program, chosen, compiler))
    return folder.write(files)

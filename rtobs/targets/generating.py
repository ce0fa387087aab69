"""`generate`: a design's C library, and a board's firmware project."""

from pathlib import Path
from typing import Any

from rtobs.base.errors import InputError
from rtobs.base.outputs import OutputFolder
from rtobs.hil.board import Board, load_board
from rtobs.hil.project import board_files, images, library_files
from rtobs.targets.backends import DEFAULT_BACKEND, build_of, library_of, require_known
from rtobs.targets.sources import subject_of


def generate(
    design: Any,
    output: str | Path,
    *,
    board: str | Path | Board | None = None,
    backend: str = DEFAULT_BACKEND,
    baud: int | None = None,
    clock_mhz: float | None = None,
    compiler: str | None = None,
) -> list[Path]:
    """Recheck the certificate of a design, or of its file, and write its C. Return the files."""
    require_known(backend)
    if board is None and (baud, clock_mhz, compiler) != (None, None, None):
        raise InputError("--baud, --clock-mhz and --cc concern the firmware, so give --board too.")
    subject, folder = subject_of(design), OutputFolder(Path(output))
    chosen = None if board is None else load_board(board).overridden(baud=baud, clock_mhz=clock_mhz)
    subject.design.verify()
    build = build_of(subject, backend, chosen, compiler) if chosen else None
    files: dict[str, str | bytes] = {}
    if backend == "acados":
        from rtobs.acados.generating import AcadosLibrary  # It needs CasADi, which imports slowly.

        files |= AcadosLibrary(subject.design).files
        if build and build.board.core:
            files |= {f"firmware/{name}": image for name, image in images(build).items()}
    elif build:
        files |= library_files(build.library) | board_files(build)
    else:
        files |= library_files(library_of(subject.design.program(), backend))
    return folder.write(files)

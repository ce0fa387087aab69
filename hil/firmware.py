"""The source files of a board's firmware: the library, the serial server and the port."""

import re
from pathlib import Path
from typing import Any

from rtobs.base.errors import InputError
from rtobs.base.records import located, read_text
from rtobs.codegen.c_printer import CLibrary, templates
from rtobs.codegen.program import Program
from rtobs.hil.board import TEMPLATES, Board
from rtobs.hil.messages import smallest_frame
from rtobs.hil.signature import signatures

LINKER_SCRIPT, DIVISION = "link.ld", "rtobs_divide.c"


def render(template: str, **context: Any) -> str:
    return templates("rtobs.firmware_templates", ".").get_template(f"{template}.j2").render(context)


def division_source(avr: bool = False) -> str:
    return render(f"project/{DIVISION}", avr=avr)


def firmware_sources(program: Program, library: CLibrary, board: Board) -> dict[str, str]:
    """By file name, for one flat folder."""
    functions = list(signatures(program).values())
    frame_bytes = max(board.frame_bytes, smallest_frame(functions, program.precision.dtype))
    settings = {"FRAME_BYTES": f"{frame_bytes}u", "BAUD": f"UINT32_C({board.baud})"}
    if program.precision.is_fixed:
        settings["INTEGERS"] = "1"
    if board.clock_mhz:
        settings["CLOCK_HZ"] = f"UINT32_C({round(board.clock_mhz * 1e6)})"
    if board.memory:
        settings |= {"PAINT_STACK": "1", "FLASH_WAIT_STATES": f"{board.flash_wait_states}u"}
    settings |= {key: f"{value}u" for key, value in board.defines.items()}
    files = {}
    for path in [*sorted((TEMPLATES / "server").glob("*.[ch]")), *board.sources]:
        with located(path):
            files[_inert_name(path)] = read_text(path, 2**24)
    for name in ("rtobs_program.h", "rtobs_program.c"):
        files[name] = render(
            f"server/{name}", name=library.name, functions=functions, settings=settings
        )
    if board.memory:
        files[LINKER_SCRIPT] = render(f"project/{LINKER_SCRIPT}", memory=board.memory)
    if clashes := {name.lower() for name in files} & {name.lower() for name in library.files}:
        raise InputError(f"name: the firmware has its own {min(clashes)}. Choose another name.")
    return library.files | files


def _inert_name(path: Path) -> str:
    """Escape what CMake, make or a compiler would act on. Headers are named only by their users."""
    if path.suffix not in (".c", ".ld"):
        return path.name
    return re.sub(r"^[- ]|[^\w .+-]", lambda odd: f"_{ord(odd[0]):02x}", path.name)

"""Put the firmware on a real board, with the tool that the board's file names."""

import re
import tempfile
from pathlib import Path

from rtobs.base.errors import InputError
from rtobs.base.storage import write_atomically
from rtobs.hil.build import Build
from rtobs.hil.project import SKETCH, arduino_files, images
from rtobs.hil.toolchain import run_tool


def flash(build: Build, port: str) -> None:
    board, name = build.board, build.library.name
    if board.pico_board:
        raise InputError(
            f"--flash: only the SDK can build this. Run `rtobs generate --board {board.name}`,"
            " build its firmware folder with CMake, and copy firmware.uf2 to the board."
        )
    if not board.flash_command:
        raise InputError(
            f"--flash: {board.name} has no flash_command. Give --board the real board, such as"
            " nucleo-f446re, or a board file of your own."
        )
    if not board.fqbn and any("{fqbn}" in word for word in board.flash_command):
        raise InputError(
            '--flash: arduino-cli must know the board. Give --board a file with base = "arduino"'
            ' and, for example, fqbn = "teensy:avr:teensy41".'
        )
    files: dict[str, str | bytes] = {}
    if board.runner == "arduino":
        files |= {f"{name}/{path}": text for path, text in arduino_files(build).items()}
    else:
        files |= images(build)
    # Plain relative names, since tools such as OpenOCD parse their arguments again.
    values = {"elf": "firmware.elf", "bin": "firmware.bin", "port": port, "fqbn": board.fqbn}
    values |= {"library": name, "sketch": f"{name}/{SKETCH}"}
    command = [
        re.sub(r"\{(\w+)\}", lambda field: values.get(field[1], field[0]), word)
        for word in board.flash_command
    ]
    with tempfile.TemporaryDirectory() as folder:
        for path, content in files.items():
            write_atomically(Path(folder, path), content)
        run_tool(command, Path(folder))
    build.is_flashed = True

"""The files that `generate` writes: a library that build systems take, and a firmware project."""

from rtobs.codegen.c_printer import CLibrary
from rtobs.hil.build import Build
from rtobs.hil.firmware import DIVISION, division_source, firmware_sources, render
from rtobs.hil.image import Image
from rtobs.hil.toolchain import BARE_FLAGS, COMMON_FLAGS

SKETCH = "examples/hil"
_GCC = {"arm": "arm-none-eabi-gcc", "riscv": "riscv64-unknown-elf-gcc"}
_BUILD_FILES = ("CMakeLists.txt", "library.json", "idf_component.yml", "zephyr/module.yml")


def library_files(library: CLibrary) -> dict[str, str]:
    # The prefix keeps a library called "test" or "app" clear of targets that builds reserve.
    context = {"name": library.name, "target": f"rtobs_{library.name}"}
    return library.files | {
        path: render(f"library/{path.rpartition('/')[2]}", **context) for path in _BUILD_FILES
    }


def board_files(build: Build) -> dict[str, str | bytes]:
    """What goes beside `library_files`."""
    if build.board.runner == "arduino":
        folder = f"arduino/{build.library.name}"
        return {f"{folder}/{path}": text for path, text in arduino_files(build).items()}
    core, sources = build.board.processor, _server_sources(build)
    files: dict[str, str | bytes] = dict(sources)
    files["CMakeLists.txt"] = render(
        f"{'pico' if build.board.pico_board else 'project'}/CMakeLists.txt",
        name=build.library.name,
        board=build.board.pico_board,
        core=core,
        gcc=core and _GCC[core.family],
        sources=[name for name in sources if name.endswith(".c")],
        flags=[*COMMON_FLAGS, *([*core.gcc, *BARE_FLAGS] if core else [])],
    )
    if core and not build.board.pico_board:
        files |= images(build)
    return {f"firmware/{name}": content for name, content in files.items()}


def images(build: Build) -> dict[str, bytes]:
    return {
        "firmware.elf": build.firmware.read_bytes(),
        "firmware.bin": Image(build.firmware).flash,
    }


def arduino_files(build: Build) -> dict[str, str]:
    name = build.library.name
    sketch = _server_sources(build) | {"hil.ino": render("arduino/hil.ino", name=name)}
    return {
        "library.properties": render("arduino/library.properties", name=name),
        f"src/{DIVISION}": division_source(avr=True),
        **{f"src/{path}": text for path, text in build.library.files.items()},
        **{f"{SKETCH}/{path}": text for path, text in sketch.items()},
    }


def _server_sources(build: Build) -> dict[str, str]:
    files = firmware_sources(build.program, build.library, build.board)
    return {name: text for name, text in files.items() if name not in build.library.files}

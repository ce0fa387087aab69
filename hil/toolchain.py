"""Compile and link with Zig, or with the user's own GCC. Results are cached by their inputs."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from rtobs.base.errors import CheckFailed, InputError
from rtobs.base.storage import cached_file, temporary_cache, write_atomically
from rtobs.hil.board import Board

COMMON_FLAGS = ["-std=c99", "-O2", "-g", "-ffunction-sections", "-fdata-sections"]
BARE_FLAGS = ["-ffreestanding", "-fomit-frame-pointer", "-fno-unwind-tables"]
_ZIG_FLAGS = ["-fno-sanitize=undefined", "-fno-stack-protector"]
_ZIG_CACHES = ("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR")
_SOURCE_ERROR = re.compile(r"\.[ch]:\d+:\d+: ")


class Toolchain:
    def __init__(self, board: Board, compiler: str | None = None) -> None:
        """`compiler` is a GCC for the board, by name or path; without it, Zig is used."""
        self.board, core = board, board.processor
        self.is_zig = compiler is None
        self._environment: dict[str, str] = {}
        if compiler is None:
            self.command = [_zig(), "cc", *_ZIG_FLAGS, *(core.zig if core else ["-mcpu=baseline"])]
        elif found := shutil.which(compiler):
            self.command = [str(Path(found).absolute()), *(core.gcc if core else [])]
        else:
            raise InputError(f"--cc: {compiler} was not found. Install it, or give its path.")
        self.command += [*COMMON_FLAGS, *(BARE_FLAGS if core else [])]

    @cached_property
    def version(self) -> str:
        asked = [self.command[0], "version" if self.is_zig else "--version"]
        answer = run_tool(asked).partition("\n")[0].strip()
        return f"zig cc {answer}" if self.is_zig else answer

    def warm_up(self) -> None:
        """Zig builds its runtime for a target on first use, which takes seconds."""
        self.link({"empty.c": "int main(void) { return 0; }\n"}, [])

    def compile(self, files: Mapping[str, str], source: str) -> Path:
        """The object file of one source among the files."""
        return self._cached(files, ["-c", source], "object.o")

    def link(
        self, files: Mapping[str, str], objects: Sequence[Path], flags: Sequence[str] = ()
    ) -> Path:
        """Compile the files' sources, and link them with the objects and their linker script."""
        arguments = [*(name for name in files if name.endswith(".c")), *map(str, objects), *flags]
        if not self.board.core:
            return self._cached(files, arguments, "firmware.exe")
        arguments += [f"-Wl,-T,{name}" for name in files if name.endswith(".ld")]
        arguments.append("-Wl,--gc-sections")
        if not self.is_zig:  # GCC turns loops into memset and memcpy; Arm's comes with newlib.
            is_arm = self.board.core.startswith("cortex")
            arguments += ["-nostdlib", *["-lc"] * is_arm, "-lgcc"]
        return self._cached(files, arguments, "firmware.elf")

    def _cached(self, files: Mapping[str, str], arguments: Sequence[str], output: str) -> Path:
        key = repr([self.version, self.command, arguments, sorted(files.items())])
        name = f"firmware/{hashlib.sha256(key.encode()).hexdigest()[:32]}-{output}"

        def make() -> bytes:
            with tempfile.TemporaryDirectory() as scratch:
                for path, text in files.items():
                    write_atomically(Path(scratch, path), text)
                self._build([*self.command, *arguments, "-o", output], Path(scratch))
                return Path(scratch, output).read_bytes()

        return cached_file(name, make, executable=output.endswith(".exe"))

    def _build(self, command: Sequence[str], folder: Path) -> None:
        try:
            run_tool(command, folder, self._environment)
        except InputError as error:
            if "will not fit in region" in str(error):
                raise CheckFailed(
                    f"The firmware does not fit {self.board.name}. Shrink the design, or choose a"
                    f" larger board.\n{error}"
                ) from None
            if not self.is_zig or self._environment or _SOURCE_ERROR.search(str(error)):
                raise
            # Zig has a cache of its own, which may be damaged or read-only.
            self._environment = dict.fromkeys(_ZIG_CACHES, str(temporary_cache() / "zig"))
            self._build(command, folder)


def run_tool(
    command: Sequence[str], folder: Path | None = None, environment: Mapping[str, str] | None = None
) -> str:
    """Run a program, with no shell, and return what it printed."""
    name = Path(command[0]).name
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env={**os.environ, **(environment or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
    except FileNotFoundError:
        raise InputError(f"{name} was not found. Install it, and put it on the PATH.") from None
    printed = (done.stdout + done.stderr).decode(errors="replace")
    if done.returncode:
        raise InputError(f"{name} failed:\n{printed.strip()[-3000:]}")
    return printed


def _zig() -> str:
    package = importlib.util.find_spec("ziglang")
    found = package and package.origin and shutil.which("zig", path=Path(package.origin).parent)
    if not found:
        raise InputError("Zig was not found. Run `pip install ziglang`, or give --cc a GCC.")
    return found

"""Build the user's acados sources for a microcontroller, once."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from rtobs.base.errors import InputError
from rtobs.base.storage import cached_file, temporary_cache

_OPTIONS = {
    "CMAKE_SYSTEM_NAME": "Generic",
    "CMAKE_TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
    "CMAKE_BUILD_TYPE": "None",
    # acados asks for position-independent code, which is slower and needs a loader.
    "CMAKE_C_COMPILE_OBJECT": (
        "<CMAKE_C_COMPILER> <DEFINES> <INCLUDES> <FLAGS> -fno-pic -o <OBJECT> -c <SOURCE>"
    ),
    "BUILD_SHARED_LIBS": "OFF",
    "BLASFEO_TARGET": "GENERIC",
    "HPIPM_TARGET": "GENERIC",
    "BLAS_API": "OFF",
    "BLASFEO_EXAMPLES": "OFF",
    "HPIPM_TESTING": "OFF",
    "K_MAX_STACK": "64",  # BLASFEO's default takes more stack than a microcontroller has.
    "ACADOS_SILENT": "ON",
}


def cross_built(root: Path, command: Sequence[str], run: Callable[[Sequence[str]], object]) -> Path:
    """A folder with the headers and static libraries that this compiler makes of the sources."""
    if not (root / "external" / "blasfeo" / "CMakeLists.txt").is_file():
        raise InputError(
            f"{root}: holds no acados sources, which a build for a board needs. Set"
            " ACADOS_SOURCE_DIR to a clone of acados with its submodules."
        )
    folders = (root / name for name in ("acados", "interfaces/acados_c", "external"))
    newest = max(path.stat().st_mtime_ns for each in folders for path in each.rglob("*.c"))
    digest = hashlib.sha256(repr([root, newest, command, _OPTIONS]).encode()).hexdigest()

    def make() -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            options = _OPTIONS | {
                "CMAKE_C_COMPILER": command[0],
                "CMAKE_C_FLAGS": " ".join(command[1:]),
                "CMAKE_CXX_COMPILER": command[0],
                "ACADOS_INSTALL_DIR": (installed := f"{scratch}/installed"),
            }
            defined = [f"-D{key}={value}" for key, value in options.items()]
            run(["cmake", "-S", str(root), "-B", scratch, *defined])
            run(["cmake", "--build", scratch, "--target", "install", "-j", str(os.cpu_count())])
            return Path(shutil.make_archive(installed, "zip", installed)).read_bytes()

    result = temporary_cache() / digest
    shutil.unpack_archive(cached_file(f"acados/{digest}.zip", make), result)
    return result

"""Build a solver's sources for this machine, once."""

import ctypes
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from rtobs.base.errors import InputError
from rtobs.base.storage import cache_folder, write_atomically
from rtobs.codegen.acados.installation import Installation


def load_library(name: str, files: Mapping[str, str], acados: Installation) -> ctypes.CDLL:
    """Its path is a digest, since loading a path twice would run the old code."""
    built = [path.stat().st_mtime_ns for path in sorted((acados.root / "lib").glob("libacados*"))]
    options = [os.environ.get(key) for key in ("CC", "CFLAGS", "LDFLAGS")]
    recipe = json.dumps([dict(files), str(acados.root), built, options])
    digest = hashlib.sha256(recipe.encode()).hexdigest()
    library = cache_folder("acados") / f"{name}_{digest[:32]}.so"
    if not library.exists():
        write_atomically(library, _build(name, files, acados))
    return ctypes.CDLL(str(library))


def _build(name: str, files: Mapping[str, str], acados: Installation) -> bytes:
    if not shutil.which("make"):
        raise InputError("Running acados from Python needs make and a C compiler. Install them.")
    with tempfile.TemporaryDirectory() as scratch:
        for path, text in files.items():
            write_atomically(Path(scratch, path), text)
        environment = {**os.environ, "ACADOS_SOURCE_DIR": str(acados.root)}
        done = subprocess.run(
            ["make"], cwd=scratch, env=environment, capture_output=True, text=True
        )
        if done.returncode:
            raise InputError(f"The acados solver does not build:\n{done.stderr[-2000:]}")
        return Path(scratch, f"lib{name}.so").read_bytes()

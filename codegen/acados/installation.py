"""The user's acados, and everything that differs between its versions."""

import ctypes
import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from rtobs.base.errors import InputError
from rtobs.base.storage import cached_file, write_atomically

_HOW_TO_INSTALL = (
    "Build acados as https://docs.acados.org/installation describes, run `pip install -e"
    " ACADOS/interfaces/acados_template`, put its t_renderer in ACADOS/bin, and set"
    " ACADOS_SOURCE_DIR to the folder ACADOS. The default backend needs none of this."
)


class Installation:
    """Versions are told apart by what they offer, since acados_template carries no number."""

    def __init__(self) -> None:
        try:
            self.package: Any = import_module("acados_template")
        except ImportError as error:
            raise InputError(f"acados is not installed ({error}). {_HOW_TO_INSTALL}") from None
        if not os.environ.get("ACADOS_SOURCE_DIR"):
            raise InputError(f"ACADOS_SOURCE_DIR is not set. {_HOW_TO_INSTALL}")
        self.root = Path(os.environ["ACADOS_SOURCE_DIR"]).resolve()
        if not (self.root / "include" / "acados_c").is_dir():
            raise InputError(f"{self.root}: holds no built acados. {_HOW_TO_INSTALL}")
        if not self._can_render():
            raise InputError(f"acados lacks a t_renderer that suits it. {_HOW_TO_INSTALL}")

    def set_horizon(self, ocp: Any, stages: int) -> None:
        if hasattr(ocp.solver_options, "N_horizon"):
            ocp.solver_options.N_horizon = stages
        else:
            ocp.dims.N = stages
        # Costs are scaled by the time step, and old versions ignore a request not to.
        ocp.solver_options.tf = float(stages)

    def generate(self, ocp: Any, folder: Path) -> None:
        description = str(folder / "ocp.json")
        # Newer versions would name the solver after a digest, and not after its model.
        ocp.name = ocp.model.name
        if hasattr(ocp, "code_gen_options"):
            ocp.code_gen_options.code_export_directory = str(folder)
            ocp.code_gen_options.json_file = description
            self.package.AcadosOcpSolver.generate(ocp, verbose=False)
        else:
            ocp.code_export_directory = str(folder)
            self.package.AcadosOcpSolver.generate(ocp, json_file=description)

    def reset_arguments(self, header: str) -> list[int]:
        """After the capsule: clear the QP solver's memory, and leave whatever else it offers."""
        (declared,) = re.findall(r"_acados_reset\((.*?)\)", header)
        return [int("qp_solver_mem" in argument) for argument in declared.split(",")[1:]]

    def load_library(self, name: str, files: Mapping[str, str]) -> ctypes.CDLL:
        """Build once. The path is a digest, since loading a path twice would run the old code."""
        built = [path.stat().st_mtime_ns for path in sorted((self.root / "lib").glob("libacados*"))]
        options = [os.environ.get(key) for key in ("CC", "CFLAGS", "LDFLAGS")]
        recipe = json.dumps([dict(files), str(self.root), built, options])
        digest = hashlib.sha256(recipe.encode()).hexdigest()
        path = f"acados/{name}_{digest[:32]}.so"
        library = cached_file(path, lambda: self._build(name, files), executable=True)
        return ctypes.CDLL(str(library))

    def _build(self, name: str, files: Mapping[str, str]) -> bytes:
        if not shutil.which("make"):
            raise InputError(
                "Running acados from Python needs make and a C compiler. Install them."
            )
        with tempfile.TemporaryDirectory() as scratch:
            for path, text in files.items():
                write_atomically(Path(scratch, path), text)
            environment = {**os.environ, "ACADOS_SOURCE_DIR": str(self.root)}
            done = subprocess.run(
                ["make"], cwd=scratch, env=environment, capture_output=True, text=True
            )
            if done.returncode:
                raise InputError(f"The acados solver does not build:\n{done.stderr[-2000:]}")
            return Path(scratch, f"lib{name}.so").read_bytes()

    def _can_render(self) -> bool:
        """Otherwise acados would stop to ask a question, or download a program."""
        path = self.package.get_tera_exec_path()
        if hasattr(self.package, "is_tera_version_sufficient"):
            wanted = self.package.utils.TERA_DEFAULT_VERSION
            return bool(self.package.is_tera_version_sufficient(path, wanted))
        return os.access(path, os.X_OK)

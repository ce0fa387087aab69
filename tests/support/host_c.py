"""Compile a program's C for this machine and call it, as a user's own build would."""

import ctypes
import shutil
import subprocess
import sys

import numpy as np

from rtobs.codegen.c_printer import print_c

STRICT = ["-Wall", "-Wextra", "-Wconversion", "-Wdouble-promotion", "-pedantic", "-Werror"]
ZIG = [sys.executable, "-m", "ziglang", "cc"]
COMPILER = ["gcc"] if shutil.which("gcc") else ZIG


def write_c(program, folder):
    library = print_c(program)
    for name, text in library.files.items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder / f"{library.name}.c"


class HostC:
    """Offers `new_state`, `call` and `run` as `Compiled` does."""

    def __init__(self, program, folder, flags=("-std=c99", "-O2"), compiler=COMPILER):
        self.program = program
        shared = folder / f"library{len(list(folder.iterdir()))}.so"
        command = [*compiler, *STRICT, *flags, "-shared", "-fPIC", write_c(program, folder)]
        done = subprocess.run([*command, "-o", shared], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        self.library = ctypes.CDLL(str(shared))

    def new_state(self):
        return np.zeros((), self.program.layout())

    def call(self, name, state, *inputs):
        status, outputs = self.run(name, state, 1, *(np.asarray(given)[None] for given in inputs))
        return status[0], [output[0] for output in outputs]

    def run(self, name, state, rows, *inputs):
        real, function = self.program.precision.dtype, self.program.functions[name]
        outputs = [np.zeros((rows, m.size), real) for m in function.arguments if m.role == "output"]
        arrays = [*(np.ascontiguousarray(given, real) for given in inputs), *outputs]
        entry = getattr(self.library, f"{self.program.name}_{name}")
        status = np.zeros(rows, np.uint32)
        for row in range(rows):
            pointers = [ctypes.c_void_p(a.ctypes.data) for a in (state, *(a[row] for a in arrays))]
            status[row] = entry(*pointers) * function.returns_status
        return status, outputs


def assert_same_bits(left, right):
    """NaN payloads aside."""
    left, right = np.asarray(left), np.asarray(right)
    assert left.dtype == right.dtype
    np.testing.assert_array_equal(left, right)
    np.testing.assert_array_equal(np.signbit(left[left == 0]), np.signbit(right[left == 0]))

"""The generators of C: our own compiler, CasADi's and acados."""

from rtobs.base.errors import InputError, suggest
from rtobs.codegen.c_printer import CLibrary, print_c
from rtobs.codegen.program import Program
from rtobs.hil.board import Board
from rtobs.hil.build import Build
from rtobs.targets.subject import Subject

DEFAULT_BACKEND = "c"
BACKENDS = (DEFAULT_BACKEND, "casadi", "acados")
# It does the same operations as ours, but merges constants and rounds tables differently.
CASADI_TOLERANCE = 1e-4


def require_known(backend: str) -> None:
    if backend not in BACKENDS:
        raise InputError(f"--backend: unknown {backend!r}. {suggest(backend, BACKENDS)}")


def library_of(program: Program, backend: str) -> CLibrary:
    """By either generator that needs nothing but the program."""
    if backend == DEFAULT_BACKEND:
        return print_c(program)
    if program.precision.is_fixed:
        raise InputError(f"--backend {backend} has no fixed point. Use the default backend.")
    from rtobs.codegen.casadi_library import print_casadi_c  # CasADi imports slowly.

    return print_casadi_c(program)


def build_of(subject: Subject, backend: str, board: Board, compiler: str | None = None) -> Build:
    if backend == "acados":
        from rtobs.acados.firmware import AcadosBuild  # It needs CasADi too.

        return AcadosBuild(subject.design, board, compiler)
    program = subject.design.program()
    tolerance = 0.0 if backend == DEFAULT_BACKEND else CASADI_TOLERANCE
    return Build(program, board, compiler, library_of(program, backend), tolerance)

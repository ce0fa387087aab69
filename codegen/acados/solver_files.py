"""The C sources of a solver: acados's own, and NAME_solve in front of them."""

import contextlib
import io
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import casadi
import numpy as np

from rtobs.codegen.acados.installation import Installation
from rtobs.codegen.c_printer import templates
from rtobs.codegen.casadi_printer import as_casadi
from rtobs.codegen.expr import Expr, Exprs

FOLDER = "acados_generated"
# Loose tolerances leave errors of a few thousandths, and still report success.
_TOLERANCE = 1e-8
_QP_ITERATIONS = 100
# Margins are capped below their upper limit: old versions have no one-sided constraint.
_FAR = 1e3
_UNUSED = ("main_", "acados_sim_solver_")


@dataclass(frozen=True)
class StagedProblem:
    """From x[0] = 0, with x[k+1] = following(x[k], u[k], p[k]), minimise the sum over the stages of

        |residuals|^2 / 2 + penalties @ max(-margins, 0)

    Every solve starts from x = u = 0, so the parameters carry any warm start.
    """

    stages: int
    iterations: int
    x: Exprs
    u: Exprs
    p: Exprs
    following: Exprs
    residuals: Exprs
    margins: Exprs
    penalties: list[float]


def solver_files(
    name: str, problem: StagedProblem, acados: Installation, callers: Mapping[str, str]
) -> dict[str, str]:
    """By path, with the files of the `callers` of NAME_solve and a Makefile for them all."""
    solver = f"{name}_ocp"
    # acados prints advice, and changes the working folder as it goes.
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        acados.generate(_ocp(solver, problem, acados), Path(scratch))
        files = {
            f"{FOLDER}/{path.relative_to(scratch).as_posix()}": path.read_text(encoding="utf-8")
            for path in sorted(Path(scratch).rglob("*.[ch]"))
            if not (path.parent == Path(scratch) and path.name.startswith(_UNUSED))
        }
    context = {
        "name": name,
        "NAME": name.upper(),
        "solver": solver,
        "folder": FOLDER,
        "problem": problem,
        "tolerance": _TOLERANCE,
        "reset": acados.reset_arguments(files[f"{FOLDER}/acados_solver_{solver}.h"]),
        "sources": [path for path in (*callers, *files) if path.endswith(".c")],
    }
    environment = templates("rtobs.codegen.acados")
    ours = {"solve.h": f"{name}_solve.h", "solve.c": f"{name}_solve.c", "Makefile": "Makefile"}
    return {**callers, **files} | {
        path: environment.get_template(f"{template}.j2").render(context)
        for template, path in ours.items()
    }


def _ocp(name: str, problem: StagedProblem, acados: Installation) -> Any:
    ocp, symbols = acados.package.AcadosOcp(), dict[Expr, Any]()
    model, cost, constraints = ocp.model, ocp.cost, ocp.constraints
    for key, nodes in (("x", problem.x), ("u", problem.u), ("p", problem.p)):
        vector = casadi.SX.sym(key, len(nodes))
        setattr(model, key, vector)
        symbols |= dict(zip(nodes, casadi.vertsplit(vector), strict=True))
    model.name, ocp.parameter_values = name, np.zeros(len(problem.p))
    model.disc_dyn_expr = as_casadi(problem.following, symbols)
    constraints.x0 = np.zeros(len(problem.x))

    cost.cost_type = cost.cost_type_0 = "NONLINEAR_LS"
    model.cost_y_expr = model.cost_y_expr_0 = as_casadi(problem.residuals, symbols)
    cost.W, cost.W_0 = np.eye(len(problem.residuals)), np.eye(len(problem.residuals))
    cost.yref, cost.yref_0 = np.zeros((2, len(problem.residuals)))
    if count := len(problem.margins):
        model.con_h_expr = casadi.fmin(as_casadi(problem.margins, symbols), _FAR)
        constraints.lh, constraints.uh = np.zeros(count), np.full(count, 2 * _FAR)
        constraints.idxsh = np.arange(count)
        cost.zl, cost.zu = np.array(problem.penalties), np.ones(count)
        cost.Zl, cost.Zu = np.zeros((2, count))

    acados.set_horizon(ocp, problem.stages)
    options = ocp.solver_options
    options.integrator_type, options.hessian_approx = "DISCRETE", "GAUSS_NEWTON"
    options.qp_solver, options.qp_solver_iter_max = "PARTIAL_CONDENSING_HPIPM", _QP_ITERATIONS
    # NAME_solve repeats single iterations: full SQP prints a line whenever it runs out of them.
    options.nlp_solver_type, options.qp_tol = "SQP_RTI", _TOLERANCE
    return ocp

"""A prototype of the EKF that tools such as PX4's generate, for any model that it `takes`.

CasADi prints the upper triangle of F P F' + Q in float, with the integrator's exact Jacobian and
common subexpressions shared. Scalar updates follow, unrolled. It has no guards but to skip a NaN
sample, and is built with Arm's GCC and newlib, fused and unfused.
"""

import subprocess
from dataclasses import replace
from pathlib import Path

import casadi
import numpy as np

from rtobs.codegen.c_printer import print_c
from rtobs.codegen.casadi_printer import as_casadi
from rtobs.codegen.expr import symbol
from rtobs.codegen.precision import FLOAT32
from rtobs.codegen.program import Program
from rtobs.estimators.kalman.identities import without_mirrored_sines
from rtobs.estimators.kalman.slopes import (
    error_change,
    error_slopes,
    input_slopes,
    substep_jacobian,
)
from rtobs.hil.board import DEFAULT_BOARD, load_board
from rtobs.hil.build import Build
from rtobs.hil.calls import Calls
from rtobs.hil.session import run_build

COMPILER = "arm-none-eabi-gcc"
MATHS = ("sin", "cos", "tan", "atan2", "exp", "log", "tanh", "pow", "sqrt", "fabs", "floor")


class PeerBuild(Build):
    def __init__(self, model, fused):
        program = _interface(model)
        library = replace(print_c(program), source=_source(model, fused))
        super().__init__(program, load_board(DEFAULT_BOARD), COMPILER, library)

    def _with_library(self, files, flags):
        asked = ([*self.toolchain.command, f"-print-file-name=lib{name}.a"] for name in "mc")
        found = [Path(subprocess.check_output(command, text=True).strip()) for command in asked]
        return self.toolchain.link(files, [*self._objects, *found], flags)


def takes(model):
    """It has no delays, memories, wrapping sensors, settable parameters or further formulas."""
    formulas = model.formulas
    lacking = model.memories, formulas.values, formulas.conditions, formulas.starts
    wraps = model.sensor_space.wraps.any()
    is_other = wraps or model.adjustable.p.size or model.noise.varies
    return not (any(lacking) or any(model.sensor_delay) or is_other)


def run_peer(model, log):
    """The cycles and instructions of the worst step, and the estimates, of the quicker build."""
    results = []
    for fused in (False, True):
        run = run_build(PeerBuild(model, fused), [Calls({"init": ()}, rows=1), _steps(log)])
        cost = run.cost("step")
        results.append((cost.cycles.max(), cost.instructions.max(), run.outputs("step")[0]))
    return min(results, key=lambda result: result[0])


def _steps(log):
    return Calls({"step": (log.u, log.y)})


def _interface(model):
    """Its state and its functions' arguments, which is all that the harness needs."""
    program, n = Program("peer", FLOAT32), len(model.errors)
    program.state("x", len(model.x))
    program.state("p", n, n)
    program.function("init", lambda: None)
    inputs = {"u": len(model.u), "y": len(model.sensors)}
    program.function("step", lambda *_: None, inputs, {"x": len(model.x)})
    return program


def _functions(model):
    """`move`, `corrected`, and for each sensor its residual and its covariance with the states."""
    dynamics, n = model.dynamics, len(model.errors)
    x, u, shift = (casadi.SX.sym("v", size) for size in (len(model.x), len(model.u), n))
    p = casadi.SX.sym("p", casadi.Sparsity.upper(n))
    symmetric, space = casadi.triu2symm(p), model.state_space

    def at(expressions, point=x):
        symbols = model.bind(point.elements(), u.elements())
        flat = as_casadi(without_mirrored_sines(expressions).T.ravel(), symbols)
        return casadi.sparsify(casadi.reshape(flat, len(expressions), -1))

    def retracted(point, change):
        errors = np.array([symbol(f"%error{i}") for i in range(n)])
        symbols = model.bind(point.elements()) | dict(zip(errors, change.elements(), strict=True))
        return as_casadi(space.retract(model.x, errors), symbols)

    moved, jacobian = x, casadi.SX.eye(n)
    for _ in range(dynamics.substeps):
        if dynamics.rotations:
            slopes = at(substep_jacobian(dynamics), moved)
        else:
            slopes = casadi.substitute(casadi.jacobian(x + at(dynamics.substep), x), x, moved)
        change = casadi.densify(at(error_change(dynamics), moved))
        moved, jacobian = retracted(moved, change), slopes @ jacobian
    jacobian += at(error_slopes(dynamics.jumps[space.errors], dynamics))
    noise = casadi.sparsify(casadi.SX(model.noise.process_covariance()))
    for i in np.flatnonzero(model.noise.input_std):
        column = at(input_slopes(dynamics, model.u[[i]])) * model.noise.input_std[i]
        noise += column @ column.T
    following = casadi.project(jacobian @ symmetric @ jacobian.T + noise, p.sparsity())
    outputs = casadi.cse([moved + at(dynamics.jumps), following])
    yield casadi.Function("move", [x, u, p], outputs)
    yield casadi.Function("corrected", [x, shift], [retracted(x, shift)])
    expected, rows = at(model.measures), at(error_slopes(model.measures, dynamics))
    for j, std in enumerate(model.noise.sensor_std):
        shared = symmetric @ rows[j, :].T
        parts = expected[j] + rows[j, :] @ shift, rows[j, :] @ shared + std**2, shared
        outputs = [casadi.densify(casadi.vertcat(*parts))]
        yield casadi.Function(f"sense{j}", [x, u, p, shift], casadi.cse(outputs))


def _source(model, fused):
    options = {"casadi_real": "float", "casadi_int": "int", "with_export": False}
    generator, n = casadi.CodeGenerator("generated", options), len(model.errors)
    for function in _functions(model):
        generator.add(function)
    upper = [(i, j) for j in range(n) for i in range(j + 1)]
    start = [f"s->x[{i}] = {value}f;" for i, value in enumerate(model.initial.astype(float))]
    variances = np.diag(model.noise.initial_std**2.0)
    start += [f"s->p[{k}] = {variances[place]}f;" for k, place in enumerate(upper)]
    update = [f"const float k{i} = w[{i + 2}] * inverse;" for i in range(n)]
    update += [f"shift[{i}] += k{i} * error;" for i in range(n)]
    update += [f"s->p[{k}] -= k{i} * w[{j + 2}];" for k, (i, j) in enumerate(upper)]
    samples = (
        f"""if (y[{j}] == y[{j}]) {{
            sense{j}(in, &w_at, 0, 0, 0);
            const float error = y[{j}] - w[0], inverse = 1 / w[1];
            {" ".join(update)}
        }}"""
        for j in range(len(model.sensors))
    )
    maths = "".join(f"#define {name} __builtin_{name}f\n" for name in MATHS)
    return f"""
#pragma GCC optimize("fp-contract={"fast" if fused else "off"}", "single-precision-constant")
#pragma GCC optimize("no-math-errno")
#include <math.h>
#include "peer.h"
{maths}{generator.dump()}
uint32_t peer_init(peer_state *s) {{ {" ".join(start)} return 0; }}

uint32_t peer_step(peer_state *s, const float *u, const float *y, float *x)
{{
    float w[{n + 2}], *w_at = w, shift[{n}] = {{0}}, p[{len(upper)}];
    const float *in[] = {{s->x, u, s->p, shift}}, *given[] = {{s->x, shift}};
    const float *before[] = {{x, u, s->p}};
    float *after[] = {{s->x, p}};
    {" ".join(samples)}
    corrected(given, &x, 0, 0, 0);
    move(before, after, 0, 0, 0);
    {" ".join(f"s->p[{k}] = p[{k}];" for k in range(len(upper)))}
    return 0;
}}
"""

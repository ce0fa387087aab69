"""A C library whose steps come from CasADi's code generator, behind the usual header."""

import copy
import math
from dataclasses import replace

import casadi

from rtobs.codegen.c_names import CNames
from rtobs.codegen.c_printer import CLibrary, ForeignCode, print_c, templates
from rtobs.codegen.casadi_printer import sx_function
from rtobs.codegen.expr import REAL, Expr, as_exprs
from rtobs.codegen.graph import fold, ordered, rebuild, symbols_in
from rtobs.codegen.kernels.catalogue import KERNELS
from rtobs.codegen.passes.expand import expand
from rtobs.codegen.passes.flatten import flatten
from rtobs.codegen.program import Program

# The other functions run seldom, and some take checksums, which CasADi cannot express.
STEPS = ("advance", "correct", "control", "predict", "step")


def print_casadi_c(program: Program) -> CLibrary:
    """CasADi's C calls this library's own maths functions, so it needs no libm."""
    names, environment = CNames(program), templates("rtobs.codegen")
    generator = casadi.CodeGenerator(
        f"{program.name}_casadi",
        {
            "casadi_real": names.type(REAL),
            "casadi_int": "int",
            "include_math": False,
            "verbose": False,
            "infinity": names.literal(math.inf),
            "nan": names.literal(math.nan),
        },
    )

    def basic(node: Expr, *args: Expr) -> Expr:
        is_table = node.op.startswith("interp")
        return rebuild(node, *args) if is_table else expand(program.precision, node, *args)

    rest, bodies, used = copy.copy(program), {}, set[str]()
    rest.functions = dict(program.functions)
    for name in (name for name in STEPS if name in program.functions):
        flat = flatten(program.functions[name])
        results = as_exprs(fold([flat.status, *flat.written.values()], {}, basic))
        needed = symbols_in(results)
        read = {place: node for place, node in flat.read.items() if node in needed}
        entry = f"{program.name}_casadi_{name}"
        generator.add(sx_function(entry, {"given": as_exprs([*read.values()])}, {"found": results}))
        used |= {node.op for node in ordered(results)}
        rest.functions[name] = replace(program.functions[name], body=[])
        bodies[name] = environment.get_template("casadi_call.c.j2").render(
            entry=entry,
            names=names,
            by_value=program.functions[name].by_value,
            read=list(read),
            written=list(flat.written),
        )
    kernels = [name for name in KERNELS if name in used]
    maths = {name: name for name in kernels} | {"sqrt": "sqrt", "fabs": "abs"}
    definitions = environment.get_template("casadi.c.j2").render(
        name=program.name, maths=maths, code=generator.dump(), version=casadi.__version__
    )
    return print_c(rest, ForeignCode(definitions, bodies, kernels))

"""A design as CasADi functions, for a user's own MPC or simulation."""

import casadi

from rtobs.codegen.arrays import Array
from rtobs.codegen.casadi_printer import sx_function
from rtobs.codegen.expr import Exprs, as_exprs
from rtobs.codegen.graph import substitute
from rtobs.codegen.passes.flatten import Place, flatten, symbol_of
from rtobs.codegen.precision import FLOAT64
from rtobs.codegen.program import Program
from rtobs.codegen.statements import Function, Memory
from rtobs.model.model import Model

_TRANSLATED = [
    "init",
    "correct",
    "predict",
    "advance",
    "step",
    "control",
    "outputs",
    "std",
    "set_parameters",
]


def casadi_functions(model: Model, program: Program) -> dict[str, casadi.Function]:
    """Each takes the state and its inputs, and gives the state, if it changes, and its outputs."""
    state = _places(*program.fields())
    functions = {
        name: _translated(program.functions[name], state)
        for name in _TRANSLATED
        if name in program.functions
    }
    step = program.functions["step"]
    inputs = {"state": _before(state), **_inputs(step)}
    functions["status"] = sx_function(
        "status", inputs, {"status": as_exprs([flatten(step).status])}
    )
    if not (model.delayed or model.scope.memories.among(model.dynamics.equations)):
        functions["model"] = _translated(_plant_step(model), [])
        if model.settable.names:
            functions["model_with_parameters"] = _translated(_plant_step(model.adjustable), [])
    return functions


def _translated(function: Function, state: list[Place]) -> casadi.Function:
    flat, before, outputs = flatten(function), _before(state), {}
    inputs = {"state": before} if state and function.name != "init" else {}
    if any(place in flat.written for place in state):
        outputs["next_state"] = as_exprs([*map(flat.written.get, state, before)])
    for memory in (memory for memory in function.arguments if memory.role == "output"):
        outputs[memory.name] = as_exprs([flat.written[place] for place in _places(memory)])
    if not inputs:  # `init` leaves some fields as they were.
        outputs = {k: substitute(v, dict.fromkeys(before, 0.0)) for k, v in outputs.items()}
    return sx_function(function.name, inputs | _inputs(function), outputs)


def _plant_step(model: Model) -> Function:
    program, space = Program("plant", FLOAT64), model.state_space

    def step(*arrays: Array) -> None:
        x, *others = (array.read() for array in arrays[:-1])
        change = model.dynamics.change(program, model.bind(x, *others))
        arrays[-1].write(space.normalised(x + change))

    inputs = {"x": space.size, "u": len(model.u)} | ({"p": len(model.p)} if len(model.p) else {})
    return program.function("model", step, inputs, {"next_x": space.size})


def _places(*memories: Memory) -> list[Place]:
    return [(memory, index) for memory in memories for index in range(memory.size)]


def _inputs(function: Function) -> dict[str, Exprs]:
    return {m.name: _before(_places(m)) for m in function.arguments if m.role == "input"}


def _before(places: list[Place]) -> Exprs:
    return as_exprs([symbol_of(place) for place in places])

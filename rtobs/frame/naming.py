"""The spec's names for what a model's program computes, for the reader of the C."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.codegen.graph import substitute, symbols_in
from rtobs.codegen.names import unused
from rtobs.codegen.program import Program
from rtobs.codegen.value_names import DEFINED
from rtobs.model.coefficients import gathered, steady_nodes
from rtobs.model.domains import everywhere_defined
from rtobs.model.dynamics import Dynamics
from rtobs.model.entries import whole_name
from rtobs.model.model import Model


def name_after(model: Model, program: Program) -> None:
    program.names.formulas = partial(_formulas, model)
    program.names.tables = {table: name for name, table in model.scope.tables.items()}


def memory_names(model: Model) -> list[str]:
    """Such as `lowpass_gyro[0]`, or else the function and a number."""
    if not model.memories:
        return []
    known = {node: name.removeprefix(DEFINED) for name, node in _written(model)}
    known |= dict(zip(model.u, model.inputs, strict=True))
    names: list[str] = []
    for k, memory in enumerate(model.memories.values()):
        source = known.get(memory.typical, k)
        names.append(unused(f"{memory.function}_{source}", names, "_again"))
    return names


def _formulas(model: Model) -> dict[Expr, str]:
    """Where two formulas are one expression, the earlier name holds."""
    signals = [*_prefixed("x", model.states, model.x), *_prefixed("u", model.inputs, model.u)]
    definitions = list(_definitions(model))
    named = [*signals, *definitions, *_prefixed("expected", [*model.spec.sensors], model.measures)]
    for dynamics in dict.fromkeys([model.dynamics, model.dynamics.defined]):
        named += _of_a_step(dynamics, model.states, [*signals, *definitions])
    return {node: name for name, node in reversed(named) if not node.is_constant}


def _prefixed(prefix: str, names: list[str], nodes: Exprs) -> Iterator[tuple[str, Expr]]:
    return ((f"{prefix}_{name}", node) for name, node in zip(names, nodes, strict=True))


def _written(model: Model) -> list[tuple[str, Expr]]:
    """Each entry of each definition."""
    return [
        ("_".join([DEFINED + name, *map(str, index)]), node)
        for name in model.spec.define
        for index, node in np.ndenumerate(np.array(model.scope.values[name], dtype=object))
    ]


def _definitions(model: Model) -> Iterator[tuple[str, Expr]]:
    """As written, and as the model rewrites its equations."""
    entries, box = _written(model), model.dynamics.box
    yield from entries
    entries = [(name, node) for name, node in entries if symbols_in([node]) <= box.keys()]
    nodes = as_exprs([node for _, node in entries])
    nodes = gathered(nodes, model.p) if model.is_adjustable else nodes
    for form in (nodes, everywhere_defined(nodes, box)):
        yield from zip((name for name, _ in entries), form, strict=True)
    # A factor that is a constant or a parameter mostly merges with others.
    steady = steady_nodes(nodes, model.p)
    for (name, _), node in zip(entries, gathered(nodes, model.p), strict=True):
        product = node.args[0] if node.op == "neg" else node
        varying = [arg for arg in product.args if not (arg in steady or arg.is_constant)]
        if product.op == "mul" and len(varying) == 1:
            yield f"unscaled_{name}", -varying[0] if node.op == "neg" else varying[0]


def _of_a_step(
    dynamics: Dynamics, states: list[str], others: list[tuple[str, Expr]]
) -> list[tuple[str, Expr]]:
    named = [*others, *_prefixed("rate", states, dynamics.rates)]
    nodes = as_exprs([node for _, node in named])
    held = dynamics.half_way(dynamics.turns) if dynamics.rotations else {}
    points = {"_half_way": dynamics.x}
    if dynamics.method == "rk4" and not dynamics.is_exact:
        points |= {f"_stage{k}": point for k, point in enumerate(dynamics.stages[0], 2)}
    elif dynamics.method.startswith("exponential2") and not dynamics.is_exact:
        points["_mid_step"] = dynamics.x + dynamics.split.to_middle(dynamics.dt / dynamics.substeps)
    for suffix, point in points.items():
        there = substitute(nodes, dict(zip(dynamics.x, point, strict=True)))
        names = (name + suffix for name, _ in named[: len(nodes)])
        named += [*zip(names, substitute(there, held), strict=True)]
    for (stored, _), turn in zip(dynamics.space.rotations, dynamics.turns, strict=True):
        rotation = whole_name(states[stored.start])
        for axis, angle in zip("xyz", turn, strict=True):
            named += [
                (f"turn_{rotation}_{axis}", angle),
                (f"half_turn_{rotation}_{axis}", 0.5 * angle),
            ]
    return [*named, *_prefixed("change", states, dynamics.substep + dynamics.jumps)]

"""Reverse-mode differentiation of a function of a flat program, through loops and branches.

The adjoint reruns the function, keeping each value that it loads. It then undoes the statements
from last to first, recomputing what it needs from the kept values.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from rtobs.codegen.arrays import Array
from rtobs.codegen.derivatives import chain
from rtobs.codegen.expr import INT, REAL, Expr, constant, symbol
from rtobs.codegen.graph import fold, rebuild
from rtobs.codegen.passes.liveness import prune
from rtobs.codegen.passes.schedule import schedule
from rtobs.codegen.program import Program
from rtobs.codegen.statements import (
    Block,
    Function,
    If,
    Let,
    Load,
    Loop,
    Memory,
    Store,
    children,
    operands,
    rewritten,
    walk,
    written,
)

_CHANGE = symbol("%change")


@dataclass(frozen=True)
class Adjoint:
    """`function(*inputs, *seeds of the outputs, sensitivities, workspace)`.

    `sensitivities` holds the loss's derivative by each real field of the state, from `offsets`
    on. The function carries it from after the step to before it.
    """

    function: Function
    offsets: Mapping[str, int]


def differentiate(program: Program, function: Function) -> Adjoint:
    offsets, size = {}, 0
    for field in program.fields():
        offsets[field.name] = size
        size += field.size
    inputs = {m.name: m.size for m in function.arguments if m.role == "input"}
    seeds = {f"{m.name}_seed": m.size for m in function.arguments if m.role == "output"}
    sweeps = _Sweeps(program, function, offsets)
    outputs = {"sensitivities": size, "workspace": sweeps.workspace_size}
    adjoint = program.function(f"{function.name}_adjoint", sweeps.trace, inputs | seeds, outputs)
    return Adjoint(adjoint, offsets)


class _Sweeps:
    def __init__(self, program: Program, function: Function, offsets: Mapping[str, int]) -> None:
        self.program, self.function, self.offsets = program, function, offsets
        self.body = schedule(prune(rewritten(function.body)))
        self.changing = written(self.body)
        self.workspace_size = 0
        self.slots: dict[Load, tuple[int, int]] = {}
        self._allocate(self.body, 1, nested=False)
        self.primal: dict[Memory, Array] = {}
        self.dual: dict[Memory, Array] = {}
        self.tapes: dict[Load, Array] = {}

    def _allocate(self, block: Block, repeats: int, nested: bool) -> None:
        for statement in block:
            if isinstance(statement, Load) and nested and statement.memory in self.changing:
                self.slots[statement] = self.workspace_size, repeats
                self.workspace_size += repeats * (statement.memory.type is REAL and repeats > 1)
            count = statement.count if isinstance(statement, Loop) else 1
            for child in children(statement):
                self._allocate(child, repeats * count, nested=True)

    def trace(self, *arrays: Array) -> None:
        program, (*given, sensitivities, workspace) = self.program, arrays
        for memory, array in zip(self.function.arguments, given, strict=True):
            self.primal[memory] = array
            if memory.role == "output":
                self.primal[memory] = program.local("output", memory.size)
                self.dual[memory] = self._filled(memory.size, array)
        for memory in self.function.locals:
            self.primal[memory] = program.local("copy", memory.size, kind=memory.type)
            if memory.type is REAL:
                self.dual[memory] = self._filled(memory.size, None)
        for memory in program.memories:
            self.primal[memory] = program.view(memory).part(0, memory.size)
            if memory.name in self.offsets and memory.type is REAL:
                self.dual[memory] = sensitivities.part(self.offsets[memory.name], memory.size)
        for load, (start, repeats) in self.slots.items():
            if load.memory.type is REAL and repeats > 1:
                self.tapes[load] = workspace.part(start, repeats)
            else:
                self.tapes[load] = program.local("tape", repeats, kind=load.memory.type, initial=0)
        values: dict[Expr, Expr] = {}
        self._forward(self.body, values, constant(0, INT))
        self._backward(self.body, values, constant(0, INT), {})

    def _filled(self, size: int, source: Array | None) -> Array:
        array = self.program.local("dual", size)
        with self.program.loop(size) as k:
            array[k] = 0.0 if source is None else source[k]
        return array

    def _forward(self, block: Block, values: dict[Expr, Expr], visit: Expr) -> None:
        for statement in block:
            args = fold(operands(statement), values, rebuild)
            match statement:
                case Let():
                    values[statement.node] = rebuild(statement.node, *args)
                case Load():
                    values[statement.node] = self.primal[statement.memory][args[0]]
                    if statement in self.tapes:
                        self.tapes[statement][visit] = values[statement.node]
                case Store():
                    self.primal[statement.memory][args[0]] = args[1]
                case Loop():
                    with self.program.loop(statement.count, statement.reverse) as k:
                        inner = values | {statement.counter: k}
                        self._forward(statement.body, inner, visit * statement.count + k)
                case If():
                    with self.program.when(args[0]):
                        self._forward(statement.body, dict(values), visit)
                    with self.program.otherwise():
                        self._forward(statement.otherwise, dict(values), visit)

    def _restore(self, block: Block, values: dict[Expr, Expr], visit: Expr) -> dict[Expr, Expr]:
        values = dict(values)
        for load in block:
            if isinstance(load, Load) and load in self.tapes:
                values[load.node] = self.tapes[load][visit]
            elif isinstance(load, Load):
                values[load.node] = self.primal[load.memory][fold([load.index], values, rebuild)[0]]
        return values

    def _backward(
        self, block: Block, values: dict[Expr, Expr], visit: Expr, outer: dict[Expr, Array]
    ) -> None:
        """`outer` has a variable for each value of an enclosing block that inner blocks use."""
        program, pending = self.program, dict[Expr, Expr]()
        own = dict.fromkeys(s.node for s in block if isinstance(s, Let | Load))
        inner = (n for s in block for c in children(s) for t in walk(c) for n in operands(t))
        shared = [node for node in dict.fromkeys(inner) if node in own and node.type is REAL]
        totals = outer | {node: program.local("total", initial=0.0) for node in shared}

        def add(node: Expr, change: Expr) -> None:
            if node.type is REAL and not node.is_constant and not change.equals(0):
                pending[node] = pending.get(node, 0) + change

        def take(node: Expr) -> Expr:
            return pending.pop(node, constant(0)) + (totals[node].get() if node in totals else 0)

        for statement in reversed(block):
            args = fold(operands(statement), values, rebuild)
            match statement:
                case Let():
                    change = take(statement.node)
                    for position, arg in enumerate(statement.node.args):
                        if not change.equals(0) and not arg.is_constant:
                            add(arg, self._chain(statement.node, position, change, values))
                case Load() if statement.memory in self.dual:
                    dual = self.dual[statement.memory]
                    dual[args[0]] = dual[args[0]] + take(statement.node)
                case Store() if statement.memory in self.dual:
                    add(statement.value, self.dual[statement.memory][args[0]])
                    self.dual[statement.memory][args[0]] = 0.0
                case Loop():
                    with program.loop(statement.count, not statement.reverse) as k:
                        turn = visit * statement.count + k
                        known = self._restore(statement.body, values | {statement.counter: k}, turn)
                        self._backward(statement.body, known, turn, totals)
                case If():
                    sides = program.when(args[0]), program.otherwise()
                    for side, child in zip(sides, children(statement), strict=True):
                        with side:
                            self._backward(
                                child, self._restore(child, values, visit), visit, totals
                            )
        for node, change in pending.items():
            if node in outer:
                outer[node].set(outer[node].get() + change)

    @staticmethod
    def _chain(node: Expr, position: int, change: Expr, values: dict[Expr, Expr]) -> Expr:
        # The rule is built on the original node, because its copy may have been simplified.
        near = (node, *node.args, *(below for arg in node.args for below in arg.args))
        known = dict(zip(near, fold(near, values, rebuild), strict=True)) | {_CHANGE: change}
        return fold([chain(node, position, _CHANGE)], known, rebuild)[0]

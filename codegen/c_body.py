"""Print scheduled statements as C."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rtobs.codegen.expr import BOOL, INT, REAL, WORD, Expr, Type
from rtobs.codegen.kernels.catalogue import KERNELS
from rtobs.codegen.passes.block_loads import BlockLoad
from rtobs.codegen.passes.pipeline import Routine
from rtobs.codegen.precision import Precision
from rtobs.codegen.statements import (
    STATUS,
    Block,
    Call,
    If,
    Let,
    Load,
    Loop,
    Memory,
    Statement,
    Store,
    children,
    limited,
    walk,
)

LONGEST_INLINED = 72
LONGEST_IN_LINE = 12  # Statements of a rare branch. Skipping so few costs less than a jump.
POOL = "coefficients"
_ATOM, _UNARY, _PRODUCT, _SUM, _LOOSE = range(5)
_INFIX = {"mul": ("*", _PRODUCT), "div": ("/", _PRODUCT), "add": ("+", _SUM), "sub": ("-", _SUM)}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}
_BITWISE = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}


@dataclass(frozen=True)
class CNames:
    """How one library spells its types, numbers and memory, and what its block loads need."""

    prefix: str
    precision: Precision
    lookups: Mapping[tuple[float, ...], str]
    indices: Mapping[str, Sequence[str]]
    block_macros: set[tuple[str, int]] = field(default_factory=set)

    def type(self, kind: Type) -> str:
        word = f"uint{self.precision.bits}_t"
        return {REAL: f"{self.prefix}_real", INT: "int32_t", WORD: word, BOOL: "int"}[kind]

    def literal(self, number: float, kind: Type = REAL) -> str:
        if kind is WORD:
            return f"UINT{self.precision.bits}_C({int(number):#x})"
        if kind is not REAL:
            return "INT32_MIN" if number == -(2**31) else str(int(number))
        rounded = self.precision.round(number).astype(self.precision.dtype)[()]
        if math.isfinite(rounded):
            return str(rounded) + ("f" if self.precision.bits == 32 else "")
        pattern = np.array(rounded).view(f"uint{self.precision.bits}").item()
        return f"{self.prefix}_from_bits({self.literal(pattern, WORD)})"

    def memory(self, memory: Memory) -> str:
        if memory.role == "constant":
            return f"{self.prefix}_{memory.name}"
        return f"s->{memory.name}" if memory.in_state else memory.name


class CBody:
    """One function's statements. A value used once, straight away, is written in its place."""

    def __init__(self, names: CNames, routine: Routine) -> None:
        self.names, self.plan = names, routine.plan
        self.uses = self.plan.uses(routine.body)
        self.texts: dict[Expr, tuple[str, int]] = {}
        self.variables = 0
        self.lines = list(self._block(routine.body, "    "))

    def text(self, node: Expr, loosest: int = _LOOSE) -> str:
        if node.is_constant:
            text = self.names.literal(node.data, node.type)
            binding = _UNARY if text.startswith("-") else _ATOM
        else:
            text, binding = self.texts.get(node) or (node.data, _ATOM)
        return text if binding <= loosest else f"({text})"

    def _block(self, block: Block, indent: str) -> Iterator[str]:
        inlined, nearby = set[Expr](), set[Expr]()
        for statement in reversed(block):
            if isinstance(statement, Store) and statement in self.plan.stored:
                nearby = set()  # A register variable's value must not call anything.
                continue
            if not isinstance(statement, Let | Load):
                nearby = set()
            elif not self.plan.loaded.isdisjoint(self.plan.reads(statement)):
                pass  # Assembly runs in the order written, which nesting would undo.
            elif statement.node in nearby and self.uses[statement.node] == 1:
                inlined |= {statement.node} - self.plan.pinned
            nearby |= set(self.plan.reads(statement))
            if statement in self.plan.loads:
                nearby = {load.base for load in self.plan.loads[statement]}
        loads = (load for statement in block for load in self.plan.loads.get(statement, []))
        pointers: dict[object, str | None] = {(x.memory, x.base, x.offset): None for x in loads}
        for statement in block:
            for load in self.plan.loads.get(statement, []):
                yield from self._block_load(load, pointers, indent)
            if isinstance(statement, Store) and statement in self.plan.stored:
                yield from self._block_store(self.plan.stores.get(statement, []), indent)
            elif not isinstance(statement, Let | Load):
                yield from self._effect(statement, indent)
            elif statement.node not in self.plan.absorbed:
                yield from self._value(statement, statement.node in inlined, indent)

    def _block_load(
        self, load: BlockLoad, pointers: dict[object, str | None], indent: str
    ) -> Iterator[str]:
        """`pointers` has the start of each load still to come, and any pointer already there."""
        names, size = self.names, len(load.nodes)
        if load.memory and load.memory.role != "constant":
            place = self._address(load.memory, load.base, load.offset)
            yield self._macro("READ", place, [self._name(node, "c") for node in load.nodes], indent)
            return
        pointer = pointers.pop((load.memory, load.base, load.offset), None)
        if pointer is None:
            place = self._address(load.memory, load.base, load.offset)
            self.variables += 1
            pointer = f"p{self.variables}"
            yield f"{indent}const {names.type(REAL)} *{pointer} = {place};"
        end, macro = (load.memory, load.base, load.offset + size), "PEEK"
        if end in pointers:
            pointers[end], macro = pointer, "LOAD"
        yield self._macro(macro, pointer, [self._name(node, "c") for node in load.nodes], indent)

    def _block_store(self, stores: list[Store], indent: str) -> Iterator[str]:
        if stores:
            place = f"&{self._entry(stores[0].memory, stores[0].index)}"
            yield self._macro("WRITE", place, [self.text(s.value) for s in stores], indent)

    def _macro(self, macro: str, place: str, values: list[str], indent: str) -> str:
        self.names.block_macros.add((macro, len(values)))
        listed = ", ".join([place, *values])
        return f"{indent}{self.names.prefix.upper()}_{macro}{len(values)}({listed});"

    def _address(self, memory: Memory | None, base: Expr, offset: int) -> str:
        table = self.names.memory(memory) if memory else f"{self.names.prefix}_{POOL}"
        start = [] if base.equals(0) else [self.text(base, _SUM)]
        return f"&{table}[{' + '.join(start + [str(offset)] * bool(offset or not start))}]"

    def _value(self, statement: Let | Load, inline: bool, indent: str) -> Iterator[str]:
        node = statement.node
        if isinstance(statement, Load):
            text, binding = self._entry(statement.memory, statement.index), _ATOM
        else:
            text, binding = self._operation(node)
        if inline and len(text) <= LONGEST_INLINED:
            self.texts[node] = text, binding
        else:
            yield f"{indent}const {self.names.type(node.type)} {self._name(node, 't')} = {text};"

    def _name(self, node: Expr, letter: str) -> str:
        self.variables += 1
        self.texts[node] = f"{letter}{self.variables}", _ATOM
        return self.text(node)

    def _effect(self, statement: Statement, indent: str) -> Iterator[str]:
        deeper = indent + "    "
        match statement:
            case Store():
                entry = self._entry(statement.memory, statement.index)
                yield f"{indent}{entry} = {self.text(statement.value)};"
            case Call():
                places = [
                    f"&{self._entry(memory, offset)}" if memory.size else "NULL"
                    for memory, offset in statement.arguments
                ]
                call = f"{self.names.prefix}_{statement.function.name}({', '.join(['s', *places])})"
                prefix = "status |= (int32_t)" if statement.function.returns_status else ""
                yield f"{indent}{prefix}{call};"
            case Loop():
                k, count = self._name(statement.counter, "k"), statement.count
                limit, body = limited(statement)
                stop = count if limit is None else self.text(limit, _SUM)
                up, down = f"0; {k} < {stop}; ++{k}", f"{count - 1}; {k} >= 0; --{k}"
                yield f"{indent}{self.names.prefix.upper()}_ROLLED"
                yield f"{indent}for (int32_t {k} = {down if statement.reverse else up}) {{"
                yield from self._block(body, deeper)
                yield f"{indent}}}"
            case If():
                condition = self.text(statement.condition)
                if odds := _odds(statement):
                    condition = f"{self.names.prefix.upper()}_{odds}({condition})"
                yield f"{indent}if ({condition}) {{"
                if self.names.precision.is_fixed:
                    yield f"{deeper}{self.names.prefix.upper()}_BRANCH"
                yield from self._block(statement.body, deeper)
                if statement.otherwise:
                    yield f"{indent}}} else {{"
                    yield from self._block(statement.otherwise, deeper)
                yield f"{indent}}}"

    def _entry(self, memory: Memory, index: Expr) -> str:
        name = self.names.memory(memory)
        if not memory.shape:
            return name
        if memory.labels and index.is_constant:
            return f"{name}[{self.names.indices[memory.labels][index.data]}]"
        return f"{name}[{self.text(index)}]"

    def _operation(self, node: Expr) -> tuple[str, int]:
        args = self.plan.arguments.get(node, node.args)
        op, a, b = node.op, args[0], args[-1]
        if op == "copy":
            return self.text(a, _ATOM), _ATOM
        if op == "mul" and not self.plan.loaded.isdisjoint(args):
            return f"{self.names.prefix}_product({', '.join(map(self.text, args))})", _ATOM
        if node in self.plan.pinned:
            return f"{self.names.prefix}_sum({', '.join(map(self.text, args))})", _ATOM
        if op in _INFIX and len(args) == 3:
            return f"{self.names.prefix}_{op}_product({', '.join(map(self.text, args))})", _ATOM
        if op in _INFIX:
            sign, binding = _INFIX[op]
            return f"{self.text(a, binding)} {sign} {self.text(b, binding - 1)}", binding
        if op in _COMPARISONS:
            return f"{self.text(a, _SUM)} {_COMPARISONS[op]} {self.text(b, _SUM)}", _LOOSE
        if op in _BITWISE:
            sign = _BITWISE[op] * (2 if node.type is BOOL and op != "xor" else 1)
            return f"{self.text(a, _UNARY)} {sign} {self.text(b, _UNARY)}", _LOOSE
        if op in ("neg", "not"):
            return f"{'-' if op == 'neg' else '!'}{self.text(a, _ATOM)}", _UNARY
        if op == "cast":
            return f"({self.names.type(node.type)}){self.text(a, _ATOM)}", _UNARY
        if op == "select":
            condition, taken, other = (self.text(arg, _SUM) for arg in node.args)
            return f"{condition} ? {taken} : {other}", _LOOSE
        if op == "lookup":
            return f"{self.names.prefix}_{self.names.lookups[node.data]}[{self.text(a)}]", _ATOM
        if op in KERNELS or (op in ("abs", "sqrt", "bits", "from_bits") and a.type is not INT):
            return f"{self.names.prefix}_{op}({', '.join(map(self.text, node.args))})", _ATOM
        raise NotImplementedError(f"C has no {op} of {a.type.value}.")


def _odds(branch: If) -> str | None:
    """Of its condition. A side that alone raises a flag is the rare one."""
    flagged = [
        side
        for side in children(branch)
        if any(isinstance(s, Store) and s.memory.name == STATUS for s in side)
    ]
    if len(flagged) != 1 or len([*walk(flagged[0])]) <= LONGEST_IN_LINE:
        return None
    return "RARELY" if flagged[0] is branch.body else "USUALLY"

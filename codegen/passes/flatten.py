"""A function of a program as plain expressions, for a tool that has no memory, loops or integers.

Loops are unrolled and calls inlined. Both sides of a branch are computed, and one is selected.
Integers become reals, and an index that depends on the data selects among the entries it can name.
"""

import math
from collections import ChainMap
from dataclasses import dataclass

from rtobs.base.errors import InputError
from rtobs.codegen import ops
from rtobs.codegen.expr import INT, WORD, Expr, constant, symbol
from rtobs.codegen.graph import fold, rebuild
from rtobs.codegen.statements import Block, Call, Function, If, Load, Loop, Memory, Store, operands

MOST_STEPS = 2_000_000
_EXACT_BITS = 24  # Whole numbers below this many bits are exact in float32.
_ZERO = constant(0)

Place = tuple[Memory, int]
_Arguments = dict[Memory, tuple[Memory, Expr]]


@dataclass(frozen=True)
class Flat:
    read: dict[Place, Expr]
    """A symbol for the value that an entry of the state or of an input has before the call."""
    written: dict[Place, Expr]
    """The entries of the state and of the outputs that the call may change."""
    status: Expr


def symbol_of(place: Place) -> Expr:
    return symbol(f"%{place[0].role} {place[0].name} {place[1]}")


def flatten(function: Function) -> Flat:
    run = _Execution()
    run.block(function.body, {}, {})
    written = {
        place: value
        for place, value in run.memory.items()
        if (place[0].in_state or place[0].is_argument) and value is not run.read.get(place)
    }
    return Flat(run.read, written, run.entry((function.status, 0)))


class _Execution:
    def __init__(self) -> None:
        self.read: dict[Place, Expr] = {}
        self.memory: ChainMap[Place, Expr] = ChainMap()
        self._steps = 0
        self._bits: dict[Expr, list[Expr]] = {}
        self._residues: dict[Expr, tuple[int, int]] = {}

    def entry(self, place: Place) -> Expr:
        memory, index = place
        if place in self.memory:
            return self.memory[place]
        if memory.role == "constant" and memory.values:
            return constant(memory.values[index])
        if memory.role in ("local", "output"):
            return _ZERO
        return self.read.setdefault(place, symbol_of(place))

    def block(self, block: Block, values: dict[Expr, Expr], arguments: _Arguments) -> None:
        def resolved(memory: Memory, index: Expr) -> tuple[Memory, Expr]:
            actual, offset = arguments.get(memory, (memory, _ZERO))
            return actual, offset + index

        for statement in block:
            given = fold(operands(statement), values, self._value)
            match statement:
                case Load():
                    values[statement.node] = self._load(*resolved(statement.memory, given[0]))
                case Store():
                    self._store(*resolved(statement.memory, given[0]), given[1])
                case Loop():
                    known = len(values)
                    for turn in range(statement.count)[:: -1 if statement.reverse else 1]:
                        values[statement.counter] = constant(turn)
                        self.block(statement.body, values, arguments)
                        while len(values) > known:
                            values.popitem()
                case If():
                    self._branch(statement, given[0], values, arguments)
                case Call():
                    callee = statement.function
                    places = map(resolved, (memory for memory, _ in statement.arguments), given)
                    self.block(callee.body, {}, dict(zip(callee.arguments, places, strict=True)))
                    flags = self.entry((statement.status, 0)), self.entry((callee.status, 0))
                    self.memory[statement.status, 0] = self._bitwise("or", *flags)

    def _branch(
        self, branch: If, condition: Expr, values: dict[Expr, Expr], arguments: _Arguments
    ) -> None:
        if condition.is_constant:
            self.block(branch.body if condition.data else branch.otherwise, values, arguments)
            return
        before, sides = self.memory, []
        for block in (branch.body, branch.otherwise):
            self.memory = before.new_child()
            self.block(block, values, arguments)
            sides.append(self.memory.maps[0])
        self.memory = before
        for place in {**sides[0], **sides[1]}:
            old = self.entry(place)
            self.memory[place] = ops.select(condition, *(side.get(place, old) for side in sides))

    def _load(self, memory: Memory, index: Expr) -> Expr:
        *others, last = self._candidates(memory.size, index) or [0]
        value = self.entry((memory, last))
        for i in others:
            value = ops.select(ops.equal(index, i), self.entry((memory, i)), value)
        return value

    def _store(self, memory: Memory, index: Expr, value: Expr) -> None:
        for i in self._candidates(memory.size, index):
            old = value if index.is_constant else self.entry((memory, i))
            self.memory[memory, i] = ops.select(ops.equal(index, i), value, old)

    def _candidates(self, size: int, index: Expr) -> range:
        stride, offset = fold([index], self._residues, _residue)[0]
        found = range(offset % stride, size, stride) if stride else range(size)[offset : offset + 1]
        self._steps += len(found)
        if self._steps > MOST_STEPS:
            raise InputError(
                f"Unrolled, one call takes over {MOST_STEPS:,} loads and stores, the limit."
                " Use fewer states, or a shorter horizon or delay."
            )
        return found

    def _value(self, node: Expr, *args: Expr) -> Expr:
        if node.is_constant:
            return constant(node.data) if node.type is INT else node
        if node.op == "copy" or (node.op == "cast" and args[0].type is not WORD):
            return args[0]
        if node.op == "cast" and args[0].op == "and" and args[0].args[0].op == "bits":
            return args[0].args[0].args[0].args[0]  # What `Program.as_index` was given.
        if node.op == "lookup":
            table = Memory("table", (len(node.data),), node.type, "constant", values=node.data)
            return self._load(table, args[0])
        if node.type is INT and node.op == "shr":
            return ops.floor(args[0] / 2 ** args[1].data)
        if node.type is INT and node.op in ("and", "or", "xor"):
            return self._bitwise(node.op, *args)
        return rebuild(node, *args)

    def _bitwise(self, op: str, a: Expr, b: Expr) -> Expr:
        pairs = zip(self._bits_of(a), self._bits_of(b), strict=True)
        bits = [
            p & q if op == "and" else p | q if op == "or" else _either(p, ~q, q) for p, q in pairs
        ]
        value = ops.total(ops.select(bit, 2.0**k, 0.0) for k, bit in enumerate(bits))
        self._bits[value] = bits
        return value

    def _bits_of(self, value: Expr) -> list[Expr]:
        if value not in self._bits:
            if value.op == "select":
                sides = zip(*map(self._bits_of, value.args[1:]), strict=True)
                self._bits[value] = [_either(value.args[0], p, q) for p, q in sides]
            else:
                parts = [ops.floor(value / 2**k) for k in range(_EXACT_BITS + 1)]
                self._bits[value] = [parts[k] > 2 * parts[k + 1] for k in range(_EXACT_BITS)]
        return self._bits[value]


def _either(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    return if_true if if_true is if_false else (condition & if_true) | (~condition & if_false)


def _residue(node: Expr, *args: tuple[int, int]) -> tuple[int, int]:
    """A whole number as some multiple of a stride, plus an offset. A constant's stride is 0."""
    if node.is_constant and math.isfinite(node.data) and node.data == int(node.data):
        return 0, int(node.data)
    if node.op in ("add", "sub", "mul", "select"):
        (s, a), (t, b) = args[-2:]
        return {
            "add": (math.gcd(s, t), a + b),
            "sub": (math.gcd(s, t), a - b),
            "mul": (math.gcd(s * t, s * b, t * a), a * b),
            "select": (math.gcd(s, t, a - b), a),
        }[node.op]
    return 1, 0

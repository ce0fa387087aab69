"""Print a loop of independent turns as vector instructions, a lane for each turn.

Each lane does what its turn would do, in the same order, so no bit changes.
"""

from collections.abc import Callable
from dataclasses import dataclass

from rtobs.codegen.expr import INT, Expr, constant
from rtobs.codegen.statements import Block, Let, Load, Loop, Memory, Statement, Store, limited

WIDEST = 16  # LLVM cuts this down to what the machine has.
ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg"})


@dataclass(frozen=True)
class Scalars:
    """What vectors need of the printer of all other code."""

    real: str
    lines: list[str]
    registers: dict[Expr, str]
    assign: Callable[[str], str]
    value: Callable[[Expr], str]
    address: Callable[[Memory, Expr], str]
    statement: Callable[[Statement], None]

    def repeated(self, kind: str, node: Expr, width: int) -> str:
        return self.spread(kind, self.value(node), width)

    def spread(self, kind: str, scalar: str, width: int) -> str:
        wide = f"<{width} x {kind}>"
        first = self.assign(f"insertelement {wide} poison, {kind} {scalar}, i32 0")
        order = f"<{width} x i32> zeroinitializer"
        return self.assign(f"shufflevector {wide} {first}, {wide} poison, {order}")


def print_lanes(loop: Loop, scalars: Scalars) -> None:
    limit, body = limited(loop)
    strides = {loop.counter: 1}
    for let in body:
        if isinstance(let, Let) and any(arg in strides for arg in let.node.args):
            strides[let.node] = _stride(let.node, strides)
    is_dense = any(strides.get(s.index) == 1 for s in body if isinstance(s, Load | Store))
    first = 0
    while first < loop.count:
        # Only powers of two compile well. Entries that are fetched singly need not fill theirs.
        count = min(WIDEST, loop.count - first)
        width = 1 << (count.bit_length() - 1 if is_dense else (count - 1).bit_length())
        turns = range(first, first + min(count, width))
        scalars.registers[loop.counter] = scalars.value(constant(first, INT))
        _Piece(scalars, strides, turns, width, limit).print(body)
        first = turns.stop


class _Piece:
    """The turns that one vector holds. Scalar code gives the addresses of the first."""

    def __init__(
        self,
        scalars: Scalars,
        strides: dict[Expr, int],
        turns: range,
        width: int,
        limit: Expr | None,
    ) -> None:
        self.scalars, self.strides, self.turns, self.width = scalars, strides, turns, width
        self.assign, self.real = scalars.assign, scalars.real
        self.type = f"<{width} x {self.real}>"
        self.vectors: dict[Expr, str] = {}
        self.mask = None
        if limit is not None:
            listed = ", ".join(f"i32 {turns.start + lane}" for lane in range(width))
            limits = scalars.repeated("i32", limit, width)
            self.mask = self.assign(f"icmp slt <{width} x i32> <{listed}>, {limits}")

    def print(self, body: Block) -> None:
        for statement in body:
            match statement:
                case Load() if statement.index in self.strides:
                    self.vectors[statement.node] = self._load(statement)
                case Store() if statement.index in self.strides:
                    self._store(statement)
                case Let() if any(arg in self.vectors for arg in statement.node.args):
                    self.vectors[statement.node] = self.assign(self._operation(statement.node))
                case Let() | Load():
                    self.scalars.statement(statement)
                case _:
                    raise ValueError("Lanes cannot branch, loop, call, or store to one place.")

    def _address(self, access: Load | Store) -> str:
        return self.scalars.address(access.memory, access.index)

    def _vector(self, node: Expr) -> str:
        return self.vectors.get(node) or self.scalars.repeated(self.real, node, self.width)

    def _operation(self, node: Expr) -> str:
        if node.op == "select":
            sides = ", ".join(f"{self.type} {self._vector(arg)}" for arg in node.args[1:])
            return f"select i1 {self.scalars.value(node.args[0])}, {sides}"
        if node.op not in ARITHMETIC:
            raise ValueError(f"Lanes have no {node.op}.")
        return f"f{node.op} {self.type} {', '.join(map(self._vector, node.args))}"

    def _places(self, access: Load | Store) -> list[str]:
        step = f"getelementptr {self.real}, ptr {self._address(access)}, i32"
        stride = self.strides[access.index]
        return [self.assign(f"{step} {lane * stride}") for lane in range(len(self.turns))]

    def _load(self, access: Load | Store) -> str:
        if self.strides[access.index] == 1:
            return self.assign(f"load {self.type}, ptr {self._address(access)}, align 4")
        vector = "zeroinitializer"
        for lane, place in enumerate(self._places(access)):
            entry = f"{self.real} " + self.assign(f"load {self.real}, ptr {place}")
            vector = self.assign(f"insertelement {self.type} {vector}, {entry}, i32 {lane}")
        return vector

    def _store(self, store: Store) -> None:
        vector, lines = f"{self.type} {self._vector(store.value)}", self.scalars.lines
        if self.mask:
            # A masked store is slow or missing on most machines, so idle lanes keep what was there.
            sides = f"{vector}, {self.type} {self._load(store)}"
            chosen = self.assign(f"select <{self.width} x i1> {self.mask}, {sides}")
            vector = f"{self.type} {chosen}"
        if self.strides[store.index] == 1:
            lines.append(f"  store {vector}, ptr {self._address(store)}, align 4")
            return
        for lane, place in enumerate(self._places(store)):
            entry = self.assign(f"extractelement {vector}, i32 {lane}")
            lines.append(f"  store {self.real} {entry}, ptr {place}")


def _stride(index: Expr, strides: dict[Expr, int]) -> int:
    """How much the index grows from one turn to the next."""
    if index.op == "add":
        return sum(strides.get(arg, 0) for arg in index.args)
    if index.op == "mul" and index.args[0].is_constant:
        return int(index.args[0].data) * strides[index.args[1]]
    raise ValueError("Lanes can use their counter only as a multiple in an index.")

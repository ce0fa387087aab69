"""What a function is made of: memory, and statements over expressions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from rtobs.codegen.expr import Expr, Type
from rtobs.codegen.graph import fold, rebuild

Role = Literal["state", "parameter", "constant", "input", "output", "local"]

STATUS = "status"  # The local that a function returns.


@dataclass(eq=False)
class Memory:
    """A flat array. Parameters are state that only the host writes, for training."""

    name: str
    shape: tuple[int, ...]
    type: Type
    role: Role
    doc: str = ""
    values: tuple[float, ...] | None = None  # A constant's entries, or an input's when it is NULL.
    labels: str | None = None  # The label set that names its indices in C.
    entries: dict[int, str] = field(default_factory=dict)  # See `Array.named`.
    stem: str | None = None  # What precedes those names in C's variables, if not its own name.
    holds_flags: bool = False  # Its integers are sets of the program's flags.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def column(self, index: Expr) -> tuple[Expr, int] | None:
        """Of a matrix, an index as the start of a row that varies, and a place in that row."""
        start, place = index, 0
        while start.op == "add" and start.args[1].is_constant:
            start, place = start.args[0], place + start.args[1].data
        is_row = len(self.shape) == 2 and start.op == "mul" and start.args[0].equals(self.shape[1])
        return (start, place) if is_row else None

    @property
    def is_argument(self) -> bool:
        return self.role in ("input", "output")

    @property
    def key(self) -> str:
        """Its name in `Program.scales`. Arguments of one name have the same scales everywhere."""
        return f"s->{self.name}" if self.in_state else self.name

    @property
    def in_state(self) -> bool:
        return self.role in ("state", "parameter")


@dataclass(eq=False)
class Note:
    """A heading in the C. Stores and calls carry theirs, so that no pass need know of them."""

    text: str
    depth: int  # The loops and branches around it.
    earlier: Note | None = None
    """The last one before it that stored to a local. If those stores go, its work is done here."""
    stores_locals: bool = False


@dataclass(eq=False)
class Let:
    """Compute a node here. Only scheduled blocks have these."""

    node: Expr


@dataclass(eq=False)
class Load:
    node: Expr
    memory: Memory
    index: Expr


@dataclass(eq=False)
class Store:
    memory: Memory
    index: Expr
    value: Expr
    notes: tuple[Note, ...] = ()


@dataclass(eq=False)
class Loop:
    counter: Expr
    count: int
    reverse: bool
    body: Block = field(default_factory=list)
    is_lanes: bool = False  # See `Program.lanes`.


@dataclass(eq=False)
class If:
    condition: Expr
    body: Block = field(default_factory=list)
    otherwise: Block = field(default_factory=list)
    usually: bool | None = None
    """The condition's value on nearly every step, if known. The other side goes out of the way."""


@dataclass(eq=False)
class Call:
    """Run a function on (memory, offset) pairs; its flags join the caller's `status`."""

    function: Function
    arguments: list[tuple[Memory, Expr]]
    status: Memory
    notes: tuple[Note, ...] = ()


Statement: TypeAlias = Let | Load | Store | Loop | If | Call
Block: TypeAlias = list[Statement]


@dataclass(eq=False)
class Function:
    """It takes the state, then its inputs, then its outputs, and returns its status flags."""

    name: str
    arguments: list[Memory]
    trace: Callable[..., None]
    status: Memory
    doc: str = ""
    public: bool = True
    returns_status: bool = True
    by_value: tuple[str, ...] = ()
    """Inputs of one entry, which C takes as numbers. No function that is printed may call it."""
    locals: list[Memory] = field(default_factory=list)
    body: Block = field(default_factory=list)


def children(statement: Statement) -> list[Block]:
    if isinstance(statement, If):
        return [statement.body, statement.otherwise]
    return [statement.body] if isinstance(statement, Loop) else []


def limited(loop: Loop) -> tuple[Expr | None, Block]:
    """Of scheduled lanes: the turn from which on they are idle, if any, and what the others do."""
    match loop.body:
        case [Let(test), If(condition, body, [])] if loop.is_lanes and test is condition:
            if test.op == "lt" and test.args[0] is loop.counter:
                return test.args[1], body
    return None, loop.body


def walk(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for child in children(statement):
            yield from walk(child)


def operands(statement: Statement) -> list[Expr]:
    """The expressions that the statement itself reads, leaving out those of its blocks."""
    match statement:
        case Let():
            return list(statement.node.args)
        case Load():
            return [statement.index]
        case Store():
            return [statement.index, statement.value]
        case If():
            return [statement.condition]
        case Call():
            return [offset for _, offset in statement.arguments]
    return []


def rewritten(
    block: Block, rewrite: Callable[..., Expr] = rebuild, done: dict[Expr, Expr] | None = None
) -> Block:
    """A copy with `rewrite(node, *arguments)` for each node, and no constant branches."""
    done = {} if done is None else done
    result: Block = []
    for statement in block:
        new = fold(operands(statement), done, rewrite)
        blocks = [rewritten(child, rewrite, done) for child in children(statement)]
        match statement:
            case Load():
                result.append(replace(statement, index=new[0]))
            case Store():
                result.append(Store(statement.memory, new[0], new[1], statement.notes))
            case Call():
                memories = [memory for memory, _ in statement.arguments]
                result.append(replace(statement, arguments=list(zip(memories, new, strict=True))))
            case If() if new[0].is_constant:
                result += blocks[0 if new[0].data else 1]
            case If():
                result.append(If(new[0], blocks[0], blocks[1], statement.usually))
            case Loop():
                result.append(replace(statement, body=blocks[0]))
            case _:
                result.append(statement)
    return result


def written(block: Block) -> set[Memory]:
    """The memory that running the block may change."""
    changed: set[Memory] = set()
    for statement in walk(block):
        if isinstance(statement, Store):
            changed.add(statement.memory)
        elif isinstance(statement, Call):
            changed.add(statement.status)
            pairs = zip(statement.function.arguments, statement.arguments, strict=True)
            changed |= {given for formal, (given, _) in pairs if formal.role == "output"}
            changed |= {memory for memory in written(statement.function.body) if memory.in_state}
    return changed

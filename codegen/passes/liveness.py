"""Remove loads that nothing uses, and stores that nothing can see."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from rtobs.codegen.expr import Expr
from rtobs.codegen.graph import ordered
from rtobs.codegen.statements import (
    STATUS,
    Block,
    Call,
    If,
    Load,
    Loop,
    Memory,
    Statement,
    Store,
    operands,
    walk,
)


@dataclass
class _Unseen:
    """From some point on: locals that are never read, and entries that are written before that."""

    memories: set[Memory]
    entries: dict[Memory, set[Expr]]

    def copy(self) -> "_Unseen":
        return _Unseen(set(self.memories), {key: set(value) for key, value in self.entries.items()})

    def covers(self, memory: Memory, index: Expr) -> bool:
        return memory in self.memories or index in self.entries.get(memory, ())

    def forget(self, memories: Iterable[Memory]) -> None:
        for memory in memories:
            self.memories.discard(memory)
            self.entries.pop(memory, None)

    def read_by(self, statement: Statement) -> None:
        if isinstance(statement, Call):
            shared = [memory for memory in self.entries if memory.role != "local"]
            self.forget([*shared, statement.status, *(m for m, _ in statement.arguments)])
        elif isinstance(statement, Load):
            self.memories.discard(statement.memory)
            self.entries.get(statement.memory, set()).discard(statement.index)
            if not statement.index.is_constant:
                self.forget([statement.memory])

    def meet(self, other: "_Unseen") -> None:
        pairs = [(key, i) for side in (self, other) for key, at in side.entries.items() for i in at]
        both = [pair for pair in pairs if self.covers(*pair) and other.covers(*pair)]
        self.memories, self.entries = self.memories & other.memories, {}
        for memory, index in both:
            self.entries.setdefault(memory, set()).add(index)


def prune(body: Block) -> Block:
    statements, size = list(walk(body)), -1
    while size != len(statements):  # A loop's dead loads only come to light on the next pass.
        stored = {s.memory for s in statements if isinstance(s, Store) and s.memory.role == "local"}
        loaded = {s.memory for s in statements if isinstance(s, Load) and s.memory.shape}
        private = {memory for memory in stored if memory.name != STATUS}
        body = _prune(body, _Unseen(private, {}), set(), loaded & stored)
        statements, size = list(walk(body)), len(statements)
    return body


def _is_tracked(memory: Memory) -> bool:
    return memory.in_state or not memory.shape


def _prune(block: Block, unseen: _Unseen, needed: set[Expr], arrays: set[Memory]) -> Block:
    """A dead store to one of the `arrays` stays if its value is needed, to compute that early."""
    result: Block = []
    for statement in reversed(block):
        match statement:
            case Load() if statement.node not in needed:
                continue
            case Store() if statement.memory in arrays and statement.value in needed:
                pass
            case Store() if unseen.covers(statement.memory, statement.index):
                continue
            case Store() if statement.index.is_constant and _is_tracked(statement.memory):
                unseen.entries.setdefault(statement.memory, set()).add(statement.index)
            case If():
                other = unseen.copy()
                body = _prune(statement.body, unseen, needed, arrays)
                otherwise = _prune(statement.otherwise, other, needed, arrays)
                statement = replace(statement, body=body, otherwise=otherwise)
                unseen.meet(other)
                if not (statement.body or statement.otherwise):
                    continue
            case Loop():
                for inner in walk(statement.body):
                    unseen.read_by(inner)
                body = _prune(statement.body, unseen.copy(), needed, arrays)
                statement = replace(statement, body=body)
                if not statement.body:
                    continue
        unseen.read_by(statement)
        needed.update(ordered(operands(statement), needed))
        result.append(statement)
    return result[::-1]

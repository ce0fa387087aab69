"""Decide where each expression is computed. Printers and the adjoint read only the result.

A node sits in the innermost block that holds all its uses, then moves out of
the loops it does not depend on. Within a block everything comes as late as it can, loads
included, so that few values are alive at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rtobs.codegen.expr import Expr
from rtobs.codegen.graph import ordered
from rtobs.codegen.statements import (
    Block,
    If,
    Let,
    Load,
    Loop,
    Memory,
    Statement,
    Store,
    children,
    operands,
    walk,
    written,
)


@dataclass(eq=False)
class _Scope:
    path: list["_Scope"] = field(default_factory=list)  # From the function's body down to here.
    is_loop: bool = False

    def nested(self, is_loop: bool) -> "_Scope":
        scope = _Scope(is_loop=is_loop)
        scope.path = [*self.path, scope]
        return scope

    def common(self, other: "_Scope") -> "_Scope":
        if self is other:
            return self
        return [a for a, b in zip(self.path, other.path, strict=False) if a is b][-1]


def schedule(body: Block, given: Sequence[Expr] = ()) -> Block:
    """Add a `Let` for every node, reusing the block's loops and branches.

    `given` are symbols that have their values from the start.
    """
    return _Scheduler(body, given).result


class _Scheduler:
    def __init__(self, body: Block, given: Sequence[Expr]) -> None:
        self.loads = {s.node: s for s in walk(body) if isinstance(s, Load)}
        self.scopes: dict[int, _Scope] = {}
        self.home: dict[Expr, _Scope] = {}
        self.uses: dict[Expr, _Scope] = {}
        self.done = set(given)
        self.top = _Scope().nested(False)
        self.home |= dict.fromkeys(given, self.top)
        self._survey(body, self.top)
        self._place()
        self.result = self._emit(body)

    def _survey(self, block: Block, scope: _Scope) -> None:
        self.scopes[id(block)] = scope
        for statement in block:
            for node in operands(statement):
                self._use(node, scope)
            if isinstance(statement, Load):
                self.home[statement.node] = scope
            for child in children(statement):
                inner = scope.nested(isinstance(statement, Loop))
                if isinstance(statement, Loop):
                    self.home[statement.counter] = inner
                    self.done.add(statement.counter)
                self._survey(child, inner)

    def _use(self, node: Expr, scope: _Scope) -> None:
        self.uses[node] = scope.common(self.uses.get(node, scope))

    def _place(self) -> None:
        nodes = ordered(self.uses)
        earliest: dict[Expr, int] = {}
        for node in nodes:
            if node.op == "symbol" and node not in self.home:
                raise ValueError(f"The symbol {node} has no value in this function.")
            own = len(self.home[node].path) if node.op == "symbol" else 1
            earliest[node] = max([own, *(earliest[arg] for arg in node.args)])
        for node in reversed(nodes):
            path = self.uses[node].path
            if node.op == "symbol" and self.home[node] not in path:
                raise ValueError("A value left its loop or branch; carry it in a local.")
            if node.is_constant:
                self.done.add(node)
            elif node.args:
                loops = [i for i in range(earliest[node], len(path)) if path[i].is_loop]
                self.home[node] = path[loops[0] - 1] if loops else path[-1]
                for arg in node.args:
                    self._use(arg, self.home[node])

    def _emit(self, block: Block) -> Block:
        scope, result = self.scopes[id(block)], list[Statement]()
        waiting: dict[Memory, list[Expr]] = {}
        for statement in block:
            if isinstance(statement, Load):
                waiting.setdefault(statement.memory, []).append(statement.node)
                continue
            roots = [node for inner in walk([statement]) for node in operands(inner)]
            changed = written([statement])
            if any(memory.is_argument for memory in changed):
                # Callers may pass one array as both an input and an output.
                changed |= {memory for memory in waiting if memory.is_argument}
            for memory in [memory for memory in waiting if memory in changed]:
                roots += [n for n in waiting[memory] if not _spares(statement, self.loads[n])]
                waiting[memory] = [n for n in waiting[memory] if _spares(statement, self.loads[n])]
            self._compute(roots, scope, result)
            if isinstance(statement, Loop | If):
                for child in children(statement):
                    child[:] = self._emit(child)
            result.append(statement)
        return result

    def _compute(self, roots: list[Expr], scope: _Scope, result: Block) -> None:
        for node in ordered(roots, self.done):
            if self.home[node] is not scope or node in self.done:
                continue
            if node in self.loads:
                self._compute([self.loads[node].index], scope, result)
            self.done.add(node)
            result.append(self.loads.get(node) or Let(node))


def _spares(statement: Statement, load: Load) -> bool:
    """Whether it stores to another entry of the same array, so that the load can wait."""
    if not isinstance(statement, Store) or statement.memory is not load.memory:
        return False
    indices = statement.index, load.index
    return all(index.is_constant for index in indices) and statement.index is not load.index

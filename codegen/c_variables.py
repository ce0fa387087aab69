"""The variables of one C function: what each is called, and where a local one is declared.

A value is called what the program called it, or else after the entry that it is loaded from or
stored to, or after its operation. Any other is a step towards one of those: `gain_t1`, `gain_t2`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from rtobs.codegen.c_names import CNames
from rtobs.codegen.expr import BOOL, Expr
from rtobs.codegen.kernels.catalogue import KERNELS
from rtobs.codegen.names import variable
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
    operands,
    walk,
)

_LONGEST_DERIVED = 40
_TEST = "tested"


class Variables:
    def __init__(
        self, names: CNames, body: Block, given: Mapping[Expr, str], taken: Iterable[str]
    ) -> None:
        self.names, self._taken, self._copies = names, set(taken), Counter[str]()
        self._stems: dict[Expr, str] = {}
        self._purposes: dict[Expr, str] = {}
        statements = list(walk(body))
        columns = (s.memory.column(s.index) for s in statements if isinstance(s, Load | Store))
        self._rows = {column[0] for column in columns if column}
        stored = {
            s.value: self.entry_stem(s.memory, s.index)
            for s in reversed(statements)
            if isinstance(s, Store)
        }
        for statement in statements:
            if isinstance(statement, Load):
                own = self.entry_stem(statement.memory, statement.index)
                is_numbered = own[-1].isdigit() or not statement.memory.entries
                is_plain = is_numbered and not statement.memory.labels
                self._stems[statement.node] = given.get(statement.node, own) if is_plain else own
            elif isinstance(statement, Let):
                node = statement.node
                if stem := given.get(node) or stored.get(node) or self._derived(node):
                    self._stems[node] = stem
        for statement in reversed(statements):
            purpose = self._purpose(statement)
            for node in operands(statement):
                if purpose != _TEST or node not in self._purposes:
                    self._purposes[node] = purpose

    def fresh(self, stem: str, joint: str = "_v") -> str:
        """A name that the function has not used. Later values of one thing are `_v2`, `_v3`..."""
        stem = variable(stem)
        while True:
            self._copies[stem + joint] += 1
            copy = self._copies[stem + joint]
            name = stem if copy == 1 and joint == "_v" else f"{stem}{joint}{copy}"
            if name not in self._taken:
                self._taken.add(name)
                return name

    def of_value(self, node: Expr) -> str:
        if node in self._stems:
            return self.fresh(self._stems[node])
        return self.fresh(self._purposes.get(node, "index"), "_t")

    def of_local(self, memory: Memory) -> str:
        if memory.name == STATUS:
            return STATUS
        return self.fresh(bare_name(memory) if memory.shape else self._stem(memory, 0))

    def entry_stem(self, memory: Memory, index: Expr) -> str:
        if index.is_constant:
            return self._stem(memory, index.data)
        if column := named_column(memory, index):
            return self._stem(memory, column[1])
        return f"{bare_name(memory)}_entry"

    def _stem(self, memory: Memory, index: int) -> str:
        if entry := self.names.entry(memory, index):
            stem = bare_name(memory) if memory.stem is None else memory.stem
            return f"{stem}_{entry}" if stem else entry
        return f"{bare_name(memory)}_{index}" if memory.size > 1 else bare_name(memory)

    def _derived(self, node: Expr) -> str | None:
        """From the operation, where its arguments have names."""
        a, b = node.args[0], node.args[-1]
        if node.op == "lookup":
            return self.names.lookups[node.data].removeprefix("table_")
        number = self.names.particular.get(b)
        if node.op == "lt" and a.op == "abs" and a.args[0] in self._stems and number:
            return f"{self._stems[a.args[0]]}_below_{number[0]}"
        if node in self._rows:
            return f"{self._stems[b]}_row" if b in self._stems else "row"
        if node.type is BOOL:
            return self._test(node)
        if not (stem := self._stems.get(b)) or len(stem) > _LONGEST_DERIVED:
            return f"{node.op}_value" if node.op in (*KERNELS, "sqrt") else None
        if node.op in (*KERNELS, "abs", "sqrt", "bits"):
            return f"{node.op}_{stem}"
        if node.op == "div" and a.equals(1):
            return f"inverse_{stem}"
        if node.op == "mul" and a is b:
            return f"{stem}_squared"
        return {"neg": f"minus_{stem}", "copy": stem}.get(node.op)

    def _test(self, node: Expr) -> str | None:
        """After what it compares, if that has a name."""
        seen = (*node.args, *(a for arg in node.args if arg.op in ("abs", "eq") for a in arg.args))
        stem = next((self._stems[arg] for arg in seen if arg in self._stems), None)
        inner = node.args[0]
        if node.op == "not" and inner.op == "eq" and inner.args[0] is inner.args[1] and stem:
            return f"{self._stems.get(inner.args[0], 'value')}_is_nan"
        if node.op == "not" and inner in self._stems and self._stems[inner] != "condition":
            return f"not_{self._stems[inner]}"
        if node.op in ("and", "or") or stem in (None, "condition"):
            return "condition"
        return f"{str(stem).removeprefix('abs_').removesuffix('_test')}_test"

    def _purpose(self, statement: Statement) -> str:
        """What its operands are steps towards."""
        match statement:
            case Let(node) if node.type is not BOOL:
                return self._stems.get(node) or self._purposes.get(node, "value")
            case Store():
                return self.entry_stem(statement.memory, statement.index)
            case Load() | Call():
                return "index"
        return _TEST


def bare_name(memory: Memory) -> str:
    """Without the number that makes a local or a table unique in its program."""
    is_numbered = memory.role in ("local", "constant") and memory.name != STATUS
    return memory.name.rpartition("_")[0] if is_numbered else memory.name


def named_column(memory: Memory, index: Expr) -> tuple[Expr, int] | None:
    column = memory.column(index)
    return column if column and column[1] in memory.entries else None


def accessed(statement: Statement) -> list[Memory]:
    """By the statement itself, leaving out its blocks."""
    if isinstance(statement, Call):
        passed = [memory for memory, _ in statement.arguments if memory.size]
        return passed + [statement.status] * statement.function.returns_status
    return [statement.memory] if isinstance(statement, Load | Store) else []


def declarations(body: Block) -> dict[Statement, list[Memory]]:
    """The locals to declare before each statement: as late and as deep as each can be."""
    places: dict[Statement, list[Memory]] = {}
    inside: dict[Statement, dict[Memory, None]] = {}

    def survey(statement: Statement) -> dict[Memory, None]:
        own = (m for m in accessed(statement) if m.role == "local")
        inside[statement] = dict.fromkeys(own)
        for inner in (inner for child in children(statement) for inner in child):
            inside[statement] |= survey(inner)
        return inside[statement]

    def users(block: Block) -> dict[Memory, Block]:
        found: dict[Memory, Block] = {}
        for statement in block:
            for memory in inside[statement]:
                found.setdefault(memory, []).append(statement)
        return found

    def homes(memory: Memory, using: Block, is_repeated: bool) -> Iterator[Statement]:
        """Outermost first. A loop's turn must not need what the turn before left."""
        if not is_repeated or _is_filled_first(memory, using):
            yield using[0]
        sides = [side for side in sides_of[using[0]] if memory in side]
        if len(using) == len(sides) == 1 and memory.name != STATUS:  # That one is returned.
            yield from homes(memory, sides[0][memory], is_repeated or isinstance(using[0], Loop))

    for statement in body:
        survey(statement)
    sides_of = {s: [*map(users, children(s))] for s in inside}
    for memory, using in users(body).items():
        places.setdefault([*homes(memory, using, False)][-1], []).append(memory)
    return places


def _is_filled_first(memory: Memory, using: Block) -> bool:
    filled = set()
    for statement in using:
        if not memory.shape and _always_stores(statement, memory):
            return True
        if not isinstance(statement, Store) or not statement.index.is_constant:
            break
        filled.add(statement.index)
    return len(filled) == memory.size


def _always_stores(statement: Statement, memory: Memory) -> bool:
    """Whether each path through it writes the scalar before any reads it."""
    if not isinstance(statement, If):
        return isinstance(statement, Store)
    firsts = [
        next((s for s in side if any(memory in accessed(each) for each in walk([s]))), None)
        for side in children(statement)
    ]
    return all(first and _always_stores(first, memory) for first in firsts)

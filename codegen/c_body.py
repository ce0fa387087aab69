"""Print scheduled statements as C."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping

from rtobs.codegen.c_expressions import CALL_WIDTH, CExpressions, Text, binary
from rtobs.codegen.c_layout import INDENT, broken, remark
from rtobs.codegen.c_names import POOL, CNames
from rtobs.codegen.c_variables import Variables, accessed, bare_name, declarations, named_column
from rtobs.codegen.expr import REAL, Expr
from rtobs.codegen.names import identifier
from rtobs.codegen.passes.block_loads import BlockLoad
from rtobs.codegen.passes.pipeline import KERNEL_RESULT, Routine
from rtobs.codegen.statements import (
    STATUS,
    Block,
    Call,
    If,
    Let,
    Load,
    Loop,
    Memory,
    Note,
    Statement,
    Store,
    children,
    limited,
    walk,
)
from rtobs.codegen.value_names import DEFINED

LONGEST_INLINED = 72  # See `Text.width`.
LONGEST_IN_LINE = 12  # Statements of a rare branch. Skipping so few costs less than a jump.
_Notes = tuple[Note, ...]


class CBody:
    """One function's statements. A value that is used once, straight away, is written there.

    `given` has the names of values, and `taken` the identifiers that no variable may have.
    `spellings` replaces those of some arguments, and `scalars` are the ones passed by value.
    """

    def __init__(
        self,
        names: CNames,
        routine: Routine,
        given: Mapping[Expr, str],
        taken: Iterable[str],
        spellings: Mapping[Memory, str] = {},
        scalars: Iterable[str] = (),
    ) -> None:
        self.names, self.plan, self.given = names, routine.plan, given
        statements = list(walk(routine.body))
        self.uses = Counter(x.base for loads in self.plan.loads.values() for x in loads)
        for statement in reversed(statements):
            self.uses.update(self._reads(statement))
        self.notes = {n for s in statements if isinstance(s, Store | Call) for n in s.notes}
        self.expressions = CExpressions(names, routine)
        self.variables = Variables(names, routine.body, given, taken)
        self.spellings, self.scalars = dict(spellings), set(scalars)
        self.declarations = declarations(routine.body)
        self.lines = list(self._block(routine.body, INDENT, ()))

    def _code(self, node: Expr) -> str:
        return self.expressions.text(node).code

    def _reads(self, statement: Statement) -> list[Expr]:
        """A named column's index is written as a sum where it is used, and needs no variable."""
        reads = self.plan.reads(statement)
        if isinstance(statement, Let) and not self.uses[statement.node]:
            return []
        if isinstance(statement, Load | Store) and reads[:1] == [statement.index]:
            column = named_column(statement.memory, statement.index)
            return [column[0], *reads[1:]] if column else reads
        if isinstance(statement, Call):
            return [(named_column(*pair) or pair[1:])[0] for pair in statement.arguments]
        return reads

    def _inlined(self, block: Block) -> set[Expr]:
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
            nearby |= set(self._reads(statement))
            if statement in self.plan.loads:
                nearby = {load.base for load in self.plan.loads[statement]}
        return inlined

    def _superseded(self, block: Block) -> set[Store]:
        """Stores to a local array that only kept the work in order, since another soon follows."""
        found, later = set[Store](), dict[Memory, set[Expr]]()
        for statement in reversed(block):
            if isinstance(statement, Store) and statement.memory.role == "local":
                memory, index, value = statement.memory, statement.index, statement.value
                is_needed = not value.is_constant and self.uses[value] == 1
                if memory.shape and index in later.get(memory, ()) and not is_needed:
                    found |= {statement} if index.is_constant else set()
                later.setdefault(memory, set()).add(index)
                continue
            for memory in (memory for inner in walk([statement]) for memory in accessed(inner)):
                later.pop(memory, None)
        return found

    def _block(
        self, block: Block, indent: str, shown: _Notes, streams: Mapping[object, str | None] = {}
    ) -> Iterator[str]:
        """`shown` are the headings that are already over the block, and `streams` its pointers."""
        inlined, depth = self._inlined(block), len(indent) // len(INDENT) - 1
        superseded = self._superseded(block)
        loads = (load for statement in block for load in self.plan.loads.get(statement, []))
        pointers: dict[object, str | None] = {(x.memory, x.base, x.offset): None for x in loads}
        pointers |= streams
        for statement, notes in zip(block, _headings(block, depth), strict=True):
            fresh = [note for note in notes if note not in shown]
            for k, note in enumerate(fresh):
                yield from [""] * (k == 0 and statement is not block[0])
                yield from remark(indent, self._heading(note))
            shown = notes if fresh else shown
            declared = self.declarations.get(statement, [])
            for memory in declared:
                self.spellings[memory] = self.variables.of_local(memory)
                if memory.shape or not isinstance(statement, Store):
                    yield f"{indent}{self.names.declaration(memory, self.spellings[memory])};"
            for load in self.plan.loads.get(statement, []):
                yield from self._block_load(load, pointers, indent)
            if isinstance(statement, Store) and statement in self.plan.stored:
                yield from self._block_store(self.plan.stores.get(statement, []), indent)
            elif isinstance(statement, Store):
                if statement not in superseded:
                    yield from broken(indent, self._store(statement, bool(declared)))
            elif not isinstance(statement, Let | Load):
                yield from self._control(statement, indent, shown)
            elif statement.node not in self.plan.absorbed and self.uses[statement.node]:
                yield from self._value(statement, statement.node in inlined, indent)

    def _heading(self, note: Note) -> str:
        """With those before it that have no statement of their own left."""
        texts = [note.text]
        while note.earlier and note.earlier not in self.notes:
            note = note.earlier
            texts.append(note.text)
            self.notes.add(note)
        return " ".join(dict.fromkeys(reversed(texts)))

    def _block_load(
        self, load: BlockLoad, pointers: dict[object, str | None], indent: str
    ) -> Iterator[str]:
        """`pointers` has the start of each load still to come, and any pointer already there."""
        real, size, texts = self.names.type(REAL), len(load.nodes), self.expressions.texts
        if load.memory and load.memory.role != "constant":
            texts |= {node: Text(self.variables.of_value(node)) for node in load.nodes}
            targets = [*map(self._code, load.nodes)]
            yield from (f"{indent}{real} {target};" for target in targets)
            yield from self._macro("READ", size, [self._address(load), *targets], indent)
            return
        stem = bare_name(load.memory) if load.memory else "c"
        pointer = pointers.pop((load.memory, load.base, load.offset), None)
        if pointer is None:
            pointer = yield from self._pointer(load, indent)
        end, macro = (load.memory, load.base, load.offset + size), "PEEK"
        if end in pointers:
            pointers[end], macro = pointer, "LOAD"
        array = self.variables.fresh(stem, "")
        texts |= {node: Text(f"{array}[{k}]") for k, node in enumerate(load.nodes)}
        values = [] if load.memory else self.plan.pool[load.offset : load.offset + size]
        listed = f" /* {', '.join(map(self.names.literal, values))} */" if values else ""
        yield from broken(indent, f"{real} {array}[{size}];{listed}")
        yield from self._macro(macro, size, [pointer, array], indent)

    def _pointer(self, load: BlockLoad, indent: str) -> Generator[str, None, str]:
        pointer = self.variables.fresh(f"next_{bare_name(load.memory) if load.memory else 'c'}")
        declared = f"const {self.names.type(REAL)} *{pointer}"
        yield from broken(indent, f"{declared} = {self._address(load)};")
        return pointer

    def _block_store(self, stores: list[Store], indent: str) -> Iterator[str]:
        if stores:
            place = f"&{self._entry(stores[0].memory, stores[0].index).code}"
            values = [self._code(store.value) for store in stores]
            yield from self._macro("WRITE", len(stores), [place, *values], indent)

    def _macro(self, macro: str, size: int, arguments: list[str], indent: str) -> Iterator[str]:
        self.names.block_macros.add((macro, size))
        return broken(indent, f"{self.names.upper}_{macro}{size}({', '.join(arguments)});")

    def _address(self, load: BlockLoad) -> str:
        if load.memory and (
            load.base.is_constant or named_column(load.memory, load.base + load.offset)
        ):
            return f"&{self._entry(load.memory, load.base + load.offset).code}"
        table = self._array(load.memory) if load.memory else f"{self.names.prefix}_{POOL}"
        index = Text(str(load.offset))
        if not load.base.is_constant:
            base = self.expressions.text(load.base)
            index = binary(base, "+", index) if load.offset else base
        return f"&{table}[{index.code}]"

    def _value(self, statement: Let | Load, inline: bool, indent: str) -> Iterator[str]:
        node, expressions = statement.node, self.expressions
        if isinstance(statement, Load):
            text = self._entry(statement.memory, statement.index)
        else:
            text = expressions.operation(node)
            inline &= not (
                self.given.get(node, "").startswith(DEFINED)
                or expressions.needs_variable(node, text)
            )
        if inline and (text.width <= LONGEST_INLINED or node.op in ("lt", "le", "eq", "not")):
            expressions.texts[node] = text
            return
        expressions.texts[node] = name = Text(self.variables.of_value(node))
        kind = self.names.type(node.type, node in expressions.flags)
        if text.branches:
            yield f"{indent}{kind} {name.code};"
        target = name.code if text.branches else f"const {kind} {name.code}"
        yield from _assigned(target, text, indent)

    def _store(self, store: Store, is_first: bool) -> str:
        memory, entry = store.memory, self._entry(store.memory, store.index).code
        value = self.expressions.text(store.value, memory.holds_flags)
        if is_first and not memory.shape:
            return f"{self.names.declaration(memory, entry)} = {value.code};"
        if value.operator == "|" and value.code.startswith(f"{entry} | "):
            rest = value.code.removeprefix(f"{entry} | ")
            if value.sides[:1] == (entry,):  # It needs no parentheses now.
                rest = self.expressions.text(store.value.args[1], memory.holds_flags).code
            return f"{entry} |= {rest};"
        return f"{entry} = {value.code};"

    def _control(self, statement: Statement, indent: str, shown: _Notes) -> Iterator[str]:
        deeper, upper = indent + INDENT, self.names.upper
        match statement:
            case Call():
                places = ", ".join(["s", *(self._argument(*pair) for pair in statement.arguments)])
                call = f"{self.names.prefix}_{statement.function.name}({places});"
                yield from broken(
                    indent, f"{STATUS} |= " * statement.function.returns_status + call
                )
            case Loop():
                k, count = self.variables.fresh("k", ""), statement.count
                self.expressions.texts[statement.counter] = Text(k)
                limit, body = limited(statement)
                stop = count if limit is None else self.expressions.text(limit).operand
                up, down = f"0; {k} < {stop}; ++{k}", f"{count - 1}; {k} >= 0; --{k}"
                streams: dict[object, str | None] = {}
                for loads in self.plan.streams.get(statement, []):
                    table, start = (loads[0].memory, loads[0].base), loads[0].offset
                    streams[*table, start] = yield from self._pointer(loads[0], indent)
                    streams[*table, start + sum(len(load.nodes) for load in loads)] = None
                yield f"{indent}{upper}_ROLLED"
                yield f"{indent}for (int32_t {k} = {down if statement.reverse else up}) {{"
                yield from self._block(body, deeper, shown, streams)
                yield f"{indent}}}"
            case If():
                condition = self._code(statement.condition)
                if odds := _odds(statement):
                    condition = f"{upper}_{odds}({condition})"
                yield from broken(indent, f"if ({condition}) {{")
                if self.names.precision.is_fixed:
                    yield f"{deeper}{upper}_BRANCH"
                yield from self._block(statement.body, deeper, shown)
                if statement.otherwise:
                    yield f"{indent}}} else {{"
                    yield from self._block(statement.otherwise, deeper, shown)
                yield f"{indent}}}"

    def _array(self, memory: Memory) -> str:
        return self.spellings.get(memory) or self.names.memory(memory)

    def _is_scalar(self, memory: Memory) -> bool:
        return not memory.shape or (memory.is_argument and memory.name in self.scalars)

    def _argument(self, memory: Memory, offset: Expr) -> str:
        if not memory.size:
            return "NULL"
        is_whole = offset.equals(0) and not self._is_scalar(memory)
        return self._array(memory) if is_whole else f"&{self._entry(memory, offset).code}"

    def _entry(self, memory: Memory, index: Expr) -> Text:
        name = self._array(memory)
        if self._is_scalar(memory):
            return Text(name, width=8)
        if index.is_constant:
            width = CALL_WIDTH * (2 if memory.labels else 1)
            return Text(f"{name}[{self.names.index(memory, index.data)}]", width=width)
        column = named_column(memory, index)
        text = self.expressions.text(column[0] if column else index)
        if column and column[1]:
            text = binary(text, "+", Text(self.names.index(memory, column[1])))
        elif column:  # MISRA takes adding 0 for dead code.
            name_of_first = identifier(memory.entries[0])
            text = Text(f"{text.code} /* {name_of_first} */", width=text.width + 6)
        return Text(f"{name}[{text.code}]", width=CALL_WIDTH + text.width)


def _assigned(target: str, text: Text, indent: str) -> Iterator[str]:
    if not text.branches:
        yield from broken(indent, f"{target} = {text.code};")
        return
    condition, taken, other = text.branches
    yield from broken(indent, f"if ({condition.code}) {{")
    yield from _assigned(target, taken, indent + INDENT)
    yield f"{indent}}} else {{"
    yield from _assigned(target, other, indent + INDENT)
    yield f"{indent}}}"


def _headings(block: Block, depth: int) -> list[_Notes]:
    """Of each statement. A value is worked out for the statement that follows it."""
    headings: list[_Notes] = []
    notes: _Notes = ()
    for statement in reversed(block):
        if isinstance(statement, Store | Call):
            notes = statement.notes
        elif isinstance(statement, If | Loop):
            inner = (s.notes for s in walk([statement]) if isinstance(s, Store | Call) and s.notes)
            notes = tuple(note for note in next(inner, ()) if note.depth <= depth)
        headings.append(notes)
    return headings[::-1]


def _odds(branch: If) -> str | None:
    """Of its condition. A side that alone raises a flag is rare, as is a kernel's special value."""
    if branch.usually is not None:
        return "USUALLY" if branch.usually else "RARELY"
    results = [s for s in walk(branch.body) if isinstance(s, Store)]
    if results and all(s.memory is KERNEL_RESULT and s.value.is_constant for s in results):
        return "RARELY" if any(isinstance(s, Let) for s in branch.otherwise) else None
    flagged = [
        side
        for side in children(branch)
        if any(isinstance(s, Store) and s.memory.name == STATUS for s in side)
    ]
    if len(flagged) != 1 or len([*walk(flagged[0])]) <= LONGEST_IN_LINE:
        return None
    return "RARELY" if flagged[0] is branch.body else "USUALLY"

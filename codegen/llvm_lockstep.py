"""Print a flat program as LLVM that makes several independent runs at once, one in each lane.

Every number is a vector, and the lanes are the last axis of every array but the parameters and the
constants, which the runs share. A branch is taken if any lane takes it, and stores only to those.
"""

from collections.abc import Sequence

from rtobs.codegen.expr import BOOL, INT, REAL, WORD, Expr, Type
from rtobs.codegen.llvm_printer import Module
from rtobs.codegen.program import Program
from rtobs.codegen.statements import Block, Function, If, Let, Load, Loop, Memory, Store

LANES = 8
_SUFFIXES = {REAL: "f64", INT: "i32", WORD: "i64"}


def is_shared(memory: Memory) -> bool:
    return memory.role in ("parameter", "constant")


def print_lockstep(program: Program, offsets: dict[Memory, int], kept: Sequence[Function]) -> str:
    """The program must be flat and in float64. `offsets` places its fields, in bytes."""
    program.functions = {function.name: function for function in kept}
    return _LockstepModule(program, offsets).text


class _LockstepModule(Module):
    def __init__(self, program: Program, offsets: dict[Memory, int]) -> None:
        self._mask: str | None = None  # None while all lanes are active.
        self._counters: dict[Expr, str] = {}
        super().__init__(program, offsets)

    def _type(self, element: str) -> str:
        return f"<{LANES} x {element}>"

    def _has_entry(self, function: Function) -> bool:
        return True

    def _intrinsic(self, op: str) -> str:
        return f"@llvm.{'fabs' if op == 'abs' else op}.v{LANES}f64"

    def _literal(self, number: float, kind: Type) -> str:
        return f"splat ({self.elements[kind]} {self._number(number, kind)})"

    def _function(self, function: Function, body: Block) -> None:
        names = ["s", *(memory.name for memory in function.arguments)]
        listed = ", ".join(f"ptr noalias %{name}" for name in names)
        self.lines.append(f"define i32 @rtobs_{function.name}({listed}) {{")
        for memory in function.locals:
            self.lines.append(
                f"  %{memory.name} = alloca [{memory.size} x {self.types[memory.type]}]"
            )
        self._block(body)
        self.lines += ["  ret i32 0", "}"]

    def _block(self, block: Block) -> None:
        for statement in block:
            match statement:
                case Let(node=node) if node.op == "lookup":
                    table = Memory(self.lowered.lookups[node.data], (), REAL, "constant")
                    self.registers[node] = self._read(table, node.args[0])
                case Load():
                    self.registers[statement.node] = self._read(statement.memory, statement.index)
                case Store():
                    self._write(statement)
                case Loop():
                    self._loop(statement)
                case _:
                    self._statement(statement)

    def _count(self, loop: Loop, counter: str) -> None:
        self._counters[loop.counter] = counter
        self.registers[loop.counter] = self._spread(INT, counter)

    def _branch(self, branch: If) -> None:
        outer, flags = self._mask, self.types[BOOL]
        taken = self._assign(f"freeze {self._typed(branch.condition)}")
        skipped = self._assign(f"xor {flags} {taken}, splat (i1 true)")
        for lanes, block in ((taken, branch.body), (skipped, branch.otherwise)):
            self._mask = self._assign(f"and {flags} {lanes}, {outer}") if outer else lanes
            bits = self._assign(f"bitcast {flags} {self._mask} to i{LANES}")
            some, tag = self._assign(f"icmp ne i{LANES} {bits}, 0"), len(self.lines)
            self.lines += [f"  br i1 {some}, label %yes{tag}, label %end{tag}", f"yes{tag}:"]
            self._block(block)
            self.lines += [f"  br label %end{tag}", f"end{tag}:"]
        self._mask = outer

    def _read(self, memory: Memory, index: Expr) -> str:
        kind, (address, is_scattered) = memory.type, self._place(memory, index)
        if is_scattered:
            rest = f"{self._active}, {self.types[kind]} zeroinitializer"
            return self._assign(
                f"call {self.types[kind]} {self._masked('gather', kind)}({address}, i32 4, {rest})"
            )
        if is_shared(memory):
            return self._spread(kind, self._assign(f"load {self.elements[kind]}, {address}"))
        return self._assign(f"load {self.types[kind]}, {address}, align 4")

    def _write(self, store: Store) -> None:
        kind, value = store.memory.type, self._typed(store.value)
        address, is_scattered = self._place(store.memory, store.index)
        if is_scattered:
            callee = self._masked("scatter", kind)
            self.lines.append(f"  call void {callee}({value}, {address}, i32 4, {self._active})")
            return
        if self._mask:
            old = f"{self.types[kind]} {self._read(store.memory, store.index)}"
            value = f"{self.types[kind]} " + self._assign(f"select {self._active}, {value}, {old}")
        self.lines.append(f"  store {value}, {address}, align 4")

    def _place(self, memory: Memory, index: Expr) -> tuple[str, bool]:
        """A typed address, and whether it is a vector, because the lanes' indices may differ."""
        base = self._base(memory)
        entry = self.elements[memory.type] if is_shared(memory) else self.types[memory.type]
        if common := self._common(index):
            return "ptr " + self._assign(f"getelementptr {entry}, ptr {base}, i32 {common}"), False
        places = self._assign(f"getelementptr {entry}, ptr {base}, {self._typed(index)}")
        if not is_shared(memory):
            lanes = f"{self.types[INT]} <{', '.join(f'i32 {lane}' for lane in range(LANES))}>"
            step = f"getelementptr {self.elements[memory.type]}, <{LANES} x ptr> {places}, {lanes}"
            places = self._assign(step)
        return f"<{LANES} x ptr> {places}", True

    def _common(self, index: Expr) -> str | None:
        """As a scalar, if it is made of the loops' counters alone."""
        if index.is_constant:
            return str(index.data)
        if index.op not in ("add", "sub", "mul"):
            return self._counters.get(index)
        left, right = map(self._common, index.args)
        return left and right and self._assign(f"{index.op} nsw i32 {left}, {right}")

    def _spread(self, kind: Type, scalar: str) -> str:
        return self.scalars.spread(self.elements[kind], scalar, LANES)

    @property
    def _active(self) -> str:
        return f"{self.types[BOOL]} {self._mask or 'splat (i1 true)'}"

    @staticmethod
    def _masked(name: str, kind: Type) -> str:
        return f"@llvm.masked.{name}.v{LANES}{_SUFFIXES[kind]}.v{LANES}p0"

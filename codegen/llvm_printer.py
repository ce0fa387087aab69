"""Print a program as LLVM assembly, for the Numba runtime.

Numba's type inference would take minutes on a large estimator written as Python. Here every value
has its type already, and no instruction has a fast-math flag, so the bits are those of the C.
"""

import struct
from collections.abc import Sequence
from itertools import groupby

from rtobs.codegen.expr import BOOL, INT, REAL, WORD, Expr, Type
from rtobs.codegen.kernels.catalogue import KERNELS
from rtobs.codegen.llvm_lanes import Scalars, print_lanes
from rtobs.codegen.llvm_packs import Packs
from rtobs.codegen.passes.pipeline import Routine, lower
from rtobs.codegen.program import Program
from rtobs.codegen.statements import (
    Block,
    Call,
    Function,
    If,
    Let,
    Load,
    Loop,
    Memory,
    Statement,
    Store,
)

_CACHE_LINE = 64  # A vector that straddles two takes twice as long to load or store.
_REAL_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_REAL_OPS |= {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq"}
_WHOLE_OPS = {op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl")} | {"eq": "icmp eq"}
_INT_OPS = _WHOLE_OPS | {"div": "sdiv", "shr": "ashr", "lt": "icmp slt", "le": "icmp sle"}
# An INT never overflows. Told so, LLVM folds the constant parts of indices into addresses.
_INT_OPS |= {op: f"{op} nsw" for op in ("add", "sub", "mul")}
_WORD_OPS = _WHOLE_OPS | {"div": "udiv", "shr": "lshr", "lt": "icmp ult", "le": "icmp ule"}
_BINARY = {REAL: _REAL_OPS, INT: _INT_OPS, WORD: _WORD_OPS, BOOL: _WHOLE_OPS}


def print_llvm(program: Program) -> str:
    return Module(program, {m: program.offset(m) for m in program.memories if m.in_state}).text


def entry_name(name: str) -> str:
    """Of a public function's twin that takes one list of addresses, the state's first."""
    return f"enter_{name}"


class Module:
    """`offsets` places the program's fields in its state, in bytes."""

    def __init__(self, program: Program, offsets: dict[Memory, int]) -> None:
        self.precision, self.lowered, self.offsets = program.precision, lower(program), offsets
        real = "float" if self.precision.bits == 32 else "double"
        self.elements = {REAL: real, INT: "i32", WORD: f"i{self.precision.bits}", BOOL: "i1"}
        self.types = {kind: self._type(element) for kind, element in self.elements.items()}
        self.registers: dict[Expr, str] = {}
        self.lines: list[str] = []
        printing = self._assign, self._value, self._address, self._statement
        self.scalars = Scalars(real, self.lines, self.registers, *printing)
        self.overlapping: list[Memory] = []
        for values, name in self.lowered.lookups.items():
            self._table(name, values, REAL)
        for memory in program.memories:
            if memory.values:
                self._table(memory.name, memory.values, memory.type)
        for name, kernel in self.lowered.kernels.items():
            self._kernel(name, kernel)
        for function, routine in self.lowered.functions.items():
            self._function(function, routine.body)
            if self._has_entry(function):
                self._entry(function)
        self.text = "\n".join(self.lines)

    def _type(self, element: str) -> str:
        return element

    def _has_entry(self, function: Function) -> bool:
        return function.public

    def _intrinsic(self, op: str) -> str:
        return f"@llvm.{'fabs' if op == 'abs' else op}.f{self.precision.bits}"

    def _literal(self, number: float, kind: Type) -> str:
        return self._number(number, kind)

    def _number(self, number: float, kind: Type) -> str:
        if kind is not REAL:
            return str(int(number))
        return "0x" + struct.pack(">d", float(self.precision.round(number))).hex().upper()

    def _value(self, node: Expr) -> str:
        return self._literal(node.data, node.type) if node.is_constant else self.registers[node]

    def _typed(self, *nodes: Expr) -> str:
        return ", ".join(f"{self.types[node.type]} {self._value(node)}" for node in nodes)

    def _assign(self, instruction: str) -> str:
        register = f"%v{len(self.lines)}"
        self.lines.append(f"  {register} = {instruction}")
        return register

    def _table(self, name: str, values: Sequence[float], kind: Type) -> None:
        entries = ", ".join(f"{self.elements[kind]} {self._number(v, kind)}" for v in values)
        shape = f"[{len(values)} x {self.elements[kind]}]"
        self.lines.append(f"@rtobs.{name} = internal constant {shape} [{entries}]")

    def _kernel(self, name: str, kernel: Routine) -> None:
        self.registers |= {argument: f"%{argument}" for argument in kernel.arguments}
        head = f"{self.types[REAL]} @rtobs.{name}({self._typed(*kernel.arguments)})"
        self.lines.append(f"define internal {head} {{")
        self.lines.append(f"  %result = alloca {self.types[REAL]}")
        self._block(kernel.body)
        result = self._assign(f"load {self.types[REAL]}, ptr %result")
        self.lines += [f"  ret {self.types[REAL]} {result}", "}"]

    def _function(self, function: Function, body: Block) -> None:
        pointer = "ptr" if function.public else "ptr noalias"
        arguments = ", ".join(["ptr %s", *(f"{pointer} %{m.name}" for m in function.arguments)])
        self.lines.append(f"define i32 @rtobs_{function.name}({arguments}) {{")
        for memory in function.locals:
            shape = f"[{memory.size} x {self.types[memory.type]}]"
            aligned = f", align {_CACHE_LINE}" if memory.size >= _CACHE_LINE else ""
            self.lines.append(f"  %{memory.name} = alloca {shape}{aligned}")
        self.overlapping = function.arguments if function.public else []
        self._block(body)
        status = self._assign("load i32, ptr %status")
        self.lines += [f"  ret i32 {status}", "}"]

    def _entry(self, function: Function) -> None:
        self.lines.append(f"define i32 @{entry_name(function.name)}(ptr %addresses) {{")
        count = len(function.arguments) + 1
        slots = [self._assign(f"getelementptr ptr, ptr %addresses, i32 {i}") for i in range(count)]
        listed = ", ".join(f"ptr {self._assign(f'load ptr, ptr {slot}')}" for slot in slots)
        status = self._assign(f"call i32 @rtobs_{function.name}({listed})")
        self.lines += [f"  ret i32 {status}", "}"]

    def _base(self, memory: Memory) -> str:
        if memory.in_state:
            return self._assign(f"getelementptr i8, ptr %s, i32 {self.offsets[memory]}")
        return f"@rtobs.{memory.name}" if memory.role == "constant" else f"%{memory.name}"

    def _address(self, memory: Memory, index: Expr) -> str:
        kind, base = self.types[memory.type], self._base(memory)
        return self._assign(f"getelementptr {kind}, ptr {base}, {self._typed(index)}")

    def _block(self, block: Block) -> None:
        for _, group in groupby(block, lambda statement: isinstance(statement, Let | Load | Store)):
            run = list(group)
            packs = Packs(run, self.overlapping, self.scalars)
            for statement in run:
                if isinstance(statement, Store) and statement in packs.packed:
                    packs.print(statement)
                else:
                    self._statement(statement)

    def _statement(self, statement: Statement) -> None:
        match statement:
            case Let():
                self.registers[statement.node] = self._assign(self._operation(statement.node))
            case Load():
                address = self._address(statement.memory, statement.index)
                load = f"load {self.types[statement.node.type]}, ptr {address}"
                self.registers[statement.node] = self._assign(load)
            case Store():
                address = self._address(statement.memory, statement.index)
                self.lines.append(f"  store {self._typed(statement.value)}, ptr {address}")
            case Call():
                self._call(statement)
            case If():
                self._branch(statement)
            case Loop(is_lanes=True):
                print_lanes(statement, self.scalars)
            case Loop():
                self._loop(statement)

    def _call(self, call: Call) -> None:
        places = ["%s", *(self._address(*argument) for argument in call.arguments)]
        listed = ", ".join(f"ptr {place}" for place in places)
        flags = self._assign(f"call i32 @rtobs_{call.function.name}({listed})")
        before = self._assign("load i32, ptr %status")
        after = self._assign(f"or i32 {before}, {flags}")
        self.lines.append(f"  store i32 {after}, ptr %status")

    def _branch(self, branch: If) -> None:
        tag = len(self.lines)
        self.lines.append(f"  br {self._typed(branch.condition)}, label %yes{tag}, label %no{tag}")
        for label, block in (("yes", branch.body), ("no", branch.otherwise)):
            self.lines.append(f"{label}{tag}:")
            self._block(block)
            self.lines.append(f"  br label %end{tag}")
        self.lines.append(f"end{tag}:")

    def _loop(self, loop: Loop) -> None:
        tag = len(self.lines)
        first, step, stop = (loop.count - 1, -1, -1) if loop.reverse else (0, 1, loop.count)
        self.lines += [f"  br label %enter{tag}", f"enter{tag}:", f"  br label %top{tag}"]
        self.lines.append(f"top{tag}:")
        counter = self._assign(f"phi i32 [{first}, %enter{tag}], [%next{tag}, %again{tag}]")
        self._count(loop, counter)
        self._block(loop.body)
        self.lines += [f"  br label %again{tag}", f"again{tag}:"]
        self.lines.append(f"  %next{tag} = add nsw i32 {counter}, {step}")
        finished = self._assign(f"icmp eq i32 %next{tag}, {stop}")
        self.lines += [f"  br i1 {finished}, label %end{tag}, label %top{tag}", f"end{tag}:"]

    def _count(self, loop: Loop, counter: str) -> None:
        self.registers[loop.counter] = counter

    def _operation(self, node: Expr) -> str:
        op, a, result = node.op, node.args[0], self.types[node.type]
        if op == "copy":
            return f"bitcast {self._typed(a)} to {result}"
        if op == "select":
            return f"select {self._typed(*node.args)}"
        if op in _BINARY[a.type]:
            return f"{_BINARY[a.type][op]} {self._typed(a)}, {self._value(node.args[1])}"
        ones = self._literal(-1, node.type)
        if op == "neg":
            return f"fneg {self._typed(a)}" if a.type is REAL else f"mul {self._typed(a)}, {ones}"
        if op == "not":
            return f"xor {self._typed(a)}, {ones}"
        if op in ("bits", "from_bits", "cast"):
            return f"{self._conversion(node)} {self._typed(a)} to {result}"
        if op == "lookup":
            table = f"@rtobs.{self.lowered.lookups[node.data]}"
            address = self._assign(f"getelementptr {result}, ptr {table}, {self._typed(a)}")
            return f"load {result}, ptr {address}"
        if op in KERNELS or (op in ("abs", "sqrt") and a.type is REAL):
            callee = f"@rtobs.{op}" if op in KERNELS else self._intrinsic(op)
            return f"call {result} {callee}({self._typed(*node.args)})"
        raise NotImplementedError(f"LLVM has no {op} of {a.type.value}.")

    def _conversion(self, node: Expr) -> str:
        source = node.args[0].type
        if node.op != "cast" or self.types[source] == self.types[node.type]:
            return "bitcast"
        if node.type is REAL:
            return "sitofp" if source is INT else "uitofp"
        return {BOOL: "zext", INT: "sext", WORD: "trunc"}[source]

"""`Program`: state, constants and functions, recorded by running ordinary Python.

program = Program("average", FLOAT32)
total = program.state("total")

def add(samples, mean):
    with program.loop(8) as k:
        total.set(total.get() + samples[k])
    mean[0] = total.get() / 8

program.function("add", add, inputs={"samples": 8}, outputs={"mean": 1})
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array, Index
from rtobs.codegen.expr import (
    BOOL,
    INT,
    REAL,
    Expr,
    Exprs,
    Type,
    Value,
    apply,
    as_expr,
    constant,
    symbol,
)
from rtobs.codegen.fixed.scales import Scale
from rtobs.codegen.graph import ordered, substitute
from rtobs.codegen.names import c_prefix, identifier
from rtobs.codegen.passes.calls import calls_in, without_calls
from rtobs.codegen.precision import FIXED32, INTEGERS, Precision
from rtobs.codegen.statements import (
    STATUS,
    Block,
    Call,
    Function,
    If,
    Load,
    Loop,
    Memory,
    Note,
    Role,
    Store,
    operands,
    walk,
    written,
)
from rtobs.codegen.subroutine import Subroutine
from rtobs.codegen.value_names import ValueNames

# Below this many nodes a copy of the callee costs little flash and saves the call.
INLINE_NODES = 400


@dataclass(frozen=True)
class Label:
    """A name for an index or a status flag, with the text that explains it."""

    name: str
    doc: str = ""


class Program:
    def __init__(self, name: str, precision: Precision, doc: str = "", flat: bool = False) -> None:
        """`flat` inlines every call, as differentiation needs."""
        self.name, self.precision, self.doc, self.flat = c_prefix(name), precision, doc, flat
        self.memories: list[Memory] = []
        self.functions: dict[str, Function] = {}
        # The set "x" names the indices of arguments called x; see also `state(labels=...)`.
        self.labels: dict[str, Sequence[Label]] = {}
        self.sizes: dict[str, int] = {}  # Further lengths that C callers need, as NAME_N<KEY>.
        self.flags: dict[int, Label] = {}
        self.scales: dict[str, Sequence[Scale]] = {}  # In fixed point, by `Memory.key`.
        self.number = INT if precision is INTEGERS else REAL  # The type of every argument.
        self.held_flag = 0  # Set by a function that calls a subroutine at the edge of its limits.
        self.names = ValueNames()
        self.notes: tuple[Note, ...] = ()  # The headings over what is being recorded.
        self._depth = 0
        self._subroutines: dict[tuple[Subroutine, bool], Function] = {}
        self._open: list[Function] = []
        self._blocks: list[Block] = []
        self._known: dict[Memory, dict[Expr, Expr]] = {}
        self._flags_before: dict[If, dict[Memory, dict[Expr, Expr]]] = {}
        self._symbols = 0

    def state(
        self, name: str, *shape: int, kind: Type = REAL, doc: str = "", labels: str | None = None
    ) -> Array:
        """A field of the struct that the caller owns. The program's `init` must write it."""
        return self._declare(Memory(name, shape, kind, "state", doc, labels=labels))

    def parameter(self, name: str, *shape: int) -> Array:
        """Numbers that the host sets and training differentiates by."""
        return self._declare(Memory(name, shape, REAL, "parameter"))

    def constants(self, name: str, values: ArrayLike, kind: Type = REAL, doc: str = "") -> Array:
        """A table in flash. Equal tables are stored once."""
        entries = tuple(np.ravel(values).tolist())
        for memory in self.memories:
            if memory.values == entries and memory.type is kind:
                return self.view(memory).part(0, *np.shape(values))
        unique = f"{name}_{len(self.memories)}"
        return self._declare(Memory(unique, np.shape(values), kind, "constant", doc, entries))

    def local(self, name: str, *shape: int, kind: Type = REAL, initial: Any = None) -> Array:
        """A variable on the stack: the way to carry a value out of a loop or a branch."""
        owned = self._open[-1].locals
        owned.append(Memory(f"{name}_{len(owned)}", shape, kind, "local"))
        array = self.view(owned[-1])
        if initial is not None:
            array.write(initial)
        return array

    def scratch(self, name: str, *shape: int) -> Array:
        """A `local` that a function's calls for this name and shape all share, to save stack."""
        for memory in self._open[-1].locals:
            if memory.name.rpartition("_")[0] == name and memory.shape == shape:
                return self.view(memory)
        return self.local(name, *shape)

    def view(self, memory: Memory) -> Array:
        return Array(self, memory, constant(0, INT), memory.shape)

    def function(
        self,
        name: str,
        trace: Callable[..., None],
        inputs: Mapping[str, int] | None = None,
        outputs: Mapping[str, int] | None = None,
        defaults: Mapping[str, ArrayLike] | None = None,
        **details: Any,
    ) -> Function:
        """Record `trace(*inputs, *outputs)`. In C, an input with a default may be NULL.

        `details` are `doc`, `public` and `returns_status` of `Function`.
        """
        sides: dict[Role, Mapping[str, int]] = {"input": inputs or {}, "output": outputs or {}}
        arguments = [
            Memory(key, (size,), self.number, role, labels=key if key in self.labels else None)
            for role, sizes in sides.items()
            for key, size in sizes.items()
        ]
        for memory in arguments:
            if defaults and memory.name in defaults:
                memory.values = tuple(np.ravel(defaults[memory.name]).tolist())
        status = Memory(STATUS, (), INT, "local", holds_flags=True)
        function = Function(name, arguments, trace, status, locals=[status], **details)
        self._open.append(function)
        with self._inside(function.body, {}):
            self.notes, self._depth = (), 0
            self.view(status).set(0)
            trace(*map(self.view, arguments))
        if calls_in(function.body):
            self._record_calls(function)
        self._open.pop()
        self.functions[name] = function
        return function

    def call(self, function: Function, *arrays: Array) -> None:
        """Run another function. It sees only state and its arguments, which must not overlap."""
        for formal, array in zip(function.arguments, arrays, strict=True):
            if array.size != formal.size:
                raise ValueError(f"{function.name} takes {formal.size} values as {formal.name}.")
        statements = list(walk(function.body))
        nodes = ordered(node for statement in statements for node in operands(statement))
        is_small = len(nodes) + len(statements) <= INLINE_NODES
        if self.flat or (is_small and self.precision is not FIXED32):  # Its pass inlines all.
            self._seal()
            notes = self.notes
            function.trace(*(array.part(0, array.size) for array in arrays))
            self.notes = notes
            self._seal()
            return
        places = [(array.memory, array.offset) for array in arrays]
        call = Call(function, places, self._open[-1].status, self.notes)
        self._blocks[-1].append(call)
        self._forget(written([call]))

    def as_index(self, whole: Expr) -> Expr:
        """A real that is a whole number from 0 to a million, as an integer."""
        if whole.type is INT:
            return whole
        shifted = whole + 2.0**self.precision.fraction_bits
        return ops.cast(ops.bits(shifted) & (2**20 - 1), INT)

    def flag(self, mask: Value) -> None:
        """Set bits of the status that the running function returns."""
        status = self.view(self._open[-1].status)
        status.set(status.get() | mask)

    def note(self, text: str) -> None:
        """Head what follows in the C, until the next note or the end of the loop or branch."""
        outer = (note for note in self.notes if note.depth < self._depth)
        last = next((note for note in self.notes if note.depth == self._depth), None)
        earlier = last if last is None or last.stores_locals else last.earlier
        self.notes = (*outer, Note(text, self._depth, earlier))

    def named(self, name: str, value: Expr) -> Expr:
        """The same value, which the C will call by this name."""
        self.names.give(name, value)
        return value

    def loop(self, count: int, reverse: bool = False) -> AbstractContextManager[Expr]:
        """Repeat for 0, ..., count - 1, or the other way. Values made inside end with it."""
        return self._repeated(Loop(self._fresh(INT), count, reverse))

    @contextmanager
    def lanes(self, count: int, below: Index | None = None) -> Iterator[Expr]:
        """A loop of plain arithmetic in which no turn touches what another writes.

        The host runs all turns at once. Those from `below` on, which is at most `count`, do
        nothing, but their indices must be valid too.
        """
        loop = Loop(self._fresh(INT), count, reverse=False, is_lanes=True)
        active = nullcontext() if below is None else self.when(loop.counter < below)
        with self._repeated(loop) as turn, active:
            yield turn

    @contextmanager
    def when(self, condition: Expr, usually: bool | None = None) -> Iterator[If]:
        branch = If(as_expr(condition, BOOL), usually=usually)
        self._blocks[-1].append(branch)
        self._flags_before[branch] = {m: dict(v) for m, v in self._known.items() if m.holds_flags}
        with self._branch(branch.body, self._known):
            self._depth -= branch.condition.is_constant  # The C will have no branch here.
            yield branch

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other side of the `when` just before."""
        branch = self._blocks[-1][-1]
        if not isinstance(branch, If) or branch.otherwise:
            raise ValueError("otherwise() must directly follow when().")
        # Whatever else the first side wrote is loaded again, which spares registers.
        with self._branch(branch.otherwise, self._known | self._flags_before[branch]):
            yield

    def load(self, memory: Memory, index: Expr) -> Expr:
        if memory.role == "constant" and memory.values and index.is_constant:
            return constant(memory.values[index.data], memory.type)
        known = self._known.setdefault(memory, {})
        if index not in known:
            known[index] = self._fresh(memory.type)
            self._blocks[-1].append(Load(known[index], memory, index))
        return known[index]

    def store(self, memory: Memory, index: Expr, value: Expr) -> None:
        if memory.role in ("input", "constant", "parameter"):
            raise ValueError(f"{memory.name} is read-only.")
        known = self._known.get(memory, {})
        if known.get(index) is value:
            return
        if not index.is_constant or not all(other.is_constant for other in known):
            known = {i: old for i, old in known.items() if i.is_constant and index.is_constant}
        known[index] = value
        if self.precision is FIXED32 and memory.type is REAL and memory.role != "local":
            del known[index]  # The store will round it, and may saturate it.
        self._known[memory] = known
        if self.notes and memory.role == "local" and not memory.holds_flags:
            self.notes[-1].stores_locals = True
        self._blocks[-1].append(Store(memory, index, value, self.notes))

    def forget(self, array: Array) -> None:
        """Load its entries afresh from here on, so that they need not stay in registers."""
        self._forget({array.memory})

    def layout(self) -> np.dtype[Any]:
        """The state as C lays it out: reals, then integers, then parameters."""
        formats = {
            REAL: self.precision.dtype,
            INT: "int32",
            Type.WORD: f"uint{self.precision.bits}",
        }
        fields = [(field.name, formats[field.type], field.shape) for field in self.fields()]
        return np.dtype(fields or [("unused", "int32", ())], align=True)

    def offset(self, field: Memory) -> int:
        """In bytes from the start of the state."""
        places: Any = self.layout().fields
        return int(places[field.name][1]) if field.size else 0

    def fields(self) -> list[Memory]:
        fields = [memory for memory in self.memories if memory.in_state and memory.size]
        return sorted(fields, key=lambda field: (field.role == "parameter", field.type is INT))

    def _record_calls(self, function: Function) -> None:
        body: Block = []
        with self._inside(body, {}):
            held = self.local("held", kind=INT, initial=0)
            held.memory.holds_flags = True

        def record(block: Block, routine: Subroutine, arguments: Exprs, slopes: bool) -> Exprs:
            with self._inside(block, {}):
                held.set(ops.select(routine.is_held(arguments), self.held_flag, held.get()))
                if not routine.is_looped:
                    return substitute(
                        routine.formulas(slopes), dict(zip(routine.formals, arguments, strict=True))
                    )
                callee = self._subroutine(routine, slopes)
                results = self.local("results", callee.arguments[1].size)
                self.call(
                    callee, self.local("arguments", len(arguments), initial=arguments), results
                )
                return results.read()

        done: dict[Expr, Expr] = {}
        body += without_calls(function.body, record, done)
        self.names.follow(done)
        with self._inside(body, {}):
            self.flag(held.get())
        function.body = body

    def _subroutine(self, routine: Subroutine, slopes: bool) -> Function:
        def trace(arguments: Array, results: Array) -> None:
            results.write(routine.record(self, arguments.read(), slopes))

        if (routine, slopes) not in self._subroutines:
            name = f"term{len(self._subroutines)}_{identifier(routine.name)}"
            doc = f"The outputs of the network {routine.name}{', then their slopes' * slopes}."
            sizes = (
                {"arguments": routine.inputs},
                {"results": routine.outputs * (1 + slopes * routine.inputs)},
            )
            self._subroutines[routine, slopes] = self.function(
                name, trace, *sizes, doc=doc, public=False, returns_status=False
            )
        return self._subroutines[routine, slopes]

    def _declare(self, memory: Memory) -> Array:
        if any(memory.name == other.name for other in self.memories):
            raise ValueError(f"{memory.name} is declared twice.")
        self.memories.append(memory)
        return self.view(memory)

    def _fresh(self, kind: Type) -> Expr:
        self._symbols += 1
        return symbol(f"%{self._symbols}", kind)

    def _seal(self) -> None:
        """Keep constants from merging across a call, so that inlining it never changes a bit."""
        for memory, known in self._known.items():
            for index, value in known.items() if memory.type is REAL else ():
                inner = value.args[0] if value.op == "neg" else value
                if inner.is_constant or (inner.op == "mul" and inner.args[0].is_constant):
                    known[index] = apply("copy", value)

    def _forget(self, memories: set[Memory]) -> None:
        for memory in memories:
            self._known.pop(memory, None)

    @contextmanager
    def _inside(self, block: Block, known: Mapping[Memory, dict[Expr, Expr]]) -> Iterator[None]:
        """Record into the block, where only the `known` contents of memory hold."""
        outer, self._known = self._known, {key: dict(entries) for key, entries in known.items()}
        notes, depth = self.notes, self._depth
        self._blocks.append(block)
        self._depth += 1
        yield
        self._blocks.pop()
        self.notes, self._depth = notes, depth
        self._known = outer

    @contextmanager
    def _repeated(self, loop: Loop) -> Iterator[Expr]:
        if loop.count > 0:
            self._blocks[-1].append(loop)
        # The body may change anything that it later reads again, except inputs.
        with self._inside(loop.body, {m: v for m, v in self._known.items() if m.role == "input"}):
            yield loop.counter
        self._forget(written(loop.body))

    @contextmanager
    def _branch(self, block: Block, known: Mapping[Memory, dict[Expr, Expr]]) -> Iterator[None]:
        with self._inside(block, known):
            yield
        self._forget(written(block))

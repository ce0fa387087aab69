"""Print a program as a C99 library: NAME.h and NAME.c."""

import hashlib
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from jinja2 import Environment, PackageLoader, StrictUndefined

from rtobs.codegen.c_body import CBody
from rtobs.codegen.c_layout import INDENT, WIDTH, broken, remark
from rtobs.codegen.c_names import POOL, CNames
from rtobs.codegen.c_variables import accessed
from rtobs.codegen.expr import REAL, Expr, Type, constant
from rtobs.codegen.fixed.scales import Scale
from rtobs.codegen.graph import fold
from rtobs.codegen.kernels.catalogue import KERNELS, METHODS
from rtobs.codegen.names import comment
from rtobs.codegen.passes.expand import expand
from rtobs.codegen.passes.pipeline import Lowered, Routine, for_microcontroller, lower
from rtobs.codegen.program import Program
from rtobs.codegen.statements import STATUS, Block, Function, Memory, Store, operands, walk

# What the templates define, after the library's prefix.
_HELPERS = "real state pun bits from_bits abs sqrt product sum add_product sub_product"


@dataclass(frozen=True)
class CLibrary:
    name: str
    header: str
    source: str
    fingerprint: int
    """64 bits that change with any change of the code; NAME.h has them as NAME_FINGERPRINT."""

    @property
    def files(self) -> dict[str, str]:
        return {f"{self.name}.h": self.header, f"{self.name}.c": self.source}


@dataclass(frozen=True)
class ForeignCode:
    """Another generator's C: the `bodies` of some functions, and the `kernels` that it calls."""

    definitions: str = ""
    bodies: Mapping[str, str] = field(default_factory=dict)
    kernels: Sequence[str] = ()


def templates(package: str, folder: str = "templates") -> Environment:
    """The templates of generated source code that a package ships."""
    environment = Environment(
        loader=PackageLoader(package, folder),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["comment"] = comment
    environment.filters["broken"] = lambda code: "\n".join(broken("", code))
    return environment


def print_c(program: Program, foreign: ForeignCode | None = None) -> CLibrary:
    foreign = foreign or ForeignCode()
    lowered = for_microcontroller(lower(program, foreign.kernels))
    names = CNames(program, lowered.lookups)
    definitions = _Definitions(names, lowered, foreign).text
    scales = _scales(program, names.indices)
    context = {
        "program": program,
        "name": program.name,
        "NAME": names.upper,
        "names": names,
        "single": program.precision.bits == 32,
        "scales": scales,
        "word": names.type(Type.WORD),
        "block_macros": sorted(names.block_macros),
        "calls": set(re.findall(rf"\b{program.name}_(\w+)\(", f"{definitions} {names.numbers}")),
        "fields": [(names.declaration(each, each.name), each.doc) for each in program.fields()],
        "signatures": [(_signature(names, f), f.doc) for f in lowered.functions if f.public],
    }
    environment = templates("rtobs.codegen")
    kind = "integers" if program.precision.is_fixed else "library"
    library = environment.get_template(f"{kind}.c.j2")
    code, source = (library.render(context, definitions=definitions, guarded=g) for g in (0, 1))
    # A guard against one compiler's flags changes no result, so it makes no firmware stale.
    code += "".join(f"{scale.unit} {scale.offset}" for _, scale in scales)
    fingerprint = int.from_bytes(hashlib.sha256(code.encode()).digest()[:8])
    header = environment.get_template("library.h.j2").render(context, fingerprint=fingerprint)
    return CLibrary(program.name, header, source, fingerprint)


@dataclass(frozen=True)
class _Table:
    name: str
    values: tuple[float, ...]
    type: Type
    doc: str = ""


@dataclass(frozen=True)
class _Definition:
    doc: str
    head: str
    lines: list[str]


class _Definitions:
    """The tables and functions of NAME.c. A table that one function uses is inside it."""

    def __init__(self, names: CNames, lowered: Lowered, foreign: ForeignCode) -> None:
        self.names, program = names, names.program
        tables = self._tables(lowered)
        own = [*_HELPERS.split(), *KERNELS, *program.functions, *(table.name for table in tables)]
        self._taken = {f"{names.prefix}_{name}" for name in own} | {"s", STATUS}
        expanded: dict[Expr, Expr] = {}
        recorded = (s for function in lowered.functions for s in walk(function.body))
        roots = (node for statement in recorded for node in operands(statement))
        fold(roots, expanded, partial(expand, program.precision))
        self._given = program.names.resolved(expanded)
        kernels = [self._kernel(*entry) for entry in lowered.kernels.items()]
        functions = [
            _Definition("", _signature(names, f), [f"{body}{INDENT}return (uint32_t)status;"])
            if (body := foreign.bodies.get(f.name))
            else self._function(f, routine)
            for f, routine in lowered.functions.items()
        ]
        every, shared = [*kernels, *functions], list[str]()
        words = [set(re.findall(r"\w+", "\n".join(each.lines))) for each in every]
        for table in reversed(tables):
            name = f"{names.prefix}_{table.name}"
            users = [each for each, used in zip(every, words, strict=True) if name in used]
            if len(users) == 1:
                users[0].lines[:0] = [*self._table(table, INDENT), ""]
            elif users:
                shared.insert(0, "\n".join(self._table(table, "")))
        parts = [*shared, *map(_printed, kernels), foreign.definitions, *map(_printed, functions)]
        self.text = "\n\n".join(filter(None, parts))

    def _tables(self, lowered: Lowered) -> list[_Table]:
        tables = [_Table(name, values, REAL) for values, name in self.names.lookups.items()]
        tables += [
            _Table(memory.name, memory.values, memory.type, memory.doc)
            for memory in self.names.program.memories
            if memory.values
        ]
        tables += [
            _Table(f"{f.name}_{m.name}", m.values, m.type, f"For an {m.name} of NULL.")
            for f in lowered.functions
            for m in f.arguments
            if m.values
        ]
        doc = "Constants that are loaded in blocks. Each load repeats its values in a comment."
        return [*tables, _Table(POOL, lowered.pool, REAL, doc)]

    def _table(self, table: _Table, indent: str) -> list[str]:
        names, margin = self.names, indent + INDENT
        entries = ", ".join(names.constant(constant(value, table.type)) for value in table.values)
        name = f"{names.prefix}_{table.name}[{len(table.values)}]"
        wrapped = textwrap.wrap(entries, WIDTH - len(margin), break_on_hyphens=False)
        return [
            f"{indent}static const {names.type(table.type)} {name} = {{",
            *remark(margin, table.doc),
            *(margin + line for line in wrapped),
            f"{indent}}};",
        ]

    def _kernel(self, name: str, routine: Routine) -> _Definition:
        real, kernel = self.names.type(REAL), KERNELS[name]
        arguments = ", ".join(f"{real} {argument}" for argument in routine.arguments)
        given = {argument: str(argument) for argument in routine.arguments}
        body = CBody(self.names, routine, given, {*self._taken, *kernel.arguments, "result"})
        lines = [f"{INDENT}{real} result;", *body.lines, f"{INDENT}return result;"]
        head = f"static inline {real} {self.names.prefix}_{name}({arguments})"
        return _Definition(f"{METHODS.get(name, '')} {kernel.doc}".lstrip(), head, lines)

    def _function(self, function: Function, routine: Routine) -> _Definition:
        names, lines, spellings = self.names, [], {}
        flagging = [s for s in walk(routine.body) if function.status in accessed(s)]
        if not function.returns_status and all(_clears(s) for s in flagging):
            routine = replace(routine, body=[s for s in routine.body if s not in flagging])
        touched = _touched(routine.body)
        for memory in function.arguments:
            if memory not in touched:
                lines.append(f"(void){memory.name};")
            elif memory.values:
                spellings[memory] = name = f"{memory.name}_or_default"
                default = f"{names.prefix}_{function.name}_{memory.name}"
                chosen = f"({memory.name} != NULL) ? {memory.name} : {default}"
                lines.append(f"const {names.type(REAL)} *const {name} = {chosen};")
        if not any(memory.in_state for memory in touched):
            lines.append("(void)s;")
        taken = {*self._taken, *(m.name for m in function.arguments), *spellings.values()}
        body = CBody(names, routine, self._given, taken, spellings, function.by_value)
        last = [f"return {STATUS};" if function.returns_status else f"(void){STATUS};"]
        last *= function.status in touched
        head = f"{'' if function.public else 'static '}{_signature(names, function)}"
        return _Definition(
            function.doc,
            head,
            [*_indented(lines), *[""] * bool(lines), *body.lines, *_indented(last)],
        )


def _printed(definition: _Definition) -> str:
    head = broken("", definition.head)
    return "\n".join([*remark("", definition.doc), *head, "{", *definition.lines, "}"])


def _indented(lines: Iterable[str]) -> list[str]:
    return [part for line in lines for part in broken(INDENT, line)]


def _clears(statement: object) -> bool:
    return isinstance(statement, Store) and statement.value.equals(0)


def _scales(program: Program, indices: Mapping[str, Sequence[str]]) -> list[tuple[str, Scale]]:
    """Of each signal that has a name, by the constant of its index."""
    named = [key for key in indices if key in program.scales]
    return [pair for key in named for pair in zip(indices[key], program.scales[key], strict=True)]


def _signature(names: CNames, function: Function) -> str:
    arguments = [
        f"{names.type(REAL)} {memory.name}"
        if memory.name in function.by_value
        else f"{'const ' * (memory.role == 'input')}{names.type(REAL)} *{memory.name}"
        for memory in function.arguments
    ]
    result = "uint32_t" if function.returns_status else "void"
    listed = ", ".join([f"{names.prefix}_state *s", *arguments])
    return f"{result} {names.prefix}_{function.name}({listed})"


def _touched(block: Block) -> set[Memory]:
    return {memory for statement in walk(block) for memory in accessed(statement)}

"""Print a program as a C99 library: NAME.h and NAME.c."""

import hashlib
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from jinja2 import Environment, PackageLoader, StrictUndefined

from rtobs.codegen.c_body import POOL, CBody, CNames
from rtobs.codegen.expr import REAL, Type
from rtobs.codegen.fixed.scales import Scale
from rtobs.codegen.names import comment, distinct_constants
from rtobs.codegen.passes.pipeline import Routine, for_microcontroller, lower
from rtobs.codegen.program import Label, Program
from rtobs.codegen.statements import Block, Call, Function, Load, Memory, Store, walk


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
    return environment


def print_c(program: Program, foreign: ForeignCode | None = None) -> CLibrary:
    foreign = foreign or ForeignCode()
    lowered, upper = for_microcontroller(lower(program, foreign.kernels)), program.name.upper()
    constants = {key: _indices(f"{upper}_{key.upper()}", v) for key, v in program.labels.items()}
    indices = {key: entries for key, (entries, _) in constants.items()}
    names = CNames(program.name, program.precision, lowered.lookups, indices)
    touched = _touched([s for routine in lowered.functions.values() for s in routine.body])
    tables = [_table(names, name, values, REAL) for values, name in lowered.lookups.items()]
    tables += [
        _table(names, memory.name, memory.values, memory.type)
        for memory in program.memories
        if memory.values and memory in touched
    ]
    functions = [
        f"{_signature(names, function)}\n{{\n{body}    return (uint32_t)status;\n}}"
        if (body := foreign.bodies.get(function.name))
        else _function(names, function, routine)
        for function, routine in lowered.functions.items()
    ]
    kernels = [_kernel(names, *entry) for entry in lowered.kernels.items()]
    tables += [_table(names, POOL, lowered.pool, REAL)] if lowered.pool else []
    definitions = "\n\n".join(filter(None, [*tables, *kernels, foreign.definitions, *functions]))
    context = {
        "program": program,
        "name": program.name,
        "NAME": upper,
        "names": names,
        "vectors": {key: vectors for key, (_, vectors) in constants.items()},
        "single": program.precision.bits == 32,
        "scales": _scales(program, indices),
        "word": names.type(Type.WORD),
        "block_macros": sorted(names.block_macros),
        "calls": set(re.findall(rf"\b{program.name}_(\w+)\(", definitions)),
        "fields": [(_declaration(names, each), each.doc) for each in program.fields()],
        "signatures": [(_signature(names, f), f.doc) for f in lowered.functions if f.public],
    }
    environment = templates("rtobs.codegen")
    kind = "integers" if program.precision.is_fixed else "library"
    library = environment.get_template(f"{kind}.c.j2")
    code, source = (library.render(context, definitions=definitions, guarded=g) for g in (0, 1))
    # A guard against one compiler's flags changes no result, so it makes no firmware stale.
    code += "".join(f"{scale.unit} {scale.offset}" for _, scale in _scales(program, indices))
    fingerprint = int.from_bytes(hashlib.sha256(code.encode()).digest()[:8])
    header = environment.get_template("library.h.j2").render(context, fingerprint=fingerprint)
    return CLibrary(program.name, header, source, fingerprint)


def _indices(prefix: str, labels: Sequence[Label]) -> tuple[list[str], dict[str, int]]:
    """The constant of each entry, and of each vector: the index of its entry `name[0]`."""
    starts = {x.name[:-3]: i for i, x in enumerate(labels) if x.name.endswith("[0]")}
    names = [f"{prefix}_{n}" for n in distinct_constants([*(x.name for x in labels), *starts])]
    return names[: len(labels)], dict(zip(names[len(labels) :], starts.values(), strict=True))


def _scales(program: Program, indices: Mapping[str, Sequence[str]]) -> list[tuple[str, Scale]]:
    """Of each signal that has a name, by the constant of its index."""
    named = [key for key in indices if key in program.scales]
    return [pair for key in named for pair in zip(indices[key], program.scales[key], strict=True)]


def _signature(names: CNames, function: Function, defining: bool = False) -> str:
    arguments = [
        f"{names.type(REAL)} {memory.name}{'_given' * defining}"
        if memory.name in function.by_value
        else f"{'const ' * (memory.role == 'input')}{names.type(REAL)} *{memory.name}"
        for memory in function.arguments
    ]
    result = "uint32_t" if function.returns_status else "void"
    listed = ", ".join([f"{names.prefix}_state *s", *arguments])
    return f"{result} {names.prefix}_{function.name}({listed})"


def _touched(block: Block) -> set[Memory]:
    touched: set[Memory] = set()
    for statement in walk(block):
        if isinstance(statement, Load | Store):
            touched.add(statement.memory)
        elif isinstance(statement, Call):
            touched |= {memory for memory, _ in statement.arguments if memory.size}
    return touched


def _declaration(names: CNames, memory: Memory) -> str:
    return f"{names.type(memory.type)} {memory.name}{f'[{memory.size}]' if memory.shape else ''}"


def _table(names: CNames, name: str, values: tuple[float, ...], kind: Type) -> str:
    entries = ", ".join(names.literal(value, kind) for value in values)
    lines = textwrap.indent(textwrap.fill(entries, 96, break_on_hyphens=False), "    ")
    return (
        f"static const {names.type(kind)} {names.prefix}_{name}[{len(values)}] = {{\n{lines}\n}};"
    )


def _kernel(names: CNames, name: str, kernel: Routine) -> str:
    real = names.type(REAL)
    arguments = ", ".join(f"{real} {argument}" for argument in kernel.arguments)
    head = f"static inline {real} {names.prefix}_{name}({arguments})"
    body = [f"    {real} result;", *CBody(names, kernel).lines, "    return result;"]
    return "\n".join([head, "{", *body, "}"])


def _function(names: CNames, function: Function, routine: Routine) -> str:
    touched = _touched(routine.body)
    lines = [f"{_declaration(names, memory)};" for memory in function.locals if memory in touched]
    lines += [f"const {names.type(REAL)} *{name} = &{name}_given;" for name in function.by_value]
    tables = []
    for memory in function.arguments:
        if memory not in touched:
            lines.append(f"(void){memory.name};")
        elif memory.values:
            default = f"{function.name}_{memory.name}"
            tables += [_table(names, default, memory.values, memory.type), ""]
            lines += [
                f"if ({memory.name} == NULL) {{",
                f"    {memory.name} = {names.prefix}_{default};",
                "}",
            ]
    if not any(memory.in_state for memory in touched):
        lines.append("(void)s;")
    head = f"{'' if function.public else 'static '}{_signature(names, function, True)}"
    last = "return (uint32_t)status;" if function.returns_status else "(void)status;"
    indented = [f"    {line}" for line in lines]
    return "\n".join(
        [*tables, head, "{", *indented, *CBody(names, routine).lines, f"    {last}", "}"]
    )

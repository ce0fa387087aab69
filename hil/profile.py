"""Where the cycles go and which code never ran, from the emulator's counts and the line table."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.c_printer import CLibrary
from rtobs.codegen.kernels.catalogue import KERNELS
from rtobs.hil.emulator import Emulator
from rtobs.hil.image import Image
from rtobs.hil.instructions import Instruction

HELPERS = "the compiler's helpers (software floating point, copies)"
_PADDING = ("nop", "c.nop", "nop.w", "udf", "unimp", "c.unimp", "trap")


@dataclass(frozen=True)
class Share:
    name: str
    instructions: float
    cycles: float


@dataclass(frozen=True)
class BasicBlock:
    function: str
    line: int
    instructions: int
    text: str
    visited: bool


def breakdown(emulator: Emulator, library: CLibrary, steps: int) -> list[Share]:
    """Per step, the costliest first: each maths kernel, and each commented part of a function."""
    instructions, parts = emulator.meter.instructions, _parts(library)
    lines = _lines(emulator.image, library, instructions)
    owners = _owners(emulator.image, instructions)
    sums: dict[str, Floats] = defaultdict(lambda: np.zeros(2))
    part = ""
    for line, owner, total in zip(lines, owners, emulator.meter.totals(), strict=True):
        if not owner.startswith(f"{library.name}_"):
            part = HELPERS
        else:  # Code with no line of its own goes with the code before it.
            part = parts.get(line) or (part if part != HELPERS else "") or owner
        sums[part] += total / steps
    shares = [Share(name, float(s[0]), float(s[1])) for name, s in sums.items() if s[0]]
    return sorted(shares, key=lambda share: -share.cycles)


def basic_blocks(
    emulator: Emulator, library: CLibrary, ignored: Collection[str]
) -> list[BasicBlock]:
    """Those of the library's own functions, but for the `ignored` public ones."""
    instructions, source = emulator.meter.instructions, ["", *library.source.split("\n")]
    lines = _lines(emulator.image, library, instructions)
    owners, runs = _owners(emulator.image, instructions), emulator.meter.totals()[:, 0]
    skipped = {f"{library.name}_{name}" for name in ignored}
    blocks = []
    for start, end in pairwise([*_leaders(instructions, owners, runs), len(instructions)]):
        real = [i for i in range(start, end) if instructions[i].mnemonic not in _PADDING]
        if real and owners[start].startswith(f"{library.name}_") and owners[start] not in skipped:
            line = next((lines[i] for i in (*real, *range(start, 0, -1)) if lines[i]), 0)
            visited = bool(runs[real[0]])
            blocks.append(BasicBlock(owners[start], line, len(real), source[line].strip(), visited))
    return blocks


def _leaders(instructions: list[Instruction], owners: list[str], runs: Floats) -> Iterator[int]:
    edges = {at for each in instructions if each.jumps for at in (each.end, each.target)}
    for i, each in enumerate(instructions):
        # A change of count also reveals the targets of jump tables.
        if not i or each.address in edges or (owners[i], runs[i]) != (owners[i - 1], runs[i - 1]):
            yield i


def _owners(image: Image, instructions: list[Instruction]) -> list[str]:
    addresses, owners = [each.address for each in instructions], [""] * len(instructions)
    for function in image.functions:
        start, end = np.searchsorted(addresses, [function.start, function.end])
        owners[start:end] = [function.name] * (end - start)
    return owners


def _lines(image: Image, library: CLibrary, instructions: list[Instruction]) -> list[int]:
    """Each instruction's line of NAME.c, or 0."""
    dwarf, line_at = image.elf.get_dwarf_info(), np.zeros(len(image.text), int)
    for unit in dwarf.iter_CUs():
        name = unit.get_top_DIE().attributes.get("DW_AT_name")
        if name and re.split(rb"[/\\]", name.value)[-1] == f"{library.name}.c".encode():
            states = [e.state for e in dwarf.line_program_for_CU(unit).get_entries() if e.state]
            for state, following in pairwise(states):
                start, end = (each.address - image.text_start for each in (state, following))
                if not state.end_sequence and start >= 0:
                    line_at[start:end] = state.line
    return [int(line_at[each.address - image.text_start]) for each in instructions]


def _parts(library: CLibrary) -> dict[int, str]:
    """What each line is part of. A heading's first sentence names those to the end of its block."""
    parts, function, is_inline, notes = {}, "", True, list[tuple[int, str]]()
    for number, line in enumerate(library.source.split("\n"), 1):
        if not line:
            continue
        indent = len(line) - len(line.lstrip())
        if head := re.match(rf"\w[\w ]* {library.name}_(\w+)\(", line):
            function, is_inline = head[1], line.startswith("static inline")
        notes = [(depth, text) for depth, text in notes if depth <= indent]
        if indent and (note := re.match(r"/\* (.*?)(\. |\.? \*/|$)", line.strip())):
            notes.append((indent, note[1]))
        if function in KERNELS or function == "sqrt":
            parts[number] = f"kernel {function}"
        elif not is_inline:  # The other inline functions are single operations.
            parts[number] = f"{function}: {notes[-1][1]}" if notes else function
    return parts

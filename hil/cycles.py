"""The cycle model: a fast and a slow cost for each instruction of a firmware image."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import capstone
import numpy as np

from rtobs.base.floats import Floats
from rtobs.hil.board import Core
from rtobs.hil.image import Image

# The first pattern that matches a mnemonic names its row of the core's table.
_CLASSES = {
    "arm": {
        "multiple": r"v?(push|pop|ldm|stm)|ldrd|strd",
        "load": r"v?ldr|tb[bh]",
        "store": r"v?str",
        "double_divide": r"v(div|sqrt).*f64",
        "float_divide": r"v(div|sqrt)",
        "double_accumulate": r"v(n?ml[as]|fn?m[as]).*f64",
        "double": r"v(add|sub|n?mul|cvt).*f64",
        "float_accumulate": r"v(n?ml[as]|fn?m[as])",
        "float": r"v",
        "divide": r"[su]div",
        "multiply": r"mul|ml[as]|[su]m(ul|la|aa|mul)",
        "if_then": r"it[te]*$",
    },
    "riscv": {
        "load": r"(c\.)?l[bhw](u|sp)?$",
        "store": r"(c\.)?s[bhw](sp)?$",
        "divide": r"div|rem",
        "multiply": r"mul",
    },
}
_FLOAT_ARITHMETIC = re.compile(r"v(add|sub|n?mul|n?ml[as]|fn?m[as]|cvt|div|sqrt)")


@dataclass(frozen=True)
class Instruction:
    address: int
    size: int
    mnemonic: str
    operands: str

    @property
    def end(self) -> int:
        return self.address + self.size


def disassemble(image: Image, core: Core) -> list[Instruction]:
    if core.family == "arm":
        mode = capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS | capstone.CS_MODE_V8
        decoder = capstone.Cs(capstone.CS_ARCH_ARM, mode)
    else:
        mode = capstone.CS_MODE_RISCV32 | capstone.CS_MODE_RISCVC
        decoder = capstone.Cs(capstone.CS_ARCH_RISCV, mode)
    return [found for start, code in image.code() for found in _decode(decoder, core, start, code)]


def _decode(decoder: capstone.Cs, core: Core, start: int, code: bytes) -> Iterator[Instruction]:
    done = 0
    while done < len(code) - 1:
        for fields in decoder.disasm_lite(code[done:], start + done):
            yield Instruction(*fields)
            done += fields[1]
        if done < len(code) - 1:  # One that Capstone lacks; its first bits still give its size.
            wide = code[done + 1] >= 0xE8 if core.family == "arm" else code[done] & 3 == 3
            yield Instruction(start + done, 4 if wide else 2, "unknown", "")
            done += 4 if wide else 2


def taken_cost(core: Core, wait_states: int) -> Floats:
    """What a change of flow adds: the pipeline's refill, and at the slow end a flash access."""
    return np.add(core.cycles["taken"], (0, wait_states))


def costs(instructions: list[Instruction], core: Core, wait_states: int) -> Floats:
    """A row of (fast, slow) for each.

    The fast end has every flash access hit a cache. The slow end has no cache: only a prefetch of
    the next line, and any load that is not from the stack may be from flash.
    """
    patterns = [(name, re.compile(text)) for name, text in _CLASSES[core.family].items()]
    classes = {
        mnemonic: next((name for name, pattern in patterns if pattern.match(mnemonic)), "other")
        for mnemonic in {instruction.mnemonic for instruction in instructions}
    }
    table, rows = core.cycles, np.zeros((len(instructions), 2))
    before = Instruction(0, 0, "", "")
    for row, instruction in zip(rows, instructions, strict=True):
        kind, words = classes[instruction.mnemonic], _words(instruction)
        if kind == "load" and classes.get(before.mnemonic) == "load":
            row += table["load_after_load"]
        else:
            row += table["other" if kind == "multiple" else kind]
        if kind in ("multiple", "load", "store") and (extra := words - (kind != "multiple")):
            row += np.multiply(table["per_word"], extra)
        if _waits_for(instruction, before):
            row += table["float_stall"]
        if _may_read_flash(instruction, kind):
            row[1] += wait_states * -(-4 * words // core.flash_line_bytes)
        before = instruction
    _add_fetch_stalls(rows, instructions, core.flash_line_bytes, wait_states)
    return rows


def _words(instruction: Instruction) -> int:
    """How many words it would move, were it a load or a store."""
    if listed := re.search(r"\{(.*)\}", instruction.operands):
        return sum(2 if name.startswith("d") else 1 for name in listed[1].split(", "))
    double = instruction.mnemonic.startswith(("ldrd", "strd")) or instruction.operands[:1] == "d"
    return 2 if double else 1


def _waits_for(instruction: Instruction, before: Instruction) -> bool:
    if not _FLOAT_ARITHMETIC.match(before.mnemonic):
        return False
    named = instruction.operands.split(", ")
    reads_first = instruction.mnemonic.startswith(("vstr", "vcmp", "vml", "vnml", "vf"))
    return before.operands.split(", ")[0] in (named if reads_first else named[1:])


def _may_read_flash(instruction: Instruction, kind: str) -> bool:
    loads = kind == "load" or (kind == "multiple" and "ld" in instruction.mnemonic)
    return loads and not re.search(r"\bsp\b", instruction.operands)


def _add_fetch_stalls(
    rows: Floats, instructions: list[Instruction], line_bytes: int, wait_states: int
) -> None:
    """A line that runs in less time than the next takes to arrive leaves the core waiting."""
    busy: Counter[int] = Counter()
    last = {}
    for row, instruction in zip(rows, instructions, strict=True):
        busy[instruction.address // line_bytes] += row[0]
        last[instruction.address // line_bytes] = row
    for line, row in last.items():
        row[1] += max(0, wait_states + 1 - busy[line]) if wait_states else 0

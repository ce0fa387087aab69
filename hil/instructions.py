"""The instructions of a firmware image, taken apart into operation, condition and operands."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import capstone

from rtobs.hil.board import Core
from rtobs.hil.image import Image

CONDITIONS = "eq|ne|cs|hs|cc|lo|mi|pl|vs|vc|hi|ls|ge|lt|gt|le"
_BRANCH = re.compile(rf"b({CONDITIONS})")
_TESTING_BRANCH = re.compile(r"cbn?z|b(eq|ne|lt|ge|gt|le)[uz]?")
_OPERAND = re.compile(r"\[[^\]]*\]!?|\{[^}]*\}|[^, ][^,]*")


@dataclass(frozen=True)
class Instruction:
    address: int
    size: int
    mnemonic: str
    operands: str
    operation: str
    """The mnemonic without its condition, width or data type."""
    condition: str = ""
    """On Arm's flags, for a branch or within an IT block."""

    @classmethod
    def of(
        cls, address: int, size: int, mnemonic: str, operands: str, in_block: bool = False
    ) -> "Instruction":
        name = mnemonic.removeprefix("c.").partition(".")[0]
        if in_block or (_BRANCH.fullmatch(name) and "," not in operands):
            return cls(address, size, mnemonic, operands, name[:-2], name[-2:])
        return cls(address, size, mnemonic, operands, name)

    @property
    def end(self) -> int:
        return self.address + self.size

    @cached_property
    def parts(self) -> list[str]:
        """The operands, of which an address or a list of registers is one."""
        return _OPERAND.findall(self.operands)

    @property
    def is_conditional(self) -> bool:
        return bool(self.condition or _TESTING_BRANCH.fullmatch(self.operation))

    @cached_property
    def target(self) -> int | None:
        """Of a branch or a call that names it."""
        name = self.operation
        if name not in ("b", "bl", "j", "jal") and not _TESTING_BRANCH.fullmatch(name):
            return None
        last = self.parts[-1]  # Arm prints the target's address, and RISC-V its distance.
        return int(last[1:], 0) if last[0] == "#" else self.address + int(last, 0)

    @property
    def returns(self) -> bool:
        return (
            self.operation == "ret"
            or (self.operation in ("bx", "jr") and self.operands in ("lr", "ra"))
            or self.operands.endswith("pc}")
            or self.operands.startswith(("pc, [sp]", "pc, lr"))
        )

    @cached_property
    def jumps(self) -> bool:
        """Whether anything but the next instruction may follow it."""
        indirect = self.operation in ("bx", "blx", "tbb", "tbh", "jr", "jalr")
        return indirect or self.returns or self.target is not None or self.operands[:3] == "pc,"

    @property
    def literal(self) -> int | None:
        """The address of the constant that it loads from among the code."""
        if "[pc" in self.operands and (found := re.search(r"\[pc(?:, #(\S+))?\]", self.operands)):
            return (self.address + 4 & ~3) + int(found[1] or "0", 0)
        return None


def disassemble(image: Image, core: Core) -> list[Instruction]:
    if core.family == "arm":
        mode = capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS | capstone.CS_MODE_V8
        decoder = capstone.Cs(capstone.CS_ARCH_ARM, mode)
    else:
        mode = capstone.CS_MODE_RISCV32 | capstone.CS_MODE_RISCVC
        decoder = capstone.Cs(capstone.CS_ARCH_RISCV, mode)
    return [found for start, code in image.code() for found in _decode(decoder, core, start, code)]


def _decode(decoder: capstone.Cs, core: Core, start: int, code: bytes) -> Iterator[Instruction]:
    done = conditional = 0
    while done < len(code) - 1:
        for address, size, mnemonic, operands in decoder.disasm_lite(code[done:], start + done):
            yield Instruction.of(address, size, mnemonic, operands, conditional > 0)
            conditional = len(mnemonic) - 1 if mnemonic.startswith("it") else conditional - 1
            done += size
        if done < len(code) - 1:  # One that Capstone lacks; its first bits still give its size.
            wide = code[done + 1] >= 0xE8 if core.family == "arm" else code[done] & 3 == 3
            yield Instruction.of(start + done, 4 if wide else 2, "unknown", "")
            done, conditional = done + (4 if wide else 2), 0

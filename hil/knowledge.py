"""What is known of the registers and memory at one point of a call, whatever the data.

A value is a known 32-bit word, or else negative: the complement of the set of regions that it may
point into. Of the state, only what the code has just stored is known, and of the other arguments
nothing, so what is known holds for all of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

WORD, UNKNOWN = 0xFFFF_FFFF, -1
FLASH, STACK, ARGUMENTS = 1, 2, 4
STACK_TOP, FIRST_ARGUMENT, ARGUMENT_SPACING = 0x6B70_0000, 0x5300_0000, 0x0080_0000
_REACH = 0x0040_0000  # A compiler may keep a pointer some way outside its array.


class Unbounded(Exception):
    """No bound can be given, for the reason in the message."""


def signed(word: int) -> int:
    return word - (word >> 31 << 32)


@dataclass
class Knowledge:
    flash: bytes
    origin: int
    registers: list[int]
    words: dict[int, int] = field(default_factory=dict)
    """Of the stack and the state, by address. A missing one is unknown."""
    is_sure: bool = True
    """False during an instruction that may or may not take effect."""
    reads: list[int] = field(default_factory=list)
    """The address of each read that may be of flash, for the caller to take."""

    def copy(self) -> "Knowledge":
        return Knowledge(self.flash, self.origin, self.registers.copy(), self.words.copy())

    def of_state(self) -> dict[int, int]:
        """The numbers in the state, which outlast the call."""
        words = self.words.items()
        return {at: word for at, word in words if self.regions(at) == ARGUMENTS and word >= 0}

    def regions(self, value: int) -> int:
        if value < 0:
            return ~value
        if abs(value - STACK_TOP) < _REACH:
            return STACK
        if -_REACH < value - FIRST_ARGUMENT < 16 * ARGUMENT_SPACING:
            return ARGUMENTS
        return FLASH * (-_REACH < value - self.origin < len(self.flash) + _REACH)

    def blur(self, a: int, b: int = UNKNOWN) -> int:
        """An unknown value that was made from these."""
        return ~(self.regions(a) | self.regions(b))

    def add(self, a: int, b: int) -> int:
        return self.blur(a, b) if a < 0 or b < 0 else a + b & WORD

    def either(self, a: int, b: int) -> int:
        return a if a == b else self.blur(a, b)

    def join_registers(self, others: list[int]) -> None:
        if others != self.registers:
            pairs = zip(self.registers, others, strict=True)
            self.registers = [a if a == b else self.blur(a, b) for a, b in pairs]

    def join(self, other: "Knowledge") -> None:
        self.join_registers(other.registers)
        for at in {at for at, _ in self.words.items() ^ other.words.items()}:
            self._keep(at, self.blur(self.words.get(at, UNKNOWN), other.words.get(at, UNKNOWN)))

    def load(self, address: int, size: int = 4, is_signed: bool = False) -> int:
        if address < 0:
            if address == UNKNOWN or ~address & FLASH:
                self.reads.append(UNKNOWN)
            return UNKNOWN
        if 0 <= address - self.origin < len(self.flash):
            self.reads.append(address)
            return self.constant(address, size, is_signed)
        word = self.words.get(address & ~3, UNKNOWN)
        if size == 4 and not address & 3:
            return word
        if word < 0 or (address & 3) + size > 4:
            return UNKNOWN
        part = word.to_bytes(4, "little")[address & 3 :][:size]
        return int.from_bytes(part, "little", signed=is_signed) & WORD

    def constant(self, address: int, size: int = 4, is_signed: bool = False) -> int:
        content = self.flash[address - self.origin : address - self.origin + size]
        return int.from_bytes(content, "little", signed=is_signed) & WORD

    def store(self, address: int, value: int, size: int = 4) -> None:
        if address < 0:
            for at, old in list(self.words.items()):  # It may land on any word of its regions.
                if address == UNKNOWN or ~address & self.regions(at):
                    self._keep(at, self.blur(old, value))
        elif abs(address - STACK_TOP) < _REACH or 0 <= address - FIRST_ARGUMENT < _REACH:
            if size < 4 or address & 3:
                self._keep(address & ~3, UNKNOWN)
                self._keep(address + size - 1 & ~3, UNKNOWN)
            elif self.is_sure:
                self._keep(address, value)
            else:
                self._keep(address, self.either(value, self.words.get(address, UNKNOWN)))

    def _keep(self, address: int, value: int) -> None:
        if value == UNKNOWN:
            self.words.pop(address, None)
        else:
            self.words[address] = value


Effect = Callable[[Knowledge], None]
Value = Callable[[Knowledge], int]
Test = Callable[[Knowledge], bool | None]
"""None where the data decide."""


def computed(result: int, operation: Callable[..., int], *operands: Value) -> Effect:
    """A register takes the result of an operation on words, if they are all known."""

    def effect(known: Knowledge) -> None:
        values = [operand(known) for operand in operands]
        if min(values) >= 0:
            known.registers[result] = operation(*values) & WORD
        else:
            blurred = UNKNOWN
            for value in values:
                blurred = known.blur(blurred, value)
            known.registers[result] = blurred

    return effect


def number(value: int) -> Value:
    word = value & WORD
    return lambda _: word


def register(index: int) -> Value:
    return lambda known: known.registers[index]


def nothing(_: Knowledge) -> None:
    """The effect of an instruction that changes no register."""

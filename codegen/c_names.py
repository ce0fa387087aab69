"""How one library spells its types, numbers, flags, tables and indices."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from rtobs.codegen.expr import BOOL, INT, REAL, WORD, Expr, Type, constant
from rtobs.codegen.kernels.polynomials import rounding_shift
from rtobs.codegen.names import LONGEST_VARIABLE, distinct_constants, identifier, unused
from rtobs.codegen.program import Label, Program
from rtobs.codegen.statements import Memory

POOL = "coefficients"
_LEAST_INT = -(2**31)
_PARTICULAR = {
    constant(math.nan): ("nan", ""),
    constant(math.inf): ("infinity", ""),
    constant(math.tau): ("two_pi", ""),
}


class CNames:
    """It also gathers the macros that the code turns out to need."""

    def __init__(self, program: Program, lookups: Mapping[tuple[float, ...], str] = {}) -> None:
        self.program, self.prefix, self.precision = program, program.name, program.precision
        self.upper = program.name.upper()
        constants = {k: _indices(f"{self.upper}_{k.upper()}", v) for k, v in program.labels.items()}
        self.indices = {key: entries for key, (entries, _) in constants.items()}
        self.vectors = {key: vectors for key, (_, vectors) in constants.items()}
        self.lookups: dict[tuple[float, ...], str] = {}
        known = program.names.lookups()
        for values, name in lookups.items():
            name = f"table_{_stem(known[values])}" if values in known else name
            self.lookups[values] = unused(name, self.lookups.values())
        self.block_macros: set[tuple[str, int]] = set()
        self.particular = {**_PARTICULAR, **program.names.numbers}
        if not self.precision.is_fixed:
            doc = "Adding it and taking it away rounds to a whole number."
            self.particular[constant(rounding_shift(self.precision))] = "rounder", doc
        self.numbers: dict[str, tuple[str, str]] = {}
        """The value and the meaning of each of those that is in use."""
        self.places: dict[tuple[str, int], str] = {}
        """The macro of each entry's name and index that NAME.h does not have."""
        self._arrays: dict[Memory, int] = {}
        self._owners: dict[str, tuple[int, int]] = {}

    @property
    def index_macros(self) -> list[tuple[str, int]]:
        """Array by array, in the order of their entries."""
        return [(m, self._owners[m][1]) for m in sorted(self._owners, key=self._owners.__getitem__)]

    def type(self, kind: Type, holds_flags: bool = False) -> str:
        word = f"uint{self.precision.bits}_t"
        kinds = {REAL: f"{self.prefix}_real", INT: "int32_t", WORD: word, BOOL: "bool"}
        return "uint32_t" if holds_flags else kinds[kind]

    def declaration(self, memory: Memory, name: str) -> str:
        size = f"[{memory.size}]" if memory.shape else ""
        return f"{self.type(memory.type, memory.holds_flags)} {name}{size}"

    def literal(self, number: float, kind: Type = REAL) -> str:
        if kind is WORD:
            return f"{int(number):#x}{'u' if self.precision.bits == 32 else 'uLL'}"
        if kind is BOOL:
            return "true" if number else "false"
        if kind is INT:
            return "INT32_MIN" if number == _LEAST_INT else str(int(number))
        rounded = self.precision.round(number).astype(self.precision.dtype)[()]
        if math.isfinite(rounded):
            return str(rounded) + ("f" if self.precision.bits == 32 else "")
        pattern = np.array(rounded).view(f"uint{self.precision.bits}").item()
        return f"{self.prefix}_from_bits({self.literal(pattern, WORD)})"

    def constant(self, node: Expr) -> str:
        """By its name, if it has one."""
        text = self.literal(node.data, node.type)
        if node.type is INT and node.data == _LEAST_INT and self.precision.is_fixed:
            return f"{self.upper}_MISSING"
        if node not in self.particular:
            return text
        name, doc = self.particular[node]
        macro = f"{self.upper}_{identifier(name).upper()}"
        self.numbers[macro] = f"({text})" if text.startswith("-") else text, doc
        return macro

    def flags(self, mask: int) -> list[str]:
        """The constants that make up a set of flags."""
        known = {bit: flag.name for bit, flag in self.program.flags.items() if mask & bit == bit}
        rest = mask & ~sum(known)
        unknown = [f"{rest:#x}u" if rest else "0u"] if rest or not known else []
        return [*(f"{self.upper}_{name}" for name in known.values()), *unknown]

    def memory(self, memory: Memory) -> str:
        if memory.role == "constant":
            return f"{self.prefix}_{memory.name}"
        return f"s->{memory.name}" if memory.in_state else memory.name

    def entry(self, memory: Memory, index: int) -> str | None:
        """What an entry is called, as its maker wrote it."""
        labels = self.program.labels[memory.labels] if memory.labels else []
        return labels[index].name if index < len(labels) else memory.entries.get(index)

    def index(self, memory: Memory, index: int) -> str:
        name = self.entry(memory, index)
        if name is None:
            return str(index)
        for key in filter(None, [memory.labels, *self.indices]):
            if any(label.name == name for label in self.program.labels[key][index : index + 1]):
                return self.indices[key][index]
        if (name, index) not in self.places:
            owner = f"{memory.name}_" if memory.in_state and len(memory.shape) == 2 else ""
            macro = f"{self.upper}_AT_{_stem(owner + name).upper()}"
            self.places[name, index] = macro = unused(macro, self._owners)
            self._owners[macro] = self._arrays.setdefault(memory, len(self._arrays)), index
        return self.places[name, index]


def _stem(name: str) -> str:
    return identifier(name)[:LONGEST_VARIABLE].rstrip("_")


def _indices(prefix: str, labels: Sequence[Label]) -> tuple[list[str], dict[str, int]]:
    """The constant of each entry, and of each vector: the index of its entry `name[0]`."""
    starts = {x.name[:-3]: i for i, x in enumerate(labels) if x.name.endswith("[0]")}
    names = [f"{prefix}_{n}" for n in distinct_constants([*(x.name for x in labels), *starts])]
    return names[: len(labels)], dict(zip(names[len(labels) :], starts.values(), strict=True))

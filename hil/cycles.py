"""The pipeline's part of the cycle model: what each instruction costs with no wait for flash.

An instruction is priced after those that lie before it, and a loop's body after its own last
turn. So its price is fixed, and the meter and the bound add up the same numbers.
"""

import re
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from rtobs.hil.board import Core, load_core
from rtobs.hil.image import Image
from rtobs.hil.instructions import Instruction, disassemble

# The first pattern that matches a mnemonic names its row of the core's table.
_KINDS = {
    "arm": {
        "multiple": r"v?(push|pop|ldm|stm)|ldrd|strd",
        "float_load": r"vldr",
        "float_store": r"vstr",
        "load": r"ldr|tb[bh]",
        "store": r"str",
        "double_divide": r"v(div|sqrt).*f64",
        "float_divide": r"v(div|sqrt)",
        "double_accumulate": r"v(n?ml[as]|fn?m[as]).*f64",
        "double_multiply": r"vn?mul.*f64",
        "double": r"v(add|sub|cvt).*f64",
        "float_accumulate": r"v(n?ml[as]|fn?m[as])",
        "float": r"v(add|sub|n?mul|cvt)",
        "float_move": r"v",
        "divide": r"[su]div",
        "multiply": r"mul|ml[as]|[su]m(ul|la|aa|mul)",
    },
    "riscv": {
        "load": r"(c\.)?l[bhw](u|sp)?$",
        "store": r"(c\.)?s[bhw](sp)?$",
        "divide": r"div|rem",
        "multiply": r"mul",
    },
}
_REGISTER = re.compile(r"\b(?:[rsdat]\d+|sb|sl|fp|ip|sp|lr|ra)\b")
_SHIFTED = re.compile(r", (lsl|lsr|asr|ror) ")
_WRITES_NOTHING = re.compile(r"v?(cmp|push|stm)|cmn|tst|teq|strd|tb[bh]")
_UPDATES = re.compile(r"ad[dc]|sub|sbc|and|eor|orr|bic|ls[lr]|asr|ror|movt")
# With two pipelines, instructions that need the same unit cannot start together.
_UNITS = {
    "store": {"store"},
    "float_store": {"store"},
    "indexed_store": {"store"},
    "multiply": {"multiplier", "store"},
    "shifted": {"shifter"},
    "float": {"fpu"},
    "double": {"fpu"},
    "double_multiply": {"fpu"},
    "float_divide": {"fpu"},
    "double_divide": {"fpu"},
}
_LONGEST_LOOP = 400


@dataclass(frozen=True)
class Price:
    cycles: int
    taken: int
    """Added if it jumps. Negative where the jump is predicted, and going on is what costs."""
    landing: int
    """Added if it is jumped to."""
    words: int
    """How many it moves, if it is a load or a store."""


@dataclass(frozen=True)
class PricedCode:
    image: Image
    core: Core
    instructions: list[Instruction]
    prices: list[Price]

    @cached_property
    def places(self) -> dict[int, int]:
        """The index of the instruction at each address."""
        return {each.address: i for i, each in enumerate(self.instructions)}


@lru_cache(4)
def priced_code(firmware: Path, core_name: str) -> PricedCode:
    """A firmware's name is a hash of its sources, so it can key the cache."""
    image, core = Image(firmware), load_core(core_name)
    instructions = disassemble(image, core)
    return PricedCode(image, core, instructions, prices(instructions, core))


def prices(instructions: list[Instruction], core: Core) -> list[Price]:
    uses = [_use(each, core) for each in instructions]
    places = {each.address: i for i, each in enumerate(instructions)}
    pipeline, cycles = _Pipeline(core), list[int]()
    for i, use in enumerate(uses):
        cycles.append(pipeline.issue(use))
        each = use.instruction
        if each.jumps and not each.is_conditional:
            pipeline = _Pipeline(core)
        elif core.pipeline.issue == "dual":
            first = places.get(each.target or -1, i)
            if i - _LONGEST_LOOP < first < i:  # Long latencies reach into the next turn.
                cycles[first:] = map(pipeline.issue, uses[first : i + 1])
    return [_price(use, count, core) for use, count in zip(uses, cycles, strict=True)]


class _Use(NamedTuple):
    instruction: Instruction
    kind: str
    words: int
    reads: list[tuple[str, int]]
    """Each register, and how many cycles after the start it is needed."""
    writes: list[str]


def _use(each: Instruction, core: Core) -> _Use:
    kind, rules = _kind(core.family, each.mnemonic), core.pipeline
    names = _REGISTER.findall(each.operands)
    words = 2 if each.operation in ("ldrd", "strd") or each.operands[:1] == "d" else 1
    if "{" in each.operands:
        words = sum(2 if name[0] == "d" else 1 for name in each.parts[-1][1:].split(", "))
    if kind == "store" and len(_REGISTER.findall(each.operands.partition("[")[2])) > 1:
        kind = "indexed_store"
    elif kind == "other" and _SHIFTED.search(each.operands) and "xt" not in each.operation:
        kind = "shifted"
    reads, writes = [(name, 0) for name in names], names[:1]
    if not names or each.jumps or _WRITES_NOTHING.match(each.operation):
        writes = []
    elif kind == "multiple":
        reads, writes = [], []
    elif kind.endswith("store"):
        reads[0], writes = (names[0], rules.store_slack), []
    elif kind.endswith("accumulate"):
        reads[0] = names[0], rules.addend_slack
    elif not (len(each.parts) == 2 and _UPDATES.match(each.operation)):
        del reads[0]
    return _Use(each, kind, words, reads, writes)


@cache
def _kind(family: str, mnemonic: str) -> str:
    kinds = _KINDS[family].items()
    return next((name for name, pattern in kinds if re.match(pattern, mnemonic)), "other")


class _Pipeline:
    """Instructions start in order, each once its operands are ready."""

    def __init__(self, core: Core) -> None:
        self._table, self._rules = core.cycles, core.pipeline
        self._ready: dict[str, int] = {}
        self._before: _Use | None = None
        self._started = self._free = self._adder_free = 0
        self._has_room = False

    def issue(self, use: _Use) -> int:
        """The cycles that it adds."""
        rules, before = self._rules, self._before
        busy, latency = self._table.get(use.kind, self._table["other"])
        if use.kind == "multiple":
            busy += -(-use.words // rules.words_per_cycle)
        elif use.kind.endswith(("load", "store")):
            busy += (use.words - 1) // rules.words_per_cycle
            if rules.loads_overlap and before and "load" in use.kind and "load" in before.kind:
                busy, latency = busy - 1, latency - 1
        earliest = max((self._ready.get(name, 0) - late for name, late in use.reads), default=0)
        if use.kind == "float":
            earliest = max(earliest, self._adder_free)
        joins = self._has_room and earliest <= self._started and self._pairs(use)
        start = self._started if joins else max(earliest, self._free)
        for name in use.writes:
            self._ready[name] = start + latency
        if use.kind == "float_accumulate":
            self._adder_free = start + rules.adder_held
        added = max(start + busy - self._free, 0)
        self._before, self._started, self._has_room = use, start, not joins
        self._free += added
        return added

    def _pairs(self, use: _Use) -> bool:
        assert self._before
        each, kinds = use.instruction, (self._before.kind, use.kind)
        if self._rules.issue == "folding":
            narrow = each.size == self._before.instruction.size == 2
            return narrow and (each.operation[:2] in ("it", "no") or each.operation == "b")
        if self._rules.issue == "single" or "multiple" in kinds:
            return False
        if any(kind.endswith("accumulate") for kind in kinds):
            return not all(kind.startswith(("float", "double")) for kind in kinds)
        return not _UNITS.get(kinds[0], set()) & _UNITS.get(kinds[1], set())


def _price(use: _Use, cycles: int, core: Core) -> Price:
    each, rules = use.instruction, core.pipeline
    taken = rules.taken + rules.returning * (each.jumps and each.target is None)
    if rules.mispredicted and each.is_conditional and each.target is not None:
        if each.target <= each.address:
            cycles, taken = cycles + rules.mispredicted, taken - rules.mispredicted
        else:  # Whether it is foreseen depends on the data, so it is given even odds.
            taken += rules.mispredicted // 2
    straddles = each.size == 4 and each.address % 4 != 0
    return Price(cycles, taken, rules.unaligned_target * straddles, use.words)

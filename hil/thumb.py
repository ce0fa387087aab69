"""What Arm's instructions do to known integers. Floating-point results are never known."""

import operator
import re
from collections.abc import Callable

from rtobs.hil.instructions import Instruction
from rtobs.hil.knowledge import (
    UNKNOWN,
    WORD,
    Effect,
    Knowledge,
    Test,
    Unbounded,
    Value,
    computed,
    nothing,
    number,
    register,
    signed,
)

_NAMES = {f"r{i}": i for i in range(13)} | {f"s{i}": 16 + i for i in range(32)}
_NAMES |= {"sb": 9, "sl": 10, "fp": 11, "ip": 12, "sp": 13, "lr": 14, "pc": 15}
_N, _Z, _C, _V, REGISTERS = range(48, 53)
STACK_POINTER, ARGUMENTS = 13, range(4)

_SHIFTS: dict[str, Callable[..., int]] = {
    "lsl": lambda a, b: a << min(b & 255, 32),
    "lsr": lambda a, b: a >> (b & 255),
    "asr": lambda a, b: signed(a) >> (b & 255),
    "ror": lambda a, b: (a | a << 32) >> (b & 31),
}
_BINARY: dict[str, Callable[..., int]] = _SHIFTS | {
    "and": operator.and_,
    "orr": operator.or_,
    "eor": operator.xor,
    "mul": operator.mul,
    "bic": lambda a, b: a & ~b,
    "orn": lambda a, b: a | ~b,
    "udiv": lambda a, b: a // b if b else 0,
    "uxtab": lambda a, b: a + (b & 0xFF),
    "uxtah": lambda a, b: a + (b & 0xFFFF),
    "smulbb": lambda a, b: _half(a) * _half(b),
}
_UNARY: dict[str, Callable[..., int]] = {
    "mov": operator.pos,
    "movw": operator.pos,
    "mvn": operator.invert,
    "clz": lambda a: 32 - a.bit_length(),
    "uxtb": lambda a: a & 0xFF,
    "uxth": lambda a: a & 0xFFFF,
    "sxtb": lambda a: (a & 0xFF ^ 0x80) - 0x80,
    "sxth": lambda a: _half(a),
}
_TERNARY: dict[str, Callable[..., int]] = {
    "mla": lambda a, b, c: c + a * b,
    "mls": lambda a, b, c: c - a * b,
    "smlabb": lambda a, b, c: c + _half(a) * _half(b),
    "ubfx": lambda a, low, width: a >> low & (1 << width) - 1,
}
_SUMS = ("add", "adc", "sub", "sbc", "rsb", "cmp", "cmn", "addw", "subw")
_CONDITIONS: dict[str, tuple[tuple[int, ...], Callable[..., object]]] = {
    "eq ne": ((_Z,), bool),
    "hs lo": ((_C,), bool),
    "cs cc": ((_C,), bool),
    "mi pl": ((_N,), bool),
    "vs vc": ((_V,), bool),
    "hi ls": ((_C, _Z), operator.gt),
    "ge lt": ((_N, _V), operator.eq),
    "gt le": ((_N, _V, _Z), lambda n, v, z: n == v and not z),
}
_TRANSFER = re.compile(r"v?(ldr|str)(s?)([bhd]?)")
_MULTIPLE = re.compile(r"v?(push|pop|ldm|stm)(ia|db)?")
_LONG_PRODUCT = re.compile(r"[su]m(ull|lal|aal|lsld)")


def test(each: Instruction) -> Test:
    if not each.condition:
        index, on_zero = _NAMES[each.parts[0]], each.operation == "cbz"
        return lambda k: None if k.registers[index] < 0 else (k.registers[index] == 0) == on_zero
    names = next(names for names in _CONDITIONS if each.condition in names.split())
    (flags, holds), wanted = _CONDITIONS[names], names.startswith(each.condition)

    def decide(known: Knowledge) -> bool | None:
        values = [known.registers[flag] for flag in flags]
        return None if min(values) < 0 else bool(holds(*values)) == wanted

    return decide


def effect(each: Instruction) -> Effect:
    name, parts = each.operation, each.parts
    if _TRANSFER.fullmatch(name):
        return _transfer(each)
    if _MULTIPLE.fullmatch(name):
        return _multiple(each)
    if name == "bl":
        return _forgetting([_NAMES["lr"]])
    if name in ("mrs", "msr") and each.parts[name == "mrs"].startswith("apsr"):
        return _forgetting([_NAMES[parts[0]]] if name == "mrs" else [_N, _Z, _C, _V])
    if each.jumps or re.fullmatch(r"it[te]*|nop|pld|vcmpe?|vmsr", name):
        return nothing
    if name[0] == "v":
        return _floating(each)
    if not parts or parts[0] not in _NAMES or name[:2] in ("ld", "st"):
        raise Unbounded(f"the instruction `{each.mnemonic}` is not understood")
    return _arithmetic(each, name if name == "mls" else name.removesuffix("s"), sets_flags(each))


def sets_flags(each: Instruction) -> bool:
    name = each.operation
    return name in ("cmp", "cmn", "tst", "teq", "msr") or (
        name[-1] == "s" and name not in ("mls", "mrs")
    )


def _half(word: int) -> int:
    return (word & 0xFFFF ^ 0x8000) - 0x8000


def _places(name: str) -> list[int]:
    """The words of a register."""
    return [16 + 2 * int(name[1:]) + i for i in range(2)] if name[0] == "d" else [_NAMES[name]]


def _values(parts: list[str], each: Instruction) -> list[Value]:
    """A shift belongs to the operand before it."""
    values: list[Value] = []
    for part in parts:
        if part[:3] in _SHIFTS:
            values[-1] = _shifted(values[-1], _SHIFTS[part[:3]], int(part[5:], 0))
        elif part == "rrx":
            values[-1] = lambda _: UNKNOWN
        elif part == "pc":
            values.append(number(each.address + 4 & (~3 if each.size == 4 else ~0)))
        else:
            values.append(number(int(part[1:], 0)) if part[0] == "#" else register(_NAMES[part]))
    return values


def _shifted(value: Value, shift: Callable[..., int], count: int) -> Value:
    return lambda known: word if (word := value(known)) < 0 else shift(word, count) & WORD


def _arithmetic(each: Instruction, name: str, sets_flags: bool) -> Effect:
    result, values = _NAMES[each.parts[0]], _values(each.parts, each)
    if name in ("cmp", "cmn", "tst", "teq"):
        result, name = _NAMES["pc"], {"tst": "and", "teq": "eor"}.get(name, name)  # Never read.
    if name in _SUMS:
        return _sum(name, result, *values[-2:], sets_flags=sets_flags)
    if name in _BINARY:
        plain = computed(result, _BINARY[name], *values[-2:])
    elif name in _UNARY:
        plain = computed(result, _UNARY[name], values[-1])
    elif name in _TERNARY:
        plain = computed(result, _TERNARY[name], *values[1:])
    elif name == "movt":
        plain = computed(result, lambda low, high: low & 0xFFFF | high << 16, *values)
    elif name == "bfc":
        plain = computed(result, lambda a, low, width: a & ~((1 << width) - 1 << low), *values)
    elif name == "adr":
        plain = computed(result, operator.add, number(each.address + 4 & ~3), values[1])
    elif name == "umull":
        return _long_product(result, _NAMES[each.parts[1]], *values[2:])
    else:
        written = [_NAMES[part] for part in each.parts[: 2 if _LONG_PRODUCT.match(name) else 1]]
        return _forgetting(written + [_N, _Z, _C, _V] * sets_flags, values)
    if not sets_flags:
        return plain

    def flagged(known: Knowledge) -> None:
        plain(known)
        word = known.registers[result]
        known.registers[_N:_V] = [UNKNOWN] * 3 if word < 0 else [word >> 31, not word, UNKNOWN]

    # These short forms leave the carry alone, and code for a Cortex-M0 counts on it.
    keeps_carry = each.size == 2 and name not in _SHIFTS

    def with_carry(known: Knowledge) -> None:
        carry = known.registers[_C]
        flagged(known)
        known.registers[_C] = carry

    return with_carry if keeps_carry else flagged


def _sum(name: str, result: int, first: Value, second: Value, *, sets_flags: bool) -> Effect:
    subtracts, carries = name[:3] in ("sub", "sbc", "rsb", "cmp"), name in ("adc", "sbc")
    if name == "rsb":
        first, second = second, first

    def add(known: Knowledge) -> None:
        registers, a, b = known.registers, first(known), second(known)
        carry = registers[_C] if carries else subtracts
        if a < 0 or b < 0 or carry < 0:
            registers[result] = known.blur(a, b)
            if sets_flags:
                registers[_N:] = [UNKNOWN] * 4
            return
        b ^= WORD * subtracts
        total = a + b + carry
        word = registers[result] = total & WORD
        if sets_flags:
            registers[_N:] = word >> 31, not word, total >> 32, ((a ^ word) & (b ^ word)) >> 31

    return add


def _long_product(low: int, high: int, first: Value, second: Value) -> Effect:
    def multiply(known: Knowledge) -> None:
        a, b = first(known), second(known)
        halves = divmod(a * b, 2**32) if min(a, b) >= 0 else (UNKNOWN, UNKNOWN)
        known.registers[high], known.registers[low] = halves

    return multiply


def _forgetting(places: list[int], sources: list[Value] | None = None) -> Effect:
    def forget(known: Knowledge) -> None:
        blurred = UNKNOWN
        for source in sources or ():
            blurred = known.blur(blurred, source(known))
        for place in places:
            known.registers[place] = blurred

    return forget


def _floating(each: Instruction) -> Effect:
    if each.parts[0].lower() == "apsr_nzcv":
        return _forgetting([_N, _Z, _C, _V])
    if each.operation != "vmov" or re.search(r"[#[]", each.operands):
        return _forgetting(_places(each.parts[0].partition("[")[0]))
    # Compilers park integers in floating-point registers.
    places = [place for part in each.parts for place in _places(part)]
    moves = list(zip(places, places[len(places) // 2 :], strict=False))

    def move(known: Knowledge) -> None:
        for to, source in moves:
            known.registers[to] = known.registers[source]

    return move


def _transfer(each: Instruction) -> Effect:
    found = _TRANSFER.fullmatch(each.operation)
    assert found
    loads, is_signed, size = found[1] == "ldr", bool(found[2]), {"b": 1, "h": 2}.get(found[3], 4)
    at = next(i for i, part in enumerate(each.parts) if part[0] == "[")
    places = [place for part in each.parts[:at] for place in _places(part)]
    if (literal := each.literal) is not None:

        def load_literal(known: Knowledge) -> None:
            for i, place in enumerate(places):
                known.registers[place] = known.constant(literal + 4 * i, size, is_signed)

        return load_literal
    base, *inside = each.parts[at].strip("[]!").split(", ")
    after = each.parts[at + 1 :]
    (offset,), pointer = _values(inside or after or ["#0"], each), _NAMES[base]
    moves_on = bool(after) or each.parts[at][-1] == "!"

    def transfer(known: Knowledge) -> None:
        start = known.registers[pointer]
        moved = known.add(start, offset(known))
        _move_words(known, start if after else moved, places, loads, size, is_signed)
        if moves_on:
            known.registers[pointer] = moved

    return transfer


def _multiple(each: Instruction) -> Effect:
    name = each.operation.removeprefix("v")
    base = "sp!" if name in ("push", "pop") else each.parts[0]
    places = [place for part in each.parts[-1][1:-1].split(", ") for place in _places(part)]
    pointer, loads = _NAMES[base.rstrip("!")], name[:3] in ("pop", "ldm")
    descends = name == "push" or name.endswith("db")
    distance = (-4 if descends else 4) * len(places) & WORD

    def transfer(known: Knowledge) -> None:
        start = known.registers[pointer]
        moved = known.add(start, distance)
        _move_words(known, moved if descends else start, places, loads, 4, False)
        if base[-1] == "!":
            known.registers[pointer] = moved

    return transfer


def _move_words(
    known: Knowledge, address: int, places: list[int], loads: bool, size: int, is_signed: bool
) -> None:
    for place in places:
        if loads:
            known.registers[place] = known.load(address, size, is_signed)
        else:
            known.store(address, known.registers[place], size)
        address += 4 * (address >= 0)

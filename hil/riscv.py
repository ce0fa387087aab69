"""What the instructions of RV32IMC do to known integers."""

import operator
import re
from collections.abc import Callable

from rtobs.hil.instructions import Instruction
from rtobs.hil.knowledge import (
    UNKNOWN,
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

_NAMES = ["ra", "sp", "gp", "tp", *(f"a{i}" for i in range(8)), *(f"t{i}" for i in range(7))]
_NAMES += [*(f"s{i}" for i in range(12)), "zero"]
REGISTERS, STACK_POINTER, ARGUMENTS = len(_NAMES), 1, range(4, 12)

_BINARY: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "mul": operator.mul,
    "sltu": operator.lt,
    "slt": lambda a, b: signed(a) < signed(b),
    "sll": lambda a, b: a << (b & 31),
    "srl": lambda a, b: a >> (b & 31),
    "sra": lambda a, b: signed(a) >> (b & 31),
    "mulh": lambda a, b: signed(a) * signed(b) >> 32,
    "mulhsu": lambda a, b: signed(a) * b >> 32,
    "mulhu": lambda a, b: a * b >> 32,
    "divu": lambda a, b: a // b if b else -1,
    "remu": lambda a, b: a % b if b else a,
}
_UNARY: dict[str, Callable[..., int]] = {
    "mv": operator.pos,
    "li": operator.pos,
    "neg": operator.neg,
    "not": operator.invert,
    "seqz": operator.not_,
    "snez": bool,
    "sltz": lambda a: signed(a) < 0,
    "sgtz": lambda a: signed(a) > 0,
    "lui": lambda a: a << 12,
}
_TRANSFER = re.compile(r"([ls])([bhw])(u|sp)?")


def test(each: Instruction) -> Test:
    first, second, *_ = map(_value, [*each.parts[:-1], "zero"])
    compare = getattr(operator, each.operation[1:3])
    read = operator.pos if each.operation.endswith("u") else signed

    def decide(known: Knowledge) -> bool | None:
        a, b = first(known), second(known)
        return None if a < 0 or b < 0 else bool(compare(read(a), read(b)))

    return decide


def effect(each: Instruction) -> Effect:
    name, parts = each.operation, each.parts
    if each.jumps or name == "nop":
        return nothing
    if not parts or parts[0] not in _NAMES:
        raise Unbounded(f"the instruction `{each.mnemonic}` is not understood")
    result = _NAMES.index(parts[0])
    if found := _TRANSFER.fullmatch(name):
        return _transfer(each, found[1] == "l", 2 ** "bhw".index(found[2]), found[3] != "u")
    if name == "auipc":
        return computed(result, lambda high: each.address + (high << 12), _value(parts[1]))
    if name in _UNARY:
        return computed(result, _UNARY[name], _value(parts[1]))
    if (plain := re.sub(r"i(16sp|4spn)?", "", name) if name != "divu" else name) in _BINARY:
        return computed(result, _BINARY[plain], *map(_value, parts[-2:]))
    return computed(result, operator.pos, lambda _: UNKNOWN)


def _value(part: str) -> Value:
    if part == "zero":
        return number(0)
    return register(_NAMES.index(part)) if part in _NAMES else number(int(part, 0))


def _transfer(each: Instruction, loads: bool, size: int, is_signed: bool) -> Effect:
    offset, base = map(_value, each.parts[1].rstrip(")").split("("))
    place, stored = _NAMES.index(each.parts[0]), _value(each.parts[0])

    def transfer(known: Knowledge) -> None:
        address = known.add(base(known), offset(known))
        if loads:
            known.registers[place] = known.load(address, size, is_signed)
        else:
            known.store(address, stored(known), size)

    return transfer

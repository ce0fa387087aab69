"""`save` and `restore`: numbers that outlast a power cycle, under a version and a checksum."""

import hashlib
import json
from collections.abc import Callable, Iterator

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import INT, WORD, Expr, Type, constant
from rtobs.codegen.program import Program
from rtobs.frame.status import Status

FORMAT_VERSION = 1
_HEADER = 3  # The version, then the two halves of the checksum.
_MULTIPLIER = 0x01000193


def identity_of(*facts: object) -> int:
    """32 bits that tell apart designs whose saved numbers mean different things."""
    return int.from_bytes(hashlib.sha256(json.dumps(facts).encode()).digest()[:4])


def record_saving(
    program: Program,
    what: str,
    size: int,
    identity: int,
    write: Callable[[Array], None],
    read: Callable[[Array], None],
    check: Callable[[Array, Callable[[Expr], None]], None] = lambda *_: None,
) -> None:
    """`write` and `read` move `size` reals. `check` may require more of them before `read`."""
    program.sizes["saved"] = total = _HEADER + size

    def header(numbers: Array) -> list[Expr]:
        program.note("Work out the checksum.")
        digest = program.local("digest", kind=WORD, initial=identity)
        with program.loop(size) as k:
            word = _word(numbers[k])
            # Each step is one-to-one, so no damage to a single entry leaves the word alone.
            mixed = (digest.get() ^ word) * _MULTIPLIER
            digest.set(mixed ^ (mixed >> 15))
        word = digest.get()
        word = word ^ (word >> 32) if program.precision.bits == 64 else word
        return [constant(FORMAT_VERSION, program.number), *_halves(word, program.number)]

    def save(saved: Array) -> None:
        program.note("Copy the numbers out, after room for a header.")
        write(saved.part(_HEADER, size))
        words = header(saved.part(_HEADER, size))
        program.note("The header has the format's version and the halves of the checksum.")
        saved.part(0, _HEADER).write(words)

    def restore(saved: Array) -> None:
        numbers, faults = saved.part(_HEADER, size), program.local("faults", kind=INT, initial=0)

        def require(condition: Expr) -> None:
            faults.set(ops.select(condition, faults.get(), 1))

        words = header(numbers)
        program.note("Check the format's version, the checksum and any limits on the numbers.")
        for k, expected in enumerate(words):
            require(ops.equal(saved[k], expected))
        check(numbers, require)
        program.note("Take the numbers back only if all is in order.")
        with program.when(faults.get() > 0):
            program.flag(int(Status.WEIGHTS_REFUSED))
        with program.otherwise():
            read(numbers)

    doc = f"Write {what} as {total} reals, to keep across a power cycle."
    program.function("save", save, outputs={"saved": total}, doc=doc, returns_status=False)
    doc = (
        "After init, take back what save wrote. If it is damaged or from another design,"
        " change nothing and return WEIGHTS_REFUSED."
    )
    program.function("restore", restore, {"saved": total}, doc=doc)


def save_whole_state(program: Program, *facts: object) -> None:
    """A learner has a `save` of its own, for its weights, and keeps it."""
    if "save" in program.functions:
        return
    fields = [program.view(field) for field in program.fields()]
    # An integer takes two reals, since float32 holds only 24 bits.
    widths = [1 if field.memory.type is program.number else 2 for field in fields]

    def entries(numbers: Array) -> Iterator[tuple[Array, Array]]:
        start = 0
        for field, width in zip(fields, widths, strict=True):
            if field.shape:
                with program.loop(field.size) as k:
                    yield field.part(k), numbers.part(start + k * width, width)
            else:
                yield field, numbers.part(start, width)
            start += field.size * width

    def write(numbers: Array) -> None:
        for own, kept in entries(numbers):
            value = own.get()
            kept.write(value if len(kept) == 1 else _halves(ops.cast(value, WORD), program.number))

    def read(numbers: Array) -> None:
        for own, kept in entries(numbers):
            if len(kept) == 1:
                own.set(kept[0])
            else:
                low, high = (ops.cast(program.as_index(half), WORD) for half in kept.read())
                own.set(ops.cast(low | (high << 16), own.memory.type))

    size = sum(field.size * width for field, width in zip(fields, widths, strict=True))
    identity = identity_of(str(program.layout()), *facts)
    record_saving(program, "the whole state", size, identity, write, read)


def _word(number: Expr) -> Expr:
    if number.type is INT:
        return ops.cast(number, WORD)
    # The bits of a NaN differ from core to core.
    return ops.select(ops.is_nan(number), 2**31 - 1, ops.bits(number))


def _halves(word: Expr, kind: Type) -> list[Expr]:
    return [ops.cast(ops.cast(half & 0xFFFF, INT), kind) for half in (word, word >> 16)]

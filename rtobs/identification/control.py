"""For any program that learns: freeze, resume, reset, save, restore, and a gate for outliers."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import INT, REAL, WORD, Expr, Value, constant
from rtobs.codegen.program import Program
from rtobs.frame.status import Status

INTEGRATOR = "Plain integrator"
"""The title of the baseline that learns only a constant."""
FORMAT_VERSION = 1
_HEADER = 3  # The version, then the two halves of the checksum.
_MULTIPLIER = 0x01000193
MEAN_ERRORS = 6.0
MEMORY = 32
WIDENING = 1.5
WIDEST = 1e12


@dataclass(frozen=True)
class Saved:
    """Learned numbers, of which `restore` accepts none beyond `limit` in size."""

    numbers: Array
    limit: float


def identity_of(*facts: object) -> int:
    """32 bits that tell apart designs whose weights mean different things."""
    return int.from_bytes(hashlib.sha256(json.dumps(facts).encode()).digest()[:4])


class LearningControl:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.frozen = program.state("frozen", kind=INT, doc="1 while learning is frozen.")

    @property
    def is_learning(self) -> Expr:
        return ops.equal(self.frozen.get(), 0)

    def record(
        self,
        parts: Sequence[Saved],
        identity: int,
        forget: Callable[[], None],
        settle: Callable[[], None],
    ) -> None:
        """`forget` puts back the first weights; `settle` drops all that depends on earlier ones."""
        program = self.program
        size = _HEADER + sum(part.numbers.size for part in parts)
        program.sizes["saved"] = size

        def entries(saved: Array) -> Iterator[tuple[Saved, Array, Array]]:
            """Each entry of the state beside its place in `saved`, inside a loop."""
            start = _HEADER
            for part in parts:
                with program.loop(part.numbers.size) as k:
                    yield part, part.numbers.part(k), saved.part(start + k)
                start += part.numbers.size

        def header(saved: Array) -> list[Expr]:
            digest = program.local("digest", kind=WORD, initial=identity)
            for _, _, entry in entries(saved):
                # Each step is one-to-one, so no damage to a single entry leaves the word alone.
                mixed = (digest.get() ^ ops.bits(entry.get())) * _MULTIPLIER
                digest.set(mixed ^ (mixed >> 15))
            word = digest.get()
            word = word ^ (word >> 32) if program.precision.bits == 64 else word
            halves = (ops.cast(half & 0xFFFF, INT) for half in (word, word >> 16))
            return [constant(FORMAT_VERSION), *(ops.cast(half, REAL) for half in halves)]

        def freeze() -> None:
            self.frozen.set(1)
            settle()

        def save(saved: Array) -> None:
            for _, own, entry in entries(saved):
                entry.set(own.get())
            saved.part(0, _HEADER).write(header(saved))

        def restore(saved: Array) -> None:
            faults = program.local("faults", kind=INT, initial=0)
            for k, expected in enumerate(header(saved)):
                faults.set(ops.select(ops.equal(saved[k], expected), faults.get(), 1))
            for part, _, entry in entries(saved):
                faults.set(ops.select(abs(entry.get()) <= part.limit, faults.get(), 1))
            with program.when(faults.get() > 0):
                program.flag(int(Status.WEIGHTS_REFUSED))
            with program.otherwise():
                for _, own, entry in entries(saved):
                    own.set(entry.get())
                settle()

        for name, trace, doc in (
            ("freeze", freeze, "Stop learning, and keep using the weights."),
            ("resume", lambda: self.frozen.set(0), "Learn again."),
            ("reset", forget, "Forget all that was learned."),
        ):
            program.function(name, trace, doc=doc, returns_status=False)
        doc = f"Write what was learned as {size} reals, to keep across a power cycle."
        program.function("save", save, outputs={"saved": size}, doc=doc, returns_status=False)
        doc = (
            "After init, take back what save wrote. If it is damaged or from another design,"
            " change nothing and return WEIGHTS_REFUSED."
        )
        program.function("restore", restore, {"saved": size}, doc=doc)


class Gate:
    """Admits an error below about six times the recent mean of those that it admitted.

    Each refusal widens it, so that a lasting change gets through after a few samples.
    """

    def __init__(self, program: Program, signals: int) -> None:
        doc = "A larger error counts as an outlier, and is not learned from."
        self.width = program.state("gate", signals, doc=doc)

    def admits(self, signal: int, error: Expr, floor: Value, present: Expr) -> Expr:
        """Errors below `floor` always pass. Nothing changes unless the sample is `present`."""
        width = self.width[signal]
        passes = abs(error) < width + floor
        narrowed = width + (MEAN_ERRORS * abs(error) - width) / MEMORY
        widened = ops.minimum(WIDENING * (width + floor) - floor, WIDEST)
        self.width[signal] = ops.select(present, ops.select(passes, narrowed, widened), width)
        return present & passes

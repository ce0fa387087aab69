"""For any program that learns: freeze, resume, reset, save, restore, and a gate for outliers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import INT, Expr, Value
from rtobs.codegen.program import Program
from rtobs.frame.saving import record_saving

INTEGRATOR = "Plain integrator"
"""The title of the baseline that learns only a constant."""
MEAN_ERRORS = 6.0
MEMORY = 32
WIDENING = 1.5
WIDEST = 1e12


@dataclass(frozen=True)
class Saved:
    """Learned numbers, of which `restore` accepts none beyond `limit` in size."""

    numbers: Array
    limit: float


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

        def entries(numbers: Array) -> Iterator[tuple[Saved, Array, Array]]:
            """Each entry of the state beside its place in `numbers`, inside a loop."""
            start = 0
            for part in parts:
                with program.loop(part.numbers.size) as k:
                    yield part, part.numbers.part(k), numbers.part(start + k)
                start += part.numbers.size

        def freeze() -> None:
            self.frozen.set(1)
            settle()

        def write(numbers: Array) -> None:
            for _, own, entry in entries(numbers):
                entry.set(own.get())

        def check(numbers: Array, require: Callable[[Expr], None]) -> None:
            for part, _, entry in entries(numbers):
                require(abs(entry.get()) <= part.limit)

        def read(numbers: Array) -> None:
            for _, own, entry in entries(numbers):
                own.set(entry.get())
            settle()

        for name, trace, doc in (
            ("freeze", freeze, "Stop learning, and keep using the weights."),
            ("resume", lambda: self.frozen.set(0), "Learn again."),
            ("reset", forget, "Forget all that was learned."),
        ):
            program.function(name, trace, doc=doc, returns_status=False)
        size = sum(part.numbers.size for part in parts)
        record_saving(program, "what was learned", size, identity, write, read, check)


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

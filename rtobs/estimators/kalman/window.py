"""The last few steps' records, in a ring."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array, Index
from rtobs.codegen.expr import INT, Expr
from rtobs.codegen.program import Program
from rtobs.codegen.ring import Ring

Stage = dict[str, Array]
_LABELS = {"point": ["x"], "samples": ["y"], "limits": ["y"]}
_LABELS |= {field: ["std", "x"] for field in ("predicted", "filtered", "output")}


class Window(Ring):
    """Up to `steps + 1` stages with the given fields. A stage is known by its slot."""

    def __init__(self, program: Program, steps: int, fields: Mapping[str, int]) -> None:
        self.steps, self.fields = steps, fields
        self.starts = dict(zip(fields, accumulate(fields.values(), initial=0), strict=False))
        listed = ", ".join(f"{name} ({size})" for name, size in fields.items() if size)
        doc = f"A ring of {steps + 1} stages, each of: {listed}."
        self.ring = program.state("window", steps + 1, sum(fields.values()), doc=doc)
        self.ring.named(_entries(program, fields), "")
        self.oldest = program.state("oldest", kind=INT, doc="The slot of the oldest stage.")
        super().__init__(program, steps + 1, "newest", "The slot of the newest stage.")
        doc = "The slot that follows each slot of the ring."
        # Given a comparison in place of this table, GCC computes each address of a stage twice.
        self._successors = program.constants("successors", [*range(1, steps + 1), 0], INT, doc)

    def reset(self) -> Stage:
        """Leave one stage, and return it. The ring is not cleared, as a restart must be quick."""
        self.oldest.set(0)
        self.newest.set(0)
        return self.at(self.newest.get())

    def at(self, slot: Expr) -> Stage:
        return self.stage(self.ring.at(slot))

    def stage(self, record: Array) -> Stage:
        if record.memory is not self.ring.memory:
            record.named(self.ring.memory.entries.values(), "")
        return {name: record.part(self.starts[name], size) for name, size in self.fields.items()}

    def shift(self, state: int, change: Expr) -> None:
        """Move one state in every stage."""
        with self.program.loop(self.steps + 1) as slot:
            point = self.at(slot)["point"]
            point[state] = point[state] + change

    def after(self, slot: Expr) -> Expr:
        return self.program.named("next_slot", self._successors[slot])

    def is_full(self) -> Expr:
        return ops.equal(self.after(self.newest.get()), self.oldest.get())

    def span(self) -> Expr:
        """The steps from the oldest stage to the newest."""
        span = self.newest.get() - self.oldest.get()
        return ops.select(span < 0, span + self.size, span)

    def reaches(self, steps: Index) -> Expr:
        """Whether it has a stage that many steps before the newest."""
        return self.span() >= steps

    def back(self, steps: int) -> Expr:
        """The stage that many steps before the newest, or else the oldest."""
        return ops.select(self.reaches(steps), self.before(self.slot(), steps), self.oldest.get())

    @contextmanager
    def forwards(self, first: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Each stage and the next, from `first` until the next is the newest."""
        last, cursor = self.newest.get(), self.program.local("stage", kind=INT, initial=first)
        with self.program.loop(self.steps), self.program.when(~ops.equal(cursor.get(), last)):
            here = cursor.get()
            yield here, self.after(here)
            cursor.set(self.after(here))

    @contextmanager
    def backwards(self, first: Expr) -> Iterator[tuple[Expr, Expr]]:
        """The same pairs as `forwards`, in the opposite order."""
        cursor = self.program.local("stage", kind=INT, initial=self.newest.get())
        with self.program.loop(self.steps), self.program.when(~ops.equal(cursor.get(), first)):
            following = cursor.get()
            yield self.before(following), following
            cursor.set(self.before(following))


def _entries(program: Program, fields: Mapping[str, int]) -> Iterator[str]:
    """What the C calls each place in a stage."""
    for field, size in fields.items():
        known = (program.labels.get(key, ()) for key in _LABELS.get(field, ()))
        names = next(([x.name for x in labels] for labels in known if len(labels) == size), None)
        yield from (f"{field}_{name}" for name in names or range(size))

"""The indices of a ring buffer: moving on a step copies nothing."""

from rtobs.codegen import ops
from rtobs.codegen.arrays import Index
from rtobs.codegen.expr import INT, Expr
from rtobs.codegen.program import Program


class Ring:
    """`size` slots that are used in turn. Any number of arrays may have a row for each."""

    def __init__(self, program: Program, size: int, name: str, doc: str) -> None:
        self.program, self.size = program, size
        self.newest = program.state(name, kind=INT, doc=doc)

    def after(self, slot: Expr) -> Expr:
        return ops.select(ops.equal(slot + 1, self.size), 0, slot + 1)

    def before(self, slot: Expr, steps: Index = 1) -> Expr:
        """`steps` is from 0 to `size`."""
        if isinstance(steps, int):
            return ops.select(slot < steps, slot + (self.size - steps), slot - steps)
        earlier = slot - steps
        return ops.select(earlier < 0, earlier + self.size, earlier)

    def slot(self, age: Index = 0) -> Expr:
        """The one that was the newest `age` steps ago."""
        is_newest = isinstance(age, int) and not age
        return self.newest.get() if is_newest else self.before(self.newest.get(), age)

    def advance(self) -> None:
        self.newest.set(self.after(self.newest.get()))

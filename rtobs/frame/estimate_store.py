"""A state vector in which changes far below its resolution still add up."""

from rtobs.codegen.expr import Expr, Exprs, constant
from rtobs.codegen.program import Program
from rtobs.model.space import Space


class EstimateStore:
    """The estimate is `x + carry`. Changes gather in `carry`; `settle` moves what fits to `x`."""

    def __init__(self, program: Program, space: Space, name: str = "x") -> None:
        self.space, self._precision = space, program.precision
        self.rounded = program.state(name, space.size, doc="The predicted state.", labels="x")
        doc = f"Changes that {name} does not hold yet."
        labels = "std" if space.rotations else "x"
        self.carry = program.state(f"{name}_carry", space.error_size, doc=doc, labels=labels)

    def reset(self, x: Exprs) -> None:
        self.rounded.write(x)
        self.carry.write(0.0)

    def place(self, state: int, value: Expr) -> None:
        self.rounded[state], self.carry[self.space.errors.index(state)] = value, 0.0

    def read(self) -> Exprs:
        return self.space.retract(self.rounded.read(), self.carry.read())

    def add(self, change: Exprs) -> None:
        self.carry.write(self.carry.read() + change)

    def settle(self, change: Exprs) -> None:
        """Add the change and renormalise; call it once a step. Whole turns are dropped."""
        before, carry = self.rounded.read(), self.carry.read() + change
        after = self.space.retract(before, carry)
        rest = carry - self.space.taken(before, after, carry)
        for stored, error in self.space.rotations:  # Turns do not add, so none is carried.
            after[stored], rest[error] = (
                self.space.retract(self.read(), change)[stored],
                constant(0),
            )
        unwound, remainder = self.space.unwound(after, after, self._precision)
        self.rounded.write(unwound)
        self.carry.write(rest + remainder)

"""A state vector in which changes far below its resolution still add up."""

from collections.abc import Sequence

from rtobs.codegen.expr import Expr, Exprs, constant, symbol
from rtobs.codegen.program import Program
from rtobs.model.space import Space


class EstimateStore:
    """The estimate is `x + carry`. Changes gather in `carry`; `settle` moves what fits to `x`.

    Integers add exactly, so in fixed point there is no carry, and the store drops whole turns.
    """

    def __init__(
        self, program: Program, space: Space, name: str = "x", rough: bool = False
    ) -> None:
        """`rough` is that of `Space.retract`."""
        self.space, self._precision, self._rough = space, program.precision, rough
        self._program, self._symbols = program, [symbol(x.name) for x in program.labels["x"]]
        self.rounded = program.state(name, space.size, doc="The predicted state.", labels="x")
        doc = f"Changes that {name} does not hold yet."
        labels = "std" if space.rotations else "x"
        carried = 0 if program.precision.is_fixed else space.error_size
        self.carry = program.state(f"{name}_carry", carried, doc=doc, labels=labels)

    def reset(self, x: Exprs) -> None:
        self._program.note("Set the state.")
        self.rounded.write(x)
        self.carry.write(0.0)

    def place(self, state: int, value: Expr) -> None:
        self.rounded[state] = value
        if self.carry.size:
            self.carry[self.space.errors.index(state)] = 0.0

    def read(self) -> Exprs:
        x = self.rounded.read()
        x = self.space.retract(x, self.carry.read(), self._rough) if self.carry.size else x
        self._program.names.stand_for(x, self._symbols)
        return x

    def absorb_turns(self) -> None:
        """Leave no turn in the carry."""
        self._program.note("Move each rotation's correction into its quaternion.")
        turned = self.read()
        for stored, _ in self.space.rotations:
            self.rounded.part(stored.start, 4).write(turned[stored])
        self.clear_turns()

    def clear_turns(self) -> None:
        """Where there are none, this tells the compiler so."""
        for _, error in self.space.rotations:
            self._program.note("No turn is left in the carry.")
            self.carry.part(error.start, 3).write(0.0)

    def add(self, change: Exprs) -> None:
        gathering = self.carry if self.carry.size else self.rounded
        gathering.write(gathering.read() + change)

    def settle(self, change: Exprs, turned: Sequence[Exprs] = ()) -> None:
        """Add the change and renormalise; call it once a step. Whole turns are dropped.

        `turned` has the rotations after the change, if the caller knows them.
        """
        if not self.carry.size:
            self.add(change)
            return
        self._program.note(
            "Add the step's change to the state. What rounding loses stays in the carry."
        )
        before, carry = self.rounded.read(), self.carry.read() + change
        after = self.space.retract(before, carry)
        rest = carry - self.space.taken(before, after, carry)
        for k, (stored, error) in enumerate(self.space.rotations):
            after[stored] = turned[k] if turned else self.space.retract(self.read(), change)[stored]
            rest[error] = constant(0)  # Turns do not add, so none is carried.
        unwound, remainder = self.space.unwound(after, after, self._precision)
        self.rounded.write(unwound)
        self.carry.write(rest + remainder)

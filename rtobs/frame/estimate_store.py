"""A state vector in which changes far below its resolution still add up."""

import math
from collections.abc import Sequence
from fractions import Fraction

from rtobs.codegen import ops
from rtobs.codegen.expr import Exprs, as_exprs
from rtobs.codegen.kernels.polynomials import PI
from rtobs.codegen.program import Program


class EstimateStore:
    """The estimate is `x + carry`. Changes gather in `carry`; `settle` moves what fits to `x`."""

    def __init__(self, program: Program, is_angle: Sequence[bool], name: str = "x") -> None:
        self.is_angle, size = is_angle, len(is_angle)
        self.rounded = program.state(name, size, doc="The predicted state.", labels="x")
        doc = f"Changes that {name} does not hold yet."
        self.carry = program.state(f"{name}_carry", size, doc=doc, labels="x")
        self._turn = float(program.precision.round(math.tau))

    def reset(self, x: Exprs) -> None:
        self.rounded.write(x)
        self.carry.write(0.0)

    def read(self) -> Exprs:
        return as_exprs(self.rounded.read() + self.carry.read())

    def add(self, change: Exprs) -> None:
        self.carry.write(self.carry.read() + change)

    def settle(self, change: Exprs) -> None:
        """Add the change and renormalise; call it once a step. Angles lose their whole turns."""
        before, carry = self.rounded.read(), self.carry.read() + change
        after = before + carry
        carry = carry - (after - before)
        for i, is_angle in enumerate(self.is_angle):
            if is_angle:
                turns = ops.turns(after[i])
                after[i] = after[i] - turns * self._turn
                carry[i] = carry[i] - turns * float(2 * PI - Fraction(self._turn))
        self.rounded.write(after)
        self.carry.write(carry)

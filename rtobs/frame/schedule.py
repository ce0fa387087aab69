"""Where a run is in the sensors' cycle, and whether it has strayed too far from it."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from rtobs.base.errors import InputError
from rtobs.codegen import ops
from rtobs.codegen.expr import BOOL, INT, Expr, constant
from rtobs.codegen.program import Program
from rtobs.frame.frame import Frame, tick
from rtobs.frame.status import Status
from rtobs.model.model import Model

LONGEST_CYCLE = 10_000
LARGEST_DEBT = 2**28


def cycle(model: Model) -> NDArray[np.bool_]:
    """Which sensors are due, with a row for each step until the pattern repeats."""
    length = math.lcm(*model.sensor_every)
    if length > LONGEST_CYCLE:
        raise InputError(
            f"sensors: their periods only repeat after {length:,} steps, and the limit for a"
            f" certificate is {LONGEST_CYCLE:,}. Choose shorter periods that are multiples of"
            " each other."
        )
    return np.asarray(np.arange(length)[:, None] % model.sensor_every == 0)


class Debt:
    """Steps owed for missed samples. Nothing is claimed while it is over its `limit`.

    Past the limit a certificate starts afresh, so the debt stops at `most`, and the flag clears.
    """

    def __init__(self, program: Program, name: str, doc: str, limit: int, most: int) -> None:
        self.program, self.limit, self.most = program, limit, most
        self.owed = program.state(name, kind=INT, doc=doc)

    def plus(self, cost: int) -> Expr:
        return ops.minimum(self.owed.get() + cost, self.most)

    def repaid(self) -> Expr:
        return ops.maximum(self.owed.get() - 1, 0)

    def exceed(self) -> None:
        self.owed.set(self.most)

    def check(self) -> Expr:
        """Whether it is over its limit, which sets TOO_MANY_MISSED."""
        over = self.owed.get() > self.limit
        self.program.flag(ops.select(over, int(Status.TOO_MANY_MISSED), 0))
        return over


class Schedule:
    """A step is irregular if a due sample is missing, or one that is not due arrives.

    Each irregular step adds `penalty` to a debt, and each regular step repays 1. A debt above
    `allowed` penalties sets TOO_MANY_MISSED.
    """

    def __init__(self, frame: Frame, penalty: int, allowed: int) -> None:
        self.program, self.every = frame.program, frame.model.sensor_every
        self.penalty, limit = penalty, penalty * allowed
        doc = "Regular steps owed for irregular ones."
        self.debt = Debt(self.program, "debt", doc, limit, 2 * limit + penalty)
        self.ages = {
            steps: frame.clock(f"age_{steps}", f"The step, modulo {steps}.")
            for steps in sorted(set(self.every) - {1})
        }

    def reset(self) -> None:
        self.debt.owed.set(0)

    def is_due(self, sensor: int) -> Expr:
        steps = self.every[sensor]
        return ops.equal(self.ages[steps].get(), 0) if steps > 1 else constant(True, BOOL)

    def account(
        self,
        irregular: Expr,
        if_irregular: Callable[[], None] = lambda: None,
        if_regular: Callable[[], None] = lambda: None,
    ) -> None:
        """Call once per `correct`. The callbacks record further work on either side."""
        self.program.note(
            "A step with samples off their schedule adds to the debt; others repay it."
        )
        raised, repaid = self.debt.plus(self.penalty), self.debt.repaid()
        with self.program.when(irregular):
            self.debt.owed.set(raised)
            if_irregular()
        with self.program.otherwise():
            self.debt.owed.set(repaid)
            if_regular()
        self.debt.check()

    def advance(self) -> None:
        """Call once per `predict`."""
        for steps, age in self.ages.items():
            tick(age, steps)

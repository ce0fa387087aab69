"""Where a run is in the sensors' cycle, and whether it has strayed too far from it."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from rtobs.base.errors import InputError
from rtobs.codegen import ops
from rtobs.codegen.expr import BOOL, INT, Expr, constant
from rtobs.frame.frame import Frame
from rtobs.frame.status import Status
from rtobs.model.model import Model

LONGEST_CYCLE = 200
LARGEST_DEBT = 2**28


def cycle(model: Model) -> NDArray[np.bool_]:
    """Which sensors are due, with a row for each step until the pattern repeats."""
    length = math.lcm(*model.sensor_every)
    if length > LONGEST_CYCLE:
        raise InputError(
            f"sensors: their periods only repeat after {length:,} steps, and the limit for a"
            f" certificate is {LONGEST_CYCLE}. Choose periods that are multiples of each other."
        )
    return np.asarray(np.arange(length)[:, None] % model.sensor_every == 0)


class Schedule:
    """A step is irregular if a due sample is missing, or one that is not due arrives.

    Each irregular step adds `penalty` to a debt, and each regular step repays 1. A debt above
    `allowed` penalties sets TOO_MANY_MISSED.
    """

    def __init__(self, frame: Frame, penalty: int, allowed: int) -> None:
        self.program, self.every = frame.program, frame.model.sensor_every
        self.penalty, self.limit = penalty, penalty * allowed
        self.debt = self.program.state(
            "debt", kind=INT, doc="Regular steps owed for irregular ones."
        )
        self.ages = {
            steps: frame.clock(f"age_{steps}", f"The step, modulo {steps}.")
            for steps in sorted(set(self.every) - {1})
        }

    def reset(self) -> None:
        self.debt.set(0)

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
        program, debt = self.program, self.debt.get()
        with program.when(irregular):
            # Past the limit the certificate starts afresh, so the flag need not linger for ever.
            self.debt.set(ops.minimum(debt + self.penalty, 2 * self.limit + self.penalty))
            if_irregular()
        with program.otherwise():
            self.debt.set(ops.maximum(debt - 1, 0))
            if_regular()
        program.flag(ops.select(self.debt.get() > self.limit, int(Status.TOO_MANY_MISSED), 0))

    def advance(self) -> None:
        """Call once per `predict`."""
        for steps, age in self.ages.items():
            age.set(ops.select(age.get() < steps - 1, age.get() + 1, 0))

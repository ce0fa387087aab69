"""Keep outliers away from the weights."""

from rtobs.codegen import ops
from rtobs.codegen.expr import Expr, Value
from rtobs.codegen.program import Program

MEAN_ERRORS = 6.0
MEMORY = 32
WIDENING = 1.5
WIDEST = 1e12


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

"""The kernels, with the error that each is held to."""

from collections.abc import Callable
from dataclasses import dataclass

from rtobs.codegen.expr import Expr
from rtobs.codegen.kernels import exponential, trigonometric


@dataclass(frozen=True)
class Kernel:
    """For arguments within `reach` of zero, the error is at most (absolute + relative |result|)
    units of roundoff, plus the smallest normal number.
    """

    build: Callable[..., Expr]
    arguments: tuple[str, ...]
    absolute: float
    relative: float
    reach: float = float("inf")

    @property
    def doc(self) -> str:
        """For the C."""
        what = "absolute" if self.absolute else "relative"
        where = f" for arguments up to {self.reach:g} in size" * (self.reach < float("inf"))
        return (
            f"Its {what} error is at most"
            f" {self.absolute or self.relative:g} units of roundoff{where}."
        )


KERNELS = {
    "sin": Kernel(trigonometric.sin, ("x",), absolute=5, relative=0, reach=1e4),
    "cos": Kernel(trigonometric.cos, ("x",), absolute=5, relative=0, reach=1e4),
    "tan": Kernel(trigonometric.tan, ("x",), absolute=0, relative=10, reach=1.57),
    "atan2": Kernel(trigonometric.atan2, ("y", "x"), absolute=0, relative=6, reach=1e37),
    "exp": Kernel(exponential.exp, ("x",), absolute=0, relative=4, reach=87),
    "log": Kernel(exponential.log, ("x",), absolute=0, relative=5),
    "tanh": Kernel(exponential.tanh, ("x",), absolute=0, relative=12),
}

METHODS = {
    "sin": "Take off the nearest multiple of pi, use a polynomial, and set the sign bit.",
    "cos": "Take off the nearest multiple of pi, use a polynomial, and set the sign bit.",
    "tan": "Take off the nearest multiple of pi, and divide the sine by that of the complement.",
    "atan2": "Fold the angle into the first half of an octant, use a polynomial, and unfold it.",
    "exp": "Take off the nearest multiple of log(2), use a polynomial, and scale by a power of 2.",
    "log": "Split off the binary exponent, and use a polynomial in (m - 1) / (m + 1) for the rest.",
    "tanh": "A ratio of two polynomials, or else 1 or -1.",
}

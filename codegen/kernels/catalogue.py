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
            f"By a polynomial or a ratio of two, with no C library. Its {what} error is at most"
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

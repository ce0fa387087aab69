"""When a bound that covers rounding says more about a wide range than about the estimator."""

from rtobs.base.floats import Floats
from rtobs.model.model import Model

_MAY_WIDEN = 1.5
_RESOLVED_ROUNDOFFS = 1000


def rounding_stands_apart(model: Model, exact: Floats, rounded: Floats) -> bool:
    """Whether rounding dominates a bound, although it is slight at the states' starting sizes."""
    n, usual = len(model.states), abs(model.initial) + model.state_space.scale
    resolved = exact[:n] > _RESOLVED_ROUNDOFFS * model.precision.roundoff * usual
    widened = rounded[:n] > _MAY_WIDEN * exact[:n]
    return bool(widened.any() and resolved[widened].all())

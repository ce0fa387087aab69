"""Bounds and ranges as parts of a sentence."""

from collections.abc import Callable

from rtobs.base.floats import Floats
from rtobs.certificates.claim import at_least, at_most
from rtobs.model.model import Model


def by_state(model: Model, values: Floats, printed: Callable[[float, str], str]) -> str:
    pairs = zip(model.spec.states.items(), values, strict=False)
    return ", ".join(f"{name} {printed(value, state.unit)}" for (name, state), value in pairs)


def promised(model: Model, bounds: Floats) -> str:
    """Bounds that the proof gives, which stay true when rounded up."""
    return by_state(model, bounds, at_most)


def allowed(model: Model, bounds: Floats) -> str:
    """Bounds that the plant must keep to, which stay sufficient when rounded down."""
    return by_state(model, bounds, at_least)


def within(name: object, low: float, high: float) -> str:
    return f"{name} in [{low:.15g}, {high:.15g}]"


def unknown_terms(model: Model, bounds: Floats) -> str:
    pairs = zip(model.states, bounds, strict=True)
    return ", ".join(f"{name} = {bound:.3g}" for name, bound in pairs if bound)

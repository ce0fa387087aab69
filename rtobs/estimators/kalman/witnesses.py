"""Which other sensors would notice if what a sensor says were true."""

from dataclasses import dataclass

import numpy as np

from rtobs.codegen.expr import Exprs
from rtobs.codegen.graph import symbols_in
from rtobs.codegen.matrices import Pattern
from rtobs.model.entries import whole_name
from rtobs.model.linear import summands
from rtobs.model.model import Model

MOST_WITNESSES = 4  # Each costs time in the step that leaves a sample out.
MOST_GATED_TOGETHER = 3  # A longer vector is a bank of sensors, such as a pack's cells.


@dataclass(frozen=True)
class Witnesses:
    sensors: list[int]
    are_twins: bool
    """They measure the same quantity. Otherwise they only depend on it, perhaps weakly."""


def witnesses(model: Model) -> list[Witnesses]:
    reads = _named(model.measures, model.x)
    moves = _named(model.dynamics.substep + model.dynamics.jumps, model.x)
    sees = reads
    for _ in range(len(model.x) if len(moves) == len(model.x) else 0):
        sees = sees | sees @ moves
    quantities, found = [_quantity(model, j) for j in range(len(reads))], []
    for j, own in enumerate(reads):
        others = [k for k in range(len(reads)) if k != j and sees[k, own].all() and own.any()]
        twins = [k for k in others if quantities[k] == quantities[j]]
        nearest = sorted(others, key=lambda k: (not reads[k, own].all(), abs(k - j)))
        found.append(Witnesses((twins or nearest)[:MOST_WITNESSES], bool(twins)))
    return found


def fellow_entries(model: Model) -> dict[int, list[int]]:
    """For each sensor that has any, the other entries of its vector that share its gate.

    Entries that measure the same quantity do not: each is the other's witness.
    """
    sensors, found = model.spec.sensors, {}
    wholes, gated = [*map(whole_name, sensors)], [s.gate is not False for s in sensors.values()]
    for j, whole in enumerate(wholes):
        entries = [k for k, name in enumerate(wholes) if name == whole]
        if gated[j] and len(entries) <= MOST_GATED_TOGETHER:
            found[j] = [
                k for k in entries if gated[k] and _quantity(model, k) != _quantity(model, j)
            ]
    return {j: fellows for j, fellows in found.items() if fellows}


def _named(expressions: Exprs, x: Exprs) -> Pattern:
    named = [symbols_in([expression]) for expression in expressions]
    return np.array([[state in symbols for state in x] for symbols in named])


def _quantity(model: Model, sensor: int) -> dict[object, str]:
    """What it measures, whatever its scale and offset."""
    terms, states = summands(model.measures[sensor]), set(model.x)
    moving = sorted((t for t in terms if symbols_in([t]) & states), key=lambda t: t.digest)
    return {term: f"{terms[term] / terms[moving[0]]:.9g}" for term in moving}

"""The Jacobian of a plant's equations, enclosed cell by cell over its box."""

from functools import cached_property

import numpy as np

from rtobs.base.errors import CheckFailed
from rtobs.base.floats import Floats
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import REAL, Expr, Exprs, as_exprs, symbol
from rtobs.codegen.graph import fold, ordered, rebuild, symbols_in
from rtobs.estimators.supervisor.plant import SupervisedPlant
from rtobs.proofs.enclosure import cut_up, may_jump, value_range
from rtobs.proofs.intervals import Interval, enclose

MOST_CELLS = 2**14
_CELLS_TIMES_OPERATIONS = 2**22
# The range of a sign, and of what rounding to a whole number takes away.
_STEPS = {"sign": (-1.0, 1.0), "floor": (0.0, 1.0), "nearest": (-0.5, 0.5)}


class Jacobian:
    """Of the step (`sensor` is None) or of one sensor.

    A jump, such as that of `sign`, has no slope. It becomes an unknown within its range, and what
    that unknown can do counts as noise: `jumps`.
    """

    def __init__(self, plant: SupervisedPlant, sensor: int | None) -> None:
        self.plant, self.keys, self._original = plant, plant.keys(sensor), plant.equations(sensor)
        self._box, self._switches = dict(plant.box), list[Expr]()
        self._moving = set(plant.model.x)
        self._smooth = as_exprs(fold(self._original, {}, self._smoothed))
        self._entries = jacobian(self._smooth, [*plant.model.x, *self._switches])
        for key, root, smooth in zip(self.keys, self._original, self._smooth, strict=True):
            if np.isnan(value_range(root, plant.box).magnitude):
                raise self._unbounded(key, [root], "may be undefined")
            if may_jump([smooth], [*plant.model.x, *self._switches], self._box):
                raise self._unbounded(key, [root], "may jump, where atan2 crosses its cut")

    @cached_property
    def columns(self) -> list[Interval]:
        """For each state, the slopes by it: a row per equation and a column per cell."""
        return [self._column(index) for index in range(self.plant.size)]

    @cached_property
    def jumps(self) -> Floats:
        total = np.zeros(len(self.keys))
        for index, switch in enumerate(self._switches, self.plant.size):
            width = self._box[switch].high - self._box[switch].low
            total += width * self._column(index).magnitude.max(axis=1)
        return total * (1 + 1e-12)

    def _smoothed(self, node: Expr, *args: Expr) -> Expr:
        if node.is_constant and node.type is REAL:
            # As a symbol it cannot be folded, and so rounded, while derivatives are built.
            return self._unknown(f"={node.data!r}", node.data, node.data)
        if self._moving.isdisjoint(node.args):
            return rebuild(node, *args)
        self._moving.add(node)
        is_choice = node.op == "select" and node.args[0] in self._moving
        if not is_choice and node.op not in _STEPS:
            return rebuild(node, *args)
        low, high = value_range(node.args[0] if is_choice else node, self.plant.box)
        if is_choice:
            if low == high:
                return args[1] if low else args[2]
            return args[2] + self._switch(0.0, 1.0) * (args[1] - args[2])
        if low == high:
            return self._unknown(f"={low!r}", low, high)
        switch = self._switch(*_STEPS[node.op])
        return switch if node.op == "sign" else args[0] - switch

    def _switch(self, low: float, high: float) -> Expr:
        self._switches.append(self._unknown(f"?{len(self._switches)}", low, high))
        return self._switches[-1]

    def _unknown(self, name: str, low: float, high: float) -> Expr:
        self._box[symbol(name)] = Interval(low, high)
        return symbol(name)

    def _column(self, index: int) -> Interval:
        entries = self._entries[:, index]
        parts = enclose(entries, self._cells(entries))
        for key, entry, part in zip(self.keys, entries, parts, strict=True):
            if not part.is_finite:
                raise self._unbounded(key, [entry], "has no bounded slope")
        ends = np.array(np.broadcast_arrays(*(np.atleast_1d(end) for p in parts for end in p)))
        return Interval(ends[0::2], ends[1::2])

    def _cells(self, entries: Exprs) -> dict[Expr, Interval]:
        sides = {n: self._periodic.get(n, self._box[n]) for n in self._signals(list(entries))}
        cells = min(MOST_CELLS, _CELLS_TIMES_OPERATIONS // len(ordered(entries)))
        return self._box | cut_up(sides, cells)

    @cached_property
    def _periodic(self) -> dict[Expr, Interval]:
        """The signals without a range for which one turn shows every slope."""
        free = [n for n in self._signals(list(self._original)) if not self._box[n].is_finite]
        return {n: turn for n in free if (turn := self.plant.assumed.one_turn(n, self._original))}

    def _signals(self, roots: list[Expr]) -> list[Expr]:
        named = symbols_in(roots)
        return [node for node in self.plant.box if node in named]

    def _unbounded(self, key: str, roots: list[Expr], problem: str) -> CheckFailed:
        signals = self._signals(roots)
        free = [node for node in signals if not self._box[node].is_finite]
        wanting = [node for node in free if node not in self._periodic] or free
        advice = (
            f"Give a range to {', '.join(map(str, wanting))}."
            if wanting
            else f"Narrow the range of {' or '.join(map(str, signals))} to leave that point out."
        )
        return CheckFailed(f"No certificate: {key} {problem}. {advice}")

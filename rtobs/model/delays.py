"""Delayed states: their meaning in a model, and the fixed memory that supplies them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from rtobs.base.errors import InputError
from rtobs.codegen import ops
from rtobs.codegen.expr import INT, Expr, Exprs, Value, as_exprs, symbol
from rtobs.codegen.graph import substitute, symbols_in
from rtobs.codegen.program import Program
from rtobs.codegen.ring import Ring

LONGEST_DELAY_STEPS = 10_000
MOST_DELAYED = 256


@dataclass(frozen=True)
class Delayed:
    """What `state` was `steps` ago, where `steps` is kept between 0 and `longest`."""

    state: Expr
    steps: Expr
    longest: float


class Delays:
    """The `delayed(...)` calls met so far. Each stands in the equations as a symbol."""

    def __init__(self, states: Iterable[Expr], dt: float) -> None:
        self._states, self._dt = set(states), dt
        self.found: dict[Expr, Delayed] = {}

    def call(self, state: Expr, seconds: Expr, longest: Expr | None = None) -> Expr:
        longest = seconds if longest is None else longest
        if state not in self._states:
            raise InputError("only a state can be delayed. Write it like tanh(delayed(x, 0.1)).")
        if not longest.is_constant:
            raise InputError("a delay that varies needs a constant bound: delayed(x, lag, 0.1).")
        if not 0 <= longest.data <= LONGEST_DELAY_STEPS * self._dt:
            raise InputError(f"a delay must be from 0 to {LONGEST_DELAY_STEPS:,} steps.")
        if seconds.is_constant and not 0 <= seconds.data <= longest.data:
            raise InputError(f"the delay must be from 0 to its bound, {longest.data:g} s.")
        if self.among([seconds]):
            raise InputError("the length of a delay cannot use a delayed state.")
        # Rounding keeps 0.05 / 0.001 a whole number of steps.
        most = round((seconds if seconds.is_constant else longest).data / self._dt, 9)
        steps = ops.clip(most if seconds.is_constant else seconds / self._dt, 0.0, most)
        node = symbol(f"{state} delayed {steps.digest:x}")
        self.found[node] = Delayed(state, steps, most)
        if len(self.found) > MOST_DELAYED:
            raise InputError(f"the limit is {MOST_DELAYED} delayed states.")
        return node

    def among(self, expressions: Iterable[Expr]) -> dict[Expr, Delayed]:
        named = symbols_in(expressions) if self.found else set()
        return {node: delayed for node, delayed in self.found.items() if node in named}


class History(Ring):
    """A ring of the latest values of some signals. Before the start, each had its first value."""

    def __init__(
        self, program: Program, signals: Sequence[Expr], longest: float, name: str = "history"
    ) -> None:
        super().__init__(
            program, math.floor(longest) + 2, f"{name}_newest", "The latest row of the history."
        )
        self.signals = list(signals)
        self._rows = program.state(name, self.size, len(signals), doc="Recent values.")
        self._rows.named(map(str, signals))

    def fill(self, values: Iterable[Value]) -> None:
        row = list(values)
        self.newest.set(0)
        with self.program.loop(self.size) as k:
            self._rows.at(k).write(row)

    def push(self, values: Iterable[Value]) -> None:
        self.advance()
        self._rows.at(self.slot()).write(list(values))

    def whole_steps_ago(self, steps: Expr | int) -> Exprs:
        return self._rows.at(self.slot(steps)).read()

    def ago(self, steps: Expr) -> Exprs:
        """Interpolated linearly; `steps` must lie from 0 to the longest delay."""
        whole = ops.floor(steps)
        index = int(whole.data) if whole.is_constant else self.program.as_index(whole)
        recent, older = self.whole_steps_ago(index), self.whole_steps_ago(index + 1)
        return as_exprs(recent + (steps - whole) * (older - recent))

    def values_of(
        self, delayed: Mapping[Expr, Delayed], present: Mapping[Expr, Value]
    ) -> dict[Expr, Value]:
        """The value of each delayed symbol, given those of the other symbols."""
        lengths = list(dict.fromkeys(entry.steps for entry in delayed.values()))
        pairs = zip(lengths, substitute(as_exprs(lengths), present), strict=True)
        rows = {length: self.ago(steps) for length, steps in pairs}
        return {node: rows[d.steps][self.signals.index(d.state)] for node, d in delayed.items()}


class RestartableHistory(History):
    """One that can start again within a step, at a cost that does not grow with its depth."""

    def __init__(self, program: Program, signals: Sequence[Expr], longest: float) -> None:
        super().__init__(program, signals, longest)
        doc = "How many steps back the history reaches."
        self._reach = program.state("history_reach", kind=INT, doc=doc)

    def restart(self, values: Iterable[Value]) -> None:
        """Later reads are as after `fill`, which must have been called once."""
        self._rows.at(self.slot()).write(list(values))
        self._reach.set(0)

    def push(self, values: Iterable[Value]) -> None:
        super().push(values)
        self._reach.set(ops.minimum(self._reach.get() + 1, self.size))

    def whole_steps_ago(self, steps: Expr | int) -> Exprs:
        return super().whole_steps_ago(ops.minimum(steps, self._reach.get()))

"""`lowpass`, `lasting` and `first`: functions of inputs that each keep one number."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.expr import Expr, Value, as_exprs, symbol
from rtobs.codegen.graph import evaluate, substitute, symbols_in
from rtobs.model.language import Function, condition

MOST_MEMORIES = 256
LONGEST_COUNT = 2**23  # Of steps; float32 still counts them exactly.
BEFORE = symbol("%remembered")
SINCE = symbol("%since")
"""With `varying_dt`, the time since the last step, over `dt`."""


@dataclass(frozen=True)
class Remembered:
    """`rule` is its value on this step, from `BEFORE`: its last value, or NaN at the start."""

    rule: Expr
    typical: Expr
    function: str


class Memories:
    """The calls met so far. Each stands in formulas as a symbol, after those that it uses."""

    def __init__(self, dt: float, is_uneven: bool = False) -> None:
        self._dt, self._is_uneven = dt, is_uneven
        self.found: dict[Expr, Remembered] = {}
        self.functions: dict[str, Function] = {
            "lowpass": (2, self._lowpass),
            "lasting": (2, self._lasting),
            "first": (1, lambda x: self._symbol(_or_else(x), x, "first")),
        }

    def among(self, expressions: Iterable[Expr]) -> dict[Expr, Remembered]:
        named = self.sources(expressions) if self.found else set()
        return {node: memory for node, memory in self.found.items() if node in named}

    def sources(self, expressions: Iterable[Expr]) -> set[Expr]:
        """The symbols that these name, directly or through a memory."""
        named = symbols_in(expressions)
        for node, memory in reversed(self.found.items()):
            if node in named:
                named |= symbols_in([memory.rule])
        return named - {BEFORE, SINCE}

    def sampled(self, samples: Mapping[Expr, Floats]) -> dict[Expr, Floats]:
        """The samples, and what each memory would settle at for them."""
        values, zero = dict(samples), 0 * next(iter(samples.values()))
        for node, memory in self.found.items():
            if symbols_in([memory.typical]) <= values.keys():
                values[node] = evaluate([memory.typical], values)[0] + zero
        return values

    def _lowpass(self, x: Expr, seconds: Expr) -> Expr:
        if seconds.is_constant and seconds.data <= 0:
            raise InputError("the time constant of lowpass must be above 0.")
        before, step = _or_else(x), self._dt * SINCE if self._is_uneven else self._dt
        # This is 1 - exp(-step / seconds), which would round to 0 for a long time constant.
        half = ops.tanh(0.5 * step / seconds)
        return self._symbol(before + 2 * half / (1 + half) * (x - before), x, "lowpass")

    def _lasting(self, holds: Expr, seconds: Expr) -> Expr:
        if seconds.is_constant and not 0 <= seconds.data <= LONGEST_COUNT * self._dt:
            raise InputError(f"the time of lasting must be from 0 to {LONGEST_COUNT:,} steps.")
        # The first row that holds says nothing of a long sleep before it.
        step = ops.select(BEFORE > 0, SINCE, ops.minimum(SINCE, 1.0)) if self._is_uneven else 1
        counted = ops.minimum(_or_else(0.0) + step, LONGEST_COUNT)
        count = self._symbol(
            ops.select(condition(holds), counted, 0.0), holds * LONGEST_COUNT, "lasting"
        )
        return count > ops.maximum(seconds / self._dt - 0.01, 0.5)

    def _symbol(self, rule: Expr, typical: Expr, function: str) -> Expr:
        node = symbol(f"memory {rule.digest:x}")
        self.found.setdefault(node, Remembered(rule, typical, function))
        if len(self.found) > MOST_MEMORIES:
            raise InputError(f"the limit is {MOST_MEMORIES} uses of lowpass, lasting and first.")
        return node


def _or_else(start: Value) -> Expr:
    return ops.select(ops.is_nan(BEFORE), start, BEFORE)


def primed(memories: Mapping[Expr, Remembered], origin: Mapping[Expr, Value]) -> list[Value]:
    """For a run that begins within a log: `first` has seen the log's `origin`, the rest nothing."""
    values = remembered(memories, as_exprs([math.nan] * len(memories)), origin)
    return [values[n] if m.rule is _or_else(m.typical) else math.nan for n, m in memories.items()]


def remembered(
    memories: Mapping[Expr, Remembered], before: Iterable[Expr], present: Mapping[Expr, Value]
) -> dict[Expr, Value]:
    """Each memory's value on this step, given its last one and those of the other symbols."""
    values = {SINCE: 1.0, **present}
    for (node, memory), last in zip(memories.items(), before, strict=True):
        values[node] = substitute(as_exprs([memory.rule]), values | {BEFORE: last})[0]
    return {node: values[node] for node in memories}

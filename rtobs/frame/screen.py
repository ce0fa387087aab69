"""Samples that no estimator should use: saturated ones, and a slow sensor's repeated value."""

import math
from collections.abc import Callable

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array, Index
from rtobs.codegen.expr import INT, Expr, Value
from rtobs.codegen.program import Program
from rtobs.frame.status import Status
from rtobs.model.model import Model


class Screen:
    """It also keeps each sensor's flags, once anything `watch`es the sensors."""

    def __init__(self, program: Program, model: Model, ticks: Callable[[], Index]) -> None:
        self.program, self.model, self.ticks = program, model, ticks
        self._ranges = [sensor.range for sensor in model.spec.sensors.values()]
        self._slow = [j for j in range(len(model.sensors)) if model.sensor_every[j] > 1]
        count = len(self._slow)
        self._last = program.state("slow_value", count, doc="Each slow sensor's last value.")
        doc = "Steps until that value counts again."
        self._wait = program.state("slow_wait", count, kind=INT, doc=doc)
        for array in (self._last, self._wait):
            array.named(model.sensors[j] for j in self._slow)
        self.flags: Array | None = None
        self.allows_jitter = False
        """Whether a value may be held for half a period too long. A certificate's may not."""
        if any(self._ranges):
            self.watch()

    def watch(self) -> None:
        if self.flags is None:
            doc = "Each sensor's own status flags, from the last correct."
            labels, count = None if self.model.formulas.values else "y", len(self._ranges)
            self.flags = self.program.state(
                "sensor_status", count, kind=INT, doc=doc, labels=labels
            )
            self.flags.named(self.model.spec.sensors).memory.holds_flags = True

    def reset(self) -> None:
        self._last.write(math.nan)
        self._wait.write(0)
        if self.flags is not None:
            self.program.note("Clear each sensor's flags.")
            self.flags.write(0)

    def report(self, sensor: int, flags: Value) -> None:
        assert self.flags is not None
        self.flags[sensor] = self.flags[sensor] | flags

    def keep_only(self, sensor: Index, flags: int) -> None:
        if self.flags is not None:
            self.flags[sensor] = self.flags[sensor] & int(flags) if flags else 0

    def flag_all(self) -> None:
        """End a `correct`: the step's status takes the flags of every sensor."""
        for flags in self.flags.read() if self.flags else ():
            self.program.flag(flags)

    def passed(self, y: Array) -> Array:
        """Begin a `correct`. The result has NaN in place of each such sample."""
        self._clear()
        if not (self._slow or any(self._ranges[: len(y)])):
            return y
        samples = y.read()
        for k, j in enumerate(self._slow):
            samples[j] = self._once(k, samples[j], self.model.sensor_every[j])
        if any(self._ranges):
            self.program.note("A sample at an end of its sensor's range counts as missing.")
        usable = [self.unsaturated(j, value) for j, value in enumerate(samples)]
        return self.program.local("samples", len(y), initial=usable).named(self.model.sensors)

    def unsaturated(self, sensor: int, value: Expr) -> Expr:
        if not (ends := self._ranges[sensor]):
            return value
        saturated = (value <= ends[0]) | (value >= ends[1])
        self.report(sensor, ops.select(saturated, int(Status.SATURATED), 0))
        return ops.select(saturated, math.nan, value)

    def _clear(self) -> None:
        """A sensor that takes turns is cleared by whoever takes the next."""
        for j in range(len(self._ranges)):
            if self.flags is not None and j not in self.model.taking_turns:
                self.flags[j] = 0

    def _once(self, k: int, value: Expr, every: int) -> Expr:
        """An equal value counts again after a period, since the plant may be at rest."""
        program, slack, ticks = self.program, every // 2 * self.allows_jitter, self.ticks()
        program.note(
            f"{self.model.sensors[self._slow[k]]} is slow, so a value that it holds counts once."
        )
        result, wait = program.local("sample", initial=math.nan), self._wait[k]
        with program.when(ops.is_nan(value)):
            # A sensor that leaves gaps is not holding its value, so it needs no slack.
            self._wait[k] = ops.maximum(wait - (2 if slack else 1) * ticks, 0)
        with program.otherwise():
            self._wait[k] = wait - ticks
            with program.when(~ops.equal(value, self._last[k]) | (wait <= ticks - 1)):
                result.set(value)
                self._last[k], self._wait[k] = value, every - 1 + slack
        return result.get()

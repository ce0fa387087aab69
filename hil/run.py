"""`BoardRun`: all that came of driving a program on a board."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from rtobs.codegen.numba_printer import Buffer
from rtobs.hil.build import Build
from rtobs.hil.calls import FreeRun, Mismatch, Trace
from rtobs.hil.emulator import Emulator
from rtobs.hil.link import Traffic
from rtobs.hil.messages import Greeting, LinkError
from rtobs.hil.probes import ClockCheck
from rtobs.hil.reference import Gaps


@dataclass(frozen=True)
class Cost:
    """An entry per call. Instructions are counted in the emulator; cycles are modelled."""

    instructions: Buffer
    fast_cycles: Buffer
    """If flash had no wait states."""
    cycles: Buffer


@dataclass
class BoardRun:
    build: Build
    port: str | None = None
    traces: list[Trace] = field(default_factory=list)
    free_runs: list[FreeRun] = field(default_factory=list)
    error: LinkError | None = None
    stack_bytes: int | None = None
    greeting: Greeting | None = None
    clock_check: ClockCheck | None = None
    traffic: Traffic = field(default_factory=Traffic)
    emulator: Emulator | None = None
    gaps: Gaps = field(default_factory=Gaps)

    @property
    def mismatches(self) -> int:
        """Rows in which any bit differs from Python's."""
        replayed = sum(int(trace.differs.sum()) for trace in self.traces)
        return replayed + sum(not free_run.matches for free_run in self.free_runs)

    @property
    def first_mismatch(self) -> Mismatch | None:
        return next((trace.first_mismatch for trace in self.traces if trace.first_mismatch), None)

    @property
    def matches(self) -> bool:
        """It ran to the end, and every bit agreed."""
        return self.error is None and bool(self.traces) and not self.mismatches

    @property
    def flash_bytes(self) -> int | None:
        """Of all the public functions; `build.flash_bytes` sizes a choice of them."""
        return self.build.flash_bytes()

    @property
    def state_bytes(self) -> int:
        return self.build.state_bytes

    @property
    def ram_bytes(self) -> int:
        """The state, and the stack where it was measured. The library has no globals."""
        return self.state_bytes + (self.stack_bytes or 0)

    def outputs(self, function: str, label: str | None = None) -> list[Buffer]:
        """Each output argument, with a row per call."""
        parts = [trace.outputs[function] for trace in self._traces(function, label)]
        return [np.concatenate(argument) for argument in zip(*parts, strict=True)]

    def status(self, function: str, label: str | None = None) -> Buffer:
        return self._gather(function, label, lambda trace: trace.status)

    def ticks(self, function: str, label: str | None = None) -> Buffer:
        """What the target's clock showed across each call, the cost of reading it included."""
        return self._gather(function, label, lambda trace: trace.ticks)

    def cost(self, function: str, label: str | None = None) -> Cost:
        if self.emulator is None:
            raise ValueError(f"Nothing was counted on {self.build.board.name}: {self.error}")
        counts = self._gather(function, label, lambda trace: trace.modelled).reshape(-1, 3)
        return Cost(*np.ceil(counts).astype(np.int64).T)

    def _traces(self, function: str, label: str | None) -> list[Trace]:
        return [t for t in self.traces if function in t.functions and label in (None, t.label)]

    def _gather(
        self, function: str, label: str | None, table: Callable[[Trace], Buffer | None]
    ) -> Buffer:
        columns = [
            values[:, trace.functions.index(function)]
            for trace in self._traces(function, label)
            if (values := table(trace)) is not None
        ]
        return np.concatenate(columns) if columns else np.zeros(0, np.int64)

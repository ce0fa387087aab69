"""How long the calls of a run took, by the best method that its board allows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.numba_printer import Buffer
from rtobs.hil.board import Board
from rtobs.hil.image import Image
from rtobs.hil.instructions import disassemble
from rtobs.hil.messages import Greeting
from rtobs.hil.run import BoardRun

Method = Literal["measured", "modelled", "instructions"]
Unit = Literal["us", "cycles", "fast_cycles", "instructions"]
# A call that outlasts SysTick's 24 bits also counts the interrupt that extends them.
_SYSTICK_BITS, _SYSTICK_INSTRUCTIONS = 24, 24


@dataclass(frozen=True)
class Timing:
    """An entry per call. `fast_cycles` are modelled as if flash had no wait states."""

    us: Floats
    cycles: Floats | None = None
    fast_cycles: Floats | None = None
    instructions: Buffer | None = None

    def by_unit(self) -> dict[Unit, Buffer]:
        """Those that this way of timing gives."""
        series = self.us, self.cycles, self.fast_cycles, self.instructions
        return {unit: s for unit, s in zip(get_args(Unit), series, strict=True) if s is not None}


def spread(values: Buffer) -> dict[str, float]:
    ranks = {"min": 0, "median": 50, "p99": 99, "max": 100}
    return {key: float(np.percentile(values, rank, method="higher")) for key, rank in ranks.items()}


@dataclass(frozen=True)
class Clock:
    method: Method
    core_mhz: float | None
    tick_hertz: float
    """Under QEMU, as if each instruction took one cycle."""

    @classmethod
    def of(
        cls, board: Board, port: str | None, greeting: Greeting | None, clock_mhz: float | None
    ) -> "Clock":
        """`clock_mhz` overrides the rate that the firmware reports for its core."""
        mhz = clock_mhz or board.clock_mhz
        if port is None and board.runner == "builtin":
            return cls("modelled", mhz, 0.0)
        if port is None and board.runner == "qemu" and board.qemu and mhz:
            return cls("instructions", mhz, board.qemu.ticks_per_instruction * mhz * 1e6)
        if greeting and greeting.counts_cycles:
            mhz = clock_mhz or greeting.clock_hertz / 1e6
            return cls("measured", mhz, mhz * 1e6)
        # The board's own rate says nothing of a core that its file does not describe.
        mhz = clock_mhz if board.runner == "builtin" else mhz
        return cls("measured", mhz, greeting.clock_hertz if greeting else 0.0)


class Latency:
    def __init__(self, run: BoardRun, clock_mhz: float | None = None) -> None:
        self.run, self.clock = run, Clock.of(run.build.board, run.port, run.greeting, clock_mhz)

    def timing(self, functions: Sequence[str], label: str | None = None) -> Timing:
        """Of these functions together, in each row that called them all."""
        traces = [
            (trace, [trace.functions.index(name) for name in functions])
            for trace in self.run.traces
            if label in (None, trace.label) and set(functions) <= set(trace.functions)
        ]
        if not traces or not self.run.greeting or self.clock_fault:
            return Timing(np.zeros(0))
        ticks = np.concatenate([trace.ticks[:, columns] for trace, columns in traces])
        if self.clock.method == "measured":
            net = np.maximum(ticks.astype(np.int64) - self.run.greeting.overhead_ticks, 0)
            us = net.sum(axis=1) * 1e6 / self.clock.tick_hertz
            return Timing(us, us * self.clock.core_mhz if self.clock.core_mhz else None)
        counts = [trace.modelled[:, at] for trace, at in traces if trace.modelled is not None]
        instructions, fast, cycles = np.ceil(np.concatenate(counts)).sum(axis=1).T
        if self.clock.method == "instructions":
            instructions = self._counted(ticks, functions).sum(axis=1)
        assert self.clock.core_mhz
        return Timing(cycles / self.clock.core_mhz, cycles, fast, instructions)

    @cached_property
    def clock_fault(self) -> str | None:
        """Why the target's clock cannot be believed, and what to do."""
        if self.is_stuck:
            return "stands still. Fix rtobs_clock_now"
        check, board = self.run.clock_check, self.run.build.board
        return check.fault(self.clock.tick_hertz, board.real_time) if check else None

    @cached_property
    def is_stuck(self) -> bool:
        """Whether a clock that the figures rest on stood still."""
        if self.clock.method == "modelled" or not self.run.greeting or not self.run.traces:
            return False
        ticks = self._all_ticks()
        if not self.clock.tick_hertz or (self.run.greeting.counts_cycles and not ticks.all()):
            return True
        # A coarse clock may well read zero across one call, but not across a long series.
        edges = np.flatnonzero(np.r_[True, ticks != 0, True])
        return not ticks.any() or int(np.diff(edges).max()) > max(200, len(ticks) // 10)

    @property
    def resolution_us(self) -> float:
        """A measured time may be short by this much."""
        if self.clock.method != "measured" or not self.run.traces or self.clock_fault:
            return 0.0
        return float(np.gcd.reduce(self._all_ticks())) * 1e6 / self.clock.tick_hertz

    def disagreements(self) -> tuple[int, int]:
        """Under QEMU: the calls whose count differs from the built-in emulator's, and all calls."""
        wrong = calls = 0
        for name in {name for trace in self.run.traces for name in trace.functions}:
            ticks = self.run.ticks(name)
            excess = self._counted(ticks[:, None], [name])[:, 0] - self.run.cost(name).instructions
            allowed = (ticks >> _SYSTICK_BITS) * _SYSTICK_INSTRUCTIONS
            wrong += int(((excess < 0) | (excess > allowed)).sum())
            calls += len(ticks)
        return wrong, calls

    def _all_ticks(self) -> Buffer:
        return np.concatenate([trace.ticks.ravel() for trace in self.run.traces])

    def _counted(self, ticks: Buffer, functions: Sequence[str]) -> Buffer:
        """QEMU's count, less the few straight instructions that pass each call its arguments."""
        build, greeting = self.run.build, self.run.greeting
        image, core = Image(build.firmware), build.board.processor
        assert greeting and core and build.board.qemu
        addresses = np.array([instruction.address for instruction in disassemble(image, core)])
        sizes = {
            symbol.name: int(((symbol.start <= addresses) & (addresses < symbol.end)).sum())
            for symbol in image.functions
        }
        harness = [sizes[f"rtobs_call_{name}"] - sizes["rtobs_nothing"] for name in functions]
        net = ticks.astype(np.int64) - greeting.overhead_ticks
        counted: Buffer = np.rint(net / build.board.qemu.ticks_per_instruction) - harness
        return counted

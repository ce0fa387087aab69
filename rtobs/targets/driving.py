"""The calls that a HIL run makes: replay, the other ways to step, stress, and a free run."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rtobs.base.errors import InputError
from rtobs.base.progress import progress
from rtobs.hil.build import Build
from rtobs.hil.calls import Calls
from rtobs.hil.latency import Clock
from rtobs.hil.run import BoardRun
from rtobs.hil.session import emulate, run_build
from rtobs.hil.stress import stress_signals
from rtobs.hil.target import Target
from rtobs.targets.modes import Mode
from rtobs.targets.subject import REPLAY, Signals, Subject, first_rows, rows_of

AGAIN, STRESS = "second replay", "stress"
FEWEST_ROWS = 1000
# A simulated run is cut short of its whole length where that would take long.
_MOST_ROWS, _MOST_ROWS_ON_A_WIRE, _MOST_INSTRUCTIONS = 20_000, 2_000, 2e8
_MOST_ROWS_IN_LOOP, _ROWS_AGAIN = 5_000, 250
_ROWS_AFTER_A_CHANGE = 25
_FREE_RUN_SECONDS = 5.0


@dataclass
class Driver:
    subject: Subject
    build: Build
    port: str | None = None
    mode: Mode = Mode.REPLAY
    steps: int | None = None
    clock_mhz: float | None = None
    episodes: list[Signals] = field(init=False, default_factory=list)

    def run(self, log: Any = None) -> BoardRun:
        board = self.build.board
        if self.mode is Mode.FREE_RUN and self.port is None and board.runner != "qemu":
            raise InputError(
                f"--mode free-run needs a timer, which {board.name} lacks. Use a QEMU board such"
                " as stm32f405, or real hardware with --port."
            )
        if self.mode is Mode.CLOSED_LOOP and log is not None:
            raise InputError("--mode closed-loop simulates the plant, so it takes no --log.")
        self.episodes = self._episodes(log)
        return run_build(self.build, self._drive, self.port)

    def sample(self, rows: int) -> list[Calls]:
        """The start of the replay."""
        signals = first_rows(self.episodes[0], rows)
        return [*self.subject.setup(), self._calls(0, signals, REPLAY)]

    def _episodes(self, log: Any) -> list[Signals]:
        if log is not None or self.steps:
            episodes = self.subject.episodes(log, self.steps or 0, self.steps or 0)
            return [first_rows(each, self.steps or rows_of(each)) for each in episodes]
        board = self.build.board
        most = _MOST_ROWS_ON_A_WIRE if self.port or board.runner == "qemu" else _MOST_ROWS
        if board.core:
            self.episodes = self.subject.episodes(None, 16, 16)
            instructions = emulate(self.build, self.sample(16))[0].take_calls()[:, 0].sum() / 16
            most = min(most, int(_MOST_INSTRUCTIONS / instructions))
        return self.subject.episodes(None, FEWEST_ROWS, max(most, FEWEST_ROWS))

    def _drive(self, target: Target) -> None:
        if self.mode is Mode.CLOSED_LOOP:
            with progress("Closing the loop"):
                rows = self.steps or min(sum(map(rows_of, self.episodes)), _MOST_ROWS_IN_LOOP)
                self.episodes = self.subject.close_loop(target, rows)
        ways, first = range(len(self.subject.sequences)), first_rows(self.episodes[0], FEWEST_ROWS)
        stress = stress_signals(first, self.build.program.precision)
        plan = [self._calls(0, signals, REPLAY) for signals in self.episodes]
        plan += [self._calls(way, first_rows(first, _ROWS_AGAIN), AGAIN) for way in ways[1:]]
        # Absurd inputs magnify any difference in rounding, so only equal bits can survive them.
        is_exact = not self.build.tolerance
        plan += [self._calls(way, stress, STRESS) for way in ways if is_exact]
        total = sum(calls.rows or 0 for calls in plan)
        with progress(f"Running on {self.build.board.name}", total) as advance:
            for calls in plan:
                self.subject.begin(target)
                target.run(calls, advance)
                if is_exact:
                    self._read_out(target)
        if is_exact:
            self._change(target, first_rows(first, _ROWS_AFTER_A_CHANGE))
        if self.mode is Mode.FREE_RUN:
            self._free_run(target, first)

    def _change(self, target: Target, signals: Signals) -> None:
        for number, change in enumerate(self.subject.changes()):
            if number == 0:
                self.subject.begin(target)
            target.run(change)
            target.run(self._calls(0, signals, STRESS))
            self._read_out(target)

    def _read_out(self, target: Target) -> None:
        """Compare what the functions that only report, such as `std`, have to say."""
        stepping = {name for sequence in self.subject.sequences for name in sequence}
        for name, function in self.build.program.functions.items():
            only_reports = {memory.role for memory in function.arguments} == {"output"}
            if function.public and only_reports and name not in stepping:
                target.call(name, label="read-out")

    def _free_run(self, target: Target, signals: Signals) -> None:
        dt = self.subject.dt
        clock = Clock.of(self.build.board, self.port, target.greeting, self.clock_mhz)
        period = round(dt * clock.tick_hertz)
        if not 100 <= period < 2**31:
            raise InputError(
                f"--mode free-run: a step of {dt:g} s is {period:,} ticks of this target's clock,"
                " and its timer takes from 100 to 2^31."
            )
        steps = self.steps or int(np.clip(_FREE_RUN_SECONDS / dt, 10, FEWEST_ROWS))
        # An overrun stretches the run, and QEMU is slower than the board that it stands for.
        slowest = max(int(trace.ticks.sum(axis=1).max()) for trace in target.traces)
        seconds = steps * dt * (1 + slowest / period * (1 if self.port else 50))
        self.subject.begin(target)
        with progress("Free-running"):
            target.free_run(self._calls(0, signals, "free run"), period, steps, seconds)

    def _calls(self, way: int, signals: Signals, label: str) -> Calls:
        return Calls.of(self.build.program, self.subject.sequences[way], signals, label)

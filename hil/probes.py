"""Check the target's clock against the host's, and say what its arithmetic lacks."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from rtobs.hil.calls import Trace
from rtobs.hil.link import Link
from rtobs.hil.messages import Greeting, Kind

RATE_TOLERANCE = 0.05
"""An RC oscillator is within about 2%."""
_PINGS, _LONGEST_CHECK = 5, 2.0
_SHORTEST_WATCH, _LONGEST_WATCH = 0.12, 0.5  # A clock of 24 bits at 168 MHz wraps in 0.1 s.
# A thread's clock stops while other programs run, so it keeps up only over one short turn.
_THREAD_WATCH, _THREAD_TURN, _THREAD_TOLERANCE = 0.02, 0.001, 0.3
_COARSEST_TICK = 0.02
FLUSHES, LOSES_NAN, MISROUNDS, FUSES = 1, 2, 4, 8
_ARITHMETIC = {
    FLUSHES: "flushes subnormal numbers to zero",
    LOSES_NAN: "does not keep NaN, so it cannot tell a missing sample",
    MISROUNDS: "does not round to nearest",
    FUSES: "fuses multiplications with additions",
}
_REMEDIES = {
    FLUSHES | LOSES_NAN: "Use IEEE routines: pico_set_{}_implementation(TARGET compiler) with the"
    " Pico SDK, or -ffp-mode=full with Keil",
    FLUSHES | MISROUNDS: "On an FPU, clear the flush-to-zero and rounding-mode bits",
    FUSES: "Compile without -ffp-contract=fast",
}


@dataclass(frozen=True)
class Watch:
    """What the target's clock did while the host timed it."""

    ticks: int
    rises: int
    falls: int
    seconds: float


@dataclass(frozen=True)
class ClockCheck:
    run: Watch
    """All the calls of the run, which any firmware reports."""
    watches: list[Watch]
    round_trip: float
    tolerance: float

    def fault(self, hertz: float, in_real_time: bool) -> str | None:
        """What is wrong with the clock, if it is meant to count up at `hertz`."""
        rises, falls = sum(w.rises for w in self.watches), sum(w.falls for w in self.watches)
        if falls > rises or (not self.watches and self.run.falls > self.run.rises):
            return "counts down. Make rtobs_clock_now count up"
        too_long = self.run.ticks / hertz > self.run.seconds / (1 - RATE_TOLERANCE) + _COARSEST_TICK
        if falls or (too_long and self.run.falls):
            return "wraps before 2^32, or jumps back. Make rtobs_clock_now count all 32 bits"
        if not in_real_time:
            return None
        surely = max((w.ticks / (w.seconds + 0.001) for w in self.watches), default=0.0)
        likely = max(map(self.rate, self.watches), default=hertz)
        if too_long or surely > hertz * (1 + RATE_TOLERANCE):
            found = f"no less than {max(surely, self.run.ticks / self.run.seconds) / 1e6:.4g}"
        elif likely < hertz * (1 - self.tolerance):
            found = f"about {likely / 1e6:.4g}"
        else:
            return None
        return (
            f"runs at {found} MHz by this computer's, not at {hertz / 1e6:g} MHz. Correct the rate"
            " in rtobs_clock_open or --clock-mhz; for a simulator, set real_time = false in the"
            " board's file"
        )

    def rate(self, watch: Watch) -> float:
        return watch.ticks / max(watch.seconds - self.round_trip, watch.seconds / 2)


def check_clock(
    link: Link, greeting: Greeting, traces: Sequence[Trace], seconds: float
) -> ClockCheck:
    """After a run of `seconds`. The host may be late, so it watches until the rates agree."""
    ticks = np.concatenate([trace.ticks.ravel() for trace in traces])
    falls = int(np.count_nonzero(ticks >> 31))
    run = Watch(
        int(ticks.sum(dtype=np.int64)), int(np.count_nonzero(ticks)) - falls, falls, seconds
    )
    tolerance = _THREAD_TOLERANCE if greeting.times_a_thread else RATE_TOLERANCE
    if greeting.arithmetic is None:
        return ClockCheck(run, [], 0.0, tolerance)
    check = ClockCheck(run, [], min(_watch(link, 0).seconds for _ in range(_PINGS)), tolerance)
    wanted = min(max(30 * check.round_trip, _SHORTEST_WATCH), _LONGEST_WATCH)
    wanted, readings = _THREAD_WATCH if greeting.times_a_thread else wanted, 1
    while True:
        watch = _watch(link, readings)
        busy = max(watch.seconds - check.round_trip, 1e-6)
        if greeting.times_a_thread and watch.rises and not watch.falls and busy < _LONGEST_WATCH:
            busy = min(busy, watch.ticks / max(greeting.clock_hertz, 1))
        if busy >= wanted:
            break
        if (readings := int(readings * min(1.3 * wanted / busy, 8)) + 1) >= 2**32:
            return check
    check.watches.append(watch)
    if greeting.times_a_thread:
        readings = int(readings * _THREAD_TURN / busy) + 1
    deadline = perf_counter() + _LONGEST_CHECK
    while watch.rises > watch.falls and perf_counter() < deadline:
        if check.rate(watch) > greeting.clock_hertz * (1 - tolerance / 2):
            break
        check.watches.append(watch := _watch(link, readings))
    return check


def arithmetic_fault(found: int, bits: int) -> str:
    """The causes that the target's probe found, and their remedies."""
    causes = " and ".join(text for mask, text in _ARITHMETIC.items() if found & mask)
    remedies = ". ".join(text for mask, text in _REMEDIES.items() if found & mask)
    remedies = remedies.format("float" if bits == 32 else "double")
    return f"The target's arithmetic {causes}. {remedies}."


def _watch(link: Link, readings: int) -> Watch:
    start = perf_counter()
    reply = link.ask(Kind.CLOCK, struct.pack("<I", readings), 2 * _LONGEST_WATCH * bool(readings))
    seconds = perf_counter() - start
    ticks, rises, falls = struct.unpack("<3I", reply)
    return Watch(ticks, rises, falls, seconds)

"""Check the target's clock against the host's, and say what its arithmetic lacks."""

import struct
from dataclasses import dataclass
from time import perf_counter

from rtobs.hil.link import Link
from rtobs.hil.messages import Greeting, Kind

RATE_TOLERANCE = 0.05
"""An RC oscillator is within about 2%."""
_PINGS, _LONGEST_CHECK = 5, 2.0
_SHORTEST_WATCH, _LONGEST_WATCH = 0.12, 0.5  # A clock of 24 bits at 168 MHz wraps in 0.1 s.
# A thread's clock stops while other programs run, so it keeps up only over one short turn.
_THREAD_WATCH, _THREAD_TURN, _THREAD_TOLERANCE = 0.02, 0.001, 0.3
_COARSEST_TICK = 0.02
_PICO = "With the Pico SDK, set pico_set_{0}_implementation(TARGET compiler)"
_ARITHMETIC = {
    1: "flushes subnormal numbers to zero",
    2: "does not keep NaN, so it cannot tell a missing sample",
    4: "does not round to nearest",
    8: "fuses multiplications with additions",
}
_REMEDIES = {
    3: f"{_PICO}; with Keil, -ffp-mode=full; and use no fast-math",
    5: "Clear the FPU's flush-to-zero and rounding-mode bits",
    8: "Compile without -ffp-contract=fast",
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
            found = f"at least {max(surely, self.run.ticks / self.run.seconds) / 1e6:.3g}"
        elif likely < hertz * (1 - self.tolerance):
            found = f"about {likely / 1e6:.3g}"
        else:
            return None
        return (
            f"runs at {found} MHz by this computer's, not at {hertz / 1e6:g} MHz. Correct the rate"
            " in rtobs_clock_open or --clock-mhz; for a simulator, set real_time = false in the"
            " board's file"
        )

    def rate(self, watch: Watch) -> float:
        return watch.ticks / max(watch.seconds - self.round_trip, watch.seconds / 2)


def check_clock(link: Link, greeting: Greeting, run: Watch, can_ask: bool) -> ClockCheck:
    """The host is only ever late, so it watches again until the rates agree or time is up."""
    tolerance = _THREAD_TOLERANCE if greeting.times_a_thread else RATE_TOLERANCE
    if not can_ask or greeting.arithmetic is None:
        return ClockCheck(run, [], 0.0, tolerance)
    check = ClockCheck(run, [], min(_watch(link, 0).seconds for _ in range(_PINGS)), tolerance)
    wanted = min(max(30 * check.round_trip, _SHORTEST_WATCH), _LONGEST_WATCH)
    wanted, readings = _THREAD_WATCH if greeting.times_a_thread else wanted, 1
    while (watch := _watch(link, readings)).seconds < check.round_trip + wanted:
        busy = max(watch.seconds - check.round_trip, 1e-6)
        if (readings := int(readings * min(1.3 * wanted / busy, 8)) + 1) >= 2**32:
            return check
    check.watches.append(watch)
    if greeting.times_a_thread:
        readings = int(readings * _THREAD_TURN / wanted) + 1
    deadline = perf_counter() + _LONGEST_CHECK
    while watch.rises > watch.falls and perf_counter() < deadline:
        if check.rate(watch) > greeting.clock_hertz * (1 - tolerance / 2):
            break
        check.watches.append(watch := _watch(link, readings))
    return check


def arithmetic_fault(greeting: Greeting | None, bits: int) -> str | None:
    """The cause and its remedy, where the target's probe found one."""
    if not greeting or not (found := greeting.arithmetic):
        return None
    causes = " and ".join(text for mask, text in _ARITHMETIC.items() if found & mask)
    remedies = ". ".join(text for mask, text in _REMEDIES.items() if found & mask)
    return f"The target's arithmetic {causes}. {remedies.format('float' if bits == 32 else 'double')}."


def _watch(link: Link, readings: int) -> Watch:
    start = perf_counter()
    reply = link.ask(Kind.CLOCK, struct.pack("<I", readings), 2 * _LONGEST_WATCH * bool(readings))
    seconds = perf_counter() - start
    ticks, rises, falls = struct.unpack("<3I", reply)
    return Watch(ticks, rises, falls, seconds)

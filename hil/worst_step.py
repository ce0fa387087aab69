"""The worst step of a run: the worst that was seen, and the bound over all paths."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rtobs.hil.bound import call_bound
from rtobs.hil.cycles import priced_code
from rtobs.hil.knowledge import Unbounded
from rtobs.hil.latency import Latency
from rtobs.hil.run import BoardRun
from rtobs.hil.session import repeated_cold

# Of each series of calls. Only a short step is much slower when cold, and it gets all its rows.
_COLD_CYCLES, _COLD_ROWS = 2_000_000, (24, 1000)
Sequences = Sequence[Sequence[str]]
"""Ways to make one step, each a list of functions."""


@dataclass(frozen=True)
class WorstStep:
    method: str
    instructions: float | None
    cycles: float | None
    us: float | None
    bound_cycles: int | None = None
    bound_us: float | None = None
    no_bound: str | None = None
    """Why there is none."""

    @classmethod
    def of(cls, latency: Latency, sequences: Sequences) -> "WorstStep":
        timings = [latency.timing(names).by_unit() for names in sequences]
        instructions, cycles, us = (
            max((float(t[unit].max()) for t in timings if len(t.get(unit, ()))), default=None)
            for unit in ("instructions", "cycles", "us")
        )
        if us is not None:
            us += latency.resolution_us * max(map(len, sequences))
        seen = latency.clock.method, instructions, cycles, us
        try:
            bound = _bound(latency, sequences)
        except Unbounded as reason:
            return cls(*seen, no_bound=str(reason))
        assert latency.clock.core_mhz
        return cls(*seen, bound, bound / latency.clock.core_mhz)

    @property
    def judged_us(self) -> float | None:
        """What a budget must allow. A real board can outlast the model, as an interrupt does."""
        return None if self.us is None else max(self.us, self.bound_us or 0.0)


def cold_cycles(run: BoardRun, step: WorstStep, sequences: Sequences) -> int | None:
    """The worst step seen under the bound's own assumption, which shows how tight the bound is."""
    if step.bound_cycles is None or run.error:
        return None
    rows = int(np.clip(_COLD_CYCLES // step.bound_cycles, *_COLD_ROWS))
    totals = (
        trace.modelled[:, [trace.functions.index(name) for name in names], -1].sum(axis=1).max()
        for trace in repeated_cold(run, rows).traces
        for names in sequences
        if trace.modelled is not None and len(trace) and {*names} <= {*trace.functions}
    )
    return int(max(totals, default=0)) or None


def _bound(latency: Latency, sequences: Sequences) -> int:
    build = latency.run.build
    if not build.board.core or not latency.clock.core_mhz:
        raise Unbounded("there is no cycle model of this board")
    if latency.run.port and not build.is_flashed:
        raise Unbounded("this run did not flash the firmware, so its binary is not known")
    if any("advance" in names for names in sequences):
        raise Unbounded("the cost of advance depends on how much time it is given")
    code = priced_code(build.emulated_firmware, build.board.core)
    waits = build.board.flash_wait_states
    return max(
        call_bound(code, waits, *(f"{build.library.name}_{name}" for name in names))
        for names in sequences
    )

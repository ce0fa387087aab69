"""The report's sections on latency and on coverage."""

from typing import Any

import numpy as np

from rtobs.hil.latency import Unit, spread
from rtobs.hil.profile import BasicBlock, Share
from rtobs.report.page import Bullets, Picture, ReportTable, Section
from rtobs.report.plots import OTHERS, OURS, picture
from rtobs.targets.timing import Line, StepTiming, figure

_MOST_LISTED = 24
_MODEL = (
    " Cycles come from a model of the core's pipeline and of its flash, with warm caches. They are"
    " not a measurement."
)
_METHODS = {
    "modelled": "Instructions were counted in the built-in emulator." + _MODEL,
    "instructions": "Instructions were counted by QEMU, which knows no cycles." + _MODEL,
    "measured": "The target read its own clock around each call, and the cost of reading it was"
    " taken off. Interrupts that fell inside a call are included.",
}


def latency_section(timing: StepTiming, shares: list[Share]) -> Section:
    if not timing.lines:
        return Section("Latency", ["Nothing was timed."])
    load = timing.facts()["cpu_load"]
    header = ["Call", "Unit", "Minimum", "Median", "99th percentile", "Maximum", "With stress"]
    blocks: list[str | Bullets | ReportTable | Picture] = [
        f"Times are {timing.origin}, and leave out the link. {_METHODS[timing.clock.method]}",
        f"At one step every {figure(timing.dt_us)} µs, the CPU load is"
        f" {figure(100 * load['mean'])}% on average and {figure(100 * load['worst'])}% at worst.",
        _bound_text(timing),
        ReportTable(header, [row for line in timing.lines for row in _rows(line)]),
        picture("How long each step took.", lambda axes: _histogram(axes[0, 0], timing)),
    ]
    if shares:
        total = sum(share.cycles for share in shares)
        rows = [
            [s.name, figure(s.instructions), figure(s.cycles), f"{s.cycles / total:.0%}"]
            for s in shares[:_MOST_LISTED]
        ]
        blocks += [
            "Where an average step goes, in the built-in emulator:",
            ReportTable(["Part", "Instructions", "Cycles (modelled)", "Share"], rows),
        ]
    return Section("Latency", blocks)


def _bound_text(timing: StepTiming) -> str:
    step = timing.step
    if step.bound_us is None:
        return f"The budget is judged on the worst step seen. There is no bound: {step.no_bound}."
    cold = timing.cold_cycles
    seen = f" From cold caches, the worst step seen took {cold:,} cycles." if cold else ""
    return (
        f"No path through the binary takes more than {step.bound_cycles:,} cycles, or"
        f" {figure(step.bound_us)} µs, even from cold caches. This is a bound within the model, and"
        f" the budget must allow for it.{seen}"
    )


def coverage_section(blocks: list[BasicBlock], source: str) -> Section:
    missed = sorted((block for block in blocks if not block.visited), key=lambda b: -b.instructions)
    text = (
        "Stress inputs gave the step every sensor, none, saturated and enormous values, NaN and"
        f" infinity. With the replay they ran {len(blocks) - len(missed)} of its {len(blocks)}"
        " basic blocks in the built-in emulator."
    )
    if not missed:
        return Section("Coverage", [text])
    rows = [
        [block.function, f"{source}:{block.line or '?'}", str(block.instructions), block.text[:70]]
        for block in missed[:_MOST_LISTED]
    ]
    text += " An input that reaches one of the others could take longer than the worst step seen."
    if len(missed) > len(rows):
        text += f" These are the largest {len(rows)}; report.json lists them all."
    return Section(
        "Coverage", [text, ReportTable(["Function", "Line", "Instructions", "Code"], rows)]
    )


def _rows(line: Line) -> list[list[str]]:
    units: dict[Unit, str] = {"instructions": "instructions", "cycles": "cycles", "us": "µs"}
    series = line.ordinary.by_unit()
    rows = [
        [title, *map(figure, (*spread(series[unit]).values(), line.worst(unit) or 0.0))]
        for unit, title in units.items()
        if unit in series
    ]
    return [[line.name * (not i), *row] for i, row in enumerate(rows)]


def _histogram(axes: Any, timing: StepTiming) -> None:
    line = next(line for line in timing.lines if line.is_step)
    bound = timing.step.bound_us
    edges = np.linspace(0, 1.05 * max(line.worst("us") or 0.0, bound or 0.0, 1e-3), 85)
    axes.hist(line.ordinary.us, edges, color=OURS, label="Replay", log=True)
    if len(line.stressed.us):
        style = {"color": OTHERS[0], "histtype": "step", "linewidth": 1.3}
        axes.hist(line.stressed.us, edges, label="Stress inputs", log=True, **style)
    if bound:
        axes.axvline(bound, color="black", linestyle="--", label="Bound")
    if timing.budget_us <= edges[-1]:
        axes.axvline(timing.budget_us, color=OTHERS[-1], label="Budget")
    end = "" if timing.clock.method == "measured" else ", modelled"
    axes.set(xlabel=f"{line.name} (µs{end})", ylabel="steps", xlim=(0, edges[-1]))
    axes.set_ylim(bottom=0.7)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()
    axes.figure.legend(loc="outside upper center", ncols=4)

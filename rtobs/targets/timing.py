"""The latency of a run: its figures, and the verdict under the budget."""

import math
from dataclasses import dataclass
from typing import Any

from rtobs.base.errors import counted
from rtobs.hil.calls import FreeRun
from rtobs.hil.latency import Latency, Timing, Unit, spread
from rtobs.hil.worst_step import WorstStep, cold_cycles
from rtobs.report.page import Check, Outcome
from rtobs.targets.driving import AGAIN, STRESS
from rtobs.targets.subject import REPLAY, Subject


@dataclass(frozen=True)
class Line:
    """One function, or the several that make a step."""

    name: str
    is_step: bool
    ordinary: Timing
    stressed: Timing

    def worst(self, unit: Unit) -> float | None:
        series = [timing.by_unit().get(unit) for timing in (self.ordinary, self.stressed)]
        return max((float(s.max()) for s in series if s is not None and len(s)), default=None)


class StepTiming:
    def __init__(self, subject: Subject, latency: Latency, budget_us: float | None) -> None:
        self.latency, self.clock, self.dt_us = latency, latency.clock, subject.dt * 1e6
        self.budget_us = budget_us or subject.budget.latency_us or self.dt_us
        self.lines: list[Line] = []
        for way, sequence in enumerate(subject.sequences):
            parts = [[name] for name in sequence] if len(sequence) > 1 else []
            for names in (*parts, sequence):
                ordinary = latency.timing(names, AGAIN if way else REPLAY)
                line = Line(
                    " + ".join(names), names is sequence, ordinary, latency.timing(names, STRESS)
                )
                self.lines += [line] if len(ordinary.us) else []
        self.step, self._subject = WorstStep.of(latency, subject.sequences), subject
        self.cold_cycles = cold_cycles(latency.run, self.step, subject.sequences)

    @property
    def origin(self) -> str:
        greeting, board = self.latency.run.greeting, self.latency.run.build.board
        rate = f" at {self.clock.core_mhz:g} MHz" if self.clock.core_mhz else ""
        if self.clock.method == "measured":
            place = "" if board.real_time else " in a simulator"
            return f"measured by {greeting.clock if greeting else 'the target'}{rate}{place}"
        return f"modelled{rate} with {counted(board.flash_wait_states, 'flash wait state')}"

    def checks(self) -> list[Check]:
        run = self.latency.run
        checks = [self._budget_check(), *map(self._free_run_check, run.free_runs)]
        if self.clock.method == "instructions" and self.lines:
            wrong, calls = self.latency.disagreements()
            detail = f"QEMU and the built-in emulator differ on {wrong:,} of {calls:,} calls"
            checks.append(Check("Instruction count", Outcome.of(not wrong), detail))
        return checks

    def facts(self) -> dict[str, Any]:
        worst, run = self.step.us, self.latency.run
        steps = [line for line in self.lines if line.is_step]
        return {
            "method": self.clock.method,
            "origin": self.origin,
            "clock_mhz": self.clock.core_mhz,
            "budget_us": self.budget_us,
            "worst_us": worst,
            "worst_cycles": self.step.cycles,
            "worst_instructions": self.step.instructions,
            "cold_cycles": self.cold_cycles,
            "bound_cycles": self.step.bound_cycles,
            "bound_us": self.step.bound_us,
            "no_bound": self.step.no_bound,
            "cpu_load": {
                "mean": float(steps[0].ordinary.us.mean()) / self.dt_us if steps else None,
                "worst": worst and worst / self.dt_us,
            },
            "calls": {line.name: _line_facts(line) for line in self.lines},
            "free_run": self._free_run_facts(run.free_runs[0]) if run.free_runs else None,
        }

    def _budget_check(self) -> Check:
        step, worst = self.step, self.step.judged_us
        if fault := self.latency.clock_fault:
            detail = f"nothing was timed, since the target's clock {fault}."
            return Check("Latency", Outcome.FAILED, detail)
        if worst is None or step.us is None:
            return Check("Latency", Outcome.FAILED, "no step ran, so nothing was timed")
        limit = f"the budget is {figure(self.budget_us)} us"
        if step.bound_us is None:
            detail = f"the worst step seen took {figure(step.us)} us, {self.origin}; {limit}"
        else:
            detail = (
                f"no path takes over {figure(step.bound_us)} us in the cycle model, and {limit};"
                f" the worst step seen took {figure(step.us)} us, {self.origin}"
            )
        detail += f"; {step.instructions:,.0f} instructions" if step.instructions else ""
        passed = worst <= self.budget_us
        detail += "" if passed else f". {self._advice(worst)}"
        return Check("Latency", Outcome.of(passed), detail)

    def _advice(self, worst: float) -> str:
        build, options = self.latency.run.build, self._subject.savings(of_time=True)
        core, wide = build.board.processor, build.program.precision.bits == 64
        if wide and not (core and "double" in core.cycles):
            options.append('design with precision = "float32"')
        if core and "float" not in core.cycles:
            options.append("choose a core with an FPU")
        if self.clock.core_mhz:
            needed = math.ceil(self.clock.core_mhz * worst / self.budget_us)
            faster = build.board.changed(clock_mhz=needed)
            waits = faster.flash_wait_states > build.board.flash_wait_states
            more = " (and more for the added wait states)" * waits
            options.append(f"run the core at {needed:,} MHz{more}")
        return f"To meet it, {', '.join(options)}, or raise the budget."

    def _free_run_facts(self, run: FreeRun) -> dict[str, float]:
        tick_us = 1e6 / self.clock.tick_hertz
        return {
            "steps": run.steps,
            "period_us": run.period * tick_us,
            "missed_deadlines": run.missed,
            "jitter_us": (run.latest_start - run.earliest_start) * tick_us,
            "worst_response_us": run.latest_end * tick_us,
        }

    def _free_run_check(self, run: FreeRun) -> Check:
        facts = self._free_run_facts(run)
        detail = (
            f"{run.missed:,} deadlines missed in {run.steps:,} steps; jitter"
            f" {figure(facts['jitter_us'])} us, worst response"
            f" {figure(facts['worst_response_us'])} us"
        )
        if self.clock.method == "instructions":
            detail += ", in QEMU at one instruction a cycle"
        advice = ". Lengthen dt, or make the step cheaper."
        return Check("Free run", Outcome.of(not run.missed), detail + advice * bool(run.missed))


def figure(value: float) -> str:
    """Three digits or more, and never an exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 4):.3g}"


def _line_facts(line: Line) -> dict[str, Any]:
    return {
        unit: spread(values) | {"max_with_stress": line.worst(unit)}
        for unit, values in line.ordinary.by_unit().items()
    }

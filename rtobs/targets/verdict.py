"""Judge a run, and lay it out as a page and as JSON."""

from dataclasses import asdict
from typing import Any

import numpy as np

from rtobs.certificates.claim import Claim
from rtobs.hil.latency import Latency
from rtobs.hil.probes import LOSES_NAN, arithmetic_fault
from rtobs.hil.profile import BasicBlock, Share, basic_blocks, breakdown
from rtobs.hil.run import BoardRun
from rtobs.hil.session import emulate
from rtobs.report.page import (
    Check,
    Outcome,
    Page,
    ReportTable,
    Section,
    certificate_check,
    certificate_section,
)
from rtobs.targets.driving import Driver
from rtobs.targets.subject import REPLAY, Findings, Subject
from rtobs.targets.timing import StepTiming
from rtobs.targets.timing_section import coverage_section, latency_section

_PROFILED_ROWS = 200


def judge(
    driver: Driver, run: BoardRun, claim: Claim | None, budget_us: float | None
) -> tuple[Page, dict[str, Any]]:
    subject, build = driver.subject, run.build
    steps = sum(len(trace) for trace in run.traces if trace.label == REPLAY)
    timing = StepTiming(subject, Latency(run, driver.clock_mhz), budget_us)
    findings = subject.findings(run) if steps else Findings()
    shares, blocks = _profile(driver, run) if steps else ([], [])
    flags = _flags(run)
    checks = [
        certificate_check(claim),
        *([Check("Link", Outcome.FAILED, str(run.error))] if run.error else []),
        _gap_check(run, steps) if build.tolerance else _bits_check(run, steps),
        *_arithmetic_checks(run),
        *timing.checks(),
        *_memory_checks(run, subject),
        *findings.checks,
    ]
    if missed := sum(not block.visited for block in blocks):
        detail = f"{missed} of {len(blocks)} basic blocks never ran"
        checks.append(Check("Coverage", Outcome.INFORMATION, detail))
    if flags:
        listed = ", ".join(f"{name} on {count:,} steps" for name, count in flags.items())
        checks.append(Check("Status flags", Outcome.INFORMATION, listed))
    sections = [
        *findings.sections[:1],
        certificate_section(claim),
        latency_section(timing, shares),
        *([coverage_section(blocks, f"{build.library.name}.c")] if blocks else []),
        *findings.sections[1:],
        Section("The run", [ReportTable(["", ""], _circumstances(driver, run))]),
    ]
    page = Page(subject.name, f"{subject.title} on {_place(run)}", checks, sections)
    unvisited = [asdict(block) for block in blocks if not block.visited]
    return page, {
        "passed": page.passed,
        "warnings": page.warnings,
        "certified": claim is not None,
        "name": subject.name,
        "board": build.board.name,
        "mode": str(driver.mode),
        "fingerprint": f"{build.library.fingerprint:016x}",
        "steps": steps,
        "mismatches": run.mismatches,
        "tolerance": build.tolerance,
        "largest_gap": run.gaps.largest if build.tolerance else None,
        "first_mismatch": run.first_mismatch and asdict(run.first_mismatch),
        "error": run.error and str(run.error),
        "cause": run.error and run.error.cause,
        "latency": timing.facts() | {"breakdown": [asdict(share) for share in shares]},
        "flash_bytes": run.flash_bytes,
        "ram_bytes": run.ram_bytes,
        "state_bytes": run.state_bytes,
        "stack_bytes": run.stack_bytes,
        "coverage": {"blocks": len(blocks), "unvisited": unvisited} if blocks else None,
        "status_flags": flags,
        "link": asdict(run.traffic),
        **findings.facts,
        "checks": [check.facts() for check in checks],
    }


def _memory_checks(run: BoardRun, subject: Subject) -> list[Check]:
    budget, options = subject.budget, subject.savings(of_time=False)
    options += ['design with precision = "float32"'] * (run.build.program.precision.bits == 64)
    flash, has_stack = run.flash_bytes, run.stack_bytes is not None
    parts = f"state {run.state_bytes:,}, stack {run.stack_bytes:,}" if has_stack else ""
    if not has_stack and budget.ram_bytes is not None and run.state_bytes > budget.ram_bytes:
        has_stack, parts = True, "the state alone"
    return [
        *_size_check("Flash", flash, "all functions", budget.flash_bytes, options),
        *_size_check("RAM", run.ram_bytes if has_stack else None, parts, budget.ram_bytes, options),
    ]


def _size_check(
    name: str, size: int | None, parts: str, limit: int | None, options: list[str]
) -> list[Check]:
    if size is None:
        unsized = Check(name, Outcome.NOT_JUDGED, "not judged: this run cannot measure it")
        return [] if limit is None else [unsized]
    if limit is None:
        return [Check(name, Outcome.INFORMATION, f"{size:,} bytes ({parts})")]
    ways = ", ".join([*options, f"{'or ' * bool(options)}raise budget.{name.lower()}_bytes"])
    advice = f". To meet it, {ways}." * (size > limit)
    return [
        Check(name, Outcome.of(size <= limit), f"{size:,} of {limit:,} bytes ({parts}){advice}")
    ]


def _gap_check(run: BoardRun, steps: int) -> Check:
    detail = (
        f"within {run.gaps.largest:.1e} of Python's in {steps:,} steps, as a share of each output's"
        f" largest size, where {run.build.tolerance:.0e} is allowed"
    )
    if run.gaps.other_flags:
        detail += f"; the status flags differ on {run.gaps.other_flags:,} rows"
    if run.first_mismatch:
        detail += f". First beyond it: {run.first_mismatch}"
    return Check("Estimates", Outcome.of(steps > 0 and not run.mismatches), detail)


def _bits_check(run: BoardRun, steps: int) -> Check:
    others = sum(map(len, run.traces)) - steps
    if not run.mismatches:
        detail = f"all equal Python's, in {steps:,} steps and {others:,} further test rows"
        return Check("Bits", Outcome.of(steps > 0), detail if steps else "no step ran")
    advice = "Check that the firmware is built without fast-math, and with IEEE float routines."
    if run.greeting and run.greeting.arithmetic:
        advice = "The check of its arithmetic gives the cause."
    return Check(
        "Bits",
        Outcome.FAILED,
        f"{run.mismatches:,} of {steps + others:,} rows differ. First:"
        f" {run.first_mismatch or 'the last step of the free run'}. {advice}",
    )


def _arithmetic_checks(run: BoardRun) -> list[Check]:
    """Without NaN the estimator's guards fail, whether or not this run shows it."""
    if not run.greeting or not (found := run.greeting.arithmetic):
        return []
    outcome = Outcome.FAILED if run.mismatches or found & LOSES_NAN else Outcome.INFORMATION
    return [Check("Arithmetic", outcome, arithmetic_fault(found, run.build.program.precision.bits))]


def _flags(run: BoardRun) -> dict[str, int]:
    replays = [trace.status for trace in run.traces if trace.label == REPLAY]
    status = np.bitwise_or.reduce(np.concatenate(replays), axis=1) if replays else np.zeros(0, int)
    return {
        flag.name: count
        for mask, flag in run.build.program.flags.items()
        if (count := int(np.count_nonzero(status & mask)))
    }


def _profile(driver: Driver, run: BoardRun) -> tuple[list[Share], list[BasicBlock]]:
    if run.emulator is None:
        return [], []
    library, (*setup, replay) = run.build.library, driver.sample(_PROFILED_ROWS)
    emulator, target = emulate(run.build, setup)
    emulator.meter.forget_totals()
    shares = breakdown(emulator, library, len(target.run(replay)))
    stepping = {name for sequence in driver.subject.sequences for name in sequence}
    others = [n for n, f in run.build.program.functions.items() if f.public and n not in stepping]
    return shares, basic_blocks(run.emulator, library, others)


def _place(run: BoardRun) -> str:
    board = run.build.board
    runners = {"builtin": "emulated", "qemu": "in QEMU", "process": "this computer"}
    return f"{board.name} ({f'at {run.port}' if run.port else runners[board.runner]})"


def _circumstances(driver: Driver, run: BoardRun) -> list[list[str]]:
    build, traffic = run.build, run.traffic
    compiler = f"{build.toolchain.version}, -O2"
    if run.port and not (build.is_flashed and build.board.memory):
        compiler = "whichever built the flashed firmware"
        if build.board.core:
            compiler += (
                f"; flash, breakdown and coverage are of a build by {build.toolchain.version}"
            )
    return [
        ["Board", f"{_place(run)}. {build.board.description}"],
        ["Mode", str(driver.mode)],
        ["Compiler", compiler],
        ["Precision", build.program.precision.name],
        ["Fingerprint", f"{build.library.fingerprint:016x}"],
        [
            "Link",
            f"{traffic.requests:,} requests, {traffic.resent:,} sent again, {traffic.damaged:,}"
            f" damaged frames; {traffic.sent_bytes:,} bytes out and {traffic.received_bytes:,} in",
        ],
    ]

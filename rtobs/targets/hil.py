"""`run_hil`: build, run over serial, compare, time, and report."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rtobs.base.errors import CheckFailed, InputError, suggest
from rtobs.base.outputs import OutputFolder
from rtobs.base.progress import progress
from rtobs.hil import flashing
from rtobs.hil.board import DEFAULT_BOARD, Board, load_board
from rtobs.hil.run import BoardRun
from rtobs.report.page import Check, Outcome, Page, failed
from rtobs.targets.backends import DEFAULT_BACKEND, build_of, require_known
from rtobs.targets.driving import Driver
from rtobs.targets.junit import junit_xml
from rtobs.targets.modes import Mode
from rtobs.targets.sources import subject_of
from rtobs.targets.verdict import judge

REPORTS = ("report.html", "report.json", "junit.xml")
_MOST_STEPS = 20_000_000


@dataclass(frozen=True)
class HilResult:
    page: Page
    summary: dict[str, Any]
    """What report.json holds."""
    run: BoardRun | None = field(default=None, repr=False)

    @property
    def passed(self) -> bool:
        return self.page.passed

    @property
    def failures(self) -> list[str]:
        return [f"{c.name}: {c.detail}" for c in failed(self.page.checks)]

    def files(self) -> dict[str, str | bytes]:
        summary = json.dumps(self.summary, indent=2) + "\n"
        return dict(zip(REPORTS, (self.page.html(), summary, junit_xml(self.page)), strict=True))

    def __repr__(self) -> str:
        return f"HilResult({'; '.join(self.failures) or 'passed'})"


def run_hil(
    design: Any,
    output: str | Path | None = None,
    *,
    board: str | Path | Board = DEFAULT_BOARD,
    port: str | None = None,
    log: Any = None,
    budget_us: float | None = None,
    mode: str = Mode.REPLAY,
    steps: int | None = None,
    baud: int | None = None,
    clock_mhz: float | None = None,
    flash: bool = False,
    compiler: str | None = None,
    backend: str = DEFAULT_BACKEND,
) -> HilResult:
    """Test a design, or its file, on a board. With `output`, write the reports in that folder.

    A failed check does not raise: see `passed` and `failures`. `log` is whatever `read_log` takes.
    """
    folder = None if output is None else OutputFolder(Path(output))
    if folder:
        folder.withdraw(REPORTS)
    _require_sensible(mode, budget_us, steps, flash and not port)
    require_known(backend)
    subject = subject_of(design)
    chosen = load_board(board).overridden(baud=baud, clock_mhz=clock_mhz)
    certified = False
    try:
        claim = subject.design.verify()
        certified, build = claim is not None, build_of(subject, backend, chosen, compiler)
        with progress(f"{'Flashing' if flash else 'Building for'} {chosen.name}"):
            if flash and port:
                flashing.flash(build, port)
            elif not port and chosen.runner not in ("arduino", "hardware"):
                build.firmware  # noqa: B018
        driver = Driver(subject, build, port, Mode(mode), steps, clock_mhz)
        run = driver.run(log)
        result = HilResult(*judge(driver, run, claim, budget_us), run)
    except CheckFailed as error:
        page = Page(subject.name, subject.title, [Check("Design", Outcome.FAILED, str(error))])
        summary = {"passed": False, "certified": certified, "steps": 0, "mismatches": 0}
        result = HilResult(page, summary | {"latency": {"method": None}, "error": str(error)})
    if folder:
        folder.write(result.files())
    return result


def _require_sensible(mode: str, budget_us: float | None, steps: int | None, lost: bool) -> None:
    if mode not in list(Mode):
        raise InputError(f"--mode: unknown {mode!r}. {suggest(mode, map(str, Mode))}")
    if budget_us is not None and not 0 < budget_us < math.inf:
        raise InputError(f"--budget-us: must be a positive number, not {budget_us}.")
    if steps is not None and not 1 <= steps <= _MOST_STEPS:
        raise InputError(f"--steps: must be from 1 to {_MOST_STEPS:,}, not {steps}.")
    if lost:
        raise InputError("--flash needs the board's --port, to test it afterwards.")

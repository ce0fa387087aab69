"""`demo`: a bundled example, from its spec to a report."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from rtobs.base.errors import InputError, suggest
from rtobs.base.outputs import OutputFolder
from rtobs.base.records import read_toml
from rtobs.designs.designer import design
from rtobs.hil.board import DEFAULT_BOARD, Board, load_board
from rtobs.hil.toolchain import Toolchain
from rtobs.model.model import Model
from rtobs.report.page import Page
from rtobs.targets.catalogue import EXAMPLES, examples
from rtobs.targets.generating import generate
from rtobs.targets.hil import REPORTS, HilResult, run_hil

DESIGN_FILE, C_FOLDER = "design.json", "c"


def default_folder(example: str) -> Path:
    return Path(f"{example}-demo")


def demo(
    example: str = "pendulum",
    output: str | Path | None = None,
    board: str | Path | Board = DEFAULT_BOARD,
) -> HilResult:
    """Write the example's spec, its design, its C and the HIL reports in one folder."""
    if example not in examples():
        raise InputError(f"There is no example {example!r}. {suggest(example, examples())}")
    chosen = load_board(board)
    folder = OutputFolder(default_folder(example) if output is None else Path(output))
    folder.require_free([DESIGN_FILE])
    folder.withdraw(REPORTS)
    (spec,) = folder.write({f"{example}.toml": (EXAMPLES / f"{example}.toml").read_bytes()})
    with ThreadPoolExecutor(1) as background:
        background.submit(Toolchain(chosen).warm_up)
        stored, page, summary = _design(spec)
    folder.write({DESIGN_FILE: stored.to_json()})
    generate(stored, folder.path / C_FOLDER)
    result = run_hil(stored, board=chosen)
    if page:
        result = _joined(page, summary, result)
    folder.write(result.files())
    return result


def _design(spec: Path) -> tuple[Any, Page | None, dict[str, Any]]:
    """The design, and the report of a keep-close analysis if the spec asks for one."""
    if "ideal" in read_toml(spec):
        from rtobs.keep_close.run import analyse

        outcome = analyse(spec)
        return outcome.controller, outcome.page, outcome.summary
    return design(Model.load(spec)), None, {}


def _joined(first: Page, summary: dict[str, Any], hil: HilResult) -> HilResult:
    checks = {check.name: check for check in (*first.checks, *hil.page.checks)}
    sections = {section.title: section for section in (*first.sections, *hil.page.sections)}
    page = replace(hil.page, checks=list(checks.values()), sections=list(sections.values()))
    verdict = {"passed": page.passed, "checks": [check.facts() for check in page.checks]}
    return HilResult(page, summary | hil.summary | verdict, hil.run)

"""What a design costs on a board, without a report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rtobs.base.errors import CheckFailed
from rtobs.hil.board import DEFAULT_BOARD, Board, load_board
from rtobs.hil.build import Build
from rtobs.hil.latency import Latency
from rtobs.report.page import failed
from rtobs.targets.driving import Driver
from rtobs.targets.sources import subject_of
from rtobs.targets.timing import StepTiming
from rtobs.targets.verdict import memory_checks


@dataclass(frozen=True)
class BoardCost:
    """Of the worst step, stress inputs included; a model's figures are from its slow end."""

    method: str
    instructions: float | None
    cycles: float | None
    us: float | None
    flash_bytes: int | None
    ram_bytes: int
    failures: list[str]
    """The budgets of latency, flash and RAM that it misses."""


def board_cost(
    design: Any, board: str | Path | Board = DEFAULT_BOARD, log: Any = None, steps: int = 200
) -> BoardCost:
    subject = subject_of(design)
    run = Driver(subject, Build(subject.design.program(), load_board(board)), steps=steps).run(log)
    if not run.matches:
        raise CheckFailed(str(run.error or run.first_mismatch))
    timing = StepTiming(subject, Latency(run), None)
    checks = [*timing.checks(), *memory_checks(run, subject.budget)]
    return BoardCost(
        timing.clock.method,
        timing.worst("instructions"),
        timing.worst("cycles"),
        timing.worst_us,
        run.flash_bytes,
        run.ram_bytes,
        [check.name for check in failed(checks)],
    )

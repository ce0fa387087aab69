"""Set the generators of C side by side for one design."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rtobs.base.errors import CheckFailed, InputError
from rtobs.designs import designer
from rtobs.designs.budget import BoardCost
from rtobs.hil.board import DEFAULT_BOARD, load_board
from rtobs.model.model import Model
from rtobs.report.page import Bullets, Check, Outcome, Page, ReportTable, Section
from rtobs.targets.backends import BACKENDS, DEFAULT_BACKEND, require_known
from rtobs.targets.comparison import board_cost
from rtobs.targets.comparison_report import cost_rows
from rtobs.targets.sources import subject_of

EVERY_BACKEND = "all"
_STEPS = 60


@dataclass(frozen=True)
class BackendComparison:
    name: str
    board: str
    costs: dict[str, BoardCost]
    left_out: dict[str, str]
    """Why each of the other backends has no figures."""

    def summary(self) -> dict[str, Any]:
        backends = {name: asdict(cost) for name, cost in self.costs.items()}
        return {
            "passed": True,
            "board": self.board,
            "backends": backends,
            "left_out": self.left_out,
        }

    def table(self) -> ReportTable:
        gaps = [f"{cost.gap:.1e}" if cost.gap else "0" for cost in self.costs.values()]
        rows = [*cost_rows([*self.costs.values()]), ["Gap to Python", *gaps]]
        return ReportTable(["", *self.costs], rows)

    def method(self) -> str:
        return (
            f"Costs are of the worst step on {self.board}; timing:"
            f" {self.costs[DEFAULT_BACKEND].method}. Only `c` is given stress inputs too."
            " The gap is the largest difference of an estimate from Python's, over the largest size"
            " of that estimate."
        )

    def page(self) -> Page:
        fastest = min(self.costs, key=lambda name: self.costs[name].us or 0)
        reasons = [f"{name}: {reason}" for name, reason in self.left_out.items()]
        left_out = [Bullets("Left out", reasons)] if reasons else []
        checks = [Check("Fastest", Outcome.INFORMATION, f"--backend {fastest}")]
        return Page(
            self.name,
            f"generators compared on {self.board}",
            checks,
            [Section("Side by side", [self.method(), self.table(), *left_out])],
        )


def compare_backends(
    design: Any,
    backends: Sequence[str] = (EVERY_BACKEND,),
    board: str | Path = DEFAULT_BOARD,
    log: Any = None,
) -> BackendComparison:
    """Of a design, its file or a spec's file. The default backend is always included.

    With "all", a backend that cannot be built is left out.
    """
    if isinstance(design, str | Path) and Path(design).suffix == ".toml":
        design = designer.design(Model.load(design), log or ())
    subject, target = subject_of(design), load_board(board)
    costs, left_out = {}, {}
    for name in dict.fromkeys(
        [DEFAULT_BACKEND, *(BACKENDS if EVERY_BACKEND in backends else backends)]
    ):
        require_known(name)
        try:
            costs[name] = board_cost(subject.design, target, log, _STEPS, name)
        except (CheckFailed, InputError) as error:
            if name == DEFAULT_BACKEND or name in backends:
                raise
            left_out[name] = str(error)
    return BackendComparison(subject.name, target.name, costs, left_out)

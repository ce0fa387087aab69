"""What a step costs on a board, and whether that keeps to the spec's budget."""

from dataclasses import asdict, dataclass

import numpy as np

from rtobs.base.errors import CheckFailed
from rtobs.designs.design import Design
from rtobs.estimators.estimator import Estimator
from rtobs.frame.formula_start import default_start
from rtobs.hil.calls import Calls
from rtobs.hil.latency import Latency
from rtobs.hil.run import BoardRun
from rtobs.hil.session import run_on_board
from rtobs.hil.stress import stress_signals
from rtobs.hil.worst_step import Sequences, WorstStep
from rtobs.model.budget import Budget
from rtobs.model.model import Model
from rtobs.simulation.simulator import Simulator

_ROWS = 200


@dataclass(frozen=True, kw_only=True)
class BoardCost(WorstStep):
    """Of the worst step, stress inputs included."""

    flash_bytes: int | None
    ram_bytes: int
    failures: list[str]
    """The budgets of latency, flash and RAM that it misses."""
    gap: float
    """From Python's estimates, as a share of their size. It is 0 where all bits are equal."""


def cost_of(run: BoardRun, sequences: Sequences, budget: Budget, dt: float) -> BoardCost:
    if not run.matches:
        raise CheckFailed(str(run.error or run.first_mismatch))
    step, flash = WorstStep.of(Latency(run), sequences), run.flash_bytes
    us = np.inf if step.judged_us is None else step.judged_us
    uses = {
        "Latency": (us, budget.latency_us or dt * 1e6),
        "Flash": (flash or 0, budget.flash_bytes),
        "RAM": (run.ram_bytes, budget.ram_bytes),
    }
    return BoardCost(
        **asdict(step),
        flash_bytes=flash,
        ram_bytes=run.ram_bytes,
        failures=[name for name, (use, most) in uses.items() if most is not None and use > most],
        gap=run.gaps.largest,
    )


def fits_budget(model: Model, estimator: Estimator) -> bool:
    """In the emulator, on the default board, with ordinary and stress inputs."""
    spec, budget = model.spec, model.spec.budget
    if budget.latency_us is None and budget.flash_bytes is None and budget.ram_bytes is None:
        return True
    if spec.controller_kind == "network":
        spec = spec.changed(controller=None)  # It is trained later.
    program = Design(spec=spec, estimator=estimator).program()
    log = Simulator(model).run(rows=_ROWS)
    ordinary = {"u": log.u, "y": log.y, "x": np.nan_to_num(log.truth)}
    step = [name for name in ("correct", "control", "predict") if name in program.functions]
    script = [Calls.once("init", default_start(model))]
    for signals in (ordinary, stress_signals(ordinary, program.precision)):
        script += [Calls.of(program, names, signals) for names in (step, ["step"])]
    return not cost_of(run_on_board(program, script), (step, ["step"]), budget, model.dt).failures

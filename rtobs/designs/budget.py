"""Whether a candidate estimator keeps to its spec's budget, while the design can still change."""

import numpy as np

from rtobs.base.errors import CheckFailed
from rtobs.designs.design import Design
from rtobs.estimators.estimator import Estimator
from rtobs.hil.calls import Calls
from rtobs.hil.latency import Latency
from rtobs.hil.session import run_on_board
from rtobs.hil.stress import stress_signals
from rtobs.model.model import Model
from rtobs.simulation.simulator import Simulator

_ROWS = 200


def fits_budget(model: Model, estimator: Estimator) -> bool:
    """In the emulator, on the default board, with ordinary and stress inputs."""
    spec, budget = model.spec, model.spec.budget
    if budget.latency_us is None and budget.flash_bytes is None and budget.ram_bytes is None:
        return True
    if spec.controller and spec.controller.kind == "network":
        spec = spec.changed(controller=None)  # It is trained later.
    program = Design(spec=spec, estimator=estimator).program()
    log = Simulator(model).run(rows=_ROWS)
    ordinary = {"u": log.u, "y": log.y, "x": np.nan_to_num(log.truth)}
    step = [name for name in ("correct", "control", "predict") if name in program.functions]
    script = [Calls.once("init", model.initial)]
    for signals in (ordinary, stress_signals(ordinary, program.precision)):
        script += [Calls.of(program, names, signals) for names in (step, ["step"])]
    run = run_on_board(program, script)
    if not run.matches:
        raise CheckFailed(str(run.error or run.first_mismatch))
    worst_us = max(Latency(run).timing(names).us.max() for names in (step, ["step"]))
    used = worst_us, run.flash_bytes or 0, run.ram_bytes
    limits = budget.latency_us or model.dt * 1e6, budget.flash_bytes, budget.ram_bytes
    return all(limit is None or use <= limit for use, limit in zip(used, limits, strict=True))

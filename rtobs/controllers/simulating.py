"""Simulate a design's own controller, with the bits of its C."""

import numpy as np

from rtobs.base.floats import Floats
from rtobs.designs.design import Design
from rtobs.designs.runtime import Runtime
from rtobs.logs.log import Log
from rtobs.simulation.simulator import Simulator


def controlled_run(
    design: Design, simulator: Simulator | None = None, number: int = 0, rows: int | None = None
) -> Log:
    """One run of the spec's simulation, in which `control` of the estimate gives every input."""
    runtime = Runtime(design)

    def control(estimate: Floats) -> Floats:
        return np.asarray(runtime.call("control", estimate)[0], float)

    simulator = simulator or Simulator(design.model)
    return simulator.close_loop(runtime.correct, runtime.predict, number, rows, control)

"""The envelope's width over the RMSE, whether any error exceeds it, and what it costs."""

import sys
from pathlib import Path

import numpy as np

import rtobs
from rtobs.simulation.simulator import Simulator
from rtobs.targets.comparison import board_cost

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.enveloped import enveloped

RUNS, ROWS, SETTLING = 500, 20_000, 2_000


def main():
    print("plant, width over RMSE, largest error over width, lost rows, cycles with and without")
    for name in ("tilt", "unicycle", "reactor", "bicycle"):
        design = rtobs.design(rtobs.Model.from_dict(enveloped(name)))
        plain = rtobs.design(rtobs.Model.from_dict(enveloped(name, estimator={"kind": "ekf"})))
        model, runtime = design.model, rtobs.Runtime(design)
        simulator = Simulator(model)
        widths = squares = largest = lost = 0
        for number in range(RUNS):
            log = simulator.run(number, ROWS)
            runtime.reset()
            found = runtime.run(log, details=True)
            error = abs(model.state_space.difference(found.x, log.truth))
            largest = max(largest, (error / found.envelope).max())
            if missing := int(np.isinf(found.envelope[:, 0]).sum()):
                lost += missing
                continue
            widths += found.envelope[SETTLING:].mean(axis=0) / RUNS
            squares += (error[SETTLING:] ** 2).mean(axis=0) / RUNS
        cycles = [board_cost(each, steps=40).cycles for each in (design, plain)]
        print(name, (widths / np.sqrt(squares)).round(1), round(largest, 2), lost, *cycles)


if __name__ == "__main__":
    main()

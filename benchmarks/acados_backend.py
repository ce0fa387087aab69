"""The acados backend beside the default one, from Python: agreement, and CPU time per step."""

import time

import numpy as np
from common import example

from rtobs.acados.runtime import AcadosRuntime
from rtobs.designs.designer import build
from rtobs.designs.runtime import Runtime
from rtobs.logs.accuracy import errors
from rtobs.model.model import Model
from rtobs.simulation.simulator import simulate

ROWS = 2000


def problem(name, **state_keys):
    spec = example(name)
    spec["estimator"] |= {"precision": "float64", "certify": False}
    for state in spec["states"].values():
        state |= state_keys
    return spec


def timed(runtime, log):
    runtime.step(log.u[0], log.y[0])
    runtime.reset()
    start = time.process_time()
    x = np.array([runtime.step(u, y) for u, y in zip(log.u, log.y, strict=True)])
    return x, (time.process_time() - start) / len(log) * 1e6


if __name__ == "__main__":
    print("| Problem | Default, us | acados, us | Median gap | Largest gap |")
    print("|---|---|---|---|---|")
    problems = {
        "bicycle": problem("bicycle"),
        "bicycle, noise_bound = 0.2": problem("bicycle", noise_bound=0.2),
        "cartpole": problem("cartpole"),
    }
    for title, spec in problems.items():
        design = build(Model.from_dict(spec))
        log = simulate(design.model, rows=ROWS)
        (ours, fast), (theirs, slow) = (timed(k(design), log) for k in (Runtime, AcadosRuntime))
        gaps = abs(errors(design.model, ours, theirs)).max(axis=1)
        print(f"| {title} | {fast:.1f} | {slow:.0f} | {np.median(gaps):.0e} | {gaps.max():.0e} |")

"""Fixed point beside float32 on a Cortex-M0+: the worst step, and the error in simulation."""

import numpy as np
from common import example

import rtobs
from rtobs.hil.latency import Latency
from rtobs.hil.worst_step import WorstStep

RANGES = {"angle": 3.2, "speed": 20, "load": 30, "torque": 30}


def spec_of(name, precision):
    spec = example(name)
    spec["estimator"]["precision"] = precision
    if name == "pendulum":
        for key, entry in (spec["states"] | spec["inputs"]).items():
            entry["range"] = [-RANGES[key], RANGES[key]]
    return spec


if __name__ == "__main__":
    print("| Example | Precision | Instructions | With outputs | Cycles | RMSE |")
    print("|---|---|---|---|---|---|")
    for name in ("back-emf", "flux-observer", "pendulum"):
        for precision in ("fixed32", "float32"):
            design = rtobs.design(rtobs.Model.from_dict(spec_of(name, precision)))
            result = rtobs.run_hil(design, board="cortex-m0plus", steps=1000)
            step = WorstStep.of(Latency(result.run), [("correct", "predict"), ("step",)])
            log = rtobs.simulate(design.model)
            errors = design.model.state_space.difference(rtobs.estimate(design, log).x, log.truth)
            rmse = np.sqrt(np.mean(errors[len(log) // 5 :] ** 2, axis=0))
            listed = ", ".join(f"{value:.4g}" for value in rmse[np.isfinite(rmse)])
            whole = result.summary["latency"]["worst_instructions"]
            cells = f"{step.instructions:,.0f} | {whole:,.0f} | {step.cycles:,.0f}"
            print(f"| {name} | {precision} | {cells} | {listed} |", flush=True)

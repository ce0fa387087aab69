"""Every kind on small and large models: each design step, and a step through each interface.

The plant is a chain of masses with sine springs, an unknown load on the first, and a sensor on
each. Times are CPU times with nothing cached. M4F is emulated instructions (and modelled cycles).
"""

import os
import sys
import tempfile
import time

import numpy as np

import rtobs
from rtobs.codegen.c_printer import print_c
from rtobs.designs.designer import build
from rtobs.hil.calls import Calls
from rtobs.hil.session import run_on_board

ESTIMATORS = {
    "luenberger": {"kind": "luenberger"},
    "neural": {"kind": "neural"},
    "adaptive": {"kind": "adaptive"},
    "ekf": {"kind": "ekf"},
    "ekf, certified": {"kind": "ekf", "certify": True},
    "mhe, horizon 5": {"kind": "mhe", "horizon": 5},
    "mhe, horizon 100": {"kind": "mhe", "horizon": 100},
}
LONGEST_EMULATED = 2e-4  # Seconds per step on the host.


def chain(masses, estimator):
    states = {"load": {"rate": "0", "noise_std": 0.3}}
    for i in range(masses):
        left = f"sin(p{i - 1} - p{i})" if i else "force + load"
        right = f"sin(p{i + 1} - p{i})" if i + 1 < masses else "0"
        states[f"p{i}"] = {"rate": f"v{i}", "initial_std": 0.1}
        states[f"v{i}"] = {"rate": f"{left} + {right} - 9 * p{i} - 2 * v{i}", "noise_std": 0.1}
    sensors = {f"y{i}": {"measures": f"p{i}", "noise_std": 0.01} for i in range(masses)}
    spec = {"name": "chain", "dt": 0.01, "inputs": {"force": {}}, "estimator": estimator}
    return rtobs.Model.from_dict(spec | {"states": states, "sensors": sensors})


def timed(work, *arguments):
    started = time.process_time()
    return work(*arguments), time.process_time() - started


def row(model):
    log = rtobs.simulate(model, rows=300)
    design, designing = timed(build, model)
    _, verifying = timed(design.verify)
    _, printing = timed(lambda: print_c(design.program()))
    runtime, compiling = timed(rtobs.Runtime, design)
    compiling += timed(runtime.step, log.u[0], log.y[0])[1]
    runtime.run(log[:1])
    rows = list(zip(log.u, log.y, strict=True))
    stepwise = min(timed(lambda: [runtime.step(u, y) for u, y in rows])[1] for _ in range(3))
    whole = min(timed(runtime.run, log)[1] for _ in range(3))
    instructions = "not run"
    if whole / len(log) < LONGEST_EMULATED:
        full = log[: 2 + model.spec.estimator.model_extra.get("horizon", 0)]
        calls = [Calls.once("init", model.initial), Calls({"step": (full.u, full.y)})]
        run = run_on_board(design.program(), calls, "cortex-m4f")
        cost = run.cost("step")
        instructions = f"{cost.instructions.max():,} ({cost.cycles.max():,})"
    seconds = [f"{value:.2f}" for value in (designing, verifying, printing, compiling)]
    return [
        *seconds,
        *(f"{value:,.2f}" for value in np.array([stepwise, whole]) * 1e6 / len(log)),
        instructions,
    ]


def main(names):
    print(
        "| Kind | States | Design, s | Verify, s | C, s | Numba, s | `step`, us | Log, us | M4F |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
    for name in names or ESTIMATORS:
        # A filter's certificate takes at most 24 states.
        for masses in (1, 4, 11 if "certify" in ESTIMATORS[name] else 14):
            model = chain(masses, ESTIMATORS[name])
            print(f"| {name} | {len(model.states)} | {' | '.join(row(model))} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["RTOBS_CACHE"]:
        main(sys.argv[1:])

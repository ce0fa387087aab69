"""Proven bounds beside simulated lower bounds, for the examples and for variants of the arm.

Exits with 1 if an example misses its target. Takes about two minutes of one core.
"""

import sys
import time

import numpy as np
from common import example

from rtobs.hil.calls import Calls
from rtobs.hil.session import run_on_board
from rtobs.keep_close.run import analyse
from rtobs.keep_close.spec import KeepCloseSpec

# The most for gamma, for its ratio to the lower bound, and for the seconds.
TARGETS = {"robot-arm": (0.004, 2, 60), "lander": (np.inf, 10, 300)}


def arm(drive="torque", filters=True, block=None, **controller):
    spec = example("robot-arm")
    spec["states"]["omega"]["rate"] = f"-10 * sin(theta) - 2 * omega + {drive}"
    spec["controller"] |= controller
    spec["analysis"] = {"filters": filters}
    if block:
        spec["uncertainty"] = {"w": block}
        spec["references"]["r"]["range"] = [-0.8, 0.8]
        del spec["scenarios"]
    return spec


FRICTION = {"kind": "parameter", "input": "omega", "range": [-1, 1]}
CASES = {
    "robot-arm": example("robot-arm"),
    "arm, no shortcut": arm(shortcut=False),
    "arm, float32 firmware at 1 kHz": arm(hold=True),
    "arm, friction +/-50%": arm("torque - w", block=FRICTION),
    "the same, no filters": arm("torque - w", False, FRICTION),
    "arm, delay up to 10 ms": arm("w", block={"kind": "delay", "input": "torque", "longest": 0.01}),
    "lander": example("lander"),
}


def main():
    print("| Case | Output | gamma | Simulated | Ratio | Paper's form | sigma | Envelope |")
    print("|---" * 8 + "|")
    costs, missed = [], []
    for name, spec in CASES.items():
        start = time.process_time()
        outcome = analyse(KeepCloseSpec.parse(spec))
        seconds, found = time.process_time() - start, outcome.summary
        keys = "outputs", "gamma", "gamma_lower", "gamma_paper", "sigma", "envelope"
        most, slack, longest = TARGETS.get(name, [np.inf] * 3)
        for output, gamma, lower, paper, sigma, envelope in zip(
            *(np.atleast_1d(found[key]) for key in keys), strict=True
        ):
            print(
                f"| {name} | {output} | {gamma:.3g} | {lower:.3g} | {gamma / lower:.2f}"
                f" | {f'{paper:.3g}' if paper else 'none'} | {sigma:.3g} | {envelope:.3g} |",
                flush=True,
            )
            if not (found["passed"] and gamma <= min(most, slack * lower) and seconds <= longest):
                missed.append(f"{name}: {output}")
        if name in TARGETS:
            costs.append(f"| {name} | {seconds:.1f} s | {cost(outcome.controller)} |")
    print("\n| Example | Analysis, CPU | Recheck, CPU | Instructions a step, M4F | Flash |")
    print("|---" * 5 + "|", *costs, sep="\n")
    return f"Missed: {', '.join(missed)}" if missed else None


def cost(stored):
    start = time.process_time()
    stored.verify()
    seconds = time.process_time() - start
    calls = [Calls.once("init"), Calls({"step": stored.stimulus(200)})]
    run = run_on_board(stored.program(), calls, "cortex-m4f")
    return f"{seconds:.2f} s | {run.cost('step').instructions.max():,} | {run.flash_bytes:,} bytes"


if __name__ == "__main__":
    sys.exit(main())

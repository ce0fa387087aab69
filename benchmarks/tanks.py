"""Learn the Cascaded Tanks from their first record, and run freely on inputs that it does not have.

RTOBS_DATA=FOLDER python benchmarks/tanks.py

A simulated rig stands in for further records. It models both overflows, and is fitted to the same
record, so the errors below include its own.
"""

import os
import time
from pathlib import Path

import numpy as np
from numba import njit
from scipy.optimize import least_squares

import rtobs

GIVEN, RUNS, FULL = 50, 12, 10.0
LOWEST = 2.7  # The record never goes lower, so the rig is a guess there.


@njit
def rig(values, pump):
    drain, fill, out, gain, leak, seep, caught, offset, upper, lower, idle, top = values
    levels = np.empty(len(pump))
    for k in range(len(pump)):
        levels[k] = min(lower + offset, FULL)
        for _ in range(4):
            root = np.sqrt(max(upper, 1e-3))
            rise = fill * root - out * np.sqrt(max(lower, 1e-3)) + seep * lower
            upper += gain * pump[k] + idle - drain * root + leak * upper
            spilt, upper = max(upper - FULL, 0.0), min(max(upper, 0.0), FULL)
            lower = min(max(lower + rise + caught * spilt, 0.0), top - offset)
    return levels


def fitted_rig(pump, level, rng):
    guess = np.array([0.05, 0.05, 0.05, 0.04, 0, 0, 0.5, 0, 5, 5, 0, FULL + 0.1])
    scales = [0.01] * 4 + [0.002] * 2 + [0.2, 0.5, 1, 1, 0.02, 0.2]
    starts = guess * np.exp(0.2 * rng.normal(size=(12, len(guess))) * (guess < FULL))
    fits = (least_squares(lambda a: rig(a, pump) - level, s, x_scale=scales) for s in starts)
    return min(fits, key=lambda fit: fit.cost).x


def multisines(pump, rng):
    """With the record's spectrum, other phases, and about its range."""
    sizes = abs(np.fft.rfft(pump - pump.mean()))
    while True:
        new = pump.mean() + np.fft.irfft(sizes * np.exp(2j * np.pi * rng.random(len(sizes))))
        if new.min() > 0.3 and new.max() < 6.6:
            yield new


def free_run(design, pump, level):
    is_given = np.arange(len(pump)) < GIVEN
    log = rtobs.log_from_arrays(design.model, np.where(is_given, level, np.nan), pump)
    error = rtobs.estimate(design, log).x[:, 1] - level
    return np.sqrt(np.mean(error[~is_given & (level > LOWEST)] ** 2))


def main():
    if "RTOBS_DATA" not in os.environ:
        print("Skipped: RTOBS_DATA does not name the folder of recordings.")
        return
    model = rtobs.Model.load(Path(__file__).parent / "recorded" / "tanks.toml")
    log, rng = (
        rtobs.read_log(model, Path(os.environ["RTOBS_DATA"]) / "tanks.csv"),
        np.random.default_rng(0),
    )
    pump, level, started = log.u[:, 0].copy(), log.y[:, 0], time.process_time()
    fit = rtobs.tune(model, log)
    seconds, values = time.process_time() - started, fitted_rig(pump, level, rng)
    inputs = [new for new, _ in zip(multisines(pump, rng), range(RUNS), strict=False)]
    errors = [free_run(fit.design, new, rig(values, new)) for new in inputs]
    (term,) = fit.learned.terms
    print(f"Learned in {seconds:.0f} CPU seconds")
    held, without = term.error_with["level"], term.error_without["level"]
    print(f"Blocks left out: {held:.3f} V, or {without:.3f} V without the network")
    print(f"Free run on the record that it learned: {free_run(fit.design, pump, level):.3f} V")
    print(f"The rig on that record: {np.std(rig(values, pump) - level):.3f} V")
    print(f"Free runs against the rig: {np.mean(errors):.3f} V, at worst {max(errors):.3f} V")


if __name__ == "__main__":
    main()

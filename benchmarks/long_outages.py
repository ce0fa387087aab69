"""The `ins` example at rest through long outages: float32 with its short cuts against float64.

The fixes come without delay here, and every sample is used.
"""

import numpy as np
from common import example

import rtobs
from rtobs.designs.designer import build
from rtobs.logs.log import Log

BEFORE = AFTER = 20_000  # Steps.
FIXES, ALL = slice(6), slice(None)


def runtime(**estimator):
    spec = example("ins")
    spec["estimator"] |= estimator
    for sensor in spec["sensors"].values():
        sensor |= {"delay": 0, "gate": False}
        sensor.pop("gate_timeout", None)
    return rtobs.Runtime(build(rtobs.Model.from_dict(spec)))


def at_rest(model, lost, steps):
    rng, rows = np.random.default_rng(0), np.arange(BEFORE + steps + AFTER)
    u = [0, 0, 0, 0, 0, 9.81, 1] + model.noise.input_std * rng.normal(size=(len(rows), 7))
    noise = np.repeat([0.3, 0.05, 0.5, 0.02], [3, 3, 1, 3]) * rng.normal(size=(len(rows), 10))
    y = np.r_[np.zeros(8), 0.4, -0.9] + noise
    y[rows[:, None] % model.sensor_every > 0] = np.nan
    y[BEFORE : BEFORE + steps, lost] = np.nan
    return Log(model.dt * rows, u, y, np.full((len(rows), len(model.x)), np.nan))


def main():
    exact = runtime(precision="float64", covariance="factored")
    singles = runtime(), runtime(covariance="factored", jacobian="exact")
    print("The largest error of a standard deviation\n")
    print("| Lost | Minutes | With the short cuts | Without |\n|---|---|---|---|")
    for name, lost, minutes in (("Fixes", FIXES, 25), ("All", ALL, 5), ("All", ALL, 25)):
        log, stds = at_rest(exact.model, lost, round(60 * minutes / exact.model.dt)), []
        for each in (exact, *singles):
            each.reset()
            stds.append(each.run(log, details=True).std)
        errors = (f"{abs(std / stds[0] - 1).max():.1%}" for std in stds[1:])
        print(f"| {name} | {minutes} | {' | '.join(errors)} |")


if __name__ == "__main__":
    main()

"""Tune on public recordings, beside our own prototypes. See docs/reference/accuracy.md.

RTOBS_DATA=FOLDER python benchmarks/recordings.py [emps] [battery] [uwb] [emps-learned] [cell]
"""

import os
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from rtobs.designs.designer import tune
from rtobs.designs.runtime import estimate
from rtobs.logs.reading import read_log
from rtobs.model.model import Model


def distance(design, log, states, first_row, initial=None):
    """The RMS length of the error in these states."""
    columns = [design.model.states.index(name) for name in states]
    error = (estimate(design, log, initial).x - log.truth)[first_row:, columns]
    return np.sqrt(np.nanmean((error**2).sum(axis=1)))


def emps(design, log):
    return distance(design, log, ["load"], 200)


def uwb(design, log):
    return distance(design, log, ["x", "y"], round(10 / design.model.dt))


def battery(design, log):
    """Percentage points: the mean of two wrong starts, and the second with 50 mA either way."""
    late, settled = log[int(0.3 * len(log)) :], round(300 / design.model.dt)
    cases = [(log, 0.7), *((replace(late, u=late.u + bias), 0.5) for bias in (0, 0.05, -0.05))]
    return 100 * np.mean([distance(design, a, ["soc"], settled, {"soc": g}) for a, g in cases])


def cell(design, log):
    return 100 * distance(design, log, ["soc"], round(300 / design.model.dt))


def reading(model, path):
    """A log of the cell has a row for each second, which the battery's spec takes ten times."""
    if (model.name, path.stem[:4]) != ("battery", "cell"):
        return read_log(model, path)
    rows = np.repeat(np.genfromtxt(path, delimiter=",", names=True), round(1 / model.dt))
    columns = {name: rows[name] for name in ("current", "voltage", "soc")}
    return read_log(model, columns | {"t": model.dt * np.arange(len(rows))})


def cycles(number):
    return " ".join(f"cell_{t}C_{number}" for t in ("25", "10", "0", "minus10", "minus20"))


# The score, the logs to tune on, the logs to score on, and the prototype's figure.
STUDIES = {
    "emps": (emps, "emps", "emps", "19.96 N"),
    "battery": (battery, "battery_cycle1", "battery_us06", "0.69 points"),
    "battery:2": (battery, "battery_cycle1", "cell_25C_2", "0.97 points, on other cycles"),
    "battery:both": (battery, "battery_cycle1 battery_us06", "cell_25C_2", "none"),
    "uwb": (uwb, "uwb", "uwb", "0.062 m"),
    "emps-learned": (emps, "emps", "emps", "17.6 N (our prototype)"),
    "cell": (cell, cycles(1), cycles(2), "1.53 points (our prototype)"),
}


def main():
    if "RTOBS_DATA" not in os.environ:
        print("Skipped: RTOBS_DATA does not name the folder of recordings.")
        return
    data = Path(os.environ["RTOBS_DATA"])
    print("| Log | Kind | Certified | Spec's values | Tuned | Prototype | CPU seconds |")
    print("|---|---|---|---|---|---|---|")
    for name in sys.argv[1:] or STUDIES:
        score, tuned_on, scored_on, prototype = STUDIES[name]
        model = Model.load(Path(__file__).parent / "recorded" / f"{name.partition(':')[0]}.toml")
        started = time.process_time()
        fit = tune(model, [data / f"{stem}.csv" for stem in tuned_on.split()])
        seconds = time.process_time() - started
        logs = [reading(model, data / f"{stem}.csv") for stem in scored_on.split()]
        before, after = (
            f"{np.mean([score(design, log) for log in logs]):.4g}"
            for design in (fit.before, fit.design)
        )
        certified = "yes" if fit.design.verify() else "no"
        cells = (
            name,
            fit.design.estimator.kind,
            certified,
            before,
            after,
            prototype,
            f"{seconds:.0f}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

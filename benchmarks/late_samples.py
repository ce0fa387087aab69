"""The `ins` example with late, poor, glitching and uneven samples, beside an exact NumPy filter.

Each figure is an RMS error over several simulated flights of 40 s, divided by the baseline's.
"""

import sys
from pathlib import Path

import numpy as np

from rtobs.designs.designer import design
from rtobs.designs.runtime import Runtime
from rtobs.simulation.simulator import Simulator
from rtobs.targets.comparison import board_cost

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.flights import PARTS, exact_flight, flight_errors, ins, with_glitches

FLIGHTS = 4


def compare(title, model, logs, ours, baseline):
    errors = [[flight_errors(model, run(log), log) for log in logs] for run in (ours, baseline)]
    ratios = np.sqrt(np.divide(*np.mean(np.square(errors), axis=1)))
    print(f"| {title} | " + " | ".join(f"{ratio:.3f}" for ratio in ratios) + " |", flush=True)


def main():
    print(f"| Flights | {' | '.join(PARTS)} |\n|---|---|---|---|")
    for title, keys in (
        ("Accuracy varies tenfold", {}),
        ("A delay of 0.1 to 0.3 s", {"varying_delay": True}),
        ("Stamps 5 to 35 ms apart", {"uneven": True}),
    ):
        model = ins(**keys)
        estimator, logs = Runtime(design(model)), [*map(Simulator(model).run, range(FLIGHTS))]

        def ours(log, estimator=estimator):
            estimator.reset()
            return estimator.run(log).x

        how = "behind" if "runner" in estimator.state.dtype.names else "replay"
        compare(f"{title} ({how})", model, logs, ours, lambda log: exact_flight(log)[0])
        for offset in () if keys else ((20, 0), (12, 16)):
            title = f"A glitch of {offset} m for 3 s, over our flight without it"
            compare(
                title, model, logs, lambda log, o=offset: ours(with_glitches(log, [20], o)), ours
            )
    for how in ("auto", "replay"):
        cost = board_cost(design(ins(late_samples=how)))
        print(f"\nlate_samples = {how}: {cost.cycles:,.0f} cycles, {cost.ram_bytes:,} bytes of RAM")


if __name__ == "__main__":
    main()

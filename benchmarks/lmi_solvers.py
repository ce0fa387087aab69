"""The barrier method and CVXPY (Clarabel) on the same matrix inequalities.

Each is the last one that the search for an observer's certificate solves, for a random stable
system with sector-bounded channels. Both solvers start from that description and end within 0.1% of
the least cost; the barrier method is charged for the whole search, CVXPY for one solve. Times are
the least CPU time of three runs, without CVXPY's import.
"""

import time
from functools import partial
from unittest.mock import patch

import numpy as np

from rtobs.proofs import lmi, lyapunov
from rtobs.proofs.dissipation import Step

SIZES = (3, 4), (6, 16), (15, 16), (6, 48)
TOLERANCE = 1e-3


def random_step(states, channels):
    rng = np.random.default_rng(0)
    move = rng.normal(size=(states, states))
    move *= 0.8 / abs(np.linalg.eigvals(move)).max()
    pushes = rng.normal(0, 0.2 / channels, (states, channels))
    arguments = np.zeros((channels, 2 * states + channels))
    arguments[:, :states] = rng.normal(0, states**-0.5, (channels, states))
    return Step(
        np.c_[move, pushes, np.eye(states)], arguments, np.zeros(channels), np.ones(channels)
    )


def timed(work):
    times = []
    for _ in range(3):
        start, result = time.process_time(), work()
        times.append(time.process_time() - start)
    return min(times), result


def main():
    print("| States | Channels | Barrier | CVXPY | Ratio of times | Ratio of costs |")
    print("|---|---|---|---|---|---|")
    for size in SIZES:
        with patch.object(
            lyapunov, "minimise", wraps=partial(lmi.minimise, tolerance=TOLERANCE)
        ) as spy:
            ours, _ = timed(partial(lyapunov.find_cycle, [random_step(*size)], 0.9))
        cost, required, start = spy.call_args.args
        with patch.object(lmi, "_MOST_CVXPY_ENTRIES", np.inf):
            theirs, best = timed(partial(lmi.solve_with_cvxpy, cost, required))
        excess = cost @ lmi.minimise(cost, required, start, TOLERANCE) / (cost @ best)
        print(
            f"| {size[0]} | {size[1]} | {ours:.2g} s | {theirs:.2g} s | {theirs / ours:.2g}"
            f" | {excess:.4f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

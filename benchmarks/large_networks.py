"""CPU time to certify a large network: the search, and then the exact check of the design.

Each network is the pendulum's linear gain plus random dense layers, which move that gain by about
a third.
"""

import time
from itertools import pairwise

import numpy as np
from common import header, row
from pendulum import MODEL

import rtobs
from rtobs.designs.designer import build
from rtobs.networks.importing import network_from_arrays

GAIN = np.array([[50.0], [1250.0], [15625.0]])
CASES = [([16], ""), ([128], "5"), ([64, 64], "30")]


def random_network(widths, biased):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=(b, a)) / np.sqrt(a) for a, b in pairwise([1, *widths, 3])]
    weights[0] *= 100
    reach = np.linalg.multi_dot([np.eye(3), *(abs(matrix) for matrix in weights[::-1])])
    weights[-1] *= 0.35 * GAIN / reach
    biases = [0.1 * biased * rng.normal(size=len(matrix)) for matrix in weights]
    return network_from_arrays(weights, biases, "tanh", GAIN)


if __name__ == "__main__":
    header("Neurons", "Biases", "Search and check, CPU s", "Target", "verify, CPU s", "Decay, 1/s")
    for widths, target in CASES:
        for biased in (False, True):
            estimator = {"network": random_network(widths, biased)}
            model = rtobs.Model.from_dict(MODEL | {"estimator": estimator})
            started = time.process_time()
            design = build(model)
            built = time.process_time()
            rate = design.verify().decay_rate
            seconds = f"{built - started:.1f}", target, f"{time.process_time() - built:.1f}"
            row(widths, "yes" if biased else "no", *seconds, f"{rate:.1f}")

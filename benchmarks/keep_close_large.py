"""CPU time of keep-close on six coupled axes: 12 states, with a delay at each of the 6 commands.

Takes about four minutes of one core.
"""

import time

import numpy as np

from rtobs.keep_close.run import analyse
from rtobs.keep_close.spec import KeepCloseSpec
from rtobs.networks.network import Network

AXES = 6


def main():
    spec = {"references": {}, "states": {}, "ideal": {}, "uncertainty": {}}
    for k in range(AXES):
        spec["references"][f"r{k}"] = {"range": [-1, 1]}
        spec["states"][f"p{k}"] = {"rate": f"v{k}", "range": [-5, 5]}
        spec["states"][f"v{k}"] = {"rate": f"w{k} + 0.1 * p{(k + 1) % AXES}", "range": [-9, 9]}
        spec["ideal"][f"u{k}"] = f"4 * (r{k} - p{k}) - 3 * v{k}"
        spec["uncertainty"][f"w{k}"] = {"kind": "delay", "input": f"u{k}", "longest": 0.01}
    gains = np.hstack([np.kron(np.eye(AXES), [[-4.01, -3]]), 4 * np.eye(AXES)])
    start = time.process_time()
    outcome = analyse(
        KeepCloseSpec.parse({"name": "axes", "dt": 0.01, **spec}), Network(output=gains)
    )
    analysed = time.process_time()
    outcome.controller.verify()
    print(
        f"{len(outcome.controller.certificate.proofs)} inequalities: analysis"
        f" {analysed - start:.0f} s, recheck {time.process_time() - analysed:.0f} s;"
        f" passed: {outcome.summary['passed']}"
    )


if __name__ == "__main__":
    main()

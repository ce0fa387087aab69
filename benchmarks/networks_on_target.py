"""Neural observers on the reference chip, beside the C that CasADi prints for the same step.

The weights are random, except in the last row: a trained design, which also has filter states.
Each row is what `rtobs compare DESIGN --backend all` gives.
"""

import numpy as np
from pendulum import MODEL
from scipy.linalg import block_diag

import rtobs
from rtobs.designs.designer import build
from rtobs.networks.network import Layer, Network
from rtobs.targets.backend_comparison import compare_backends

MOST_FOR_CASADI = 64  # Neurons. Its straight-line code for more takes many minutes to compile.


def networks(gain):
    rng = np.random.default_rng(0)

    def network(*weights):
        layers = [Layer(weights=w, activation="tanh") for w in (1000 * weights[0], *weights[1:-1])]
        return Network(layers=layers, output=np.hstack([gain, 1e-4 * gain * weights[-1]]))

    def dense(*widths):
        shapes = zip((*widths, 3), (1, *widths), strict=True)
        return network(*(rng.normal(size=shape) / np.sqrt(shape[1]) for shape in shapes))

    middle, last = (block_diag(*rng.normal(size=(3, *shape))) for shape in ((2, 3), (1, 2)))
    return {
        "Three 1-3-2-1 networks": network(rng.normal(size=(9, 1)), middle, last),
        "1-4-3": dense(4),
        "1-16-16-3": dense(16, 16),
        "1-64-3": dense(64),
        "1-128-128-3": dense(128, 128),
    }


def designs():
    linear = build(rtobs.Model.from_dict(MODEL | {"estimator": {"kind": "luenberger"}}))
    for name, network in networks(linear.estimator.network.output).items():
        yield name, linear.changed(estimator=linear.estimator.changed(network=network))
    asked = {"kind": "neural", "hidden": [16, 16], "activation": "tanh"}
    yield "`hidden = [16, 16]`", build(rtobs.Model.from_dict(MODEL | {"estimator": asked}))


def main():
    print("| Network, tanh | Cycles | Bound | Flash | CasADi's cycles | Its flash |")
    print("|---|---|---|---|---|---|")
    for name, design in designs():
        is_small = sum(design.estimator.network.widths) <= MOST_FOR_CASADI
        ours, *peers = compare_backends(design, ["all"] * is_small).costs.values()
        cells = [ours.cycles, ours.bound_cycles, ours.flash_bytes]
        cells += [figure for peer in peers for figure in (peer.cycles, peer.flash_bytes)]
        print(f"| {name} | {' | '.join(f'{cell:,.0f}' for cell in cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""The worst step on each emulated core, stress inputs included, in modelled cycles.

First come the stored designs of the tests, then every kind on plants that nothing was tuned to.
Name kinds to time only those, on those plants.
"""

import sys
from itertools import pairwise
from pathlib import Path

import rtobs
from rtobs.designs.designer import build
from rtobs.targets.comparison import board_cost

STORED = Path(__file__).parent.parent / "tests" / "stored"
BOARDS = ["cortex-m4f", "cortex-m7", "cortex-m33", "cortex-m0plus", "rv32imc"]
KINDS = ["luenberger", "neural", "adaptive", "ekf", "mhe"]


def state(rate, noise_std, low, high):
    middle = (low + high) / 2
    return {"rate": rate, "noise_std": noise_std, "range": [low, high], "initial": middle}


JOINT = {
    "name": "flexible_joint",
    "dt": 0.002,
    "inputs": {"torque": {"range": [-2, 2]}},
    "define": {"spring": "1.8 * (motor - link)"},
    "states": {
        "motor": state("speed", 0, -4, 4),
        "speed": state("21.6 * torque - 27 * spring - 1.25 * speed", 0.5, -30, 30),
        "link": state("swing", 0, -4, 4),
        "swing": state("10.8 * spring - 3.33 * sin(link) - 0.4 * tanh(swing)", 0.5, -30, 30),
    },
    "sensors": {
        "encoder": {"measures": "motor", "noise_std": 0.002},
        "gyro": {"measures": "swing", "noise_std": 0.02},
    },
}
NODES = ["chip", "case", "board", "sink", "air", "wall"]
HEAT = {
    "name": "heat_path",
    "dt": 0.1,
    "inputs": {"power": {"range": [0, 20]}},
    "states": {
        node: state(f"{inflow} - {k} * ({node} - {onward}){loss}", 0.05, 0, 120)
        for node, inflow, onward, k, loss in zip(
            NODES,
            ["0.5 * power", *(f"0.3 * ({a} - {b})" for a, b in pairwise(NODES))],
            [*NODES[1:], "20"],
            [0.9, 0.5, 0.4, 0.3, 0.2, 0.1],
            ["", "", "", " - 2e-11 * ((sink + 273) ** 4 - 293 ** 4)", "", ""],
            strict=True,
        )
    },
    "sensors": {f"at_{node}": {"measures": node, "noise_std": 0.2} for node in NODES[1::2]},
}


def row(name, design):
    cells = (f"{board_cost(design, board, steps=40).cycles:,.0f}" for board in BOARDS)
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main(kinds):
    print(f"| Design | {' | '.join(BOARDS)} |\n|---|{'---|' * len(BOARDS)}")
    for path in [] if kinds else sorted(STORED.glob("*.json")):
        row(path.stem, path)
    for kind in kinds or KINDS:
        for plant in (JOINT, HEAT):
            model = rtobs.Model.from_dict(plant | {"estimator": {"kind": kind}})
            row(f"`{kind}`, {plant['name'].replace('_', ' ')}", build(model))


if __name__ == "__main__":
    main(sys.argv[1:])

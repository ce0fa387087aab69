"""What each stored file gives and costs. To record new costs: python tests/support/recorded.py

The files in tests/stored/ are never regenerated once released: they stand for users' own.
"""

from pathlib import Path

from rtobs.targets.comparison import DEFAULT_BOARD, board_cost

STORED = Path(__file__).parent.parent / "stored"
COSTS = STORED / "costs.txt"
FILES = sorted(STORED.glob("*.json"))
STEPS = 40
BOARDS = {"fixed32": "cortex-m0plus"}  # Integer code is for cores with no FPU.


def measured_costs(path):
    """On an emulated core, the Cortex-M4F unless listed. The run must also match Python bit for
    bit, and the bound over all paths must be close above its worst step."""
    cost = board_cost(path, BOARDS.get(path.stem, DEFAULT_BOARD), steps=STEPS)
    assert cost.cycles <= cost.bound_cycles <= 1.5 * cost.cycles, cost
    return [int(cost.cycles), cost.flash_bytes, cost.ram_bytes]


def recorded_costs():
    rows = (line.split() for line in COSTS.read_text().splitlines()[1:])
    return {name: [int(figure) for figure in figures] for name, *figures in rows}


if __name__ == "__main__":
    rows = [["file", "cycles", "flash", "RAM"]]
    rows += [[path.stem, *measured_costs(path)] for path in FILES]
    COSTS.write_text("".join("{:24}{:>12}{:>8}{:>8}\n".format(*row) for row in rows))
    print(COSTS.read_text())

"""The stored designs of the tests on each emulated core: the worst step, stress inputs included."""

from pathlib import Path

from rtobs.targets.comparison import board_cost

STORED = Path(__file__).parent.parent / "tests" / "stored"
BOARDS = ["cortex-m4f", "cortex-m7", "cortex-m33", "cortex-m0plus", "rv32imc"]

if __name__ == "__main__":
    print("Cycles, modelled\n")
    print(f"| Design | {' | '.join(BOARDS)} |\n|---|{'---|' * len(BOARDS)}")
    for path in sorted(STORED.glob("*.json")):
        costs = (board_cost(path, board, steps=40) for board in BOARDS)
        cells = (f"{cost.cycles:,.0f}" for cost in costs)
        print(f"| {path.stem} | {' | '.join(cells)} |", flush=True)

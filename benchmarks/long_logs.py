"""Time and peak memory of `rtobs estimate` as the log grows. Unix only.

python benchmarks/long_logs.py [MOST_ROWS]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from rtobs.designs.designer import build
from rtobs.logs.writing import write_columns
from rtobs.model.model import Model
from rtobs.targets.catalogue import EXAMPLES

PIECE = 100_000


def pieces(model, rows):
    """Six columns at full precision, with jittered stamps."""
    rng = np.random.default_rng(0)
    for first in range(0, rows, PIECE):
        steps = np.arange(first, min(first + PIECE, rows))
        t = (steps + rng.uniform(-0.1, 0.1, len(steps))) * model.dt
        yield {"t": t} | {name: np.sin(t + k) for k, name in enumerate(model.signals)}


def measure(*arguments):
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "rtobs", *arguments], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("rtobs estimate failed.")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, megabytes


def main():
    most = int(sys.argv[1]) if sys.argv[1:] else 10_000_000
    model = Model.load(EXAMPLES / "motor.toml")
    with tempfile.TemporaryDirectory() as folder:
        design, log, output = (Path(folder, name) for name in ("d.json", "log.csv", "out.csv"))
        build(model).save(design)
        print("| Rows | File (MB) | Seconds | CPU seconds | Peak memory (MB) |")
        print("|---|---|---|---|---|")
        for rows in (1000, most // 10, most):
            write_columns(log, pieces(model, rows))
            for _ in range(2 if rows == 1000 else 1):  # The first run compiles.
                wall, cpu, memory = measure("estimate", design, log, "-o", output)
            size = log.stat().st_size / 1e6
            print(
                f"| {rows:,} | {size:,.1f} | {wall:.1f} | {cpu:.1f} | {memory:,.0f} |", flush=True
            )


if __name__ == "__main__":
    main()

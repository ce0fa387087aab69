"""The `ahrs` example beside VQF on trials of BROAD. See docs/reference/accuracy.md.

RTOBS_DATA=FOLDER python benchmarks/attitude.py [TRIAL]...

Each trial, or each of those named, is scored after tuning on all the others.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
from scipy.spatial.transform import Rotation

import rtobs
from rtobs.targets.catalogue import EXAMPLES


def degrees(quaternions, log, scored):
    """The RMS angle from the truth."""
    rows = scored & np.isfinite(log.truth[:, :4]).all(axis=1)
    estimate, truth = (
        Rotation.from_quat(q[rows, :4], scalar_first=True) for q in (quaternions, log.truth)
    )
    return np.degrees(np.sqrt(np.mean((estimate * truth.inv()).magnitude() ** 2)))


def peers(log, dt):
    """VQF with its own defaults, live and offline."""
    import vqf

    signals = [np.ascontiguousarray(part) for part in np.hsplit(log.u, 3)]
    return vqf.VQF(dt).updateBatch(*signals)["quat9D"], vqf.offlineVQF(*signals, dt)["quat9D"]


def main():
    if "RTOBS_DATA" not in os.environ:
        print("Skipped: RTOBS_DATA does not name the folder of recordings.")
        return
    model, table = rtobs.Model.load(EXAMPLES / "ahrs.toml"), []
    found = sorted(Path(os.environ["RTOBS_DATA"]).glob("broad_*.csv"))
    paths = {path.stem.removeprefix("broad_"): path for path in found}
    logs = {trial: rtobs.read_log(model, path) for trial, path in paths.items()}
    print("| Trial | VQF | Untuned | Tuned | Offline VQF | Tuned and smoothed | CPU seconds |")
    print("|---|---|---|---|---|---|---|")
    for trial in sys.argv[1:] or paths:
        path, log = paths[trial], logs[trial]
        started = time.process_time()
        fit = rtobs.tune(model, [other for other in logs.values() if other is not log])
        seconds = time.process_time() - started
        untuned, tuned = (rtobs.estimate(design, log).x for design in (fit.before, fit.design))
        smoothed = rtobs.estimate(fit.design, log, smooth=True).x
        live, offline = peers(log, model.dt)
        scored = pl.read_csv(path, columns=["scored"])["scored"].to_numpy() > 0
        table.append([degrees(q, log, scored) for q in (live, untuned, tuned, offline, smoothed)])
        cells = " | ".join(f"{error:.2f}" for error in table[-1])
        print(f"| {trial} | {cells} | {seconds:.0f} |", flush=True)
    print(f"| Mean | {' | '.join(f'{error:.2f}' for error in np.mean(table, axis=0))} | |")


if __name__ == "__main__":
    main()

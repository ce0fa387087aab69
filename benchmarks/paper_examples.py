"""RMSE of the neural observer paper's three examples, beside baselines, on the emulated M4F."""

import json
import tempfile
import time
from pathlib import Path

from common import header, row

import rtobs


def main():
    for name in ("x29", "pendulum-paper", "vehicle"):
        with tempfile.TemporaryDirectory() as folder:
            started = time.process_time()
            passed = rtobs.demo(name, folder).passed
            seconds = time.process_time() - started
            accuracy = json.loads(Path(folder, "report.json").read_text())["accuracy"]
            longest = rtobs.Design.load(Path(folder, "design.json")).estimator.paper.longest.step
        header(name, *accuracy["rmse"])
        for title, errors in (
            {"Neural observer": accuracy["rmse"]} | accuracy["baseline_rmse"]
        ).items():
            row(title, *(f"{error:.3g}" for error in errors.values()))
        print(f"\nPassed: {passed}. Largest certified dt: {longest:g} s.")
        print(f"The demo took {seconds:.0f} s of CPU.")


if __name__ == "__main__":
    main()

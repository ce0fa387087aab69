"""The examples' own sizes and reports. Training is covered by the pendulum alone, to save time."""

import json
import tomllib

import pytest

import rtobs
from rtobs.designs.designer import build
from rtobs.targets.catalogue import EXAMPLES
from rtobs.targets.hil import run_hil

CASES = {
    "x29": ([3, 3, 3], "Kalman filter"),
    "pendulum-paper": ([9, 6], "Gain-scheduled Luenberger observer"),
    "vehicle": ([6, 6, 6], "Unknown-input observer"),
}


@pytest.mark.parametrize("name", CASES)
def test_an_example_passes_on_the_target_beside_its_baseline(name, tmp_path):
    widths, baseline = CASES[name]
    spec = tomllib.loads((EXAMPLES / f"{name}.toml").read_text())
    spec["estimator"]["train"] = name == "pendulum-paper"
    spec["simulation"]["duration"] = 4.0
    design = build(rtobs.Model.from_dict(spec))
    assert design.estimator.network.widths == widths
    assert design.estimator.paper.continuous
    assert run_hil(design, tmp_path).passed
    accuracy = json.loads((tmp_path / "report.json").read_text())["accuracy"]
    last = design.model.states[-1]
    assert (
        accuracy["rmse"][last]
        < (1.05 if name == "x29" else 0.8) * accuracy["baseline_rmse"][baseline][last]
    )
    assert "Trajectories" in (tmp_path / "report.html").read_text()

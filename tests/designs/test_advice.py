import pytest

from rtobs.designs.advice import savings
from rtobs.designs.designer import build
from rtobs.model.model import Model
from rtobs.targets.hil import run_hil


def swinging(estimator, delay=0.0, **keys):
    spec = {
        "name": "swing",
        "dt": 0.01,
        "states": {"x": {"rate": "v"}, "v": {"rate": "-sin(x) - v", "noise_std": 0.1}},
        "sensors": {"camera": {"measures": "x", "noise_std": 0.1, "delay": delay}},
        "estimator": estimator,
    }
    return build(Model.from_dict(spec | keys))


def test_a_filter_that_misses_its_budgets_is_told_of_its_delay_and_sub_steps():
    replaying = {"kind": "ekf", "late_samples": "replay"}  # Otherwise a delay costs no time.
    design = swinging(replaying, 0.05, substeps=4, budget={"latency_us": 1, "ram_bytes": 8})
    latency, ram = run_hil(design, steps=20).failures
    assert "`sensors.camera.delay` from 5" in latency and "`substeps` from 4" in latency
    assert '"behind"' in latency and '"behind"' not in ram
    assert "delay" in ram and "substeps" not in ram and "2 states" in ram
    assert "[estimator]" not in latency + ram


@pytest.mark.parametrize(
    ("estimator", "keys"),
    [
        ({"kind": "mhe"}, "`horizon` under"),
        ({"kind": "mhe", "iterations": 3}, "`horizon` or `iterations` under"),
    ],
)
def test_only_keys_that_act_on_the_design_are_named(estimator, keys):
    advice = ", ".join(savings(swinging(estimator), of_time=True))
    assert advice.startswith(f"shrink {keys}") and "delay" not in advice

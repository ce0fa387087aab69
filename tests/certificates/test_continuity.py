import pytest

import rtobs
from rtobs.designs.designer import build
from rtobs.estimators.observer.certify import certify
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.proofs.continuity import is_continuous

KINKS = [
    "x if x > 0 else 0.3 * x",
    "x - 0.1 if x > 0.1 else (x + 0.1 if x < -0.1 else 0)",
    "x if abs(x) < 1 else sign(x)",
    "0.3 * x if x <= 3 else 0.9",
    "sign(x) * x**2",
    "(x > 0) * x * u",
    "sin(x) if x > y else sin(y)",
    "5 * (x - y - 0.2) if x - y > 0.2 else 0",
    "x - u if x > u else 0",
    "(1 - x) * (1 + x) if -1 < x < 1 else 0",
]
JUMPS = [
    "sign(x)",
    "x if x > 1e-9 else 0",
    "x + 1e-9 if x > 0 else 0",
    "x if abs(x) < 1 else 1",
    "(x > 0) * (x != 0)",
    "1 if x == 0 else 0",
    "x if x > 0 and y > 0 else 0",
    "x if x > u else 0",
    "x if x * x > 1 else 0",
    "x if sin(x) > 0 else 0",
    "floor(x) * x",
    "5 if abs(x - 25) < 0.1 else 0",
    "5 if x - 25 < 0.1 else 0",
    "5 if (x - 20) / 3 > 0.1 else 0",
    "5 if x - 25 > 0.1 and x - 20 > 5.1 else 0",
    "5 if x - 25 >= 0.1 and x > 25.1 else 0",
    "(sign(x) - sign(x - 5)) * x * (x - 5) * floor(x)",
    "x * atan2(y, x) if x < 0 else 0",
]


def model_with(term, **state):
    states = {"x": {"rate": f"-x - ({term})", "noise_std": 0.1, **state}, "y": {"rate": "-y"}}
    sensors = {"probe": {"measures": "x", "noise_std": 0.01}}
    spec = {"name": "kink", "dt": 0.01, "inputs": {"u": {}}, "states": states, "sensors": sensors}
    return rtobs.Model.from_dict(spec | {"estimator": {"kind": "luenberger"}})


@pytest.mark.parametrize("term", KINKS + JUMPS)
def test_kinks_are_told_from_jumps(term):
    model = model_with(term)
    box = ObservedPlant(model_with("0")).box
    assert is_continuous(model.dynamics.equations[0], set(model.x), box) == (term in KINKS)


def test_a_certificate_that_took_a_kink_for_a_jump_still_holds():
    design = build(model_with(KINKS[0], range=[-2, 2]))
    old = certify(ObservedPlant(design.model, kinks=False), design.estimator.network)
    stored = type(old).parse(old.model_dump(exclude={"kinks"}))
    by_size = design.estimator.changed(certificate=stored).verify(design.model)
    assert design.verify().error_bounds["x"] < by_size.error_bounds["x"]

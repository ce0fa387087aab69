import pytest

from rtobs.designs.designer import build
from rtobs.estimators.estimator import unused_keys
from support.specs import model_of


def lag(kind, state=None, **sensor):
    states = {"x": {"rate": "-x", "noise_std": 0.1} | (state or {})}
    return model_of(states, {"y": {"measures": "x"} | sensor}, estimator={"kind": kind})


def test_an_observer_with_hubers_loss_is_designed_and_says_that_it_has_none():
    design = build(lag("luenberger", loss="huber"))
    assert design.verify() and "does not use the `loss` of y" in design.notes[0]


@pytest.mark.parametrize(
    ("kind", "keys", "named"),
    [
        ("neural", {"loss": "huber"}, ["loss"]),
        ("adaptive", {"state": {"bounds": [0, 1]}}, ["bounds"]),
        ("ekf", {"huber_threshold": 2.0}, ["huber_threshold"]),
        ("mhe", {"noise_bound": 0.1}, ["noise_bound"]),
        ("ekf", {"loss": "huber", "huber_threshold": 2.0, "state": {"bounds": [0, 1]}}, []),
        ("luenberger", {"noise_bound": 0.1}, []),
    ],
)
def test_each_key_that_a_kind_does_not_act_on_is_named(kind, keys, named):
    assert [note.split("`")[1] for note in unused_keys(lag(kind, **keys))] == named

"""Files that users stored must keep opening, and their code must never grow unnoticed."""

import numpy as np
import pytest

import rtobs
from rtobs.estimators.estimator import KINDS
from rtobs.targets.stored import load_stored
from support.recorded import FILES, STORED, measured_costs, recorded_costs


def test_every_kind_has_a_stored_design():
    stored = [load_stored(path) for path in FILES]
    assert {d.estimator.kind for d in stored if isinstance(d, rtobs.Design)} >= set(KINDS)


@pytest.mark.parametrize("path", sorted(STORED.rglob("*.json")), ids=lambda path: path.stem)
def test_it_opens_whole_and_still_verifies(path):
    stored = load_stored(path)
    assert (stored.verify() is None) == path.stem.endswith("uncertified")
    if isinstance(stored, rtobs.Design):
        # The file beside it has a short log, and what the design made of it when it was stored.
        expected = np.genfromtxt(
            path.with_suffix(".csv"), delimiter=",", names=True, deletechars=""
        )
        x = rtobs.estimate(stored, path.with_suffix(".csv")).x
        then = np.column_stack([expected[name] for name in stored.model.states])
        np.testing.assert_allclose(x, then, rtol=1e-4, atol=1e-4 * abs(then).max())


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_its_cycles_flash_and_ram_have_not_grown(path):
    now, before = measured_costs(path), recorded_costs()[path.stem]
    assert all(a <= b for a, b in zip(now, before, strict=True)), f"{before} became {now}"

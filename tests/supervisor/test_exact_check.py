"""Edited numbers and edited models must not pass."""

import copy
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtobs.base.errors import CheckFailed, InputError
from rtobs.estimators.supervisor.supervised import Supervisor
from rtobs.model.model import Model
from support.supervised import SPECS, bicycle, certified


def edited(name, path, change):
    model, supervisor, _ = certified(name)
    data = entry = json.loads(supervisor.model_dump_json(exclude_none=True))
    for key in path[:-1]:
        entry = entry[key]
    entry[path[-1]] = change(entry[path[-1]])
    return Supervisor.parse(data).verify(model)


def times(factor):
    return lambda value: (factor * np.array(value)).tolist()


@pytest.mark.parametrize("name", SPECS)
def test_the_stored_form_proves_the_same_claim(name):
    assert edited(name, ["contraction"], float) == certified(name)[2]


@pytest.mark.parametrize(
    ("path", "change", "cause"),
    [
        (["contraction"], times(0.9), "breaks its matrix inequality"),
        (["stages", 0, "gain"], times(0.9), "correction by east in phase 0 breaks"),
        (["stages", 1, "gain"], times(1e39), "too large a gain"),
        (["stages", 3, "weight"], times(1.1), "correction by compass in phase 0"),
        (["stages", 0, "weight"], times(-1), "not positive"),
        (["stages", 3, "multipliers"], times(0.5), "prediction in phase 0 breaks"),
        (["step", "noise_scale"], times(1.2), "breaks"),
        (["sensors", 1, "noise_scale"], times(1.2), "north"),
        (
            ["step", "slopes", "ellipsoids", 0, "whitener"],
            times(1.001),
            "slope of states.x by head",
        ),
        (["step", "slopes", "ellipsoids", 0, "whitener"], times(0), "enclosure"),
        (["step", "slopes", "centre", 0, 2], lambda _: 0.1, "enclosure"),
        (["sensors", 0, "slopes", "centre", 0, 0], times(1.1), "does not shrink|breaks"),
        (["misses", "costs", 2], lambda cost: cost - 1, "compass in phase 0 costs more"),
        (["misses", "growth"], times(2), "does not shrink"),
        (["misses", "limit"], lambda _: 10**8, "not finite"),
        (["leash", "memory"], lambda _: 1 - 1e-9, "does not fade"),
    ],
)
def test_edited_numbers_fail(path, change, cause):
    with pytest.raises(CheckFailed, match=cause):
        edited("bicycle", path, change)


def test_dropping_the_ellipsoid_does_not_drop_the_slopes_that_it_held():
    model, supervisor, _ = certified("bicycle")
    step = supervisor.step.changed(slopes=supervisor.step.slopes.changed(ellipsoids=[]))
    stages = [stage.changed(multipliers=[]) for stage in supervisor.stages]
    with pytest.raises(CheckFailed, match="does not shrink"):
        supervisor.changed(step=step, stages=stages).verify(model)


def test_allowing_misses_that_could_wrap_an_angle_fails():
    with pytest.raises(CheckFailed, match=r"sensors\.compass may reach"):
        edited("compass", ["misses", "limit"], lambda _: 20)


def test_a_wider_tube_shows_in_the_bounds():
    longer = edited("bicycle", ["leash", "reach"], times(10)).error_bounds
    assert all(longer[n] > 5 * bound for n, bound in certified("bicycle")[2].error_bounds.items())


@pytest.mark.parametrize(
    ("path", "change"),
    [
        (["stages"], lambda stages: stages[:-1]),
        (["stages", 0, "gain"], lambda _: None),
        (["stages", 3, "multipliers"], lambda _: []),
        (["stages", 3, "multipliers"], times(-1)),
        (["step", "slopes", "ellipsoids", 0, "rows"], lambda _: [0, 0]),
        (["step", "slopes", "ellipsoids", 0, "state"], lambda _: 3),
        (["leash", "reach"], lambda _: [1.0]),
        (["contraction"], lambda _: 1.0),
    ],
)
def test_malformed_numbers_are_bad_input(path, change):
    with pytest.raises(InputError):
        edited("bicycle", path, change)


@pytest.mark.parametrize(
    ("name", "table", "entry", "key", "value"),
    [
        ("bicycle", "states", "x", "next", "x + dt * 3.3 * cos(heading + slip)"),
        ("bicycle", "sensors", "east", "measures", "-x"),
        ("bicycle", "inputs", "steer", "range", [-2, 2]),
        ("spring", "states", "x", "range", [-1.6, 1.5]),
        ("compass", "states", "heading", "noise_std", 0.3),
    ],
)
def test_a_certificate_does_not_carry_over_to_another_model(name, table, entry, key, value):
    spec = copy.deepcopy(SPECS[name])
    spec[table][entry][key] = value
    with pytest.raises(CheckFailed):
        certified(name)[1].verify(Model.from_dict(spec))


@given(st.floats(-10, 10), st.floats(-0.5, 0.5), st.integers(0, 2**32))
def test_v_falls_on_the_bicycle_as_written_out_by_hand(heading, steer, seed):
    """A whole cycle on the true equations, with no enclosure and no code of the product's."""
    supervisor, rng = certified("bicycle")[1], np.random.default_rng(seed)
    slip = np.arctan(np.tan(steer) / 2)
    x = np.array([0, 0, heading])
    z = x + rng.normal(size=3) * 10 ** rng.uniform(-3, 2, 3)
    first = (x - z) @ supervisor.stages[0].weight @ (x - z)
    for stage, sensor in zip(supervisor.stages, [0, 1, 2, None, 0, None, 0, None], strict=True):
        if sensor is None:
            x, z = (
                s + 0.6 * np.array([np.cos(s[2] + slip), np.sin(s[2] + slip), 0]) for s in (x, z)
            )
        else:
            z = z + stage.gain * (x - z)[sensor]
    assert (x - z) @ supervisor.stages[0].weight @ (x - z) <= supervisor.contraction**3 * first


def test_the_claim_names_what_it_leaves_out():
    claims = (certified(name)[2] for name in ("bicycle", "spring"))
    open_ended, ranged = (" ".join(c.assumptions + c.conclusions) for c in claims)
    assert "not covered" in open_ended and "give a range to x, y, heading" in open_ended
    assert "covers the generated" in ranged and "2 x RK4" in ranged and "x in [-1.5, 1.5]" in ranged
    # Dry friction counts as a disturbance, so the spring's error need not vanish.
    assert not any("tends to zero" in line for line in certified("spring")[2].conclusions)
    assert any("tends to zero" in line for line in certified("bicycle")[2].conclusions)


def test_a_louder_sensor_widens_the_bounds_of_the_same_certificate():
    louder = certified("bicycle")[1].verify(Model.from_dict(bicycle(east={"noise_bound": 3.0})))
    assert louder.error_bounds["x"] > 3.0 + certified("bicycle")[2].error_bounds["x"]

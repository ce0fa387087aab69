import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtobs.base.errors import InputError
from rtobs.logs import clock
from rtobs.logs.reading import log_from_arrays, read_log
from rtobs.model.model import Model

NAN = np.nan


def cart(inputs=("push",), **sensor):
    return Model.from_dict(
        {
            "name": "cart",
            "dt": 0.1,
            "inputs": {name: {} for name in inputs},
            "states": {"x": {"rate": "push" if inputs else "0"}},
            "sensors": {"ruler": {"measures": "x", "noise_std": 1, **sensor}},
        }
    )


def test_gaps_hold_inputs_and_repeats_keep_the_last_sample():
    t = [5, 5.1, 5.1, 5.1, 5.21, 5.5, 5.6, 5.7]
    log = log_from_arrays(cart(), [0, 1, 2, NAN, 4, 5, 6, 7], [0, 1, 2, 3, 4, 5, NAN, 7], t)
    np.testing.assert_array_equal(log.t, [5, 5.1, 5.2, 5.3, 5.4, 5.5, 5.6, 5.7])
    np.testing.assert_array_equal(log.y[:, 0], [0, 2, 4, NAN, NAN, 5, 6, 7])
    np.testing.assert_array_equal(log.u[:, 0], [0, 3, 4, 4, 4, 5, NAN, 7])
    (note,) = log.notes
    assert all(part in note for part in ("1 moved", "2 repeated", "1 followed a gap (2 step"))


@pytest.mark.parametrize("varying_dt", [False, True])
def test_an_input_that_acts_before_its_row_covers_the_gap_before_it(varying_dt):
    spec = cart().spec.changed(inputs_act="before", varying_dt=varying_dt)
    t, travelled = np.array([0, 1, 2, 6, 7, 8, 9]) / 10, np.array([0, 1, 2, 30, 31, 32, 33])
    speeds = np.r_[0, np.diff(travelled) / np.diff(t)]
    log = log_from_arrays(Model(spec), travelled, speeds, t)
    assert log.u[1:, 0] @ np.diff(log.t) == pytest.approx(33)


@given(st.integers(0, 999), st.floats(0, 0.45), st.sampled_from([0, -3.3, 1.7e9]))
def test_jitter_alone_loses_no_row(seed, jitter, start):
    rows = np.arange(300.0)
    t = start + 0.1 * (rows + np.random.default_rng(seed).uniform(-jitter, jitter, 300))
    log = log_from_arrays(cart(), rows, rows, t)
    np.testing.assert_array_equal([log.u[:, 0], log.y[:, 0]], [rows, rows])


@given(st.integers(0, 999), st.floats(0.9, 1.1))
def test_a_drifting_clock_stays_within_a_step(seed, pace):
    rng = np.random.default_rng(seed)
    t = np.cumsum(pace * rng.uniform(0.09, 0.11, 500) * np.where(rng.random(500) < 0.02, 7.4, 1))
    log = log_from_arrays(cart(), t, t, t)
    assert np.nanmax(abs(log.y[:, 0] - log.t)) <= 0.1 * clock.FURTHEST_MOVE + 1e-9


def test_stamps_that_hover_between_two_steps_do_not_flip():
    rows = np.arange(400.0)
    t = 0.1 * (rows + 3.5 * (rows > 50) + 0.05 * (-1) ** rows)
    assert np.isin(rows, log_from_arrays(cart(), rows, rows, t).y).all()


def test_rows_may_come_at_a_sensors_period():
    t = np.arange(9) * 0.5
    assert len(log_from_arrays(cart((), period=0.5), t, t=t)) == 41
    for model, stamps in ((cart(()), t), (cart(()), t / 10), (cart(()), 0 * t)):
        with pytest.raises(InputError, match="but dt is"):
            log_from_arrays(model, t, t=stamps)


def test_frames_and_arrays_agree_and_are_left_alone():
    columns = {"t": [0.0, 0.1, 0.2], "Push": np.array([1.0, 2, 3]), "ruler": [4, None, 6]}
    plain = pd.DataFrame(columns)
    dated = plain.drop(columns="t").set_index(
        pd.to_datetime(plain.t, unit="s", utc=True).rename(None)
    )
    records = plain.to_records(index=False)
    for source in (columns, plain, plain.set_index("t"), dated, pl.DataFrame(columns), records):
        log = read_log(cart(), source)
        expected = [[0, 1, 4], [0.1, 2, NAN], [0.2, 3, 6]]
        np.testing.assert_array_equal(np.c_[log.t, log.u, log.y], expected)
        assert not np.shares_memory(log.u, columns["Push"])


def test_bad_arrays_are_named():
    with pytest.raises(InputError, match="y: has the shape"):
        log_from_arrays(cart(), np.zeros((3, 2)), np.zeros(3))
    with pytest.raises(InputError, match="one length"):
        log_from_arrays(cart(), np.zeros(3), np.zeros(4))
    with pytest.raises(InputError, match="row 0: cannot read 'far' in 'ruler'"):
        read_log(cart(), {"t": [0], "push": [1], "ruler": ["far"]})


def test_a_drifting_clock_keeps_the_integral_of_the_input():
    t, push = np.arange(400) * 0.103, np.random.default_rng(0).normal(size=400)
    x = np.r_[0, np.cumsum(push[:-1] * 0.103)]
    log = log_from_arrays(cart(), x, push, t, x)
    integral, known = np.r_[0, np.cumsum(log.u[:-1] * 0.1)], np.isfinite(log.truth[:, 0])
    np.testing.assert_allclose(integral[known][:-1], log.truth[known, 0][:-1], atol=1e-12)
    assert np.isin(log.y[known, 0], x).all()


@given(st.integers(0, 999), st.floats(1.5, 12), st.booleans())
def test_rows_that_arrive_in_bunches_keep_their_steps(seed, polled, loses):
    rng, rows = np.random.default_rng(seed), np.arange(900.0)
    rows = np.delete(rows, np.s_[400:430]) if loses else rows
    polls = np.cumsum(polled * rng.uniform(0.9, 1.1, 900))
    t = 0.1 * polls[np.searchsorted(polls, rows)]
    log = log_from_arrays(cart(), rows, rows, t)
    np.testing.assert_array_equal(log.y[~np.isnan(log.y)], rows)
    assert abs(len(log) - 900) <= loses


def test_one_stall_loses_no_row():
    rows = np.arange(100.0)
    log = log_from_arrays(cart(), rows, rows, 0.1 * np.where(abs(rows - 50) < 5, 54, rows))
    np.testing.assert_array_equal(log.y[:, 0], rows)


def test_a_misread_clock_is_not_blamed_on_dt():
    with pytest.raises(InputError, match="in seconds") as refusal:
        log_from_arrays(cart(()), [1, 2, 3], t=[0, 250, 500])
    assert "dt =" not in str(refusal.value)

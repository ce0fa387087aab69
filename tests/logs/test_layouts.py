"""Text logs that are no plain table: no header, labels, a monitor's stamps, a row per sensor."""

import numpy as np
import polars as pl
import pytest

from rtobs.base.errors import InputError
from rtobs.logs import text_file
from rtobs.logs.reading import read_log
from rtobs.model.model import Model

NAN = np.nan
K = np.arange(12)
PUSH, NEAR, FAR = K + 0.5, K + 100.25, K + 200.75


def cart(sensors=("near",), inputs=None, **log):
    return Model.from_dict(
        {
            "name": "cart",
            "dt": 0.1,
            "inputs": inputs or {"push": {"unit": "N"}},
            "states": {"x": {"rate": "0"}},
            "sensors": {name: {"measures": "x", "noise_std": 1, "unit": "m"} for name in sensors},
            "estimator": {"kind": "ekf"},
            "log": log,
        }
    )


def text(form, header=""):
    def row(k):
        stamp = f"10:00:{k / 10:06.3f}"
        return form.format(k=k, t=k / 10, ms=100 * k, u=PUSH[k], y=NEAR[k], z=FAR[k], stamp=stamp)

    return header + "".join(row(k) + "\n" for k in K)


@pytest.fixture
def read(tmp_path):
    def read(content, model):
        (tmp_path / "log.txt").write_text(content)
        return read_log(model, tmp_path / "log.txt")

    return read


COUNTED = {"time": 1, "columns": {"push": 2, "near": {"column": 3}}}
UNTIMED = {"columns": {"push": 1, "near": 2}}
TEN = 36000
DAY = 1706745600
FORMS = {
    "no header": (text("{t},{u},{y}"), COUNTED, 0),
    "no header, spaces": (text("  {t}  {u} {y} ok"), COUNTED, 0),
    "no header, decimal commas": (text("{t};{u};{y}").replace(".", ","), COUNTED, 0),
    "no header, a greeting": (text("{t}, {u}, {y},", "5, 2\nPush test v1.2\n\n"), COUNTED, 0),
    "positions under a header": (text("{ms},{u},{y}", "T (ms),A,A\n"), COUNTED, 0),
    "positions and names": (text("{t},{u},{y}", "t,push,\n"), {"columns": {"near": 3}}, 0),
    "labels": (text("t:{t},push:{u},near:{y}", "Booting: 3 sensors\n"), {}, 0),
    "labels and tabs": (text("Time (ms): {ms}\tPush : {u}\tnear: {y}"), {}, 0),
    "labels and spaces": (
        text("t = {t} Motor push = {u} state = OK near={y}"),
        {"columns": {"push": "Motor push"}},
        0,
    ),
    "labels and units": (text("t: {ms} ms, push: {u}N | near: {y} m"), {}, 0),
    "labels and decimal commas": (
        text("t:{t} push:{u} near:{y}").replace(".", ","),
        {"decimal": ","},
        0,
    ),
    "a label on each line": (text(">push:{u}\n>near:{y}"), {"clock": "rows"}, 0),
    "labels, cut off": (text("t:{t},push:{u},near:{y}", "ar:7\n") + "t:1.2,push:1,near:1", {}, 0),
    "labels, no last line end": (text("t:{t},push:{u},near:{y}")[:-1], {}, 0),
    "labels in colour": (text("\x1b[32mt:{t},push:{u},near:{y}\x1b[0m"), {}, 0),
    "dates in another order": (text("1/2/24,{stamp},{u},{y}", "Date,Time,push,near\n"), {}, TEN),
    "monitor": (text("{stamp} -> {u},{y}", "09:59:59.000 -> push,near\n"), {}, TEN),
    "monitor, no header": (text("{stamp} -> {u} {y}", "09:59:59.000 -> Ready\n"), UNTIMED, TEN),
    "monitor, labels": (text("{stamp} -> push:{u}\n{stamp} -> near:{y}"), {}, TEN),
    "monitor, own clock": (text("10:00:00.000 -> t:{t} push:{u} near:{y}"), {}, 0),
    "terminal": (text("[2024-02-01 {stamp}] {u},{y}"), UNTIMED, DAY + TEN),
    "%time": (text("{t},{u},{y}", "%time,push,near\n"), {}, 0),
    "%time, named": (
        text("{ms},{u},{y}", "%time,push,near\n"),
        {"time": {"column": "%time", "unit": "ms"}},
        0,
    ),
    "%time since 1970": (
        "%time,push,near\n"
        + "".join(f"{DAY * 10**9 + k * 10**8},{PUSH[k]},{NEAR[k]}\n" for k in K),
        {},
        DAY,
    ),
    "date and time": (text("2024-02-01,{stamp},{u},{y}", "Date,Time,push,near\n"), {}, DAY + TEN),
    "day first": (
        text("01.02.2024;{stamp};{u};{y}", "Tag;Zeit;push;near\n"),
        {"time": {"columns": ["Tag", "Zeit"], "format": "%d.%m.%Y %H:%M:%S%.f"}},
        DAY + TEN,
    ),
    "a date beside seconds": (text("1 Feb,{t},{u},{y}", "date,t,push,near\n"), {}, 0),
    "a time and milliseconds": (
        text("10:00:00,{ms},{u},{y}", "clock,millis,push,near\n"),
        {"time": ["clock", "millis"]},
        TEN,
    ),
    "two counted times": (
        text("7,{u},{y},{ms}000"),
        {"time": {"columns": [1, 4], "unit": "us"}, "columns": {"push": 2, "near": 3}},
        7,
    ),
}


@pytest.mark.parametrize("block", [2**20, 40])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_log(read, monkeypatch, form, block):
    monkeypatch.setattr(text_file, "BLOCK_CHARACTERS", block)
    monkeypatch.setattr(text_file, "MOST_TITLE_LINES", 9 if block < 100 else 1000)
    content, layout, start = FORMS[form]
    log = read(content, cart(**layout))
    np.testing.assert_allclose(log.t, (10 * start + K) / 10, rtol=1e-15)
    np.testing.assert_array_equal(np.c_[log.u, log.y], np.c_[PUSH, NEAR])


def test_a_label_with_several_numbers_is_a_vector(read):
    log = read(text("t:{t} push: {u}, {z},-1 near:{y}"), cart(inputs={"push": {"size": 3}}))
    np.testing.assert_array_equal(np.c_[log.u, log.y], np.c_[PUSH, FAR, -np.ones(12), NEAR])


def test_a_unit_before_the_next_label_counts(read):
    log = read(text("Time: {ms} ms near: {y} mm Motor heat: 3 push: {u} kN gear: 2"), cart())
    np.testing.assert_array_equal(np.c_[log.t, log.u, log.y], np.c_[K / 10, 1e3 * PUSH, NEAR / 1e3])


def test_a_decimal_comma_does_not_split_a_lone_column(read):
    model = cart(clock="rows", decimal=",", columns={"push": 1, "near": 1})
    np.testing.assert_array_equal(read(text("{y}").replace(".", ","), model).y[:, 0], NEAR)


def test_a_date_column_counts_the_days_between_rows(read):
    content = "date,time,push,near\n2024-02-01,10:00,1,1\n2024-02-02,10:00,1,2\n"
    model = Model(cart().spec.changed(dt=86400.0))
    assert read(content, model).t.tolist() == [DAY + TEN, DAY + TEN + 86400]


def test_values_that_mean_no_reading(read):
    content = "t,push,near\n0,65535,65535\n0.1,0,ERR\n0.2,-999,0\n0.3,ovf,-999.0\n0.4,1,8\n"
    near = {"missing": [65535, "ERR", 0], "scale": 0.5, "offset": 1}
    log = read(content, cart(missing=[-999, "ovf"], columns={"near": near}))
    np.testing.assert_array_equal(log.u[:, 0], [65535, 0, NAN, NAN, 1])
    np.testing.assert_array_equal(log.y[:, 0], [NAN, NAN, NAN, NAN, 5])


def by(key, **values):
    return {name: {"column": "value", "where": {key: value}} for name, value in values.items()}


@pytest.mark.parametrize("ids", [("F", "A1", "A2", "X"), (1, 2, 3, 4)])
def test_one_row_per_sensor(read, tmp_path, ids):
    form = "{{t}},{},{{u}}\n{{t}},{},{{y}}\n{{t}},note,all well\n{{t}},{},{{z}}\n{{t}},{},{{k}}"
    columns = by("id", **dict(zip(("push", "near", "far", "x"), ids, strict=True)))
    model = cart(("near", "far"), columns=columns)
    log = read(text(form.format(*ids), "t,id,value\n"), model)
    for each in (log, read_log(model, pl.read_csv(tmp_path / "log.txt", infer_schema=False))):
        np.testing.assert_array_equal(each.t, K / 10)
        np.testing.assert_array_equal(np.c_[each.u, each.y, each.truth], np.c_[PUSH, NEAR, FAR, K])
        assert len(each.notes) == 1 and "takes 12 rows" in each.notes[0]


def test_sensors_that_take_turns_beside_an_input_on_every_row(read):
    content = "t,push,id,value\n" + "".join(f"{k / 10},{PUSH[k]},{k % 2},{NEAR[k]}\n" for k in K)
    log = read(content, cart(("near", "far", "lost"), columns=by("id", near=0, far=[1, 5], lost=9)))
    np.testing.assert_array_equal(log.u[:, 0], PUSH)
    np.testing.assert_array_equal(log.y, np.where(K[:, None] % 2 == [0, 1, 2], NEAR[:, None], NAN))
    assert "No row has id = 9, so lost has no samples" in log.notes[0]


def test_tagged_lines_of_unlike_lengths(read):
    columns = {
        "push": {"column": 5, "where": {"1": "IMU"}},
        "near": {"column": 3, "where": {"1": "GPS"}},
    }
    log = read(text("GPS,{t},{y}\nIMU,{t},0,0,{u}\nGPS2,{t},1"), cart(time=2, columns=columns))
    np.testing.assert_array_equal(np.c_[log.t, log.u, log.y], np.c_[K / 10, PUSH, NEAR])


REFUSED = {
    "has no header.*time = 1": (text("{t},{u},{y}"), {}),
    "no column 3. It has 2": (text("{t},{u}"), COUNTED),
    "line 1: cannot read 'ovf' in 'column 3'": ("0,1,ovf\n" + text("{t},{u},{y}"), COUNTED),
    "line 1: cannot read 'x' in 'column 1'": ("x,1,2\n" + text("{t},{u},{y}"), COUNTED),
    "line 14: the date changes": (
        text("01/02/24,{stamp},{u},{y}", "date,time,push,near\n") + "02/02/24,10:00:01.2,1,1\n",
        {},
    ),
    "line 13: has more cells": (text("{t},{u},{y}") + "1.2,1,1.3,1,2\n", COUNTED),
    "line 13: cannot read '1.2.3' in 'near'": (
        text("t:{t},push:{u},near:{y}") + "t:1.2,push:1,near:1.2.3\n",
        {},
    ),
    "line 13: has 'near' again": (text("t:{t},push:{u},near:{y}") + "near:3\n", {}),
    "both 'near' and 'near .mm.'": (text("t:{t},push:{u},near:{y}") + "t:1.2,near:3 mm\n", {}),
    "no column 'near'. Did you mean 'neer'": (text("t:{t},push:{u},neer:{y}"), {}),
    "second time column, 'part', is not known": (
        text("0,{ms},{u},{y}", "whole,part,push,near\n"),
        {"time": ["whole", "part"]},
    ),
    "no column 'id', by which": (
        text("{t},{u},{y}", "t,push,value\n"),
        {"columns": by("id", near=1)},
    ),
    "No row has id = 'F', so push": (
        text("{t},f,{u},{y}", "t,id,value,near\n"),
        {"columns": by("id", push="F")},
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_doubtful_file_is_refused_with_its_cause(read, message):
    content, layout = REFUSED[message]
    with pytest.raises(InputError, match=f"log.txt: .*{message}"):
        read(content, cart(**layout))


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"columns": {"near": 0}}, "counted from 1"),
        ({"columns": {"near": {"column": 1.5}}}, "counted from 1"),
        ({"columns": {"near": {"where": {"id": []}}}}, "where.id: must not be empty"),
        ({"missing": [[1]]}, "missing: must be a number, a text"),
        ({"time": ["a", "b", "c"]}, "one column, or two"),
        ({"time": {"missing": 0}}, "belong to a signal"),
    ],
)
def test_a_wrong_layout_is_named(layout, message):
    with pytest.raises(InputError, match=message):
        cart(**layout)

import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtobs.base.errors import InputError
from rtobs.logs import text_file
from rtobs.logs.reading import read_log, read_logs
from rtobs.logs.writing import write_log
from rtobs.model.model import Model

ROWS = 24
T = np.arange(ROWS) / 100
VOLTS, ANGLE, SPEED = np.round(np.random.default_rng(0).uniform(1, 9, (3, ROWS)), 3)
HEADER = "t,volts,encoder,speed"
LINES = [
    f"{t:.2f},{u:.3f},{y:.3f},{x:.3f}" for t, u, y, x in zip(T, VOLTS, ANGLE, SPEED, strict=True)
]
CLEAN = "\n".join([HEADER, *LINES]) + "\n"


def motor(dt=0.01, sensors=None, **log):
    return Model.from_dict(
        {
            "name": "motor",
            "dt": dt,
            "inputs": {"volts": {"unit": "V"}},
            "states": {"angle": {"rate": "speed"}, "speed": {"rate": "volts - speed"}},
            "sensors": {"encoder": {"measures": "angle", "noise_std": 0.1, "unit": "rad"}}
            | (sensors or {}),
            "log": log,
        }
    )


@pytest.fixture
def saved(tmp_path):
    def save(text, name="log.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


def assert_clean(log):
    np.testing.assert_array_equal(log.t, T)
    np.testing.assert_array_equal(np.c_[log.u, log.y, log.truth[:, 1]].T, [VOLTS, ANGLE, SPEED])
    assert np.isnan(log.truth[:, 0]).all()


def with_line(text, at=5):
    return "\n".join([HEADER, *LINES[:at], text, *LINES[at:]]) + "\n"


def with_column(header, cell):
    return "\n".join([f"{header},{HEADER}", *(f"{cell},{line}" for line in LINES)]) + "\n"


SAME = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": "".join(
        '"' + line.replace(",", '"|"').replace(".", ",").replace("|", ",") + '"\n'
        for line in [HEADER, *LINES]
    ),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "titles": 'Run 7, "volts" and encoder\n\nrate,100\n' + CLEAN,
    "unit row": with_line("s,V,rad,rad/s", 0),
    "units in the header": CLEAN.replace(HEADER, "Time (s),volts [V],encoder(rad),speed"),
    "numpy's header": "# " + CLEAN,
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "trailing commas below the header": HEADER + "\n" + ",\n".join(LINES) + ",\n",
    "spaces": CLEAN.replace(",", " , "),
    "capitals": CLEAN.upper(),
    "text column": with_column("note", "ok"),
    "quoted text": with_column("note", '"a, b\nc"'),
    "inch marks": with_column("note", '5" pipe'),
    "blank rows": with_line("\n,,,\n  ") + "\n\n",
    "comment": with_line("# gain, 5"),
    "header again": with_line(HEADER),
    "header twice": with_line(HEADER, 0),
    "a remark below the header": with_line("Calibrating, please wait", 0),
    "a note in the margin": CLEAN.replace("\n", ",\n").replace(f"{LINES[5]},", f"{LINES[5]},bump"),
    "no last line end": CLEAN[:-1],
    "cut between cells": CLEAN + "0.24,1.000",
    "cut after a comma": CLEAN + "0.24,1.000,2.000,",
    "cut in a number": CLEAN + "0.24,1.000,2.000,3.1",
    "milliseconds": "time(ms),volts,encoder,speed\n"
    + "".join(f"{10 * k}{line[4:]}\n" for k, line in enumerate(LINES)),
    "microseconds in a unit row": HEADER
    + "\n\N{MICRO SIGN}s,V,rad,\n"
    + "".join(f"{10000 * k}{line[4:]}\n" for k, line in enumerate(LINES)),
    "units among spaces": CLEAN.replace(HEADER, "t (s),volts [V],encoder,speed").replace(",", " "),
    "header and units again": with_line("s,V,rad,", 0).replace(
        LINES[9], f"{HEADER}\ns,V,rad,\n{LINES[9]}"
    ),
    "units as a comment": "# " + with_line("# s,V,rad,rad/s", 0),
    "a row made a comment": with_column("id", "1").replace("1,0.05,", "#1,0.05,9,9,9\n1,0.05,"),
    "spaces above tabs": "# t volts encoder speed\n" + "\n".join(LINES).replace(",", "\t") + "\n",
    "units after a slash": CLEAN.replace(HEADER, "t / s,volts / V,encoder / rad,speed"),
    "millis": "millis,volts,encoder,speed\n"
    + "".join(f"{10 * k}{line[4:]}\n" for k, line in enumerate(LINES)),
    "pandas durations": CLEAN.replace("\n0.", "\n0 days 00:00:00."),
    "minutes and seconds": CLEAN.replace("\n0.", "\n00:00."),
    "time of day": CLEAN.replace("\n0.", "\n00:00:00."),
}


@pytest.mark.parametrize("form", SAME)
def test_a_file_as_saved_equals_the_clean_one(saved, form):
    assert_clean(read_log(motor(), saved(SAME[form])))


@pytest.mark.parametrize("form", ["decimal commas", "quoted text", "blank rows", "unit row"])
def test_blocks_join_without_a_seam(saved, monkeypatch, form):
    monkeypatch.setattr(text_file, "BLOCK_CHARACTERS", 50)
    monkeypatch.setattr(text_file, "MOST_TITLE_LINES", 2)
    assert_clean(read_log(motor(), saved(SAME[form])))


REFUSED = {
    "line 7: cannot read 'oops' in 'encoder'": with_line("0.045,1,oops,1"),
    "line 7: cannot read '#DIV/0!' in 't'": with_line("#DIV/0!,1,1,1"),
    "line 7: has more cells": with_line("0.045,1,5,2,3"),
    "line 8: has more cells": with_line("0.055,1,5,2,3", 6).replace("\n", ",\n"),
    "line 7: has 3 cell": with_line("0.045,1,3"),
    "line 7: has no time": with_line(",1,2,3"),
    "line 7: a quotation mark": with_line('0.045,"1,2,3'),
    "line 7: the clock runs backwards": with_line("0.01,1,2,3"),
    "line 7: cannot read '1,234'.*decimal": with_line('0.045,"1,234",2,3'),
    "line 14: cannot read 'x'": with_column("note", '"a\nb"').replace(f"{VOLTS[6]:.3f}", "x"),
    "line 26: the clock jumps": CLEAN + "9999999,1,2,3\n",
    "no column 'encoder'. Did you mean 'encodr'": CLEAN.replace("encoder", "encodr"),
    "no time column": CLEAN.replace("t,", "zeit,", 1),
    "could both be volts": with_column("volts", "1"),
    "is in A, and the spec has volts in V": CLEAN.replace("volts", "volts (A)"),
    "is in counts, and the spec has encoder in rad": with_line("s,V,counts,", 0),
    "milli or mega": CLEAN.replace("volts", "VOLTS (MV)"),
    "line 7: has 3 cells .*write NaN": with_line("0.045,1,,3").replace(",", "  "),
    "line 7: is a second header": with_line("t,encoder,volts,speed"),
    "line 8: is a second header": with_line("t,volts (mV),encoder,speed", 6),
    "line 8: the units change": with_line("s,V,rad,", 0).replace(
        LINES[5], f"{HEADER}\ns,mV,rad,\n{LINES[5]}"
    ),
    "no column 'volts'. Choose from: t, id, value": "t,id,value\n0,volts,1\n0,encoder,2\n",
    "line 3: cannot read '1.000'.*decimal": "t;volts;encoder\n0;1;999\n1;1;1.000\n",
    "line 3: cannot read '1.001'.*decimal": "t\tvolts\tencoder\n0\t1\t999\n1\t1\t1.001\n",
    '10 s apart.*unit = "ms"': SAME["milliseconds"].replace("(ms)", ""),
    "0.02 s apart, but dt is 0.01": "\n".join([HEADER, *LINES[::2], ""]),
    "year first": CLEAN.replace("\n0.", "\n01/02/2024 10:00:00."),
    "no rows": HEADER + "\n",
    "is empty": "",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_doubtful_file_is_refused_with_its_cause(saved, message):
    with pytest.raises(InputError, match=f"log.csv: .*{message}"):
        read_log(motor(), saved(REFUSED[message]))


def test_other_encodings(saved):
    assert_clean(read_log(motor(), saved(with_column("\N{DEGREE SIGN}C", "1"), encoding="cp1252")))
    wide = saved(CLEAN, encoding="utf-16")
    assert_clean(read_log(motor(encoding="utf-16"), wide))
    with pytest.raises(InputError, match="utf-16"):
        read_log(motor(), wide)


def test_missing_samples_and_grouped_thousands(saved):
    text = "t;volts;encoder\n0;1.234,5;\n0,01;2;NaN\n0,02;1.000;n/a\n0,03;4;7\n"
    log = read_log(motor(decimal=","), saved(text))
    np.testing.assert_array_equal(log.u[:, 0], [1234.5, 2, 1000, 4])
    np.testing.assert_array_equal(log.y[:, 0], [np.nan, np.nan, np.nan, 7])
    with pytest.raises(InputError, match="line 2"):
        read_log(motor(), saved(text))


def test_columns_are_mapped_and_scaled(saved):
    model = motor(
        time={"column": "boot", "unit": "us"},
        columns={"encoder": "q[1]", "volts": {"column": "pwm", "scale": 0.5, "offset": -1}},
    )
    log = read_log(model, saved("boot,q[0],q[1],pwm\n7000000,9,1,4\n7010000,9,2,6\n"))
    np.testing.assert_array_equal(np.c_[log.t, log.u, log.y], [[7, 1, 1], [7.01, 2, 2]])
    assert_clean(read_log(model, saved(CLEAN)))


def test_a_written_log_reads_back_under_any_layout(saved, tmp_path):
    model = motor(time={"unit": "ms"}, columns={"volts": {"scale": 4}, "encoder": "q[0]"})
    write_log(model, read_log(motor(), saved(CLEAN)), tmp_path / "again.csv")
    assert_clean(read_log(model, tmp_path / "again.csv"))


@pytest.mark.parametrize(
    ("stamp", "time"),
    [
        ("2024-02-01T10:00:00.{}", {}),
        ("2024-02-01 11:00:00.{}+01:00", {}),
        ("2024-02-01T10:00:00.{}Z", {}),
        ("01/02/2024 10:00:00.{}", {"format": "%d/%m/%Y %H:%M:%S%.f"}),
    ],
)
def test_date_times(saved, stamp, time):
    text = "".join(f"{stamp.format(line[2:4])}{line[4:]}\n" for line in LINES)
    log = read_log(motor(time=time), saved(f"{HEADER}\n{text}"))
    np.testing.assert_allclose(log.t - 1706781600, T, atol=1e-6)
    np.testing.assert_array_equal(log.y[:, 0], ANGLE)
    assert not log.notes


@pytest.mark.parametrize(
    ("header", "stamps", "dt"),
    [
        ("time", ["23:59:58", "23:59:59", "00:00:00"], 1),
        ("time", ["2026-03-29 10:59", "2026-03-29 11:00", "2026-03-29 11:01"], 60),
        ("time", ["23:59", "0:00", "0:01"], 60),
        ("Date", ["2026-03-30", "2026-03-31", "2026-04-01"], 86400),
        ("time (days)", [0, 0.5, 1], 43200),
        ("time_us", [2**32 - 15000, 2**32 - 5000, 5000], 0.01),
        ("time_us", [2**31 - 5000, -(2**31) + 5000, -(2**31) + 15000], 0.01),
        ("time_ms", [65520, 65530, 4], 0.01),
    ],
)
def test_clocks_of_every_make(saved, header, stamps, dt):
    rows = "".join(f"{stamp},{k == 1},{k}\n" for k, stamp in enumerate(stamps))
    log = read_log(motor(dt), saved(f"{header},volts,encoder\n{rows}"))
    np.testing.assert_array_equal(np.c_[log.u, log.y], [[0, 0], [1, 1], [0, 2]])


def test_stated_units_are_converted_unless_a_scale_is_given(saved):
    path = saved(with_line("s,mV,deg,", 0))
    log = read_log(motor(), path)
    np.testing.assert_allclose([log.u[:, 0], log.y[:, 0]], [VOLTS / 1000, np.radians(ANGLE)])
    assert_clean(read_log(motor(columns={"volts": {"scale": 1}, "encoder": {"scale": 1}}), path))


@pytest.mark.parametrize(
    "head",
    [
        f"# {HEADER}\n# s,mV,rad,",
        f"s,mV,rad,rad/s\n{HEADER}",
        f"{HEADER}\nClock,Motor,Shaft,Tacho\ns,mV,rad,",
        f"{HEADER},start\nSecond,mV,rad,,-3e-7",
    ],
)
def test_a_row_of_units_counts_wherever_it_stands(saved, head):
    log = read_log(motor(), saved("\n".join([head, *LINES, ""])))
    np.testing.assert_array_equal(log.u[:, 0], VOLTS / 1000)


def test_a_temperature_with_a_unit_is_not_the_clock(saved):
    model = motor(sensors={"T": {"measures": "speed", "noise_std": 1, "unit": "K"}})
    log = read_log(model, saved(CLEAN.replace(HEADER, "time (s),volts,encoder,T (K)")))
    np.testing.assert_array_equal(np.c_[log.t, log.y], np.c_[T, ANGLE, SPEED])


def test_no_time_column(saved):
    text = "".join(line.partition(",")[2] + "\n\n" for line in [HEADER, *LINES])
    assert_clean(read_log(motor(clock="rows"), saved(text)))


def test_one_file_per_sensor(saved):
    model = motor(sensors={"tacho": {"measures": "speed", "noise_std": 1}})
    fast, slow = saved(CLEAN), saved("time,tacho\n0.031,5\n0.129,6\n0.22,7\n", "tacho.csv")
    log = read_log(model, [slow, fast])
    np.testing.assert_array_equal(log.t, T)
    assert {k: v for k, v in enumerate(log.y[:, 1]) if v > 0} == {3: 5, 13: 6, 22: 7}
    assert len(read_logs(model, [fast, slow, fast, slow])) == 2
    with pytest.raises(InputError, match="one clock"):
        read_log(model, [fast, saved("t,tacho\n31,5\n129,6\n", "late.csv")])


@given(st.text(',;"\n .-e01tx#', max_size=40), st.integers(0, len(CLEAN)))
def test_any_damage_is_read_or_refused(tmp_path_factory, junk, at):
    path = tmp_path_factory.getbasetemp() / "damaged.csv"
    path.write_text(CLEAN[:at] + junk + CLEAN[at:])
    try:
        log = read_log(motor(), path)
    except InputError as error:
        assert "damaged.csv" in str(error)
    else:
        assert np.isin(ANGLE, log.y).sum() >= ROWS - 2


@pytest.mark.parametrize(
    ("name", "dt", "time", "columns", "steps", "first"),
    [
        (
            "09_26_14_vehicle_attitude_0",
            0.012,
            {"unit": "us"},
            ("rollspeed", "q[0]"),
            3929,
            0.999374,
        ),
        ("DS1054Z-A", 5e-10, {"column": "X", "scale": 5e-10}, ("CH1", "CH2"), 1200, 0.96),
        ("DS1102E-B", 2e-8, "X", ("CH1", "CH1"), 600, 4.4),
        ("Vin_1p0_motor", 0.02, {}, ("Vin", "pote"), 601, 3.7973137973138),
        ("expdata_20201120_214756", 0.06, {}, ("inputSignal", "enconder(steps)"), 3000, 0),
    ],
)
def test_files_that_real_tools_wrote(name, dt, time, columns, steps, first):
    if "RTOBS_DATA" not in os.environ:
        pytest.skip("RTOBS_DATA does not name the folder of recordings")
    model = motor(dt, time=time, columns=dict(zip(("volts", "encoder"), columns, strict=True)))
    log = read_log(model, Path(os.environ["RTOBS_DATA"], "csv_as_saved", f"{name}.csv"))
    assert abs(len(log) - steps) <= 2
    assert log.y[0, 0] == first

import bz2
import gzip
import lzma
import os
import pickle
import sys
import zipfile
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat

from rtobs.base.errors import InputError
from rtobs.cli.app import main
from rtobs.designs.design import Design
from rtobs.logs.reading import read_log, read_logs
from rtobs.logs.writing import write_columns, write_log
from rtobs.model.model import Model
from support.log_files import ros_header, write_mat73, write_mcap, write_ulog, write_xlsx

ROWS = 40
TICKS = np.arange(ROWS) * 10_000  # Microseconds.
T = TICKS / 1e6
RNG = np.random.default_rng(0)
PUSH, RULER, SPEED = np.round(RNG.normal(size=(3, ROWS)), 12)
RULER[5] = np.nan
GYRO = RNG.normal(size=(ROWS, 3)).astype(np.float32)
SIGNALS = {"push": PUSH, "ruler": RULER, "v": SPEED}
SPEC = """name = "cart"
dt = 0.01
inputs.push = { unit = "N" }
states.x = { rate = "v", noise_std = 0.1 }
states.v = { rate = "push - v", noise_std = 0.1 }
sensors.ruler = { measures = "x", noise_std = 0.1, unit = "m" }
estimator.kind = "ekf"
"""


def cart(**log):
    return Model.from_dict(
        {
            "name": "cart",
            "dt": 0.01,
            "inputs": {"push": {"unit": "N"}},
            "states": {"x": {"rate": "v"}, "v": {"rate": "push - v"}},
            "sensors": {"ruler": {"measures": "x", "noise_std": 1, "unit": "m"}},
            "log": log,
        }
    )


def drone(**log):
    return Model.from_dict(
        {
            "name": "drone",
            "dt": 0.01,
            "inputs": {"gyro": {"size": 3}},
            "states": {"q": {"rotation": True, "rate": "gyro"}, "z": {"rate": "0"}},
            "sensors": {"height": {"measures": "z", "noise_std": 1}},
            "estimator": {"kind": "ekf"},
            "log": log,
        }
    )


def bits(log):
    return [np.ascontiguousarray(part).tobytes() for part in (log.t, log.u, log.y, log.truth)]


def table(ticks):
    return pl.DataFrame({"t": ticks / 1e6, **SIGNALS})


def as_bag(path, ticks):
    text = "std_msgs/Header header\nfloat64 push\nfloat64 ruler\nfloat64 v"
    rows = zip(1000 * ticks, pl.DataFrame(SIGNALS).iter_rows(named=True), strict=True)
    late = [(ns + RNG.integers(9e6), {"header": ros_header(ns), **row}) for ns, row in rows]
    write_mcap(path, {"/cart": (text, late)})


def packed(compress):
    return lambda path, ticks: path.write_bytes(compress(table(ticks).write_csv().encode()))


def lines(header, form):
    def write(path, ticks):
        rows = zip(ticks.tolist(), *(cells.tolist() for cells in SIGNALS.values()), strict=True)
        path.write_text(header + "".join(form(*row) + "\n" for row in rows))

    return write


WRITERS = {
    "log.csv": packed(bytes),
    "log.csv.gz": packed(gzip.compress),
    "log.csv.bz2": packed(bz2.compress),
    "log.csv.xz": packed(lzma.compress),
    "text.xls": packed(bytes),
    "log.parquet": lambda path, ticks: table(ticks).write_parquet(path),
    "dates.parquet": lambda path, ticks: (
        table(ticks).with_columns(t=pl.Series(ticks).cast(pl.Datetime("us", "Europe/Rome")))
    ).write_parquet(path),
    "nanoseconds.parquet": lambda path, ticks: pl.DataFrame(
        {"time_ns": 1000 * ticks, **SIGNALS}
    ).write_parquet(path),
    "log.feather": lambda path, ticks: table(ticks).write_ipc(path),
    "log.npz": lambda path, ticks: np.savez_compressed(path, t=ticks / 1e6, **SIGNALS),
    "log.npy": lambda path, ticks: np.save(path, table(ticks).to_numpy(structured=True)),
    "rows.mat": lambda path, ticks: savemat(path, {"t": ticks / 1e6, **SIGNALS, "gain": 3}),
    "v4.mat": lambda path, ticks: savemat(path, {"t": ticks / 1e6, **SIGNALS}, format="4"),
    "columns.mat": lambda path, ticks: savemat(
        path, {"run": {"Time": ticks / 1e6, **SIGNALS, "who": "me"}}, oned_as="column"
    ),
    "v73.mat": lambda path, ticks: write_mat73(path, {"t": ticks / 1e6, "run": SIGNALS}),
    "log.xlsx": lambda path, ticks: write_xlsx(
        path, {"Sheet1": [table(ticks).columns, *table(ticks).rows()]}
    ),
    "log.ulg": lambda path, ticks: write_ulog(path, [("cart", 0, {"timestamp": ticks} | SIGNALS)]),
    "log.mcap": as_bag,
    "labels.txt": lines("", lambda us, u, y, v: f"time_us:{us},push:{u},ruler:{y},v:{v}"),
    "rostopic.csv": lines(
        "%time,push,ruler,v,field.a\n", lambda us, *r: "{}000,{},{},{},0".format(us, *r)
    ),
    "two columns.csv": lines(
        "sec,nanosec,push,ruler,v\n",
        lambda us, u, y, v: f"{us // 10**6},{us % 10**6 * 1000},{u},{y},{v}",
    ),
}


@pytest.mark.parametrize("start", [0, 1_234_567, 1_700_000_000_876_543])
@pytest.mark.parametrize("name", WRITERS)
def test_one_recording_gives_the_same_bits_in_every_format(tmp_path, name, start):
    WRITERS[name](tmp_path / name, start + TICKS)
    log = read_log(cart(), tmp_path / name)
    expected = (start + TICKS) / 1e6, PUSH, RULER, np.c_[np.full(ROWS, np.nan), SPEED]
    assert bits(log) == [part.tobytes() for part in expected]
    assert not log.notes


def run(*arguments):
    with pytest.raises(SystemExit) as finished:
        main([str(argument) for argument in arguments])
    return finished.value.code


def test_commands_read_and_write_parquet(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    layout = """simulation.duration = 2
    log.time = { columns = [1, 2], unit = "ms" }
    log.columns.push = 3
    log.columns.ruler = { column = 5, where = { 4 = "A" }, missing = [-1, inf] }"""
    (tmp_path / "cart.toml").write_text(SPEC + layout)
    assert not run("design", "cart.toml", "-o", "cart.json")
    for suffix in ("csv", "csv.gz", "parquet"):
        assert not run("simulate", "cart.toml", "-o", f"run.{suffix}")
        assert not run("estimate", "cart.json", f"run.{suffix}", "-o", f"x.{suffix}")
    (tmp_path / "bare.txt").write_text("7,0,0,A,3\n7,10,0,B,9\n7,20,0,A,-1\n7,30,0,A,inf\n")
    stored = read_log(Design.load("cart.json").model, "bare.txt")
    np.testing.assert_array_equal(stored.y[:, 0], [3, np.nan, np.nan, np.nan])
    assert pl.read_parquet("x.parquet").rows() == pl.read_csv("x.csv").rows()
    assert (
        gzip.decompress((tmp_path / "x.csv.gz").read_bytes()) == (tmp_path / "x.csv").read_bytes()
    )
    assert run("estimate", "cart.json", "run.csv", "-o", "x.xlsx") == 2
    assert "writes .csv" in capsys.readouterr().err


def test_pieces_keep_their_order_in_parquet(tmp_path):
    write_columns(tmp_path / "x.parquet", ({"k": np.arange(k, k + 3)} for k in range(0, 36, 3)))
    assert pl.read_parquet(tmp_path / "x.parquet")["k"].to_list() == list(range(36))


@pytest.fixture
def flight(tmp_path):
    start, slow = 50_000_000, TICKS[::5] + 1200
    write_ulog(
        tmp_path / "flight.ulg",
        [
            ("sensor_combined", 0, {"timestamp": start + TICKS, "gyro_rad": GYRO}),
            ("distance", 0, {"timestamp": start + slow, "metres": PUSH[::5], "z": PUSH[::5]}),
            ("distance", 1, {"timestamp": start + slow, "metres": SPEED[::5], "z": PUSH[::5]}),
            ("fast", 0, {"timestamp": start + TICKS // 4, "metres": SPEED}),
            ("once", 0, {"timestamp": [start - 30_000], "metres": SPEED[:1], "height": PUSH[:1]}),
            ("rare", 0, {"timestamp": [9, start + 20_000], "metres": SPEED[:2]}),
        ],
        begins=start,
    )
    return tmp_path / "flight.ulg"


def flown(path, height, **log):
    return read_log(
        drone(columns={"gyro": "sensor_combined.gyro_rad", "height": height}, **log), path
    )


def test_topics_of_a_px4_log_keep_their_own_rates(flight):
    log = flown(flight, "distance_1.metres", time={"unit": "ms"})
    np.testing.assert_array_equal(log.t, (50_000_000 + TICKS) / 1e6)
    np.testing.assert_array_equal(log.u, GYRO)
    np.testing.assert_array_equal(log.y[::5, 0], SPEED[::5])
    assert np.isfinite(log.y).sum() == ROWS / 5
    assert np.isnan(log.truth).all()  # Some topic's z is not the truth of the spec's z.
    np.testing.assert_array_equal(flown(flight, "distance_0/metres").y[::5, 0], PUSH[::5])
    assert np.isfinite(flown(flight, "fast.metres").y).sum() == 11
    assert flown(flight, "once.metres").y[0, 0] == SPEED[0]
    rare = flown(flight, "rare.metres")
    assert (len(rare), np.nansum(rare.y), rare.y[2, 0]) == (ROWS, SPEED[1], SPEED[1])
    assert (
        len(read_logs(drone(columns={"gyro": "gyro_rad", "height": "rare.metres"}), [flight] * 2))
        == 2
    )


@pytest.mark.parametrize(
    ("height", "message"),
    [
        ("distance.meters", r"Did you mean 'distance.metres'\? distance has timestamp, metres, z"),
        ("sensor_combined.range", r"sensor_combined has timestamp, gyro_rad\[0..2\]"),
        (
            "baro.altitude",
            r"It has distance.\*, distance_1.\*, fast.\*, once.\*, rare.\*, sensor_combined",
        ),
        ("metres", "'distance.metres' and 'distance_1.metres' could both be height"),
    ],
)
def test_a_name_that_is_not_found_gets_a_listing(flight, height, message):
    with pytest.raises(InputError, match=message):
        flown(flight, height)


def test_a_wrong_step_is_told_the_inputs_rate(flight):
    for dt, height in ((0.5, "distance.z"), (0.002, "once.metres")):
        model = drone(columns={"gyro": "gyro_rad", "height": height})
        with pytest.raises(InputError, match=r"sensor_combined: .*set dt = 0\.01"):
            read_log(Model(model.spec.changed(dt=dt)), flight)


def imu_messages(rows):
    for k in rows:
        rates = dict(zip("xyz", GYRO[k].tolist(), strict=True))
        turn = {"x": 0.6, "y": 0.0, "z": 0.0, "w": 0.8}
        stamp = 10**10 + 1000 * TICKS[k]
        yield stamp + 10**6, {"header": ros_header(stamp), "rates": rates, "turn": turn}


def write_bag(path, rows=range(ROWS), **options):
    imu = "std_msgs/Header header\ngeometry_msgs/Vector3 rates\ngeometry_msgs/Quaternion turn"
    arrivals = {k: 10**10 + 1000 * TICKS[k] for k in rows if k % 5 == 0}
    ranges = [
        (ns, {"header": ros_header(0, "ab"[k % 2]), "ranges": [1.0, SPEED[k]][: 1 + (k > 0)]})
        for k, ns in arrivals.items()
    ]
    topics = {
        "/imu/data": (imu, imu_messages(rows)),
        "/sonar": ("std_msgs/Header header\nfloat64[] ranges", ranges),
        "/robot/height": ("float64 data", [(ns, {"data": PUSH[k]}) for k, ns in arrivals.items()]),
    }
    write_mcap(path, topics, **options)


def test_a_ros_bag(tmp_path):
    write_bag(path := tmp_path / "bag.mcap")
    columns = {"gyro": "/imu/data.rates", "q": "imu/data.turn"}
    log = read_log(drone(columns=columns), path)
    np.testing.assert_array_equal(log.t, (10**7 + TICKS) / 1e6)
    np.testing.assert_array_equal(log.u, GYRO)
    np.testing.assert_array_equal(log.y[::5, 0], PUSH[::5])
    np.testing.assert_array_equal(log.truth[0, :4], [0.8, 0.6, 0, 0])
    assert log.notes == ("bag.mcap: /robot/height: Found height here, by name.",)
    assert read_log(drone(columns=columns, time="log_time"), path).t[0] == 10.001
    sonar = {"column": "/sonar.ranges[1]", "where": {"header.frame_id": "a"}}
    heights = read_log(drone(columns=columns | {"height": sonar}), path).y[:, 0]
    assert {k: h for k, h in enumerate(heights) if h == h} == {k: SPEED[k] for k in (10, 20, 30)}


def test_a_late_sensor_in_a_bag_goes_by_its_arrival(tmp_path):
    fix = [(10**10 + 3 * 10**7, {"header": ros_header(10**10), "z": 7.0})]
    imu = "std_msgs/Header header\ngeometry_msgs/Vector3 rates\ngeometry_msgs/Quaternion turn"
    topics = {"/imu": (imu, imu_messages(range(ROWS)))}
    write_mcap(
        path := tmp_path / "bag.mcap", topics | {"/fix": ("std_msgs/Header header\nfloat64 z", fix)}
    )
    spec = drone(columns={"gyro": "/imu.rates", "height": "/fix.z"}).spec
    for steps in (0, 3):
        sensors = {"height": spec.sensors["height"].changed(delay=0.01 * steps)}
        assert read_log(Model(spec.changed(sensors=sensors)), path).y[steps, 0] == 7


def test_a_bag_that_was_split_or_cut_off(tmp_path):
    model = drone(columns={"gyro": [f"/imu/data.rates.{axis}" for axis in "xyz"]})
    write_bag(tmp_path / "bag_9.mcap", range(25))
    write_bag(last := tmp_path / "bag_10.mcap", range(25, ROWS), chunk_size=300)
    np.testing.assert_array_equal(read_log(model, tmp_path).u, GYRO)
    last.write_bytes(last.read_bytes()[:1500])
    log = read_log(model, tmp_path)
    assert 25 < len(log) < ROWS and "cut off" in " ".join(log.notes)
    np.testing.assert_array_equal(log.u, GYRO[: len(log)])


def simulink(path):
    signals = np.array(
        [[(GYRO.T[:, None], "gyro"), (RULER, "h")]], [("values", "O"), ("label", "O")]
    )
    savemat(path, {"out": {"time": T, "signals": signals}})


VECTORS = {
    "tall.npz": (lambda path: np.savez(path, t=T, gyro=GYRO, height=RULER[:, None]), {}),
    "wide.mat": (lambda path: savemat(path, {"t": T, "gyro": GYRO.T, "height": RULER}), {}),
    "v73.mat": (
        lambda path: write_mat73(path, {"t": T, "imu": {"w": GYRO}, "a": {"b": {"h": RULER}}}),
        {"columns": {"gyro": "imu.w", "height": "a.b.h"}},
    ),
    "simulink.mat": (
        simulink,
        {"columns": {"gyro": "out.signals.values[0]", "height": "out.signals.values[1]"}},
    ),
    "labels.mat": (simulink, {"columns": {"height": "h"}}),
    "workspace.mat": (
        lambda path: savemat(
            path,
            {
                name: {"time": T, "signals": {"values": values, "label": ""}}
                for name, values in (("gyro", GYRO), ("height", RULER))
            },
        ),
        {},
    ),
    "matrix.mat": (
        lambda path: savemat(path, {"data": np.c_[T, GYRO, RULER]}),
        {"time": 1, "columns": {"gyro": [2, 3, 4], "height": "data[4]"}},
    ),
    "nested.parquet": (
        lambda path: pl.DataFrame(
            {"t": T, "gyro": GYRO, "sonar": pl.DataFrame({"h": RULER}).to_struct()}
        ).write_parquet(path),
        {"columns": {"height": "sonar.h"}},
    ),
}


@pytest.mark.parametrize("name", VECTORS)
def test_matrices_and_structures(tmp_path, name):
    write, layout = VECTORS[name]
    write(tmp_path / name)
    log = read_log(drone(**layout), tmp_path / name)
    np.testing.assert_array_equal(np.c_[log.t, log.u, log.y], np.c_[T, GYRO, RULER])


@pytest.mark.parametrize(
    "slow", [{"t_sonar": T[::4], "height": PUSH[::4]}, {"a": {"t": T[::4], "height": PUSH[::4]}}]
)
def test_arrays_of_another_length_need_their_own_clock(tmp_path, slow):
    savemat(path := tmp_path / "log.mat", {"t": T, "gyro": GYRO, "z": [1, 2], **slow})
    np.testing.assert_array_equal(read_log(drone(), path).y[::4, 0], PUSH[::4])
    savemat(path, {"t": T, "gyro": GYRO, "height": PUSH[1:]})
    with pytest.raises(InputError, match="'height' has 39 rows, unlike the clock 't'"):
        read_log(drone(), path)


def test_a_value_for_no_reading_is_found_in_single_precision():
    ruler = np.where(np.isnan(RULER), -999.9, RULER).astype(np.float32)
    frame = pd.DataFrame({"t": T, "push": PUSH, "ruler": ruler})
    log = read_log(cart(columns={"ruler": {"missing": -999.9, "scale": 2}}), frame)
    np.testing.assert_array_equal(log.y[:, 0], 2 * RULER.astype(np.float32))


def test_columns_of_any_make_in_a_mapping():
    ruler = [None if np.isnan(cell) else cell for cell in RULER.tolist()]
    log = read_log(cart(decimal=","), {"t": pd.Series(T), "push": pl.Series(PUSH), "ruler": ruler})
    np.testing.assert_array_equal(np.c_[log.t, log.u, log.y], np.c_[T, PUSH, RULER])
    square = read_log(drone(), {"t": T[:3], "gyro": GYRO[:3].tolist(), "height": PUSH[:3]})
    np.testing.assert_array_equal(square.u, GYRO[:3])


def test_a_workbook_as_people_lay_it_out(tmp_path):
    stamps = [datetime(2024, 2, 1, 10) + timedelta(seconds=t) for t in T]
    rows = [["Run 7"], [], ["Time", "Push", "Ruler"], ["", "kN", "m"]]
    rows += zip(stamps, PUSH, RULER, strict=True)
    sheets = {"Means": [["push", "ruler"], [1, 2]], "Empty": [], "Run 7": rows}
    write_xlsx(path := tmp_path / "log.xlsx", sheets, corner=(1, 2))
    # A layout made for the CSV files that the same spreadsheet exports must do no harm.
    for layout in ({}, {"decimal": ",", "time": {"format": "%d/%m/%Y %H:%M:%S%.f"}}):
        log = read_log(cart(**layout), path)
        np.testing.assert_allclose(log.t - 1706781600, T, atol=1e-6)
        np.testing.assert_array_equal(np.c_[log.u, log.y], np.c_[1000 * PUSH, RULER])
    np.testing.assert_array_equal(read_log(cart(columns={"ruler": 5}), path).y[:, 0], RULER)
    write_xlsx(path, sheets | {"Run 8": [*rows[:9], [stamps[5], "#DIV/0!", 1]]})
    with pytest.raises(InputError, match=r"'Run 7\.Push' and 'Run 8\.Push' could both be push"):
        read_log(cart(), path)
    assert len(read_log(cart(sheet="Run 7"), path)) == ROWS
    with pytest.raises(InputError, match="Run 8: row 10: cannot read '#DIV/0!' in 'Push'"):
        read_log(cart(sheet="Run 8"), path)


def test_a_sheet_for_each_sensor(tmp_path):
    fast = [["t", "value"], *zip(T, PUSH, strict=True)]
    slow = [["time (ms)", "value"], *zip(TICKS[::4] / 1000, RULER[::4], strict=True)]
    write_xlsx(path := tmp_path / "log.xlsx", {"Motor": fast, "Laser": slow})
    log = read_log(cart(columns={"push": "Motor.value", "ruler": "Laser.value"}), path)
    np.testing.assert_array_equal(np.c_[log.u, log.y][::4], np.c_[PUSH, RULER][::4])


OTHERS = {
    "ArduPilot.*mavlogdump": ("1.BIN", b"\xa3\x95\x80\x80YFMT\0"),
    "ROS 1 bag.*rosbags-convert": ("a.bag", b"#ROSBAG V2.0\n"),
    "SQLite.*rosbags-convert": ("a.db3", b"SQLite format 3\0"),
    "MDF.*asammdf": ("a.dat", b"MDF     4.10    "),
    "TDMS.*npTDMS": ("a.tdms", b"TDSm\x0e\0\0\0"),
    "HDF5.*h5py": ("a.h5", b"\x89HDF\r\n\x1a\n"),
    "telemetry log.*mavlogdump": ("a.tlog", bytes(range(32))),
    "JSON.*read_json": ("a.txt", b'{"t": 0, "push": 1}\n'),
    "unknown format.*Export it": ("a.bin", bytes(range(256))),
    "PX4 log, and packed": ("a.ulg.gz", gzip.compress(b"ULog\x01\x12\x35\x01")),
    "cannot be read: Compressed file ended": ("a.csv.gz", gzip.compress(b"t,push\n" * 99)[:-9]),
}


@pytest.mark.parametrize("message", OTHERS)
def test_other_formats_are_named_with_a_way_to_convert_them(tmp_path, message):
    name, content = OTHERS[message]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read_log(cart(), tmp_path / name)


def test_nothing_is_unpickled_or_unpacked(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "a.csv").write_bytes(pickle.dumps(Marker()))
    np.savez(tmp_path / "a.npz", t=T, push=PUSH, ruler=np.array([Marker()]))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("log.csv", "t,push,ruler\n")
    for name, message in {"a.csv": "pickle", "a.npz": "Python objects", "a.zip": "Unpack"}.items():
        with pytest.raises(InputError, match=message):
            read_log(cart(), tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_missing_extra_is_one_line(flight, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyulog", None)
    monkeypatch.delitem(sys.modules, "rtobs.logs.formats.ulog", raising=False)
    with pytest.raises(InputError, match=r'^[^\n]*pip install "rtobs\[logs\]"[^\n]*$'):
        read_log(cart(), flight)


@settings(max_examples=40)
@given(st.sampled_from([n for n in WRITERS if ".csv" not in n or ".csv." in n]), st.floats(0, 1))
def test_a_file_that_was_cut_off_gives_its_first_rows_or_a_refusal(tmp_path_factory, name, share):
    path = tmp_path_factory.getbasetemp() / name
    WRITERS[name](path, TICKS)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    try:
        log = read_log(cart(), path)
    except InputError as error:
        assert name in str(error)
    else:
        np.testing.assert_array_equal(log.u[:, 0], PUSH[: len(log)])


@pytest.mark.parametrize(
    "layout",
    [
        {"time": 3, "columns": {"push": {"column": 2, "scale": 4}, "ruler": 1}},
        {"time": [4, 5], "columns": {"ruler": {"where": {"id": 3}, "scale": 2}}},
        {"time": ["date", "time"], "where": {"1": "A"}, "columns": {"push": "motor.force"}},
    ],
)
def test_a_written_log_reads_back_under_a_layout_for_other_files(tmp_path, layout):
    log = read_log(cart(), table(TICKS))
    write_log(cart(**layout), log, tmp_path / "log.parquet")
    assert bits(read_log(cart(**layout), tmp_path / "log.parquet")) == bits(log)

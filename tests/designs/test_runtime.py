import subprocess

import numpy as np
import pytest

import rtobs
from rtobs import Status
from rtobs.codegen.c_printer import print_c
from rtobs.designs.designer import build
from rtobs.frame.formula_start import default_start
from support.host_c import COMPILER, STRICT, HostC, assert_same_bits, write_c
from support.observed_plants import luenberger, sensor, state


def rough_log(design):
    log = rtobs.simulate(design.model, rows=600)
    log.y[100:300], log.y[350::7], log.y[351::50] = np.nan, np.inf, 1e30
    log.u[400::9] = np.nan
    return log


@pytest.mark.parametrize("name", ["cubic in a range", "table sensor", "angle", "two rates"])
def test_every_way_of_running_gives_the_same_bits(name, tmp_path):
    design = luenberger(name)
    log, stepped, halved = rough_log(design), rtobs.Runtime(design), rtobs.Runtime(design)
    whole = rtobs.estimate(design, log, details=True)
    assert np.isfinite(whole.x).all()
    for k, (u, y) in enumerate(zip(log.u, log.y, strict=True)):
        assert_same_bits(stepped.step(list(u), y), whole.x[k])
        assert stepped.status == whole.status[k]
        assert_same_bits(halved.correct(u, y), whole.x[k])
        assert_same_bits(halved.innovation, whole.innovation[k])
        halved.predict(u)
    host = HostC(design.program(), tmp_path)
    memory = host.new_state()
    host.call("init", memory, default_start(design.model))
    status, (x,) = host.run("step", memory, len(log), log.u, log.y)
    assert_same_bits(x, whole.x)
    np.testing.assert_array_equal(status, whole.status)


def test_the_flag_rises_just_past_the_certified_misses_and_clears_again():
    design = luenberger("sine")
    runtime, allowed = rtobs.Runtime(design), design.verify().missed_in_a_row
    flags = [(runtime.step([0], [y]), runtime.status)[1] for y in [np.nan] * 400 + [0.0] * 2000]
    assert allowed >= 1 and not any(flags[:allowed])
    assert set(flags[allowed:400]) == {Status.TOO_MANY_MISSED} and flags[-1] == 0


def test_bad_values_are_flagged_and_leave_no_trace():
    design = luenberger("cubic in a range")
    clean, abused = rtobs.Runtime(design), rtobs.Runtime(design)
    steps = [
        (0.5, 0.1, 0.5, 0.1, 0),
        (0.5, 0.1, np.nan, 0.1, Status.BAD_INPUT),
        (0.5, np.nan, -np.inf, np.inf, Status.BAD_INPUT | Status.BAD_SAMPLE),
        (0.2, np.nan, 0.2, 1e30, Status.BAD_SAMPLE),
        (1.5, 0.1, 1.5, 0.1, Status.OUT_OF_RANGE),
        (0.0, 500, 0.0, 500, Status.OUT_OF_RANGE | Status.LARGE_INNOVATION),
    ]
    for u, y, bad_u, bad_y, flags in steps:
        assert_same_bits(abused.step([bad_u], [bad_y]), clean.step([u], [y]))
        assert abused.status == flags


def luenberger_of(**spec):
    return build(rtobs.Model.from_dict({"dt": 0.1, "estimator": {"kind": "luenberger"}, **spec}))


def test_an_unstable_plant_restarts_when_a_long_outage_overflows_it():
    states = {"x": state("5 * x", 1, initial=1)}
    runtime = rtobs.Runtime(luenberger_of(name="p", states=states, sensors={"y": sensor("x", 1)}))
    results = [(runtime.step([], [np.nan]), runtime.status) for _ in range(300)]
    assert all(np.isfinite(x).all() for x, _ in results)
    assert any(status & Status.RESET for _, status in results)


def test_wrong_arguments_are_refused_with_the_right_ones():
    runtime = rtobs.Runtime(luenberger("two rates"))
    for y in ([1.0], 1.0, [1, 2, 3]):
        with pytest.raises(rtobs.InputError, match="gps"):
            runtime.step([], y)
    with pytest.raises(rtobs.InputError, match="Did you mean 'v'"):
        runtime.reset({"V": 1})
    with pytest.raises(rtobs.InputError, match="finite"):
        runtime.reset({"v": np.inf})


@pytest.mark.parametrize("name", ["int", "θ", "float", "2 */ tanks"])
def test_awkward_names_and_units_give_valid_c(name, tmp_path):
    design = luenberger_of(
        name=name,
        inputs={"int": {"unit": "*/ #error x /*"}},
        states={
            "lambda": state("min(θ, 1) - lambda + int", 1, unit="??/\n*/"),
            "θ": state("min - θ", 1),
            "min": state("-min", 1),
            "theta": state("-theta", 1),
        },
        sensors={"NULL": sensor("lambda", 1, unit="°C")},
    )
    prefix = print_c(design.program()).name
    upper = prefix.upper()
    (tmp_path / "main.c").write_text(
        f'#include "{prefix}.h"\n'
        f"int main(void) {{ {prefix}_state s; {prefix}_real u = 0, y = 1, x[{upper}_NX];"
        f" {prefix}_init(&s, NULL); return {prefix}_step(&s, &u, &y, x) != 0"
        f" || !(x[{upper}_X_LAMBDA] > 0) || {upper}_X_THETA != 1 || {upper}_X_THETA_2 != 3; }}\n"
    )
    sources = [tmp_path / "main.c", write_c(design.program(), tmp_path)]
    subprocess.run(
        [*COMPILER, *STRICT, "-std=c99", f"-I{tmp_path}", *sources, "-o", tmp_path / "a"],
        check=True,
    )
    assert subprocess.run([tmp_path / "a"]).returncode == 0
    assert rtobs.Runtime(design).step([0], [1])[0] > 0


def test_a_restart_keeps_a_slow_sensor_on_schedule():
    sensors = {"y": sensor("x", 1, period=0.3)}
    runtime = rtobs.Runtime(luenberger_of(name="p", states={"x": state("x", 1)}, sensors=sensors))
    flags = []
    for k in range(2000):
        runtime.step([], [np.nan if k % 3 else 0.0])
        flags.append(runtime.status)
        if k == 3:
            runtime.state["x"] = 5e18
    assert flags[4] & Status.RESET and not any(flags[5:])

import json
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

from rtobs.base.errors import InputError
from rtobs.designs.designer import build
from rtobs.designs.runtime import estimate
from rtobs.hil.board import load_board
from rtobs.hil.build import Build
from rtobs.hil.qemu import running_qemu
from rtobs.logs.accuracy import rmse
from rtobs.logs.writing import write_log
from rtobs.model.budget import Budget
from rtobs.simulation.simulator import simulate
from rtobs.targets.comparison import board_cost
from rtobs.targets.hil import run_hil
from support.boards import edited_board, needs
from support.serial_device import Device
from support.specs import model_of


def with_budget(design, **keys):
    return design.changed(spec=design.spec.changed(budget=Budget(**keys)))


def report(folder):
    return json.loads((folder / "report.json").read_text())


def junit(folder):
    suite = ElementTree.parse(folder / "junit.xml").find("testsuite")
    return suite, [case.get("name") for case in suite if case.find("failure") is not None]


def test_the_default_run_passes_and_reports_in_three_forms(rtobs, design_file, tmp_path):
    status, printed = rtobs("hil", design_file, "-o", tmp_path, "--json")
    found = report(tmp_path)
    assert status == 0 and json.loads(printed) == found
    assert (found["passed"], found["certified"], found["mismatches"]) == (True, True, 0)
    latency = found["latency"]
    assert found["steps"] >= 1000 and latency["method"] == "modelled"
    assert latency["budget_us"] == 10_000
    assert list(latency["calls"]) == ["correct", "predict", "correct + predict", "step"]
    for call in latency["calls"].values():
        assert call["instructions"]["max"] <= call["fast_cycles"]["max"] <= call["cycles"]["max"]
        assert call["us"]["max"] == pytest.approx(call["cycles"]["max"] / 168)
    assert latency["worst_cycles"] >= latency["calls"]["correct + predict"]["cycles"]["max"]
    assert latency["cpu_load"]["worst"] == pytest.approx(latency["worst_us"] / 10_000)
    assert found["ram_bytes"] == found["state_bytes"] + found["stack_bytes"]
    suite, failed = junit(tmp_path)
    assert (suite.get("tests"), suite.get("failures"), failed) == ("3", "0", [])
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "not a measurement" in page and 'src="http' not in page


def test_a_log_is_replayed_whole_and_scored_as_python_scores_it(observer, design_file, rtobs):
    log, folder = simulate(observer.model, seed=5, rows=300), design_file.parent
    write_log(observer.model, log, folder / "log.csv")
    assert rtobs("hil", design_file, "--log", folder / "log.csv", "-o", folder)[0] == 0
    expected = rmse(observer.model, estimate(observer, log).x, log.truth)
    assert report(folder)["steps"] == 300
    assert report(folder)["accuracy"]["rmse"] == pytest.approx(expected)


def test_latency_is_judged_on_the_bound(observer, design_file, rtobs):
    worst, folder = board_cost(observer, steps=50).bound_us, design_file.parent
    command = ("hil", design_file, "--steps", 50, "-o", folder, "--budget-us")
    assert rtobs(*command, 1.001 * worst)[0] == 0
    status, printed = rtobs(*command, 0.999 * worst)
    assert status == 1 and "run the core at 169 MHz" in printed
    assert report(folder)["passed"] is False and junit(folder)[1] == ["Latency"]
    assert rtobs(*command, 0.999 * worst, "--clock-mhz", 169)[0] == 0


def test_each_budget_of_the_spec_fails_alone_just_below_its_figure(observer):
    found = run_hil(observer, steps=50).summary
    error = found["accuracy"]["rmse"]["speed"]
    exact = {key: found[key] for key in ("flash_bytes", "ram_bytes")}
    exact |= {"latency_us": found["latency"]["bound_us"], "error": {"speed": error}}
    assert run_hil(with_budget(observer, **exact), steps=50).passed
    tighter = {
        "Flash": {"flash_bytes": exact["flash_bytes"] - 1},
        "RAM": {"ram_bytes": exact["ram_bytes"] - 1},
        "Latency": {"latency_us": 0.99 * exact["latency_us"]},
        "Error of speed": {"error": {"speed": 0.99 * error}},
    }
    for name, change in tighter.items():
        (failure,) = run_hil(with_budget(observer, **exact | change), steps=50).failures
        assert failure.startswith(name) and "raise" in failure
    with pytest.raises(InputError, match=r"budget\.error\.sped.*'speed'"):
        run_hil(with_budget(observer, error={"sped": 1.0}))


def test_without_a_bound_the_worst_step_seen_is_judged_and_the_reason_is_given(observer):
    latency = run_hil(observer, board="rv32imc", steps=20).summary["latency"]
    assert latency["bound_cycles"] is None and "software" in latency["no_bound"]
    tight = with_budget(observer, latency_us=0.999 * latency["worst_us"])
    assert board_cost(tight, "rv32imc", steps=20).failures == ["Latency"]


def test_a_budget_that_a_run_cannot_judge_says_so(observer, tmp_path):
    log = simulate(observer.model, rows=20)
    blind = replace(log, truth=log.truth * np.nan)
    design = with_budget(observer, flash_bytes=10, error={"speed": 1e-9})
    run_hil(design, tmp_path, board="host", log=blind)
    assert junit(tmp_path)[0].get("skipped") == "2"


def test_a_stuck_clock_never_passes(observer, tmp_path):
    now = "return (uint32_t)now.tv_sec"
    board = edited_board(tmp_path, "host", "rtobs_host.c", now, f"return 7; {now}")
    (failure,) = run_hil(observer, board=board, steps=50).failures
    assert "clock stands still" in failure


def test_a_broken_link_keeps_its_steps_and_no_steps_never_pass(observer, design_file, rtobs):
    folder = design_file.parent
    command = ("hil", design_file, "--board", "host", "-o", folder, "--port")
    firmware = Build(observer.program(), load_board("host")).firmware
    for frames, has_steps in ((6, True), (2, False)):
        with Device([firmware], mishap="unplug", mishap_after=frames) as device:
            status, printed = rtobs(*command, device.port)
        found = report(folder)
        assert (status, found["passed"], found["cause"]) == (1, False, "unplugged")
        assert (found["steps"] > 0) == has_steps and "unplugged" in printed
    assert junit(folder)[1] == ["Link", "Bits", "Latency"]


def test_an_edited_design_fails_and_replaces_a_passing_report(design_file, rtobs):
    folder, stored = design_file.parent / "out", json.loads(design_file.read_text())
    assert rtobs("hil", design_file, "--steps", 20, "-o", folder)[0] == 0
    stored["spec"]["states"]["speed"]["rate"] = "force + 500 * speed"
    design_file.write_text(json.dumps(stored))
    assert rtobs("hil", design_file, "-o", folder)[0] == 1
    assert (report(folder)["passed"], report(folder)["certified"]) == (False, False)
    assert rtobs("generate", design_file, "-o", folder / "c")[0] == 1
    assert not (folder / "c").exists()


def test_the_target_holds_an_unstable_plant_in_closed_loop():
    states = {
        "angle": {"rate": "speed", "initial": 0.5, "initial_std": 0.1},
        "speed": {"rate": "4 * angle + torque", "noise_std": 0.01, "initial_std": 0.1},
    }
    tables = {"inputs": {"torque": {}}, "estimator": {"kind": "ekf"}}
    law = {"law": {"torque": "-20 * angle - 8 * speed"}}
    result = run_hil(
        build(model_of(states, controller=law, **tables)), mode="closed-loop", steps=400
    )
    assert result.passed and result.summary["certified"] is False
    (x,) = result.run.outputs("correct", "closed loop")
    assert len(x) == 400 and x[0, 0] > 0.2 and abs(x[-100:, 0]).max() < 0.05
    assert len(result.run.outputs("std")[0]) > 1


def test_a_plant_that_escapes_still_gives_a_thousand_steps():
    tables = {"estimator": {"kind": "ekf"}, "simulation": {"duration": 20.0}}
    result = run_hil(build(model_of({"x": {"rate": "10 * x", "noise_std": 1.0}}, **tables)))
    assert result.passed and result.summary["steps"] >= 1000
    assert any("escaped" in note for note in result.summary["notes"])


@needs("qemu-system-arm")
def test_free_running_under_qemu(observer):
    found = run_hil(observer, board="stm32f405", mode="free-run", steps=30).summary
    free = found["latency"]["free_run"]
    assert found["passed"] and found["latency"]["method"] == "instructions"
    assert (free["steps"], free["missed_deadlines"]) == (30, 0)
    assert free["period_us"] == pytest.approx(10_000, rel=1e-3)
    slow = run_hil(observer, board="mps2-an386", mode="free-run", steps=30, clock_mhz=0.02)
    assert [failure.partition(":")[0] for failure in slow.failures] == ["Latency", "Free run"]


@needs("qemu-system-arm")
def test_the_nucleo_image_is_flashed_by_the_boards_tool_and_answers_on_its_port(observer, tmp_path):
    tool = [sys.executable, "-c", "import shutil, sys; shutil.copy(*sys.argv[1:3])", "{bin}"]
    command = json.dumps([*tool, str(tmp_path / "flashed.bin")])
    (tmp_path / "mine.toml").write_text(
        f'base = "nucleo-f446re"\nreal_time = false\nflash_command = {command}'
    )
    image = Build(observer.program(), load_board("nucleo-f446re")).firmware
    with running_qemu(image, load_board("stm32f405")) as port:
        options = {"board": tmp_path / "mine.toml", "port": port, "steps": 20}
        found = run_hil(observer, flash=True, clock_mhz=168, **options).summary
    assert found["passed"]
    assert found["latency"]["origin"] == "measured by SysTick at 168 MHz in a simulator"
    stack_top, reset = np.frombuffer((tmp_path / "flashed.bin").read_bytes()[:8], "<u4")
    assert stack_top == 0x2000_8000 and reset >> 16 == 0x0800 and reset & 1


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--board", "cortex-m4"], "Did you mean 'cortex-m4f'"),
        (["--budget-us", "nan"], "--budget-us"),
        (["--budget-us", "0"], "--budget-us"),
        (["--steps", "0"], "--steps"),
        (["--clock-mhz", "-1"], "clock_mhz"),
        (["--mode", "free-run"], "needs a timer"),
        (["--flash"], "--port"),
        (["--board", "arduino"], "real hardware"),
        (["--cc", "no-such-gcc"], "no-such-gcc was not found"),
    ],
)
def test_bad_options_exit_2_with_the_fix(options, complaint, design_file, rtobs, tmp_path):
    status, printed = rtobs("hil", design_file, "-o", tmp_path / "out", *options)
    assert status == 2 and complaint in printed and not (tmp_path / "out").exists()


USERS_TESTS = """
def test_passes(rtobs_hil):
    assert rtobs_hil("design.json", steps=20).summary["board"] == "host"

def test_misses_its_budget(rtobs_hil):
    rtobs_hil("design.json", steps=20, budget_us=1e-6)

def test_by_hand(rtobs_target):
    target = rtobs_target("design.json")
    for _ in range(300):
        (x,) = target.call("step", [0.0], [0.25])
    assert abs(x[0] - 0.25) < 0.05
"""


def test_the_fixtures_work_in_a_users_project(design_file):
    (design_file.parent / "test_mine.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "--rtobs-board", "host"]
    done = subprocess.run(command, cwd=design_file.parent, capture_output=True, text=True)
    assert "1 failed, 2 passed" in done.stdout and "Latency: the worst step" in done.stdout


def test_a_short_step_is_slower_from_cold_caches_and_the_bound_is_close_above_that(observer):
    latency = run_hil(observer, steps=20).summary["latency"]
    assert 1.1 * latency["worst_cycles"] < latency["cold_cycles"] <= latency["bound_cycles"]
    assert latency["bound_cycles"] <= 1.2 * latency["cold_cycles"]

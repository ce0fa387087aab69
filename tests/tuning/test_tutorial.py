"""Run the blocks of docs/tutorial.md in order, then check what the page promises."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from rtobs.cli.app import main

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
NUMBER = r"[\d.]+(e-?\d+)?"


def rtobs(*arguments, status=0):
    with pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    assert ended.value.code == status


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    printed = ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text("utf-8"), re.S):
        path = Path({"toml": "motor.toml"}.get(language, f"block.{language}"))
        path.write_text(block)
        if language == "python":
            runpy.run_path(str(path))
        elif language == "sh":
            for line in block.splitlines():
                rtobs(*shlex.split(line)[1:])
            printed += capsys.readouterr().out
        elif language == "text":
            assert re.sub(NUMBER, "N", block) in re.sub(NUMBER, "N", printed)
        elif language == "c":
            compiler = [
                sys.executable,
                "-m",
                "ziglang",
                "cc",
                "-target",
                "thumb-freestanding-eabihf",
            ]
            options = ["-mcpu=cortex_m4+vfp4d16sp", "-Wall", "-Werror", "-Igenerated", "-c"]
            subprocess.run([*compiler, *options, path, "-o", "block.o"], check=True)

    fitted = json.loads(Path("motor.json").read_text())["spec"]["parameters"]
    assert (fitted["gain"]["value"], fitted["lag"]["value"]) == pytest.approx((31, 0.06), rel=0.01)
    drag = pl.read_csv("estimates.csv")["drag"]
    assert drag[5050:5100].mean() - drag[4950:5000].mean() == pytest.approx(0.5, abs=0.1)
    assert 'Use kind = "luenberger"' in printed
    assert "autocorrelation" in Path("motor.fit.html").read_text()
    report = json.loads(Path("results/report.json").read_text())
    assert report["passed"] and report["certified"] and report["steps"] == 7500

"""Run the tutorial, then check what the page promises."""

import json
from pathlib import Path

import polars as pl
import pytest

from support.manual import ROOT, run_page


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_page(ROOT / "docs" / "how-to" / "tutorial.md", capsys)

    fitted = json.loads(Path("motor.json").read_text())["spec"]["parameters"]
    assert (fitted["gain"]["value"], fitted["lag"]["value"]) == pytest.approx((31, 0.06), rel=0.01)
    assert "assumptions fail" not in Path("motor.json").read_text()
    drag = pl.read_csv("estimates.csv")["drag"]
    assert drag[5050:5100].mean() - drag[4950:5000].mean() == pytest.approx(0.5, abs=0.1)
    assert "autocorrelation" in Path("motor.fit.html").read_text()
    report = json.loads(Path("results/report.json").read_text())
    assert report["passed"] and report["certified"] and report["steps"] == 7500

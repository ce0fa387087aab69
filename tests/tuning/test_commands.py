import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from rtobs.cli.app import main
from rtobs.designs import estimating
from rtobs.designs.budget import BoardCost
from rtobs.designs.designer import build
from rtobs.designs.runtime import estimate
from rtobs.logs.accuracy import rmse
from rtobs.logs.writing import write_log
from rtobs.targets.comparison import Comparison, Entry
from rtobs.targets.comparison_report import recommendation
from rtobs.training.loss import Score
from support.tuning import lag, lag_log

SPEC = """name = "lag"
dt = 1.0
inputs.u = {}
states.x = { next = "0.9 * x + u", noise_std = 0.01, unit = "<b>m" }
sensors.y = { measures = "x", noise_std = 3.0 }
estimator.kind = "ekf"
"""


@pytest.fixture
def rtobs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("lag.toml").write_text(SPEC)
    write_log(lag(1, 1), lag_log(lag(1, 1), 1000), "log.csv")

    def run(line, status=0):
        with pytest.raises(SystemExit) as ended:
            main([*line.split(), "--json"])
        assert ended.value.code == status
        return json.loads(capsys.readouterr().out)

    return run


def test_design_reports_its_fit_and_spares_an_edited_report(rtobs):
    fit = rtobs("design lag.toml --log log.csv -o lag.json")["fit"]
    assert fit["values"]["y.noise_std"]["after"] == pytest.approx(0.5, rel=0.15)
    before, after = (fit["residuals"][when]["y"] for when in ("before", "after"))
    assert after["white"] and after["consistent"]
    assert not before["white"] and not before["consistent"]
    page = Path("lag.fit.html")
    assert "&lt;b&gt;m" in page.read_text() and "<b>m" not in page.read_text()
    page.write_text("my notes")
    assert "overwritten" in rtobs("design lag.toml --log log.csv -o lag.json", 2)["error"]
    assert "input" in rtobs("design lag.toml --log log.csv -o a.json --report log.csv", 2)["error"]
    assert page.read_text() == "my notes"


def test_estimate_in_pieces_and_in_another_layout_equals_one_run(rtobs, monkeypatch):
    monkeypatch.setattr(estimating, "PIECE_CELLS", 64)
    design, log = build(lag(0.3, 0.5)), lag_log(lag(1, 1), 1000)
    design.save("lag.json")
    table = pl.read_csv("log.csv")
    table.select("t", "u", "x").write_csv("inputs.csv")
    table.select("t", doubled=2 * table["y"]).write_csv("sensor.csv")
    Path("layout.toml").write_text('log.columns.y = { column = "doubled", scale = 0.5 }')
    summary = rtobs("estimate lag.json inputs.csv sensor.csv --layout layout.toml -o out.csv")
    expected, written = estimate(design, log).x, pl.read_csv("out.csv")
    assert written.columns == ["t", "x", "status", "y_status"]
    np.testing.assert_array_equal(written["x"], expected[:, 0])
    assert summary["rmse"] == pytest.approx(rmse(design.model, expected, log.truth))


def test_compare_fails_when_nothing_meets_the_budget(rtobs):
    Path("lag.toml").write_text(SPEC + "budget.flash_bytes = 10\n")
    result = rtobs("compare lag.toml --kind ekf --kind identifier", 1)
    assert result["recommended"] is None and list(result["left_out"]) == ["identifier"]
    assert result["kinds"]["ekf"]["flash_bytes"] > 10
    assert "No kind meets the budget" in Path("lag.compare.html").read_text()


def test_the_recommendation_weighs_budget_accuracy_certificate_and_cost():
    def entry(kind, error, cycles, certificate=None, failures=()):
        rest = {"flash_bytes": 1, "ram_bytes": 1, "failures": list(failures), "gap": 0.0}
        cost = BoardCost("modelled", cycles, cycles, 1.0, **rest)
        return Entry(kind, None, Score({"x": error}, {}, {}), certificate, cost)

    entries = [entry("mhe", 0.5, 9000, failures=["Latency"]), entry("ekf", 1.0, 500)]
    entries += [entry("luenberger", 1.5, 100, "proved")]
    comparison = Comparison(None, "board", "", entries, {})
    assert comparison.recommended.kind == "ekf"
    assert "luenberger is, at 1.50 times" in recommendation(comparison)
    close = [entry("adaptive", 1.01, 4000, "proved"), entry("neural", 1.02, 700, "proved")]
    assert replace(comparison, entries=entries + close).recommended.kind == "neural"

import json

from rtobs.targets.catalogue import examples


def test_the_demo_goes_from_the_spec_to_a_passing_report(rtobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, printed = rtobs("demo")
    folder = tmp_path / "pendulum-demo"
    assert status == 0 and "PASSED" in printed and len(printed.splitlines()) <= 24
    found = json.loads((folder / "report.json").read_text())
    assert found["passed"] and found["certified"] and found["steps"] >= 1000
    baselines = found["accuracy"]["baseline_rmse"].values()
    assert found["accuracy"]["rmse"]["speed"] < min(scores["speed"] for scores in baselines)
    assert rtobs("verify", folder / "design.json")[0] == 0 and (folder / "c/pendulum.h").exists()
    (folder / "pendulum.toml").write_text("# mine")
    assert rtobs("demo")[0] == 2 and (folder / "pendulum.toml").read_text() == "# mine"


def test_examples_are_listed_and_a_misspelt_one_is_suggested(rtobs):
    status, printed = rtobs("demo", "--list")
    assert status == 0 and all(name in printed and text for name, text in examples().items())
    status, printed = rtobs("demo", "pendulem")
    assert status == 2 and "Did you mean 'pendulum'" in printed


def test_each_board_says_how_it_was_tested(rtobs):
    listed = json.loads(rtobs("boards", "--json")[1])
    assert {"cortex-m4f", "rv32imc", "host", "mps2-an386", "stm32f405", "arduino"} <= set(listed)
    assert listed["nucleo-f446re"]["tested"].startswith("emulated (Renode")
    assert "No firmware of rtobs has run on a real" in rtobs("boards")[1]

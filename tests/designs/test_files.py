import json
import os
import subprocess
import sys

import pytest

import rtobs
from rtobs.base.outputs import OutputFolder, require_distinct
from rtobs.base.storage import replacing
from rtobs.base.stored_file import StoredFile
from rtobs.report.page import Bullets, Check, Outcome, Page, ReportTable, Section
from support.observed_plants import luenberger


def test_a_saved_design_is_the_same_design(tmp_path):
    design = luenberger("two rates")
    design.save(tmp_path / "d.json")
    loaded = rtobs.Design.load(tmp_path / "d.json")
    assert loaded.to_json() == design.to_json() and loaded.verify() == design.verify()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20], "is not JSON"),
        (lambda text: "[]", "is not a design"),
        (lambda text: json.dumps(json.loads(text) | {"version": 99}), "Upgrade rtobs"),
        (lambda text: json.dumps(json.loads(text) | {"version": 0}), "version: must be"),
        (lambda text: text.replace('"luenberger"', '"luenburger"'), "Did you mean 'luenberger'"),
        (lambda text: text.replace('"output": [', '"output": [[NaN],', 1), "finite"),
        (lambda text: text.replace('"output": [', '"output": [[1.0],', 1), "shape"),
        (
            lambda text: text.replace('"rate": "w"', '"rate": "__import__(a).system(w)"'),
            "unknown function",
        ),
    ],
)
def test_a_damaged_design_is_refused_by_name(damage, message, tmp_path):
    path = tmp_path / "damaged.json"
    path.write_text(damage(luenberger("sine").to_json()))
    with pytest.raises(rtobs.InputError, match=rf"(?s)damaged\.json: .*{message}"):
        rtobs.Design.load(path).verify()


def test_an_old_file_passes_through_each_later_migration(tmp_path):
    class Third(StoredFile):
        MIGRATIONS = [lambda old, n=n: old | {"steps": [*old["steps"], n]} for n in (2, 3)]
        version: int = 3
        steps: list[int]

    for version, steps in ((1, [2, 3]), (2, [3]), (3, [])):
        (tmp_path / "f").write_text(json.dumps({"version": version, "steps": []}))
        assert Third.load(tmp_path / "f").model_dump(exclude={"format"}) == {
            "version": 3,
            "steps": steps,
        }


def test_the_exact_check_runs_again_only_when_the_numbers_change(tmp_path):
    luenberger("sine").save(tmp_path / "d.json")
    design = rtobs.Design.load(tmp_path / "d.json")
    assert design.verify() is design.verify() is design.changed(notes=["new"]).verify()
    design.estimator.network.output[:] *= -100
    with pytest.raises(rtobs.CheckFailed):
        design.verify()


def test_only_our_own_unedited_files_are_replaced(tmp_path):
    folder = OutputFolder(tmp_path)
    folder.write({"a.c": "one", "sub/b.h": "one"})
    folder.write({"a.c": "two", "sub/b.h": "two"})
    (tmp_path / "sub/b.h").write_text("edited")
    (tmp_path / "mine.c").write_text("mine")
    for name in ("sub/b.h", "mine.c"):
        with pytest.raises(rtobs.InputError, match=name):
            folder.write({"a.c": "three", name: "three"})
    texts = [(tmp_path / name).read_text() for name in ("a.c", "sub/b.h", "mine.c")]
    assert texts == ["two", "edited", "mine"]


def test_an_input_is_never_the_output_even_through_a_link(tmp_path):
    (tmp_path / "log.csv").write_text("t")
    os.link(tmp_path / "log.csv", tmp_path / "same.csv")
    with pytest.raises(rtobs.InputError, match="also an input"):
        require_distinct(tmp_path / "same.csv", [tmp_path / "log.csv"])


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    (tmp_path / "f").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "f") as draft:
        draft.write(b"half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_compiled_code_is_reused_and_needs_no_compiler_or_solver(tmp_path):
    luenberger("sine").save(tmp_path / "d.json")
    script = (
        "import sys, rtobs; design = rtobs.Design.load(sys.argv[1]); design.verify();"
        "rtobs.Runtime(design).step([0], [1]); assert 'cvxpy' not in sys.modules"
    )
    changes = {"PATH": "", "RTOBS_CACHE": str(tmp_path / "cache"), "NUMBA_DEBUG_CACHE": "1"}
    command = [sys.executable, "-c", script, tmp_path / "d.json"]
    first, second = (subprocess.check_output(command, env=os.environ | changes) for _ in range(2))
    assert b"data saved" in first
    assert b"data loaded" in second and b"data saved" not in second


def test_users_text_stays_text_in_a_report():
    text = "<script>alert(1)</script>"
    blocks = [text, Bullets(text, [text]), ReportTable([text], [[text]])]
    page = Page(text, text, [Check(text, Outcome.FAILED, text)], [Section(text, blocks)])
    assert "<script>" not in page.html() and "&lt;script&gt;" in page.html()
    assert not page.passed

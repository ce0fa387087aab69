"""Run the manual: each page's blocks in order, beside the examples, a design and a log."""

import re
import shlex
import shutil
import subprocess
import tomllib
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import pytest

import rtobs
from rtobs.cli.app import main
from rtobs.designs.designer import build
from support.host_c import COMPILER, STRICT, write_c

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# The tutorial and the demo have tests of their own; the rest need hardware.
RUNNABLE = [
    page for page in PAGES if BLOCK.search(page.read_text("utf-8")) and page.stem != "tutorial"
]
NOT_RUN = re.compile(r"--port|--flash|^rtobs demo(?! --list)")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(files("rtobs") / "examples", tmp_path, dirs_exist_ok=True)
    spec = tomllib.loads(Path("pendulum.toml").read_text("utf-8"))
    design = build(rtobs.Model.from_dict(spec | {"estimator": {"kind": "luenberger"}}))
    design.save("design.json")
    rtobs.write_log(design.model, rtobs.simulate(design.model, rows=2000), "log.csv")
    return tmp_path


def run_block(language, text, namespace):
    if language == "python":
        exec(text, namespace)
    elif language == "toml":
        assert tomllib.loads(text)
        if named := re.match(r"# (\S+\.toml)\n", text):
            Path(named[1]).write_text(text, "utf-8")
    elif language == "c" and '#include "pendulum.h"' in text:
        write_c(rtobs.Design.load("design.json").program(), Path())
        Path("snippet.c").write_text(text, "utf-8")
        subprocess.run([*COMPILER, *STRICT, "-std=c99", "-c", "snippet.c"], check=True)
    elif language == "sh":
        for line in text.replace("\\\n", " ").splitlines():
            if line.startswith("rtobs ") and not NOT_RUN.search(line):
                with pytest.raises(SystemExit) as finished:
                    main(shlex.split(line, comments=True)[1:])
                assert finished.value.code == 0, line


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.stem)
def test_every_snippet_runs(page, folder):
    if page.stem == "acados" and not find_spec("acados_template"):
        pytest.skip("acados is missing")
    namespace = {}
    for language, text in BLOCK.findall(page.read_text("utf-8")):
        run_block(language, text, namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    prose = BLOCK.sub("", page.read_text("utf-8"))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        text = (page.parent / target if target else page).read_text("utf-8")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        anchors = {
            re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings
        }
        assert not anchor or anchor in anchors, f"{target}#{anchor}"


def test_the_python_page_names_the_whole_api():
    text = (ROOT / "docs" / "python.md").read_text("utf-8")
    assert [name for name in rtobs.__all__ if f"`{name}" not in text] == []
    assert all(callable(getattr(rtobs, name)) for name in rtobs.__all__)

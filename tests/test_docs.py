"""Hold the manual to the code: run its blocks, follow its links, and check its tables."""

import inspect
import re
import shutil
import tomllib
from dataclasses import fields

import pytest

import rtobs
from rtobs.designs.designer import build
from rtobs.estimators.estimator import KINDS, Supports, beyond_plain_equations, kinds_with
from support.manual import BLOCK, EXAMPLES, ROOT, run_page

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
# The tutorial has a test of its own.
RUNNABLE = [
    page for page in PAGES if BLOCK.search(page.read_text("utf-8")) and page.stem != "tutorial"
]
FEATURES = {
    "Sensors": "sensors",
    "Fixed point": "fixed_point",
    "A generated controller": "generated_controller",
    "Delayed states": "delayed_states",
    "An outlier gate, standard deviations and smoothing": "covariance",
    "A sensor with a fixed delay": "covariance",
    "A sensor whose delay is an input": "varying_delay",
    "A sensor with `value` or `when`": "formula_sensors",
    "Noise on an input, or as an expression": "formula_noise",
    "Uneven steps": "varying_dt",
    "Rotations": "rotations",
    "Inputs that act before their row": "inputs_before",
    "A first estimate that is an expression": "formula_start",
    "Functions with a memory, other than in outputs": "memories",
    "An exponential integrator": "exponential",
}
NOT_IN_A_SPEC = {"training_without_truth", "comparison"}


def name(page):
    return page.relative_to(ROOT).as_posix()


def links(page):
    prose = BLOCK.sub("", page.read_text("utf-8"))
    found = re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', prose)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@pytest.fixture(scope="module")
def pendulum():
    """What the pages call design.json and log.csv."""
    text = (EXAMPLES / "pendulum.toml").read_text("utf-8").replace('"neural"', '"luenberger"')
    design = build(rtobs.Model.from_dict(tomllib.loads(text)))
    return design, rtobs.simulate(design.model, rows=200)


@pytest.mark.parametrize("page", RUNNABLE, ids=name)
def test_every_block_runs_and_prints_what_the_page_shows(
    page, pendulum, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    design, log = pendulum
    design.save("design.json")
    rtobs.write_log(design.model, log, "log.csv")
    run_page(page, capsys)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name)
def test_every_link_leads_somewhere(page):
    for target, anchor in links(page):
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in anchors, name(target)


def test_the_index_lists_every_page():
    listed = {target for target, _ in links(DOCS / "README.md")}
    assert [name(page) for page in PAGES if page not in listed and page.stem != "README"] == []


def test_every_page_that_the_code_names_exists():
    folders = ("rtobs", "codegen", "hil", "firmware_templates", "benchmarks")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.*")]
    sources = [path for path in files if path.suffix in {".py", ".toml", ".j2", ".c", ".h"}]
    text = " ".join(path.read_text("utf-8") for path in sources)
    named = set(re.findall(r"docs/[\w/-]+\.md", text))
    assert named
    assert [page for page in named if not (ROOT / page).is_file()] == []


def test_the_table_of_features_is_what_the_kinds_support(pendulum):
    text = (DOCS / "reference" / "estimators.md").read_text("utf-8")
    lines = re.search(r"^\| Feature .*?\n\n", text, re.MULTILINE | re.DOTALL)[0].split("\n")[:-2]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    kinds = [cell.strip("`") for cell in header[1:]]
    table = {
        re.match(r"\[(.*)\]", row[0])[1]: dict(zip(kinds, row[1:], strict=True)) for row in rows
    }
    uncertifiable = {feature for feature, *_ in beyond_plain_equations(pendulum[0].model)}

    def cell(kind, feature):
        is_starred = kind in ("ekf", "mhe") and feature in uncertifiable
        return "Yes" + "*" * is_starred if kind in kinds_with(feature) else ""

    assert {*FEATURES.values(), *NOT_IN_A_SPEC} == {field.name for field in fields(Supports)}
    assert table == {
        title: {kind: cell(kind, feature) for kind in KINDS} for title, feature in FEATURES.items()
    }


def test_the_c_page_has_every_status_flag():
    text = (DOCS / "reference" / "c.md").read_text("utf-8")
    listed = {flag: int(value) for flag, value in re.findall(r"\| `(\w+)` \| (\d+) \|", text)}
    assert listed == {flag.name: flag.value for flag in rtobs.Status}


def test_the_python_page_names_the_whole_api():
    text = (DOCS / "reference" / "python.md").read_text("utf-8")
    assert [name for name in rtobs.__all__ if f"`{name}" not in text] == []
    assert all(callable(getattr(rtobs, name)) for name in rtobs.__all__)
    for function, arguments in re.findall(r"`(\w+)\(([^`]*)\)`", text):
        if function in rtobs.__all__:
            shown = re.findall(r"(?:^|, )(\w+)", arguments)
            real = inspect.signature(getattr(rtobs, function)).parameters
            assert [argument for argument in real if argument in shown] == shown, function

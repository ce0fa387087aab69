"""Run a page of the manual in the current folder, block by block, as a reader would."""

import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest
import typer

import rtobs
from rtobs.cli.app import app, main
from support.host_c import COMPILER, STRICT

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = Path(rtobs.__file__).parent / "examples"
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_page(page, capsys):
    namespace, printed = {}, ""
    for language, text in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(text, namespace)
        elif language == "toml":
            _save_spec(text)
        elif language == "c" and (header := re.match(r'#include "(.*)"', text)):
            _compile(text, next(Path().rglob(header[1])).parent)
        elif language in ("sh", "shell"):
            for line in re.findall(r"^rtobs (.*)", text, re.MULTILINE):
                _command(shlex.split(line, comments=True), is_run=language == "sh")
        elif language == "text":
            printed += capsys.readouterr().out
            shown = ".*".join(re.escape(_shape(part)) for part in text.split("..."))
            assert re.search(shown, _shape(printed)), printed


def _shape(text):
    """The words of a summary, without its figures or the places where a terminal wraps it."""
    return " ".join(re.sub(r"\d+([.,]\d+)*(e[-+]?\d+)?", "N", text).split())


def _save_spec(text):
    tables = tomllib.loads(text)
    if named := re.match(r"# (\S+\.toml)\n", text):
        Path(named[1]).write_text(text, "utf-8")
        if "sensors" in tables:
            rtobs.Model.load(named[1])


def _compile(text, headers):
    Path("block.c").write_text(text, "utf-8")
    subprocess.run([*COMPILER, *STRICT, "-std=c99", f"-I{headers}", "-c", "block.c"], check=True)


def _command(arguments, is_run):
    name, *options = arguments
    typer.main.get_command(app).commands[name].make_context(name, options)
    # The demos have tests of their own.
    if is_run and name != "demo":
        with pytest.raises(SystemExit) as finished:
            main(arguments)
        assert finished.value.code == 0, arguments

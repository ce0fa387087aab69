import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rtobs.base.errors import InputError
from rtobs.base.storage import cached_file, write_atomically
from rtobs.hil.board import load_board
from rtobs.hil.toolchain import Toolchain
from rtobs.targets.hil import run_hil

STORED = Path(__file__).parent.parent / "stored"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_estimates_append_through_stdout_and_survive_a_damaged_cache(tmp_path):
    (tmp_path / "a.toml").write_text(
        'name = "a"\ndt = 1\nstates.p = { rate = "0", noise_std = 1 }\nestimator.kind = "ekf"\n'
        'sensors.s = { measures = "p", noise_std = 1 }\n'
    )
    (tmp_path / "log.csv").write_text("t,s\n0,1\n1,2\n")
    from rtobs import Model, design

    design(Model.load(tmp_path / "a.toml")).save(tmp_path / "a.json")
    command = [sys.executable, "-m", "rtobs", "estimate", "a.json", "log.csv", "-o", "/dev/stdout"]
    environment = os.environ | {"RTOBS_CACHE": str(tmp_path / "cache")}
    for _ in range(2):
        with (tmp_path / "all.csv").open("ab") as file:
            subprocess.run(command, cwd=tmp_path, env=environment, stdout=file, check=True)
        compiled = [*tmp_path.glob("cache/**/*.nbc"), *tmp_path.glob("cache/**/*.o")]
        assert {path.suffix for path in compiled} == {".nbc", ".o"}
        for path in compiled:
            flip_a_bit(path)
    lines = (tmp_path / "all.csv").read_text().splitlines()
    assert len(lines) == 6 and lines[:3] == lines[3:] and lines[0].startswith("t,p,")


def test_a_cached_file_is_made_once_and_again_when_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("RTOBS_CACHE", str(tmp_path))
    path = cached_file("a/b", lambda: b"first")
    assert cached_file("a/b", lambda: b"second").read_bytes() == b"first"
    flip_a_bit(path)
    assert cached_file("a/b", lambda: b"third").read_bytes() == b"third"


def test_caches_that_cannot_be_written_cost_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for name in ("RTOBS_CACHE", "ZIG_GLOBAL_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "file" / "cache"))
    built = Toolchain(load_board()).compile({"a.c": "int a = 1;\n"}, "a.c")
    assert built.read_bytes().startswith(b"\x7fELF")


def test_a_replaced_file_keeps_its_mode(tmp_path):
    (tmp_path / "private").touch(0o600)
    write_atomically(tmp_path / "private", "new")
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600


def test_sigterm_leaves_the_old_file_and_no_other(tmp_path):
    (tmp_path / "f").write_text("old")
    code = (
        "import pathlib, signal\nfrom rtobs.base.storage import replacing\n"
        "with replacing(pathlib.Path('f')): signal.raise_signal(signal.SIGTERM)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -signal.SIGTERM
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_run_that_ends_early_leaves_no_earlier_pass(tmp_path):
    assert run_hil(
        STORED / "luenberger.json", tmp_path, board="host", steps=20, budget_us=1e6
    ).passed
    with pytest.raises(InputError):
        run_hil(tmp_path / "absent.json", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [".rtobs-written.json"]

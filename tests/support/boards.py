"""Small programs and boards for the tests of hil/."""

import shutil

import numpy as np
import pytest

from rtobs.codegen import ops
from rtobs.codegen.expr import INT, REAL
from rtobs.codegen.precision import FLOAT32
from rtobs.codegen.program import Program
from rtobs.hil.board import TEMPLATES, load_board
from rtobs.hil.calls import Calls


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def counter(name="counter", gain=0.5):
    """Its first output counts the steps, so that a lost or repeated one shows for ever."""
    program = Program(name, FLOAT32)
    count, level = program.state("count", kind=INT), program.state("level")

    def step(v, r):
        count.set(count.get() + 1)
        level.set(gain * level.get() + ops.tanh(v[0]) / (2 + abs(v[1])))
        with program.when(v[1] > 1e4):
            program.flag(0x4000_0001)
            level.set(ops.sin(v[1]))
        r.write([ops.cast(count.get(), REAL), level.get(), v[0]])

    def init():
        count.set(0)
        level.set(0.0)

    program.function("init", init, returns_status=False)
    program.function("step", step, {"v": 2}, {"r": 3})
    return program


def counting(rows):
    inputs = np.random.default_rng(0).normal(size=(rows, 2))
    return [Calls.once("init"), Calls({"step": [inputs]})]


def arithmetic(precision):
    """Every operation that a core may do in software."""
    program = Program("arithmetic", precision)

    def run(v, r):
        a, b = v.read()
        kernels = [ops.sin(a), ops.exp(a), ops.log(b), ops.atan2(a, b), ops.tanh(a), ops.floor(a)]
        r.write([a + b, a - b, a * b, a / b, ops.sqrt(a), ops.select(a < b, a, b), *kernels])

    program.function("run", run, {"v": 2}, {"r": 12})
    return program


def awkward_pairs(precision, rows):
    """Random bit patterns, many of them subnormal, then ordinary and special values."""
    rng, word = np.random.default_rng(0), f"uint{precision.bits}"
    patterns = rng.integers(0, 2**precision.bits, (rows, 2), dtype=word)
    patterns[::2, 0] >>= rng.integers(0, precision.bits, len(patterns[::2]), dtype=word)
    tiny = precision.smallest_normal
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, tiny, tiny / 3, np.finfo(precision.dtype).max, 2]
    grid = np.stack(np.meshgrid(special, special), -1).reshape(-1, 2)
    ordinary = rng.normal(0, 2, (rows // 2, 2))
    parts = [patterns.view(precision.dtype), grid, ordinary, ordinary * [tiny, 4]]
    return np.concatenate(parts, dtype=precision.dtype)


def edited_board(folder, base, port, old, new):
    """A user's board: a built-in one with an edited copy of one of its sources."""
    text = (TEMPLATES / "ports" / port).read_text()
    assert old in text
    (folder / port).write_text(text.replace(old, new))
    sources = [path.name for path in load_board(base).sources]
    (folder / "mine.toml").write_text(f'base = "{base}"\nsources = {sources}\n')
    return folder / "mine.toml"

"""The Arduino library, built by Arduino's own builder with Debian's AVR core, and run in simavr."""

import subprocess
from pathlib import Path

import pytest

from rtobs.base.outputs import OutputFolder
from rtobs.codegen.precision import FLOAT32, FLOAT64
from rtobs.hil.board import load_board
from rtobs.hil.build import Build
from rtobs.hil.calls import Calls
from rtobs.hil.latency import Latency
from rtobs.hil.project import board_files
from rtobs.hil.session import run_build
from support.boards import arithmetic, awkward_pairs, needs
from support.serial_device import Device

CORE = Path("/usr/share/arduino/hardware")
pytestmark = [
    needs("arduino-builder", "avr-gcc", "gcc"),
    pytest.mark.skipif(not CORE.is_dir(), reason="needs arduino-core-avr"),
    pytest.mark.skipif(not Path("/usr/include/simavr").is_dir(), reason="needs libsimavr-dev"),
]


def compile_sketch(build, folder):
    OutputFolder(folder).write(board_files(build))
    (folder / "out").mkdir()
    command = ["arduino-builder", "-hardware", CORE, "-hardware", "/usr/share/arduino-builder"]
    command += ["-tools", "/usr/bin", "-libraries", folder / "arduino", "-warnings", "all"]
    command += ["-fqbn", "arduino:avr:mega:cpu=atmega2560", "-build-path", folder / "out"]
    # Debian's core uses a macro that Debian's avr-gcc defines only for C.
    command += ["-prefs", "compiler.cpp.extra_flags=-DDECIMAL_DIG=__DECIMAL_DIG__"]
    sketch = folder / "arduino" / build.library.name / "examples/hil/hil.ino"
    return subprocess.run([*command, sketch], capture_output=True, text=True)


def test_the_sketch_gives_the_bits_of_python_on_an_avr_and_times_itself(tmp_path):
    build = Build(arithmetic(FLOAT32), load_board("arduino").overridden(real_time=False))
    done = compile_sketch(build, tmp_path)
    assert done.returncode == 0, done.stderr
    assert not [
        line for line in done.stderr.splitlines() if "warning" in line and str(tmp_path) in line
    ]
    bridge = tmp_path / "bridge"
    source = Path(__file__).with_name("simavr_bridge.c")
    subprocess.run(["gcc", "-O2", source, "-lsimavr", "-o", bridge], check=True)
    with Device([bridge, tmp_path / "out/hil.ino.elf"]) as device:
        run = run_build(build, [Calls({"run": [awkward_pairs(FLOAT32, 100)]})], device.port)
    assert run.matches, run.error or run.first_mismatch
    latency = Latency(run, clock_mhz=16)
    timing = latency.timing(["run"])
    assert (latency.clock.method, latency.resolution_us) == ("measured", 4)
    assert 100 < timing.us.min() < timing.us.max() < 5000 and timing.cycles[0] == 16 * timing.us[0]


def test_a_float64_library_refuses_a_double_of_32_bits(tmp_path):
    done = compile_sketch(
        Build(arithmetic(FLOAT64), load_board("arduino").overridden(real_time=False)), tmp_path
    )
    assert done.returncode and "not 64 bits wide" in done.stderr

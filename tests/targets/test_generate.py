import json
import os
import subprocess

import pytest

from rtobs.hil.board import load_board
from rtobs.hil.build import Build
from rtobs.hil.calls import Calls
from rtobs.hil.qemu import running_qemu
from rtobs.hil.session import run_build
from rtobs.hil.stress import stress_signals
from rtobs.simulation.simulator import simulate
from rtobs.targets.generating import generate
from support.boards import needs
from support.host_c import STRICT

MAIN = """
#include <stdio.h>
#include "cart.h"
#include "test.h"
int main(void)
{
    cart_state a;
    test_state b;
    cart_real u = 0.0f, y = 0.25f, x[CART_NX];
    test_real wide_u = 0.0, wide_y = 0.5, wide_x[TEST_NX];
    cart_init(&a, NULL);
    test_init(&b, NULL);
    for (int k = 0; k < 300; ++k) {
        cart_step(&a, &u, &y, x);
        test_step(&b, &wide_u, &wide_y, wide_x);
    }
    printf("%.1f %.1f", 4.0 * (double)x[CART_X_POSITION], wide_x[TEST_X_POSITION]);
    return 0;
}
"""


def shell(*command, folder):
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cmake(folder):
    shell("cmake", "-B", "build", folder=folder)
    shell("cmake", "--build", "build", folder=folder)


@needs("cmake", "make", "gcc")
def test_two_libraries_link_into_one_program_through_cmake(observer, make_design, tmp_path):
    generate(observer, tmp_path / "one")
    generate(make_design("ekf", "test", estimator={"precision": "float64"}), tmp_path / "two")
    (tmp_path / "main.c").write_text(MAIN)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(app C)\nenable_testing()\n"
        "add_subdirectory(one)\nadd_subdirectory(two)\nadd_executable(app main.c)\n"
        "target_link_libraries(app rtobs::cart rtobs::test)\n"
    )
    cmake(tmp_path)
    assert shell(tmp_path / "build/app", folder=tmp_path) == "1.0 0.5"


@needs("cmake", "make", "gcc")
def test_a_boards_file_names_stay_text(observer, tmp_path):
    name = '-a"b;${c} $<d> #e.c'
    (tmp_path / name).write_text("int extra;\n")
    (tmp_path / "own.toml").write_text(f"base = 'host'\nsources = ['rtobs_host.c', '{name}']")
    generate(observer, tmp_path / "out", board=tmp_path / "own.toml")
    cmake(tmp_path / "out/firmware")
    assert b"extra" in (tmp_path / "out/firmware/build/firmware").read_bytes()


@needs("cmake", "make", "arm-none-eabi-gcc")
@pytest.mark.parametrize("board", ["pico", "pico2"])
def test_a_pico_project_links_none_of_the_sdks_float_routines(board, observer, tmp_path):
    generate(observer, tmp_path, board=board)
    folder = tmp_path / "firmware"
    assert "float_implementation(firmware compiler)" in (folder / "CMakeLists.txt").read_text()
    if "PICO_SDK_PATH" not in os.environ:
        pytest.skip("PICO_SDK_PATH does not name the Pico SDK")
    shell("cmake", "-B", "build", "-DPICO_NO_PICOTOOL=1", folder=folder)
    shell("cmake", "--build", "build", folder=folder)
    symbols = shell("arm-none-eabi-nm", "build/firmware.elf", folder=folder)
    assert "T isr_systick" in symbols and "cart_step" in symbols
    assert "__wrap___aeabi_f" not in symbols and "__wrap___aeabi_d" not in symbols


@needs("cmake")
@pytest.mark.parametrize(
    ("variable", "commands", "expected"),
    [
        ("ESP_PLATFORM", ["idf_component_register"], "SRCS;cart.c;INCLUDE_DIRS;."),
        (
            "ZEPHYR_CURRENT_MODULE_DIR",
            ["zephyr_library_named", "zephyr_library_sources", "zephyr_include_directories"],
            "rtobs_cart cart.c .",
        ),
    ],
)
def test_the_cmake_file_takes_each_sdks_branch(variable, commands, expected, observer, tmp_path):
    generate(observer, tmp_path)
    echoes = (
        f'function({name})\nmessage(STATUS "${{ARGV}}")\nendfunction()\n' for name in commands
    )
    script = f"set({variable} 1)\n{''.join(echoes)}include(CMakeLists.txt)"
    (tmp_path / "sdk.cmake").write_text(script)
    assert (
        shell("cmake", "-P", "sdk.cmake", folder=tmp_path).replace("-- ", "").split()
        == expected.split()
    )
    assert "+<cart.c>" in json.loads((tmp_path / "library.json").read_text())["build"]["srcFilter"]


@needs("cmake", "make", "arm-none-eabi-gcc", "qemu-system-arm")
def test_the_nucleo_project_builds_with_gcc_and_its_firmware_answers(observer, tmp_path):
    generate(observer, tmp_path / "my project", board="nucleo-f446re")
    cmake(tmp_path / "my project/firmware")
    build = Build(observer.program(), load_board("nucleo-f446re"))
    log = simulate(observer.model, rows=50)
    script = [Calls.once("init", [0, 0]), Calls({"step": (log.u, log.y)})]
    for image in ("build/firmware.elf", "firmware.elf"):
        with running_qemu(
            tmp_path / "my project/firmware" / image, load_board("stm32f405")
        ) as port:
            assert run_build(build, script, port).matches


@needs("arm-none-eabi-gcc", "clang")
@pytest.mark.parametrize("board", ["nucleo-f446re", "mps2-an386", "cortex-m0plus"])
def test_the_firmware_is_free_of_warnings(board, observer, tmp_path):
    generate(observer, tmp_path, board=board)
    flags = [*STRICT, *load_board(board).processor.gcc, "-std=c99", "-ffreestanding", "-O2", "-I."]
    sources = sorted(tmp_path.glob("firmware/*.c"))
    for compiler in (["arm-none-eabi-gcc"], ["clang", "--target=arm-none-eabi"]):
        shell(*compiler, *flags, "-c", *sources, folder=tmp_path)


@needs("gcc", "clang")
@pytest.mark.parametrize("kind", ["luenberger", "ekf", "mhe"])
def test_the_c_is_clean_under_warnings_and_the_sanitizers(kind, make_design, tmp_path):
    design = make_design(kind)
    generate(design, tmp_path, board="host")
    for compiler in ("gcc", "clang"):
        for language in (["-std=c99"], ["-x", "c++"]):
            shell(compiler, *language, *STRICT, "-O2", "-c", "cart.c", folder=tmp_path)
    sanitizers = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    sources = ["cart.c", *tmp_path.glob("firmware/*.c")]
    shell("gcc", *sanitizers, "-I.", *sources, "-o", "sanitized", folder=tmp_path)
    build, log = Build(design.program(), load_board("host")), simulate(design.model, rows=50)
    build.firmware = tmp_path / "sanitized"
    stress = stress_signals({"u": log.u, "y": log.y}, design.model.precision)
    script = [Calls.once("init", [0, 0]), Calls({"step": (stress["u"], stress["y"])})]
    run = run_build(build, script)
    assert run.matches, run.error or run.first_mismatch


def test_generating_again_is_stable_and_never_replaces_an_edit(design_file, rtobs, tmp_path):
    folder = tmp_path / "out"
    status, printed = rtobs("generate", design_file, "-o", folder, "--board", "arduino", "--json")
    assert status == 0 and str(folder / "cart.c") in json.loads(printed)["files"]
    source = (folder / "cart.c").read_text()
    assert rtobs("generate", design_file, "-o", folder)[0] == 0
    assert (
        (folder / "cart.c").read_text()
        == source
        == (folder / "arduino/cart/src/cart.c").read_text()
    )
    (folder / "CMakeLists.txt").write_text("# mine")
    status, printed = rtobs("generate", design_file, "-o", folder)
    assert status == 2 and "CMakeLists.txt" in printed
    assert (folder / "CMakeLists.txt").read_text() == "# mine"

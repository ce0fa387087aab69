"""cppcheck's findings in generated C, less the deviations that the manual lists.

To check every stored design, and the examples that are quick to design, with and without the Arm
assembly: python tests/support/misra.py
"""

import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rtobs
from rtobs.codegen.c_printer import print_c
from rtobs.targets.stored import load_stored

ROOT = Path(__file__).parents[2]
EXAMPLES = ["ahrs", "bicycle", "cartpole", "cell", "flux-observer", "pmsm", "tanks"]
GCC = ["-D__GNUC__", "-D__FINITE_MATH_ONLY__=0", "-DFLT_EVAL_METHOD=0", "-DDBL_MANT_DIG=53"]
ARM = [*GCC, "-D__arm__", "-D__ARM_FP=14"]
PORTABLE = GCC[1:]
# Each rule's deviation holds only for the lines that its reason is about.
DEVIATIONS = {
    "2.3": r"\.c:\d+ typedef char \w+_(needs|must)_",
    "2.5": r"\.h:\d+ #define ",
    "8.7": r"\.c:\d+ (uint32_t|void) \w+\(",
    "10.1": r">>",
    "14.3": r"\.c:\d+ ",
    "19.2": r"union \{ .* \} pun;",
}
# cppcheck's own checks for what those rules forbid.
RULES = {"shiftNegativeLHS": "10.1"} | dict.fromkeys(
    ["knownConditionTrueFalse", "identicalInnerCondition", "duplicateCondition"], "14.3"
)


def findings(library, defines):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in library.files.items():
            Path(folder, name).write_text(text, "utf-8")
        options = ["--quiet", "--addon=misra", "--enable=style", "--std=c99", *defines]
        command = ["cppcheck", *options, "--template={id} {file} {line}", f"{library.name}.c"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    found = []
    for report in (done.stdout + done.stderr).splitlines():
        rule, file, number = report.removeprefix("misra-c2012-").split(" ")
        line = library.files[file].split("\n")[int(number) - 1].strip()
        found.append((RULES.get(rule, rule), f"{file}:{number} {line}"))
    # The header always has unused macros, so this tells a clean file from one that was not read.
    assert any(rule == "2.5" for rule, _ in found), found
    return [
        f"{rule} {place}"
        for rule, place in found
        if rule not in DEVIATIONS or not re.search(DEVIATIONS[rule], place)
    ]


def listed_in_the_manual():
    page = (ROOT / "docs/reference/c.md").read_text("utf-8")
    return re.findall(r"^\| (\d+\.\d+) \| (?:Advisory|Required) \|", page, re.MULTILINE)


if __name__ == "__main__":
    designs = [load_stored(path) for path in sorted((ROOT / "tests/stored").glob("*.json"))]
    specs = (ROOT / "rtobs/examples" / f"{name}.toml" for name in EXAMPLES)
    designs += [rtobs.design(rtobs.Model.load(spec)) for spec in specs]
    jobs = [(print_c(each.program()), defines) for each in designs for defines in (ARM, PORTABLE)]
    with ThreadPoolExecutor(2) as pool:
        left = [line for lines in pool.map(lambda job: findings(*job), jobs) for line in lines]
    sys.exit("\n".join(dict.fromkeys(left)) or 0)

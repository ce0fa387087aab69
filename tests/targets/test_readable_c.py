"""What a reviewer finds in the generated C: the spec's names, named flags and headings."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rtobs
from rtobs.codegen.c_layout import broken, remark
from rtobs.codegen.c_printer import print_c
from rtobs.codegen.names import variable
from rtobs.codegen.numba_printer import Compiled
from rtobs.codegen.precision import FLOAT32
from rtobs.codegen.program import Program
from support.host_c import ZIG, HostC, assert_same_bits


def cell(precision="float32", kind="ekf"):
    sensed = {"volts": {"measures": "ocv(charge) - sag", "noise_std": 0.01}}
    noisy = {"noise_std": 0.01} if kind == "ekf" else {}
    return {
        "name": "cell",
        "dt": 0.1,
        "tables": {"ocv": {"x": [0, 0.2, 0.7, 1], "y": [3, 3.5, 3.8, 4.2]}},
        "inputs": {"amps": {"range": [-5, 5]}},
        "define": {"leak": "charge * sag"},
        "states": {
            "charge": {"rate": "-amps / 50 - leak", "initial": 0.5, "range": [0, 1], **noisy},
            "sag": {"rate": "leak - sag + ocv(charge) / 50", "range": [-1, 1], **noisy},
        },
        "sensors": sensed if kind == "ekf" else {},
        "estimator": {"kind": kind, "precision": precision},
    }


def source_of(spec):
    return print_c(rtobs.design(rtobs.Model.from_dict(spec)).program()).source


@pytest.fixture(scope="module")
def source():
    return source_of(cell())


def test_a_definition_is_a_variable_that_holds_its_formula(source):
    assert re.search(r"def_leak = (x_charge\w* \* x_sag\w*|x_sag\w* \* x_charge\w*);", source)


def test_tables_flags_and_entries_go_by_name(source):
    assert re.search(r"cell_table_ocv_y\[4\] = \{\s+3.0f, 3.5f, 3.8f, 4.2f", source)
    assert "s->sensor_status[CELL_Y_VOLTS] |= CELL_LEFT_OUT;" in source
    assert not re.search(
        r"\bstatus(\[\w+\])? \|?= [1-9]|\b[tc]\d+ =|(s->\w+|\b[uyx])\[\d+\]", source
    )


def test_the_stages_are_headed_in_their_order(source):
    correct = source[source.index("uint32_t cell_correct") : source.index("uint32_t cell_predict")]
    stages = ["sample of volts", "the gate", "Update the covariance", "Leave the sample out"]
    places = [correct.index(stage) for stage in stages]
    assert places == sorted(places)


def test_fixed_point_keeps_the_names():
    source = source_of(cell("fixed32", "custom"))
    assert "int32_t def_leak =" in source and "cell_table_ocv_y" in source


def test_a_heading_goes_with_its_work():
    program = Program("headed", FLOAT32)

    def run(v, r):
        program.note("Nothing is left of this.")
        program.note("Square it.")
        square = program.local("square", initial=v[0] * v[0])
        program.note("Write it.")
        r[0] = square.get()
        with program.when(v[0] > 1):
            program.note("Limit it.")
            r[0] = 1.0

    program.function("run", run, {"v": 1}, {"r": 1})
    body = print_c(program).source.partition("headed_run")[2]
    assert re.findall(r"^( +)/\* (.*) \*/", body, re.MULTILINE) == [
        ("    ", "Square it. Write it."),
        ("        ", "Limit it."),
    ]


@pytest.mark.parametrize("library", ["x", "def"])
def test_awkward_names_give_c_with_the_same_bits(library, tmp_path):
    long = "a" * 60
    states = ["real", "state", "abs", "NULL", "θ", "theta", "v", "V", "v_v2", long, f"{long}b"]
    spec = {
        "name": library,
        "dt": 0.01,
        "inputs": {"int": {"unit": "*/ ??/"}},
        "define": {"step": "real * state", "STEP": "real * int"},
        "states": {
            name: {"next": f"0.9 * {name} + 0.1 * sin({other}) + step * STEP", "initial": 0.1 * k}
            for k, (name, other) in enumerate(zip(states, np.roll(states, 1), strict=True))
        },
        "estimator": {"kind": "custom"},
    }
    program = rtobs.design(rtobs.Model.from_dict(spec)).program()
    in_c = HostC(program, tmp_path, ["-x", "c++", "-O1", "-Wshadow"], ZIG)
    results = []
    for runner in (Compiled(program), in_c):
        state = runner.new_state()
        runner.call("init", state, np.full(len(states), np.nan))
        results.append(runner.run("step", state, 5, np.ones((5, 1)), np.empty((5, 0)))[1][0])
    assert_same_bits(*results)


@given(st.text(min_size=1) | st.sampled_from(["new", "NULL", "int32_t", "linux", "1", "bool"]))
def test_any_name_makes_a_variable(name):
    made = variable(name)
    assert re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,56}", made) and made != made.upper()
    assert made not in ("new", "int32_t", "linux", "bool")


@given(st.lists(st.text("*/?\\\n a", max_size=40), max_size=12).map(" ".join))
def test_any_text_stays_inside_its_comment(text):
    printed = "\n".join(remark("    ", text))
    assert not re.search(r"\*/|/\*|\?\?|\\\n", printed.strip()[2:-2])


def test_breaking_a_line_changes_only_its_spaces():
    code = f"const float total = {' + '.join(f'(gain_{k} * f(a, b[{k} + 1]))' for k in range(30))};"
    lines = list(broken("    ", code))
    assert max(map(len, lines)) <= 100 and " ".join(line.strip() for line in lines) == code


def test_a_definition_is_found_without_its_parameter_and_within_the_step():
    spec = {
        "dt": 0.01,
        "name": "motor",
        "integrator": "exponential2",
        "parameters": {"flux": {"value": 2, "settable": True, "range": [1, 3]}},
        "define": {"emf": "flux * speed * cos(angle)"},
        "states": {
            "current": {"rate": "-50 * current - emf"},
            "angle": {"rate": "speed"},
            "speed": {"rate": "emf"},
        },
        "estimator": {"kind": "custom"},
    }
    product = r"unscaled_def_emf_mid_step =[^;]*cos[^;]*x_angle[^;]*;"
    assert re.search(product, source_of(spec))

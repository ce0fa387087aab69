"""The generated C under cppcheck's MISRA addon. `support/misra.py` checks the larger designs."""

from dataclasses import replace

import pytest

from rtobs.codegen.c_printer import print_c
from rtobs.codegen.precision import FLOAT64
from rtobs.targets.stored import load_stored
from support.boards import needs
from support.misra import ARM, DEVIATIONS, PORTABLE, findings, listed_in_the_manual
from support.operations import operations_program
from support.recorded import STORED


def stored_c(name):
    return print_c(load_stored(STORED / f"{name}.json").program())


def test_the_manual_lists_the_deviations():
    assert listed_in_the_manual() == [*DEVIATIONS]


@needs("cppcheck")
@pytest.mark.parametrize("name", ["neural", "fixed32", "identifier", "ekf-uncertified"])
def test_a_design_has_no_finding_but_the_deviations(name):
    assert findings(stored_c(name), ARM) == []


@needs("cppcheck")
def test_no_operation_has_a_finding_in_plain_c():
    assert findings(print_c(operations_program(FLOAT64)), PORTABLE) == []


@needs("cppcheck")
def test_a_broken_rule_is_found_even_if_it_has_a_deviation_elsewhere():
    library = stored_c("keep-close")
    added = """
#define NEVER_USED 1
static float spoilt(float a, float b) { return a + a * b; }
"""
    found = findings(replace(library, source=library.source + added), PORTABLE)
    assert {"2.5", "12.1"} <= {line.split()[0] for line in found}
    assert all("NEVER_USED" in line or "spoilt" in line for line in found)

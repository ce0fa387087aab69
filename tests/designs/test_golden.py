"""The C of each stored file, so that a change to the generator is a readable diff."""

import pytest

from rtobs.codegen.c_printer import print_c
from rtobs.targets.stored import load_stored
from support.recorded import FILES, STORED

GOLDEN = STORED.parent / "golden"


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_the_c_is_the_golden_c(path, pytestconfig):
    library = print_c(load_stored(path).program())
    for suffix, text in ((".h", library.header), (".c", library.source)):
        golden = GOLDEN / f"{path.stem}{suffix}"
        if pytestconfig.getoption("--update-golden"):
            golden.write_text(text, "utf-8")
        assert text == golden.read_text("utf-8"), "If this is meant, run pytest --update-golden."

"""The HIL harness as pytest fixtures. Pytest loads this for every project, so it imports little."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from rtobs.hil.target import Target
    from rtobs.targets.hil import HilResult


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("rtobs")
    group.addoption("--rtobs-board", default="cortex-m4f", help="A board's name, or its file.")
    group.addoption("--rtobs-port", help="The serial port of a real board.")
    group.addoption("--rtobs-flash", action="store_true", help="Flash it before each run.")


@pytest.fixture
def rtobs_hil(pytestconfig: pytest.Config) -> Callable[..., "HilResult"]:
    """`run_hil` on the command line's board. A failed check fails the test."""
    from rtobs.targets.hil import run_hil

    chosen = {key: pytestconfig.getoption(f"rtobs_{key}") for key in ("board", "port", "flash")}

    def run(design: Any, output: Any = None, **options: Any) -> "HilResult":
        result = run_hil(design, output, **chosen | options)
        if not result.passed:
            pytest.fail("\n".join(result.failures), pytrace=False)
        return result

    return run


@pytest.fixture
def rtobs_target(pytestconfig: pytest.Config) -> Iterator[Callable[[Any], "Target"]]:
    """Connect to a design on the board, initialised. A bit that differs fails the test."""
    from rtobs.hil.board import load_board
    from rtobs.hil.build import Build
    from rtobs.hil.flashing import flash
    from rtobs.hil.session import connect
    from rtobs.targets.sources import subject_of

    board, port = map(pytestconfig.getoption, ("rtobs_board", "rtobs_port"))
    targets: list[Target] = []

    def start(design: Any) -> "Target":
        subject = subject_of(design)
        build = Build(subject.design.program(), load_board(board))
        if port and pytestconfig.getoption("rtobs_flash"):
            flash(build, port)
        targets.append(stack.enter_context(connect(build, port)))
        subject.begin(targets[-1])
        return targets[-1]

    with ExitStack() as stack:
        yield start
    for trace in (trace for target in targets for trace in target.traces):
        if trace.first_mismatch:
            pytest.fail(str(trace.first_mismatch), pytrace=False)

"""The boards and the examples that come with rtobs."""

from pathlib import Path

from rtobs.hil.board import Board, builtin_boards

EXAMPLES = Path(__file__).parent.parent / "examples"


def boards() -> list[Board]:
    """The built-in boards. `tested` says what has been done with each."""
    order = ["builtin", "process", "qemu", "hardware", "arduino"]
    return sorted(builtin_boards(), key=lambda board: order.index(board.runner))


def examples() -> dict[str, str]:
    """What `demo` can run: each name, with the first line of its spec."""
    return {
        path.stem: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")
        for path in sorted(EXAMPLES.glob("*.toml"))
    }

"""The examples that come with rtobs."""

from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def examples() -> dict[str, str]:
    """What `demo` can run: each name, with the first line of its spec."""
    return {
        path.stem: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")
        for path in sorted(EXAMPLES.glob("*.toml"))
    }

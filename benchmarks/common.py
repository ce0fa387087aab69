"""What the benchmarks share."""

from rtobs.base.records import read_toml
from rtobs.targets.catalogue import EXAMPLES


def example(name):
    """A bundled spec, as tables that can be changed."""
    return read_toml(EXAMPLES / f"{name}.toml")


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*titles):
    print()
    row(*titles)
    print("|---" * len(titles) + "|")

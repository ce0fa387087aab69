"""The bundled examples."""

from rtobs.base.records import read_toml
from rtobs.model.model import Model
from rtobs.targets.catalogue import EXAMPLES


def example(name):
    return Model.load(EXAMPLES / f"{name}.toml")


def example_spec(name):
    """As tables that a test can change."""
    return read_toml(EXAMPLES / f"{name}.toml")

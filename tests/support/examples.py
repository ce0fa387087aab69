"""The bundled examples, as models."""

from importlib.resources import files

from rtobs.model.model import Model


def example(name):
    return Model.load(str(files("rtobs") / "examples" / f"{name}.toml"))

import pytest

from rtobs.cli.app import main
from rtobs.designs.designer import build
from support.specs import model_of


def designed(kind, name="cart", **tables):
    states = {
        "position": {"rate": "speed", "unit": "m"},
        "speed": {"rate": "force - 0.5 * speed - sin(position)", "noise_std": 0.3},
    }
    estimator = {"kind": kind, **tables.pop("estimator", {})}
    tables = {"inputs": {"force": {}}, "simulation": {"duration": 12.0}, **tables}
    return build(model_of(states, name=name, estimator=estimator, **tables))


@pytest.fixture(scope="session")
def make_design():
    return designed


@pytest.fixture(scope="session")
def observer():
    return designed("luenberger")


@pytest.fixture
def design_file(observer, tmp_path):
    observer.save(tmp_path / "design.json")
    return tmp_path / "design.json"


@pytest.fixture
def rtobs(capsys):
    """Run the command line: its exit status, and all that it printed."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, arguments)))
        return exit.value.code, "".join(capsys.readouterr())

    return run

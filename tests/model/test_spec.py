import math

import numpy as np
import pytest

from rtobs.base.errors import InputError
from rtobs.cli.app import main
from rtobs.codegen.graph import numbers
from rtobs.designs.designer import design
from rtobs.model.model import Model
from rtobs.simulation.simulator import simulate
from support.specs import certain, model_of

GOOD = """dt = 0.01
[parameters]
mass = 2.0
[inputs]
force = { range = [-1, 1] }
[define]
push = "force / mass"
[states]
speed = { rate = "push - speed", noise_std = 0.1 }
[sensors]
tacho = { measures = "speed", noise_std = 0.1 }
"""
RATE = '"push - speed"'
LAST = 'measures = "speed", noise_std = 0.1 }'


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("[sensors]", "[sensor]", "Did you mean 'sensors'"),
        ("rate =", "rte =", "states.speed: unknown key 'rte'. Did you mean 'rate'"),
        (RATE, '"push - sped"', "states.speed.rate: unknown name 'sped'. Did you mean 'speed'"),
        (RATE, '"sine(speed)"', "Did you mean 'sin"),
        (RATE, '"speed^2"', "x**2"),
        (RATE, '"2 speed"', "states.speed.rate: cannot read"),
        (RATE, '""', "states.speed.rate: cannot read"),
        (RATE, '"0,5 * speed"', "1.5"),
        (RATE, '"speed / 0"', "not a finite number"),
        (RATE, '"1e999 * speed"', "not a finite number"),
        (RATE, '"9**9**9**9"', "not a finite number"),
        (RATE, '"1e60 * speed"', "too large for float32"),
        (RATE, '"1e6 * speed"', "dt: the model grows"),
        (RATE, '"-1e9 * speed**3"', "dt: the model is too stiff"),
        (RATE, '"sin(t)"', "states.speed.rate: a model cannot use the time"),
        (RATE, '"np.sin(speed)"', "states.speed.rate"),
        (RATE, "\"__import__('os')\"", "states.speed.rate"),
        (RATE, '"atan2(speed)"', "takes 2 argument"),
        (RATE, '"sin + 1"', "states.speed.rate"),
        (RATE, f'"{"(" * 3000}1{")" * 3000}"', "states.speed.rate"),
        (RATE, f'"{"-" * 9000}speed"', "states.speed.rate"),
        (RATE, '"delayed(push, 0.1)"', "only a state can be delayed"),
        (RATE, '"delayed(speed, force)"', "needs a constant bound"),
        (RATE, '"delayed(speed, -1)"', "from 0 to 10,000 steps"),
        (RATE, '"delayed(speed, 0.2, 0.1)"', "from 0 to its bound"),
        ('"speed", n', '"delayed(speed, 1)", n', "sensors.tacho.measures"),
        ('"force / mass"', '"pull"\npull = "push"', "is circular"),
        ("2.0", "nan", "parameters.mass.value: must be a finite number"),
        ("2.0", '"2"', "parameters.mass.value"),
        ("0.01", "inf", "dt: must be a finite number"),
        ("0.01", "0", "dt: must be greater than 0"),
        ("dt = 0.01", "", "dt: is missing"),
        ("[-1, 1]", "[1, -1]", "inputs.force.range"),
        ("0.1 }", "0.1, bounds = [nan, 1] }", "states.speed.bounds"),
        ("0.1 }", "1e200 }", "states.speed.noise_std"),
        ("0.1 }", '0.1, next = "0" }', "give one of rate"),
        ("mass =", "speed =", "[parameters] has this name too"),
        ("mass =", "dt =", "reserved"),
        ("mass =", '"my mass" =', "a name is"),
        ("mass =", "mass", "is not valid TOML"),
        ("[sensors]", "[ideal]", "rtobs keep-close"),
        ("tacho = {", "tacho = { delay = 1e6,", "sensors.tacho.delay"),
        (LAST, f"{LAST}\n[simulation]\nduration = 1e308", "simulation.duration"),
        (LAST, f'{LAST}\n[simulation.inputs]\nforc = "1"', "Did you mean 'force'"),
        (LAST, f'{LAST}\n[simulation.inputs]\nforce = "push"', "is circular"),
        (LAST, f"{LAST}\n[simulation.parameters]\nmas = 3", "Did you mean 'mass'"),
        (LAST, f"{LAST}\n[simulation.states]\nsped = {{ initial = 1 }}", "Did you mean 'speed'"),
        (LAST, f'{LAST}\n[simulation.states]\nsped = {{ value = "1" }}', "Did you mean 'speed'"),
        (LAST, f'{LAST}\n[controller.law]\nforce = "delayed(speed, 1)"', "controller.law.force"),
    ],
    ids=lambda text: text[-24:],
)
def test_bad_input_names_the_file_the_key_and_the_fix(tmp_path, capsys, old, new, said):
    spec = tmp_path / "plant.toml"
    spec.write_text(GOOD.replace(old, new, 1))
    with pytest.raises(SystemExit) as stop:
        main(["simulate", str(spec), "-o", str(tmp_path / "log.csv")])
    message = capsys.readouterr().err
    assert stop.value.code == 2
    assert message.startswith(f"error: {spec}: ")
    assert said in message
    assert not (tmp_path / "log.csv").exists()


def test_a_file_from_windows_reads_the_same(tmp_path):
    clean, saved = tmp_path / "a.toml", tmp_path / "b" / "a.toml"
    saved.parent.mkdir()
    clean.write_text(GOOD)
    saved.write_text(GOOD, encoding="utf-8-sig", newline="\r\n")
    assert Model.load(saved).spec == Model.load(clean).spec


def test_odd_names_are_only_names():
    names = ["int", "lambda", "min", "θ", "µ", "μ", "None", "_1", "e", "x"]
    states = {name: certain(f"min({name}, 100) * 0 + {i}", 0) for i, name in enumerate(names)}
    log = simulate(model_of(states, {"class": " + ".join(names)}, dt=0.5), rows=3)
    np.testing.assert_allclose(log.truth[2], range(len(names)))


@pytest.mark.parametrize(
    "text",
    [
        "asin(x) + acos(x) * atan(x)",
        "sinh(x) - cosh(3 * x) + tan(x)",
        "log10(2 + x) + log2(2 + x) + (2 + x)**0.3 + 2**x",
        "-x**2 + (2 + x)**-1.5 + x % 0.25",
        "ceil(3 * x) + floor(3 * x) + hypot(x, 1, 2)",
        "1 if -0.5 < x <= 0.5 and not x > 0.2 else max(x, 0, -x)",
        "1e-3 * x + 1.e2 + .5E+1 + 1_000",
    ],
)
def test_expressions_mean_what_they_do_in_python(text):
    model = model_of({"x": "0"}, {"y": text})
    for x in (-0.7, 0.1, 0.4):
        expected = eval(text, {**vars(math), "x": x})
        assert numbers(model.written_measures, model.bind([x], [])) == pytest.approx([expected])


def test_limits_are_refused_before_anything_expands():
    with pytest.raises(InputError, match=r"states: .*64"):
        model_of({f"x{i}": "0" for i in range(65)})
    chain = {f"d{i + 1}": f"sin(d{i}) * d{i} + 1" for i in range(7000)}
    with pytest.raises(InputError, match="21,000 operations"):
        model_of({"x": "d7000"}, define={"d0": "x", **chain})
    # Each equation is small, but every Runge-Kutta stage couples all the states.
    states = {f"x{i}": f"d700 - x{i}" for i in range(64)}
    shorter = {"d0": " + ".join(states), **dict(list(chain.items())[:700])}
    with pytest.raises(InputError, match="Jacobian of one step"):
        model_of(states, define=shorter)


@pytest.mark.parametrize("kind", ["luenberger", "neural", "ekf", "mhe", "identifier"])
def test_only_the_adaptive_kind_takes_delayed_states(kind):
    states = {"x": "-delayed(x, 0.1)"}
    assert model_of(states).spec.estimator.kind == "adaptive"
    with pytest.raises(InputError, match=f"'{kind}' cannot estimate a model with delayed states"):
        design(model_of(states, estimator={"kind": kind}))


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (
            {"states": {f"x{i}": "0" for i in range(96)}},
            "states: has 96 entries, and the limit is 64",
        ),
        ({"states": {"x": "x + " * 3000 + "1"}}, "has 12,001 characters, and the limit is 10,000"),
        ({"substeps": 2000}, "substeps: must be at most 1000, not 2000"),
        ({"tables": {"f": {"x": [0], "y": [0]}}}, "tables.f.x: needs at least 2 entries, not 1"),
        ({"inputs": {"u": {"range": [0, 1, 2]}}}, "range: has 3 entries, and the limit is 2"),
    ],
)
def test_a_limit_is_named_with_what_passed_it(tables, message):
    with pytest.raises(InputError, match=message):
        model_of(**{"states": {"x": "0"}} | tables)

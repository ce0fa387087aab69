"""Vectors and matrices unfold into the scalar model that one would write by hand."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import rtobs
from rtobs.base.errors import InputError
from rtobs.codegen.c_printer import print_c
from rtobs.codegen.graph import numbers
from rtobs.designs.design import Design
from rtobs.designs.runtime import Runtime
from rtobs.logs.reading import read_log
from rtobs.model.model import Model

A = np.array([[-1.0, 2.0, 0.0], [0.0, -3.0, 1.0], [0.5, 0.0, -2.0]])
V = np.array([0.3, -1.2, 2.0])


def plant(measures="v[0:2]", **tables):
    spec = {
        "name": "plant",
        "dt": 0.01,
        "parameters": {"A": A.tolist(), "b": [1, 0, 2], "norm": 4.0},
        "inputs": {"push": {"size": 3, "range": [[-1, 1], [-2, 2], [0, 3]]}},
        "states": {"v": {"size": 3, "rate": "A @ v + b * push", "noise_std": [0.1, 0.2, 0.3]}},
        "sensors": {"seen": {"measures": measures, "noise_std": 0.1}},
        "estimator": {"kind": "luenberger"},
    }
    return Model.from_dict(spec | tables)


def value_of(formula):
    model = plant(formula)
    return numbers(model.measures, model.bind(V))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("transpose(A) @ v", A.T @ V),
        ("v @ A @ v", V @ A @ V),
        ("(A @ A)[1] * v", (A @ A)[1] * V),
        ("A[0:2, 1] + A[2][0] * v[-1]", A[0:2, 1] + A[2, 0] * V[-1]),
        ("cross(v, b) / norm(v) + norm", np.cross(V, [1, 0, 2]) / np.linalg.norm(V) + 4),
        ("[dot(v, b), sin(v)[1]]", [V @ [1, 0, 2], np.sin(V[1])]),
        ("[[1, v[0]], [0, 2]] @ v[1:]", [V[1] + V[0] * V[2], 2 * V[2]]),
        ("max(v, 0) ** 2 if v < 1 else -v", np.where(V < 1, np.maximum(V, 0) ** 2, -V)),
    ],
)
def test_formulas_mean_what_they_do_in_numpy(formula, expected):
    np.testing.assert_allclose(value_of(formula), expected)


@pytest.mark.parametrize("seed", range(8))
def test_rotation_functions_agree_with_scipy(seed):
    turn = Rotation.random(rng=seed)
    q = turn.as_quat(scalar_first=True, canonical=True).tolist()
    np.testing.assert_allclose(value_of(f"rotate({q}, v)"), turn.apply(V))
    np.testing.assert_allclose(value_of(f"unrotate({q}, v)"), turn.inv().apply(V))
    np.testing.assert_allclose(value_of(f"euler({q})"), turn.as_euler("xyz"))
    up, field = turn.inv().apply([[0, 0, 9.8], [0, 20, -45]]).tolist()
    np.testing.assert_allclose(value_of(f"align({up}, [0, 0, 1], {field}, [0, 1, 0])"), q)
    level = value_of(f"rotate(align({up}, [0, 0, 1], 0 * v, [0, 1, 0]), {up})")
    np.testing.assert_allclose(level, [0, 0, 9.8], atol=1e-12)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("2 * (v + v[0:2])", r"'v \+ v\[0:2\]' .* a vector of 3 and a vector of 2"),
        ("A @ [1, 2]", r"'A @ \[1, 2\]' .* a 3 by 3 matrix and a vector of 2"),
        ("A * v", "a 3 by 3 matrix and a vector of 3"),
        ("cross(v, 1)", r"'cross\(v, 1\)' .* not a vector of 3 and a number"),
        ("v[3]", "index 3 is outside a vector of 3"),
        ("v[0:4]", "index 4 is outside"),
        ("v[2:1]", "empty"),
        ("v[v[0]]", "constant whole number"),
        ("norm[0]", "needs a vector, not a number"),
        ("[v, 1]", "rows of one length"),
        ("[]", "rows of one length"),
        ("A", "Measure a number or a vector"),
    ],
)
def test_shape_errors_name_the_expression_and_the_shapes(formula, message):
    with pytest.raises(InputError, match=f"sensors.seen.measures: .*{message}"):
        plant(formula)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"size": 3, "rate": "b[0:2]"}, "v.rate: .* a vector of 2, but a vector of 3 is needed"),
        (
            {"size": 3, "rate": "0", "initial": [1, 2]},
            "v.initial: has 2 entries, for a vector",
        ),
        ({"size": 10**9, "rate": "0"}, "v.size: must be a whole number"),
    ],
)
def test_a_line_must_suit_its_size(state, message):
    with pytest.raises(InputError, match=message):
        plant(states={"v": state})


def test_a_vector_design_is_stored_started_and_printed_by_entry(tmp_path):
    model = plant()
    np.testing.assert_array_equal(model.dynamics.flow.of_state, A)
    assert model.sensors == ["seen[0]", "seen[1]"]
    assert [entry.range for entry in model.spec.inputs.values()] == [(-1, 1), (-2, 2), (0, 3)]
    rtobs.design(model).save(tmp_path / "plant.json")
    design = Design.load(tmp_path / "plant.json")
    assert design.verify()
    runtime = Runtime(design, {"v": [1, 2, 3], "v[1]": 5})
    assert runtime.correct([0, 0, 0], [np.nan] * 2).tolist() == [1, 5, 3]
    header = print_c(design.program()).header
    assert "PLANT_X_V 0" in header and "PLANT_X_V_2 2" in header


def test_the_other_tables_take_vectors():
    simulation = {
        "duration": 0.05,
        "parameters": {"b": [0, 0, 0]},
        "signals": {"wave": "[t, 1, 2]"},
        "inputs": {"push": "wave / 2"},
        "states": {"v": {"initial": [1, 2, 3], "initial_std": 0, "noise_std": 0}},
        "sensors": {"seen": {"noise_std": 0}},
    }
    log = {"columns": {"push": ["a", "b", "c"], "seen": {"columns": ["p", "q"], "scale": 2}}}
    model = plant(simulation=simulation, log=log, budget={"error": {"v": [1, 2, 3]}})
    assert model.spec.budget.error == {"v[0]": 1, "v[1]": 2, "v[2]": 3}
    run = rtobs.simulate(model)
    np.testing.assert_allclose(run.u[2], [0.01, 0.5, 1])
    np.testing.assert_allclose(run.y[0], [1, 2])
    read = read_log(model, {"t": [0, 0.01], **{c: [i, i] for i, c in enumerate("abcpq")}})
    assert read.u[0].tolist() == [0, 1, 2] and read.y[0].tolist() == [6, 8]
    with pytest.raises(InputError, match="push is a vector of 3, so give columns"):
        plant(log={"columns": {"push": ["a", "b"]}})

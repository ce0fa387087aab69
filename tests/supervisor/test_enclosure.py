"""The enclosure of the Jacobian, and what is said when there is no certificate."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtobs.base.errors import CheckFailed, InputError
from rtobs.codegen.graph import numbers
from rtobs.estimators.supervisor.jacobian import Jacobian
from rtobs.estimators.supervisor.plant import SupervisedPlant
from rtobs.estimators.supervisor.slopes import Slopes
from rtobs.estimators.supervisor.supervised import Supervisor
from rtobs.model.model import Model
from support.supervised import bicycle, certified, one_state

TERMS = [
    "sin(a + b)",
    "cos(2 * a - u)",
    "sin(0.3 * a)",
    "b * cos(a)",
    "b**3 * u",
    "tanh(a)",
    "abs(b - 0.3)",
    "max(b, u * b)",
    "sign(b)",
    "floor(2 * b)",
    "(b if b > u else -1)",
    "1 / (3 + b)",
    "atan2(b, 2 + u)",
    "bend(a)",
]


@given(st.lists(st.sampled_from(TERMS), min_size=3, max_size=3), st.integers(0, 2**32))
def test_every_difference_of_the_equations_is_in_the_enclosure(terms, seed):
    spec = {
        "name": "terms",
        "dt": 1,
        "tables": {"bend": {"x": [0, 1, 2], "y": [0, 2, 1]}},
        "inputs": {"u": {"range": [-1, 1]}},
        "states": {
            "a": {"next": f"a + {terms[0]} - 0.5 * {terms[1]}"},
            "b": {"next": f"{terms[1]} + {terms[2]}", "range": [-1, 2]},
        },
        "sensors": {"y": {"measures": "a", "noise_std": 1}},
    }
    model, rng = Model.from_dict(spec), np.random.default_rng(seed)
    plant = SupervisedPlant(model)
    jacobian = Jacobian(plant, None)
    slopes = Slopes.around(jacobian)
    outside = slopes.check(jacobian).outside
    for _ in range(40):
        u, x = rng.uniform(-1, 1, 1), np.array([rng.normal(0, 20), rng.uniform(-1, 2)])
        z = np.clip(
            x + rng.normal(size=2) * 10 ** rng.uniform(-4, 1, 2), [-np.inf, -1], [np.inf, 2]
        )
        at_x, at_z = (numbers(plant.change, model.bind(point, u)) for point in (x, z))
        # In any direction, no more than the support function of the claimed set.
        towards = rng.normal(size=(20, 2))
        room = abs(towards) @ (outside @ abs(x - z) + jacobian.jumps + 1e-12)
        for ellipsoid in slopes.ellipsoids:
            width = np.linalg.norm(towards @ ellipsoid.axes(2).floats(), axis=1)
            room += width * abs(x - z)[ellipsoid.state]
        assert (towards @ (at_x - at_z - slopes.centre @ (x - z)) <= room).all()


def test_cosine_and_sine_give_a_disc_and_not_a_square():
    (ellipsoid,) = certified("bicycle")[1].step.slopes.ellipsoids
    radii = np.linalg.svd(ellipsoid.axes(3).floats(), compute_uv=False)
    assert ((radii >= 0.6) & (radii < 0.63)).all()


def without(spec, sensor):
    return {**spec, "sensors": {k: v for k, v in spec["sensors"].items() if k != sensor}}


@pytest.mark.parametrize(
    ("spec", "obstacle"),
    [
        (one_state("x - x**3"), r"states\.x has no bounded slope\. Give a range to x\."),
        (one_state("x", "log(x)", {"range": [-1, 2]}), "probe may be undefined. Narrow .* of x"),
        (one_state("x", "sqrt(x)", {"range": [0, 2], "initial": 1}), "probe has no bounded slope"),
        (one_state("x", "atan2(x, -1)", {"range": [-1, 1]}), "atan2 crosses its cut"),
        (one_state("x", "x**2", {"range": [-1, 3], "initial": 2}), r"narrow states\.x\.range"),
        (one_state("0.5 * x", state={"angle": True}), "the angle x gains a whole turn"),
        (one_state("x + 0.3 * sin(x)", sensor={"period": 300}), r"Shorten sensors\.probe\.period"),
        (one_state("x", sensor={"delay": 30}), r"sensors\.probe\.delay is 300 steps"),
        (
            bicycle(True, compass={"period": 1.8}),
            r"sensors\.compass may reach 3\.\d+, and",
        ),
        (without(bicycle(), "compass"), "add a sensor that measures heading"),
    ],
)
def test_the_obstacle_is_named(spec, obstacle):
    with pytest.raises(CheckFailed, match=obstacle):
        Supervisor.design(Model.from_dict(spec))


def test_a_sensor_that_is_too_slow_is_named():
    """Sampled every half turn, an oscillator shows the same side each time."""
    spec = one_state("-v + 0.01 * sin(x)", sensor={"period": 0.2})
    spec["states"]["v"] = {"next": "x", "noise_std": 0.01}
    with pytest.raises(CheckFailed, match=r"shorten sensors\.probe\.period"):
        Supervisor.design(Model.from_dict(spec))


def test_an_undetectable_model_is_bad_input():
    with pytest.raises(InputError, match="An error in y cannot be seen"):
        Supervisor.design(Model.from_dict(without(bicycle(), "north")))


def test_a_slow_cell_with_a_kinked_sensor_certifies():
    """Its error shrinks by a ten-thousandth in a step, which general solvers cannot resolve."""
    spec = {
        "name": "cell",
        "dt": 0.1,
        "tables": {"ocv": {"x": [0, 0.1, 0.5, 1], "y": [3.1, 3.35, 3.6, 4.2]}},
        "inputs": {"current": {}},
        "states": {
            "charge": {"rate": "current / 1e4", "noise_std": 1e-4, "initial_std": 0.3},
            "slow": {"rate": "(current - slow) / 700", "noise_std": 0.01, "initial_std": 0.1},
        },
        "sensors": {"volts": {"measures": "ocv(charge) + 0.02 * slow", "noise_std": 0.03}},
    }
    model = Model.from_dict(spec)
    claim = Supervisor.design(model).verify(model)
    assert not claim.regional and 1e-4 < claim.decay_rate < 1e-2


def test_a_ring_of_coupled_states_certifies_with_two_thirds_of_them_measured():
    """Its multipliers differ tenfold, so no uniform guess would do."""
    states = {
        f"x{i}": {"next": f"0.98 * x{i} + 0.05 * sin(x{(i - 1) % 6})", "noise_std": 0.01}
        for i in range(6)
    }
    sensors = {f"y{i}": {"measures": f"x{i}", "noise_std": 0.05} for i in (0, 1, 3, 4)}
    model = Model.from_dict({"name": "ring", "dt": 0.1, "states": states, "sensors": sensors})
    assert Supervisor.design(model).verify(model).decay_rate > 0.03

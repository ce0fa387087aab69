import numpy as np
import pytest

from rtobs.base.errors import CheckFailed, InputError
from rtobs.designs.design import Design
from rtobs.designs.designer import build
from rtobs.designs.runtime import Runtime
from rtobs.model.model import Model
from rtobs.simulation.simulator import Simulator
from rtobs.targets.hil import run_hil
from support.examples import example


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    path = tmp_path_factory.mktemp("robot") / "design.json"
    build(example("force-control")).save(path)
    return Design.load(path)


def test_the_learned_force_law_controls_better_than_an_integrator(robot):
    def tracking_error(estimator):
        runtime = Runtime(robot.changed(estimator=estimator))
        log = Simulator(robot.model).close_loop(runtime.correct, runtime.predict)[3000:]
        return np.sqrt(np.mean((log.truth[:, 2] - 18 - 10 * np.sin(1.7 * log.t)) ** 2))

    assert tracking_error(robot.estimator) < 0.6 * tracking_error(*robot.baselines.values())


def test_it_runs_on_the_target_beside_its_baseline(robot):
    result = run_hil(robot)
    assert result.passed
    assert result.summary["certified"]
    assert list(result.summary["accuracy"]["baseline_rmse"]) == ["Plain integrator"]


def test_weights_that_start_beyond_their_bound_have_no_certificate(robot):
    law = robot.estimator.law
    edited = robot.estimator.changed(law=law.changed(first_layer=100 * law.first_layer))
    with pytest.raises(CheckFailed, match="beyond its bound"):
        robot.changed(estimator=edited).verify()


@pytest.mark.parametrize(
    ("table", "key", "value", "said"),
    [
        ("estimator", "values", ["forse"], "Did you mean 'force'"),
        ("estimator", "values", ["depth"], "named twice"),
        ("estimator", "slopes", {"stiffness": ["depth", "force"]}, "a value, an argument"),
        ("estimator", "slopes", {}, "states.stiffness: add a sensor"),
        ("states", "force", {"rate": "0"}, "states.force.range: is missing"),
        ("sensors", "slide", {"measures": "2 * place", "noise_std": 1}, "sensors.slide"),
    ],
)
def test_a_spec_that_does_not_fit_is_refused(table, key, value, said):
    spec = example("force-control").spec.model_dump(exclude_unset=True)
    spec[table][key] = value
    with pytest.raises(InputError, match=said):
        build(Model.from_dict(spec))

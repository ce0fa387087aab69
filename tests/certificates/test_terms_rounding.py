"""Each part of the observer's rounding budget, against what the float32 program really loses.

The references are in float64, whose own error is nine digits smaller.
"""

from fractions import Fraction

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from rtobs.base.errors import CheckFailed
from rtobs.codegen.numba_printer import Compiled
from rtobs.codegen.precision import FLOAT32
from rtobs.designs.runtime import Runtime
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.rounding_budget import Peaks, rounding_budget
from rtobs.estimators.observer.steps import ObserverSteps
from rtobs.frame.frame import Frame
from rtobs.networks.network import Network
from rtobs.proofs.rounding import product_error
from support.loops import apply
from support.specs import model_of
from support.terms import cancelling, gain, observer, scalar, singles, worst_error

UNIT = {"range": [-1, 1]}
WIDE = {"range": [-1000, 1000]}


class OneStep:
    """The program's errors in one step, and the budget for innovations of that size."""

    def __init__(self, model, network=None, innovations=0.0):
        n, m = len(model.states), len(model.sensors)
        network = network or Network(output=np.zeros((n, m)))
        plant, frame = ObservedPlant(model), Frame(model, "One step")
        self.compiled = Compiled(frame.assemble(ObserverSteps(frame, plant, network)))
        peaks = Peaks(np.zeros(n), np.zeros(n), np.full(m, innovations))
        self.budget = rounding_budget(plant, network, peaks)

    def run(self, x, u, y):
        """For each row: the innovations, the corrected estimate, and the prediction."""
        compiled, state, rows = self.compiled, self.compiled.new_state(), []
        for start, inputs, samples in zip(x, u, y, strict=True):
            compiled.call("init", state, start)
            compiled.call("correct", state, inputs, samples)
            row = [np.array(state["innovation"], float), self._held(state)]
            compiled.call("predict", state, inputs)
            rows.append([*row, self._held(state)])
        return map(np.array, zip(*rows, strict=True))

    def _held(self, state):
        return np.array(state["x"], float) + np.array(state["x_carry"], float)


def assert_covers(budget, errors):
    """And is not so wide that the plant would show nothing."""
    largest = abs(errors).max(axis=0)
    assert (largest <= budget).all()
    assert (budget < 1e4 * largest).all()


def test_nonlinear_terms_lose_no_more_than_their_budget():
    """Of an input alone, of an input and a state, and of a sum of states."""
    terms = ["sin(0.7 * u)", "sin(a + 0.7 * u)", "sin(a + 0.7 * far)"]
    states = {n: {"next": term, **UNIT} for n, term in zip("abc", terms, strict=True)}
    states["far"] = {"next": "far", **WIDE}
    sensors = {f"y{j}": term for j, term in enumerate(terms)}
    step = OneStep(model_of(states, sensors, inputs={"u": WIDE}))
    rng = np.random.default_rng(0)
    x, u = singles(rng, [1, 1, 1, 1000], 200, 4), singles(rng, 1000, 200, 1)
    exact = np.sin(np.c_[0.7 * u, x[:, :1] + 0.7 * u, x[:, 0] + 0.7 * x[:, 3]])
    innovations, _, predicted = step.run(x, u, np.zeros((200, 3)))
    assert_covers(step.budget.process[:3], predicted[:, :3] - exact)
    assert_covers(step.budget.sensor, innovations + exact)


def test_a_long_sum_loses_no_more_than_its_budget():
    """Every addend but one is just too small to move the sum."""
    names, small = [f"x{i}" for i in range(60)], float(np.float32(0.99 * 2.0**-24))
    states = {n: {"next": n, "range": [-small, small]} for n in names}
    states["x0"] |= UNIT
    step = OneStep(model_of(states, {"y": " + ".join(names)}))
    innovations, _, _ = step.run([[1.0] + [small] * 59], [[]], [[0.0]])
    assert_covers(step.budget.sensor, innovations + 1 + 59 * small)


def test_a_product_carries_the_errors_of_its_factors():
    weights, sizes, errors = np.array([[3.0, -0.5]]), np.ones(2), np.array([1e-3, 1e-2])
    exact = 3 * Fraction(1e-3) + Fraction(1e-2) / 2
    assert exact <= product_error(weights, sizes, errors, FLOAT32)[0] < 1.01 * exact


def test_the_innovation_of_a_large_sample_loses_no_more_than_its_budget():
    step, rng = OneStep(scalar("x", state=UNIT), innovations=1000), np.random.default_rng(1)
    x, y = singles(rng, 1, 200, 1), singles(rng, 999, 200, 1)
    innovations, _, _ = step.run(x, np.zeros((200, 0)), y)
    assert_covers(step.budget.sensor, innovations - (y - x))


def test_an_angle_sample_a_turn_away_loses_no_more_than_its_budget():
    model = scalar("x", state={"range": [-1e-4, 1e-4]}, sensor={"angle": True})
    step, rng = OneStep(model, innovations=1e-3), np.random.default_rng(2)
    x, y = singles(rng, 1e-4, 200, 1), np.full((200, 1), float(np.float32(6.283)))
    innovations, _, _ = step.run(x, np.zeros((200, 0)), y)
    assert_covers(step.budget.sensor, innovations - (y - x - 2 * np.pi))


def test_the_network_loses_no_more_than_its_budget():
    network, rng = cancelling(0.5), np.random.default_rng(3)
    step = OneStep(scalar("x", state=UNIT), network, innovations=1)
    y = singles(rng, 1, 200, 1)
    _, corrected, _ = step.run(0 * y, np.zeros((200, 0)), y)
    assert_covers(step.budget.output, corrected - apply(network, y))


def test_the_stored_estimate_loses_no_more_than_its_budget():
    """A plant at rest has no products. Its estimate is rounded when it is read, and settled."""
    model, rng = scalar("x", state=WIDE), np.random.default_rng(4)
    step = OneStep(model, gain(1.0), innovations=1000)
    x, y = singles(rng, 1, 200, 1), singles(rng, 999, 200, 1)
    _, corrected, predicted = step.run(x, np.zeros((200, 0)), y)
    assert_covers(step.budget.process, predicted - corrected)
    gentle = OneStep(model, gain(2.0**-10), innovations=1)
    _, corrected, _ = gentle.run(y, np.zeros((200, 0)), y + x)
    assert_covers(gentle.budget.output, np.float32(corrected) - corrected)


@pytest.mark.parametrize("pitch", [1, 40])
def test_holding_a_term_over_the_step_loses_no_more_than_its_budget(pitch):
    """A slow sine is bounded by its slope, and a fast one by its size."""
    states = {"x": {"rate": f"u - x + sin({pitch} * x)", "range": [-2, 2]}}
    step = OneStep(model_of(states, dt=0.1, inputs={"u": UNIT}))
    x = singles(np.random.default_rng(5), 1.5, 50)
    flow = solve_ivp(lambda _, x: 1 - x + np.sin(pitch * x), (0, 0.1), x, rtol=1e-8).y[:, -1]
    _, _, predicted = step.run(x[:, None], np.ones((50, 1)), x[:, None])
    assert_covers(step.budget.process, predicted - flow[:, None])


DOMINANT = {
    "process": (scalar("0.5 * x + 0.1 * sin(0.7 * u)", state=UNIT, inputs={"u": WIDE}), gain(0.5)),
    "sensor": (scalar("0.5 * x", measures="x + u", state=UNIT, inputs={"u": WIDE}), gain(0.5)),
    "output": (scalar("0.5 * x", state=UNIT), cancelling(0.5)),
}


@pytest.mark.parametrize("part", DOMINANT)
def test_each_allowance_enters_the_bound_and_is_checked(part):
    model, network = DOMINANT[part]
    design = observer(model, network)
    certificate = design.estimator.certificate
    allowed = certificate.rounding
    worst = worst_error(0.5, 0.5, allowed.process[0], allowed.sensor[0], allowed.output[0])
    assert design.verify().error_bounds["x"] >= 0.95 * worst  # The neuron adds 2% of gain.
    less = allowed.changed(**{part: 1e-6 * getattr(allowed, part)})
    estimator = design.estimator.changed(certificate=certificate.changed(rounding=less))
    with pytest.raises(CheckFailed, match="rounding"):
        design.changed(estimator=estimator).verify()


def test_the_claim_holds_where_rounding_is_the_whole_error():
    design = observer(
        scalar("0.9 * x + u", state={"range": [-1e5, 1e5]}, inputs={"u": WIDE}), gain(0.5)
    )
    runtime, x, errors = Runtime(design), 0.0, []
    for u in singles(np.random.default_rng(6), 1000, 300):
        errors.append(float(runtime.step([u], [x])[0]) - x)
        x = 0.9 * x + u
    assert 1e-5 < max(map(abs, errors)) <= design.verify().error_bounds["x"]

"""Affine forms and network bounds against plain evaluation."""

from fractions import Fraction

import numpy as np
import pytest

from rtobs.base.errors import InputError
from rtobs.codegen import ops
from rtobs.codegen.expr import symbol
from rtobs.codegen.graph import evaluate
from rtobs.codegen.numeric import Curve
from rtobs.keep_close.enclosures import Enclosures
from rtobs.keep_close.loop import ClosedLoop
from rtobs.keep_close.spec import KeepCloseSpec
from rtobs.keep_close.training import make_controller
from rtobs.networks.bounds import enclose_network, preactivation_ranges
from rtobs.proofs.affine import Affine, enclose_affine
from rtobs.proofs.branching import Partition
from rtobs.proofs.intervals import Interval
from support.examples import example_spec
from support.loops import ACTIVATIONS, apply, random_network


def boxes(rng, count, size):
    centre, half = rng.normal(size=(count, size)), 10 ** rng.uniform(-4, 0.3, (count, 1))
    return centre - half, centre + half


def holds(form, noise, values, slack=0.0):
    """The form itself, not just its range: with the inputs' terms fixed, the rest must cover."""
    size = noise.shape[1]
    known = form.terms[:size]
    shape = (len(known), *[1] * (known.ndim - 3), len(noise), *[1] * (known.ndim > 2))
    line = form.centre + (known * noise.T[: len(known)].reshape(shape)).sum(axis=0)
    return (abs(values - line) <= abs(form.terms[size:]).sum(axis=0) + form.remainder + slack).all()


@pytest.mark.parametrize("seed", range(12))
def test_forms_hold_the_value_and_jacobian_of_random_networks(seed):
    rng = np.random.default_rng(seed)
    activations = rng.choice(list(ACTIVATIONS), 1 + seed % 3).tolist()
    network = random_network(rng, 3, [6] * len(activations), activations, 2)
    low, high = boxes(rng, 300, 3)
    forms = enclose_network(network, Affine.of_boxes(low, high), np.eye(3))
    for _ in range(10):
        noise = rng.uniform(-1.5, 1.5, low.shape).clip(-0.999, 0.999)
        points = (low + high) / 2 + noise * (high - low) / 2
        slopes = [apply(network, points + s) - apply(network, points - s) for s in 1e-8 * np.eye(3)]
        assert holds(forms.value, noise, apply(network, points))
        assert holds(forms.slopes, noise, np.array(slopes) / 2e-8, slack=1e-6)


def test_forms_hold_expressions_of_every_operation():
    a, b, rng = symbol("a"), symbol("b"), np.random.default_rng(0)
    roots = [
        ops.sin(a * b) - ops.cos(a) * b + ops.tanh(a - b),
        ops.exp(a) / (2 + b * b) + ops.log(1 + a * a) + ops.sqrt(1 + abs(b)),
        ops.clip(a + b, -0.5, 1) + ops.tan(0.1 * a) + ops.atan2(a, 9 + b) + ops.power(9 + a, b),
        ops.interp(Curve((-1.0, 0.0, 2.0), (3.0, 0.0, 1.0)), a) + ops.select(a < b, a, 2 * b),
    ]
    low, high = boxes(rng, 2000, 2)
    inputs = Affine.of_boxes(low, high)
    forms = enclose_affine(roots, {a: inputs[:, 0], b: inputs[:, 1]})
    for _ in range(10):
        noise = rng.uniform(-1.5, 1.5, low.shape).clip(-1, 1)
        points = (low + high) / 2 + noise * (high - low) / 2
        values = evaluate(roots, {a: points[:, 0], b: points[:, 1]})
        assert all(holds(form, noise, value) for form, value in zip(forms, values, strict=True))


def test_the_remainder_shrinks_with_the_square_of_the_box():
    network = random_network(np.random.default_rng(1), 2, [8, 8], ["tanh", "sigmoid"], 1)
    half = np.array([[1e-2] * 2, [1e-3] * 2])
    value = enclose_network(network, Affine.of_boxes(0.3 - half, 0.3 + half), np.eye(2)).value
    wide, narrow = (abs(value.terms[2:]).sum(axis=0) + value.remainder).ravel()
    assert narrow < wide / 80


def test_rounding_is_outward():
    point, weights = np.array([[0.1, 0.2, 0.3]]), np.array([[1e17, 1.0, -1e17 / 3]])
    span = Affine.of_boxes(point, point).mapped(weights).range
    exact = sum(Fraction(w) * Fraction(x) for w, x in zip(weights[0], point[0], strict=True))
    assert exact != Fraction((point @ weights.T).item())
    assert Fraction(span.low.item()) <= exact <= Fraction(span.high.item())


def test_an_undefined_value_has_no_enclosure():
    x = Affine.of_boxes(np.array([[-2.0]]), np.array([[-1.0]]))[:, 0]
    (form,) = enclose_affine([ops.log(symbol("a"))], {symbol("a"): x})
    assert np.isnan(form.range.high).all()


def test_first_layer_ranges_are_exact():
    network = random_network(np.random.default_rng(2), 3, [4, 4], ["tanh"] * 2, 1)
    first, _ = preactivation_ranges(network, -np.ones(3), np.ones(3))
    weights = network.layers[0].weights
    np.testing.assert_allclose(first.high, weights[:, -1] + abs(weights[:, :3]).sum(axis=1))


def test_any_stored_partition_covers_the_box_or_is_refused():
    box, rng = Interval(np.zeros(2), np.ones(2)), np.random.default_rng(0)
    low, high = Partition(rounds=[[(0, 0), (0, 1), (0, 0)], [], [(3, 1), (1, 0)]]).cells(box)
    points = rng.random((500, 1, 2))
    assert ((low <= points) & (points <= high)).all(axis=2).any(axis=1).all()
    with pytest.raises(InputError, match="does not exist"):
        Partition(rounds=[[(1, 0)]]).cells(box)


def test_sector_and_box_hold_the_residual_of_a_dense_network_tightly():
    spec, rng = example_spec("robot-arm"), np.random.default_rng(3)
    network = random_network(rng, 3, [5], ["tanh"], 1, size=0.3)
    network.output[0, :3] = [-1, -4, 9]
    controller = make_controller(ClosedLoop(KeepCloseSpec.parse(spec)), None, network)
    points = rng.uniform(-1, 1, (50_000, 3)) * [1.5708, 4, 1.2] * rng.random((50_000, 3)) ** 0.3
    law = 10 * np.sin(points[:, 0]) + points @ [-9, -4, 9]
    residual = (apply(controller.network, points) - apply(controller.network, np.zeros(3)))[
        :, 0
    ] - law
    used = [
        np.max(abs(residual - points @ found.centre[0]) / (abs(points) @ found.radius[0]))
        for found in Enclosures(controller, None).residual
    ]
    assert len(used) == 2
    assert 0.7 < used[0] <= 1
    assert used[1] <= 1

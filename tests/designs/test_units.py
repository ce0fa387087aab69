"""Random specs against a textbook filter, and against themselves in other units."""

import numpy as np
import pytest

import rtobs
from rtobs.designs.designer import build
from rtobs.estimators.observer.linear_gain import certified_gain
from rtobs.estimators.observer.neural_training import FilteredTraining
from rtobs.estimators.observer.settings import NeuralSettings
from rtobs.estimators.observer.training import Trainer
from support.random_specs import RandomPlant, rescaled
from support.specs import model_of


@pytest.mark.parametrize("seed", range(8))
def test_a_random_spec_agrees_with_a_textbook_filter_in_any_units(seed):
    plant = RandomPlant(seed)
    log, units = plant.log(100), plant.units(decades=9)
    x, std = plant.filtered(log)
    model = plant.model(units, kind="ekf", jacobian="exact")
    design = build(rtobs.Model(model.spec.changed(integrator="rk4")))  # As the textbook steps.
    got = rtobs.estimate(design, rescaled(log, units), details=True)
    assert abs((got.x / units[0] - x) / std).max() < 1e-3
    np.testing.assert_allclose(got.std / units[0], std, rtol=1e-3)
    assert not got.status.any()


def bounded(scale):
    return {"bounds": [-0.5 * scale, 9 * scale]}


def ranged(scale):
    return {"range": [-20 * scale, 20 * scale]}


@pytest.mark.parametrize(
    ("seed", "state_keys", "estimator"),
    [
        (1, bounded, {"kind": "mhe", "horizon": 3}),
        (1, None, {"kind": "ekf", "certify": True}),
        (3, ranged, {"kind": "luenberger"}),
        (8, None, {"kind": "luenberger"}),
        (8, None, {"kind": "adaptive", "cells": 2}),
    ],
)
def test_no_kind_depends_on_units(seed, state_keys, estimator):
    plant = RandomPlant(seed, most_states=4)
    plant.spread[0] *= seed != 8  # One that starts exactly known, and has no noise of its own.
    log, results = plant.log(200), []
    for units in (plant.units(), plant.units(decades=9)):
        design = build(plant.model(units, state_keys, **estimator))
        claim = design.verify()
        bounds = [*claim.error_bounds.values()] / units[0] if claim else 0
        results.append((rtobs.estimate(design, rescaled(log, units)).x / units[0], bounds))
    (x, bounds), (other_x, other_bounds) = results
    assert (abs(other_x - x).max(axis=0) < 0.02 * (x - log.truth).std(axis=0)).all()
    np.testing.assert_allclose(other_bounds, bounds, rtol=0.02)


def test_a_neural_observers_training_takes_the_same_steps_in_any_units():
    """Later steps part company by rounding alone, as two runs with different seeds would."""
    plant, results = RandomPlant(1, most_states=3), []
    log = plant.log(600)
    for units in (plant.units(), plant.units(decades=9)):
        observed, gain, certificate, _ = certified_gain(plant.model(units, kind="neural"))
        trainer = Trainer(observed, gain, certificate, [rescaled(log, units)])
        training = FilteredTraining(trainer, gain, gain, NeuralSettings(hidden=[2]))
        weights = training.form.weights()
        fit = trainer.fit(weights, weights.origin, training.decay)
        start = fit.start(weights.vector(training.form.active(weights, clipping=False)))
        point = fit.descend(start, trainer.mixture(600), 12)
        results.append(point.value - np.log(units[0]).mean())
    assert results[1] == pytest.approx(results[0], abs=1e-3)


@pytest.mark.parametrize("gain", [1e-18, 1.0, 1e18])
def test_noise_spreads_through_an_integrator_of_any_gain(gain):
    model = model_of({"p": f"{gain} * v", "v": {"rate": "0", "noise_std": 1.0}}, dt=0.5)
    expected = [[gain**2 / 24, gain / 8], [gain / 8, 0.5]]
    np.testing.assert_allclose(model.noise.process_covariance(), expected, rtol=1e-14)


def test_noise_that_fades_below_float32_along_a_chain_does_no_harm():
    states = {f"x{i}": {"rate": f"x{i - 1} - x{i}", "initial_std": 0.1} for i in range(1, 14)}
    states = {"x0": {"rate": "-x0", "noise_std": 1.0}} | states
    stds = []
    for precision in ("float32", "float64"):
        model = model_of(states, {"y": "x2"}, estimator={"kind": "ekf", "precision": precision})
        stds.append(rtobs.estimate(build(model), rtobs.simulate(model, rows=50), details=True).std)
    np.testing.assert_allclose(*stds, rtol=1e-3)

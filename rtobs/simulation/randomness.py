"""Seeded random signals and sensor faults."""

import math

import numpy as np

from rtobs.base.floats import Floats
from rtobs.model.simulation_settings import Jumps, Outliers, Signal


def _events(rng: np.random.Generator, rate: float, rows: int, dt: float) -> Floats:
    return (rng.random(rows) < -math.expm1(-rate * dt)).astype(float)


def draw_signal(rng: np.random.Generator, signal: Signal, rows: int, dt: float) -> Floats:
    if signal.kind == "steps":
        level = np.cumsum(_events(rng, signal.rate or 0.0, rows, dt)).astype(int)
        return np.asarray(rng.uniform(*signal.range, rows + 1)[level])
    white = signal.std * rng.standard_normal(rows)
    if signal.rate is None:
        return white
    from scipy.signal import lfilter  # Slow to import, and seldom needed.

    pole = math.exp(-signal.rate * dt)
    white[1:] *= math.sqrt(1 - pole**2)
    return np.asarray(lfilter([1], [1, -pole], white))


def draw_jumps(rng: np.random.Generator, jumps: Jumps, rows: int, dt: float) -> Floats:
    return _events(rng, jumps.rate, rows, dt) * jumps.std * rng.standard_normal(rows)


def draw_outliers(rng: np.random.Generator, outliers: Outliers, *shape: int) -> Floats:
    """In standard deviations of the sensor; zero for most samples."""
    return (rng.random(shape) < outliers.fraction) * outliers.size * rng.standard_normal(shape)


def draw_correlated(rng: np.random.Generator, covariance: Floats, rows: int) -> Floats:
    std = np.sqrt(np.maximum(np.diag(covariance), 0))
    unit = np.where(std > 0, std, 1.0)
    values, vectors = np.linalg.eigh(covariance / np.outer(unit, unit))
    # The symmetric root, unlike the eigenvectors, is the same in every LAPACK.
    root = vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T
    return np.asarray(rng.standard_normal((rows, len(std))) @ root * std)

"""Stacks of covariances in NumPy, and the Riccati equation over many steps at once."""

from collections.abc import Iterator

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.matrices import Pattern

DOUBLINGS = 17  # The longest span is 131,072 steps.


def doubled(f: Floats, q: Floats, g: Floats) -> Iterator[tuple[Floats, Floats, Floats]]:
    """The transition, the noise and the information of 1, 2, 4, ... steps."""
    for _ in range(DOUBLINGS + 1):
        yield f, q, g
        kept = _inverse(np.eye(f.shape[-1]) + q @ g)
        f, q, g = f @ kept @ f, q + f @ kept @ q @ f.mT, g + f.mT @ g @ kept @ f


def after_span(covariances: Floats, f: Floats, q: Floats, g: Floats) -> Floats:
    moved = f @ informed(covariances, g) @ f.mT
    return np.asarray(q + (moved + moved.mT) / 2)


def is_within(covariances: Floats, limits: Floats) -> Pattern:
    """One that has overflowed is beyond any limit there is."""
    return np.asarray(((deviations(covariances) <= limits) | np.isinf(limits)).all(axis=-1))


def _inverse(matrices: Floats) -> Floats:
    """NaN where an unstable point has overflowed, or has left nothing to invert."""
    is_regular = np.isfinite(np.linalg.slogdet(matrices)[1])[..., None, None]
    inverse = np.linalg.inv(np.where(is_regular, matrices, np.eye(matrices.shape[-1])))
    return np.where(is_regular, inverse, np.nan)


def informed(covariance: Floats, information: Floats) -> Floats:
    return _inverse(np.eye(covariance.shape[-1]) + covariance @ information) @ covariance


def deviations(covariances: Floats) -> Floats:
    return np.sqrt(np.diagonal(covariances, axis1=-2, axis2=-1))


def relative(matrices: Floats, std: Floats) -> Floats:
    std = np.where(std == 0, 1.0, std)
    return np.asarray(matrices / std[..., :, None] / std[..., None, :])


def _correlations(covariances: Floats) -> Floats:
    """A state that is known exactly is independent. All are zero after an overflow."""
    std = deviations(covariances)
    correlations = relative(covariances, std) + (std == 0)[..., None] * np.eye(std.shape[-1])
    return np.where(np.isfinite(correlations).all(axis=(-2, -1), keepdims=True), correlations, 0.0)


def independence(covariances: Floats) -> Floats:
    return np.asarray(np.linalg.eigvalsh(_correlations(covariances))[..., 0], float)


def lack_of_independence(covariances: Floats) -> Floats:
    """The variance that dropping all correlations would add."""
    shares, directions = np.linalg.eigh(_correlations(covariances))
    scaled = deviations(covariances)[..., None] * directions
    return np.asarray(scaled * np.maximum(1 - shares, 0)[..., None, :] @ scaled.mT)

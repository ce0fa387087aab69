"""Find the states that no sensor can see and that do not settle by themselves."""

import numpy as np
from scipy.linalg import null_space, schur, svd

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats

_NEGLIGIBLE = 1e-10
_POINTS = 8


def require_detectable(names: list[str], changes: Floats, sensings: Floats, scale: Floats) -> None:
    """Refuse a model with a lasting motion that is invisible at every one of its linearisations."""
    if hidden := hidden_states(names, changes, sensings, scale):
        what = hidden[0] if len(hidden) == 1 else f"{', '.join(hidden[:-1])} and {hidden[-1]}"
        raise InputError(
            f"sensors: the model is not detectable. An error in {what} cannot be seen by any"
            " sensor, and does not die out. Add a sensor, or remove a state."
        )


def hidden_at_each(names: list[str], changes: Floats, sensings: Floats, scale: Floats) -> list[str]:
    """Empty unless each linearisation hides some motion. Then no range is narrow enough for a
    fixed gain, though a filter may see the whole state as the plant moves.
    """
    points = zip(changes[:_POINTS, None], sensings[:_POINTS, None], strict=False)
    found = [hidden_states(names, *point, scale) for point in points]
    return [name for name in names if all(found) and any(name in each for each in found)]


def hidden_states(names: list[str], changes: Floats, sensings: Floats, scale: Floats) -> list[str]:
    """Those with a share in a lasting motion that all of these linearisations hide.

    `changes` are the matrices of x[k+1] - x[k], and `sensings` those of y, at the same points.
    `scale` is the size of a typical error in each state.
    """
    influence = _influence(abs(changes).max(axis=0), abs(sensings).max(axis=0), scale)
    reaches = influence > 0
    scale = np.divide(1, influence, out=np.array(scale, float), where=reaches)
    changes, sensings = changes * scale / scale[:, None], sensings * scale
    masked = _unseen(changes[:, reaches][:, :, reaches], sensings[:, :, reaches])
    identity = np.eye(len(names))
    unseen = np.hstack([identity[:, reaches] @ masked, identity[:, ~reaches]])
    if not unseen.size:
        return []
    inside = unseen.T @ changes[0] @ unseen
    margin = 1e-12 + 1e-7 * _radius(inside)
    _, vectors, count = schur(inside, "complex", sort=lambda pole: abs(1 + pole) >= 1 - margin)
    shares = np.linalg.norm(unseen @ vectors[:, :count], axis=1)
    return [name for name, share in zip(names, shares, strict=True) if share > 1e-6]


def _radius(matrix: Floats) -> float:
    """A size of the matrix that no change of units alters."""
    return float(abs(np.linalg.eigvals(abs(matrix))).max())


def _influence(change: Floats, sensing: Floats, scale: Floats) -> Floats:
    """The strongest path from each state to a sensor. In these units, ranks are well judged."""
    strongest = (sensing * scale).max(axis=1, keepdims=True)
    influence = (sensing / np.where(strongest > 0, strongest, 1)).max(axis=0)
    # The floor keeps a long chain of integrators from overflowing.
    pace = max(_radius(change), 1e-4)
    for _ in change:
        influence = np.maximum(influence, (influence[:, None] * change).max(axis=0) / pace)
    return np.asarray(np.where(influence > 0, np.clip(influence, 1e-140, 1e140), 0))


def _unseen(changes: Floats, sensings: Floats) -> Floats:
    """Orthonormal columns that span the motions whose effects on the sensors cancel."""
    size = changes.shape[-1]
    if not size:
        return np.zeros((0, 0))
    seen = _basis(sensings.reshape(-1, size), 0.0)
    while len(seen) < size:
        sizes = (abs(seen) @ abs(changes)).max(axis=-1).reshape(-1, 1)
        grown = _basis(np.vstack([seen, *(seen @ changes)]), np.vstack([0 * seen[:, :1], sizes]))
        if len(grown) == len(seen):
            break
        seen = grown
    return np.asarray(null_space(seen))


def _basis(rows: Floats, sizes: Floats | float) -> Floats:
    """Orthonormal rows with the same span; a row that is only the cancellation of `sizes` goes."""
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    real = (lengths > _NEGLIGIBLE * sizes).ravel()
    if not real.any():
        return rows[:0]
    # The default driver fails to converge on some long chains of equal lags.
    _, values, directions = svd(rows[real] / lengths[real], False, lapack_driver="gesvd")
    return np.asarray(directions[values > _NEGLIGIBLE * values[0]])

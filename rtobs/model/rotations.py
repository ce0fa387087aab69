"""Unit quaternions (w, x, y, z; Hamilton; body to world), as expressions or as numbers.

Entries lie along the last axis. A small rotation is a vector: its axis times its angle.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtobs.codegen import ops
from rtobs.codegen.expr import Exprs, as_exprs
from rtobs.codegen.kernels.polynomials import horner
from rtobs.model.algebra import cross, norm

Values = NDArray[Any]
# Added under a root, it keeps 0 / 0 away and changes no digit of any other result.
_TINY = 1e-36


def _entries(values: Values) -> list[Any]:
    return list(np.moveaxis(values, -1, 0))


def _joined(*entries: Any) -> Values:
    return np.stack([np.asarray(entry) for entry in entries], axis=-1)


def _functions(values: Values) -> Any:
    return ops if values.dtype == object else np


def multiply(p: Values, q: Values) -> Values:
    (a, b, c, d), (w, x, y, z) = _entries(p), _entries(q)
    return _joined(
        a * w - (b * x + c * y + d * z),
        a * x + (b * w + c * z - d * y),
        a * y + (c * w + d * x - b * z),
        a * z + (d * w + b * y - c * x),
    )


def inverse(q: Values) -> Values:
    return np.asarray(q * np.array([1.0, -1.0, -1.0, -1.0], q.dtype))


def normalised(q: Values) -> Values:
    entries = _entries(q)
    scale = 1 / _functions(q).sqrt(sum(entry * entry for entry in entries))
    return _joined(*(entry * scale for entry in entries))


def exp(turn: Values) -> Values:
    """The rotation by this vector."""
    f, (x, y, z) = _functions(turn), _entries(turn)
    angle = f.sqrt(x * x + y * y + z * z + _TINY)
    scale = f.sin(0.5 * angle) / angle
    return _joined(f.cos(0.5 * angle), scale * x, scale * y, scale * z)


def rational_exp(turn: Exprs, order: int) -> Exprs:
    """Pade's form of `exp`: a unit quaternion for one division, with no root and no sine.

    For a turn of t radians, its angle is short by t^3 / 48 at order 1, and t^9 / 6.5e9 at order 4.
    """
    terms = [1.0]
    for k in range(1, order + 1):
        terms.append(terms[-1] * (order - k + 1) / (2 * k * (2 * order - k + 1)))
    # The result is p^2 / |p|^2, where p is the quaternion [real, factor * turn] times a constant.
    square, terms = ops.dot(turn, turn), [term / terms[1] for term in terms]
    real, factor = (horner(terms[first::2], -square) for first in (0, 1))
    twice = (real + real) / (real * real + factor * factor * square)
    return as_exprs([real * twice - 1, *(turn * as_exprs(factor * twice))])


def renormalised(q: Values) -> Values:
    """For one whose length only rounding has changed."""
    entries = _entries(q)
    scale = 1.5 - 0.5 * sum(entry * entry for entry in entries)
    return _joined(*(entry * scale for entry in entries))


def doubled(q: Values) -> Values:
    """The same rotation, made twice."""
    w, x, y, z = _entries(q)
    twice = w + w
    return _joined(1 - 2 * (x * x + y * y + z * z), twice * x, twice * y, twice * z)


def log(q: Values) -> Values:
    """The shortest vector that makes this rotation. Neither its sign nor its length matters."""
    f, (w, x, y, z) = _functions(q), _entries(q)
    sine = f.sqrt(x * x + y * y + z * z + _TINY)
    scale = 2 * f.atan2(sine, abs(w)) / sine
    scale = ops.select(w < 0, -scale, scale) if f is ops else np.where(w < 0, -scale, scale)
    return _joined(scale * x, scale * y, scale * z)


def matrix(q: Exprs) -> Exprs:
    """Equal quaternions give the same nodes, by which a filter knows their slopes."""
    w, x, y, z = q
    x2, y2, z2 = x + x, y + y, z + z
    return as_exprs(
        [
            [1 - (y * y2 + z * z2), x * y2 - w * z2, x * z2 + w * y2],
            [x * y2 + w * z2, 1 - (x * x2 + z * z2), y * z2 - w * x2],
            [x * z2 - w * y2, y * z2 + w * x2, 1 - (x * x2 + y * y2)],
        ]
    )


def rotate(q: Exprs, v: Exprs) -> Exprs:
    return as_exprs(matrix(q) @ v)


def unrotate(q: Exprs, v: Exprs) -> Exprs:
    return as_exprs(matrix(q).T @ v)


def euler(q: Exprs) -> Exprs:
    """Roll, pitch and yaw: about x, then the world's y, then the world's z."""
    r = matrix(q)
    pitch = ops.atan2(-r[2, 0], norm(r[2, 1:]))
    return as_exprs([ops.atan2(r[2, 1], r[2, 2]), pitch, ops.atan2(r[1, 0], r[0, 0])])


def align(a_body: Exprs, a_world: Exprs, b_body: Exprs, b_world: Exprs) -> Exprs:
    """The rotation that matches direction `a` exactly, and `b` as well as it can."""
    r = _triad(a_world, b_world).T @ _triad(a_body, b_body)
    trace, skew, both = r[0, 0] + r[1, 1] + r[2, 2], r - r.T, r + r.T
    # This is 4 q q'. Its row with the largest diagonal entry loses the fewest digits.
    outer = np.empty((4, 4), object)
    outer[0, 0], outer[1:, 1:] = 1 + trace, both + np.eye(3) * (1 - trace)
    outer[0, 1:] = outer[1:, 0] = skew[2, 1], skew[0, 2], skew[1, 0]
    best, largest = outer[0], outer[0, 0]
    for i in range(1, 4):
        best = _chosen(outer[i, i] > largest, outer[i], best)
        largest = ops.maximum(outer[i, i], largest)
    return normalised(_chosen(best[0] < 0, -best, best))


def _triad(a: Exprs, b: Exprs) -> Exprs:
    """Orthonormal rows. Where `b` is zero or along `a`, the x or y axis stands in for it."""
    first = normalised(a)
    across, (x, y, _) = cross(first, b), as_exprs(np.eye(3))
    spare = cross(first, _chosen(abs(first[0]) < 0.9, x, y))
    is_clear = ops.dot(across, across) > 1e-10 * ops.dot(b, b)
    second = normalised(_chosen(is_clear, across, spare))
    return np.array([first, second, cross(first, second)])


def _chosen(condition: Any, a: Exprs, b: Exprs) -> Exprs:
    return as_exprs([ops.select(condition, *pair) for pair in zip(a, b, strict=True)])

"""The two loops over rows that NumPy cannot do. `slopes` stacks A on the errors' slopes by x."""

from typing import Any

import numpy as np
from numba import njit

from rtobs.codegen.numba_cache import cached


@cached
@njit(error_model="numpy")  # type: ignore[untyped-decorator]
def kalman_gains(
    slopes: Any,
    used: Any,
    is_first: Any,
    initial: Any,
    process: Any,
    noise: Any,
    growth: Any,
    widest: Any,
) -> Any:
    """Of a predictor that forgets, and each error's variance over that of its own noise.

    `initial`, `process`, `noise` and `widest` are variances. Each step multiplies a state's
    standard deviation by `growth`, for as long as it is below the widest.
    """
    rows, n, m = len(slopes), len(initial), used.shape[1]
    gains, widening = np.zeros((rows, n, m)), np.ones((rows, m))
    p, half, own, lean = np.zeros((n, n)), np.zeros((n, n)), np.zeros((n, m)), np.zeros(n)
    for k in range(rows):
        for a in range(n):
            for b in range(n * is_first[k]):
                p[a, b] = initial[a] if a == b else 0.0
            for j in range(m):
                own[a, j] = 0.0
        for j in range(m):
            if not used[k, j]:
                continue
            variance = noise[k, j]
            for a in range(n):
                lean[a] = 0.0
                for b in range(n):
                    lean[a] -= p[a, b] * slopes[k, n + j, b]
                variance -= lean[a] * slopes[k, n + j, a]
            variance = max(variance, noise[k, j])
            widening[k, j] = variance / noise[k, j]
            for i in range(j + 1):  # What is left of error i in error j, after the earlier ones.
                left = 1.0 if i == j else 0.0
                for a in range(n):
                    left += slopes[k, n + j, a] * own[a, i]
                for a in range(n):
                    own[a, i] += lean[a] / variance * left
            for a in range(n):
                for b in range(n):
                    p[a, b] -= lean[a] * lean[b] / variance
        for a in range(n):
            for b in range(n):
                half[a, b] = 0.0
                for c in range(n):
                    half[a, b] += slopes[k, a, c] * p[c, b]
                for j in range(m):
                    gains[k, a, j] += slopes[k, a, b] * own[b, j]
        for a in range(n):
            lean[a] = growth if p[a, a] < widest[a] else 1.0
        for a in range(n):
            for b in range(a + 1):
                total = process[a] if a == b else 0.0
                for c in range(n):
                    total += half[a, c] * slopes[k, b, c] * lean[a] * lean[b]
                p[a, b] = p[b, a] = total
    return gains, widening


@cached
@njit(error_model="numpy")  # type: ignore[untyped-decorator]
def propagate(slopes: Any, gains: Any, is_first: Any, effects: Any, carried: Any) -> None:
    """Turn the numbers' direct `effects` on each row into their whole effects, in place.

    `carried` is the state's slope by the numbers, before the rows and then after them.
    """
    n, count = carried.shape
    for k in range(len(slopes)):
        for a in range(0 if is_first[k] else effects.shape[1]):
            for b in range(n):
                slope = slopes[k, a, b]
                if slope != 0:
                    for i in range(count):
                        effects[k, a, i] += slope * carried[b, i]
        for a in range(n):
            for i in range(count):
                carried[a, i] = effects[k, a, i]
            for j in range(gains.shape[2]):
                gain = gains[k, a, j]
                if gain != 0:
                    for i in range(count):
                        carried[a, i] += gain * effects[k, n + j, i]

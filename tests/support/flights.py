"""Flights of the `ins` example, and its exact error-state filter in NumPy."""

from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from rtobs.logs.accuracy import errors
from rtobs.model.model import Model
from support.examples import example_spec
from support.inertial import EYE, FIELD, GRAVITY, corrected, skew

PARTS = {"position": slice(0, 3), "velocity": slice(3, 6), "attitude": slice(6, 7)}


def ins(uneven=False, varying_delay=False, **estimator):
    spec = example_spec("ins")
    spec["estimator"] |= estimator
    if uneven:
        spec |= {"dt": 0.02, "varying_dt": True}
        spec["simulation"]["intervals"] = [0.005, 0.035]
        for name in ("baro", "mag"):
            spec["sensors"][name]["period"] = 0.06
    if varying_delay:
        spec["inputs"]["age"] = {"range": [0.1, 0.3]}
        spec["simulation"]["inputs"]["age"] = "0.2 + 0.1 * sin(7 * t)"
        for name in ("fix", "fix_velocity"):
            spec["sensors"][name]["delay"] = "age"
    return Model.from_dict(spec)


def with_glitches(log, starts, offset=(12, 16)):
    """The fixes are so far off, east and north, for 3 s from each start."""
    is_off = np.any([(start <= log.t) & (log.t < start + 3) for start in starts], axis=0)
    return replace(log, y=log.y + is_off[:, None] * np.r_[offset, np.zeros(8)])


def flight_errors(model, x, log):
    """The RMS length of each part's error, after the first tenth of the flight."""
    squares = np.mean(errors(model, x, log.truth)[len(log) // 10 :] ** 2, axis=0)
    return np.sqrt([squares[part].sum() for part in PARTS.values()])


def exact_flight(log):
    """Each row's estimate and standard deviations, from every sample that has arrived by then."""
    rows, samples = len(log), np.where(np.arange(10) < 6, np.nan, log.y)
    ages = log.u[:, 7] if log.u.shape[1] > 7 else np.full(rows, 0.15)
    steps, stated = np.diff(log.t, append=log.t[-1]), np.ones(rows)
    start = np.diag(np.repeat([1, 0.3, 0.06, 0.01, 0.2], 3) ** 2)
    priors, results = {0: (np.zeros(12), Rotation.identity(), start)}, []
    for now in range(rows):
        first = now
        if np.isfinite(log.y[now, :6]).any():
            first = int(np.argmin(abs(log.t[: now + 1] - (log.t[now] - ages[now]))))
            samples[first, :6], stated[first] = log.y[now, :6], log.u[now, 6]
        for k in range(first, now + 1):
            x, q, covariance = _corrected(*priors[k], samples[k], stated[k])
            priors[k + 1] = _predicted(x, q, covariance, log.u[k], steps[k])
        results.append(
            np.r_[x[:6], q.as_quat(scalar_first=True), x[6:], np.diag(covariance) ** 0.5]
        )
    return np.hsplit(np.array(results), [16])


def _corrected(x, q, covariance, samples, accuracy):
    if not (seen := np.isfinite(samples)).any():
        return x, q, covariance
    rows, back = np.eye(10, 15), q.as_matrix().T
    rows[6:] = 0
    rows[6, 2], rows[7:, 6:9] = 1, back @ skew(FIELD)
    innovation = samples - np.r_[x[:6], x[2], back @ FIELD]
    variances = np.repeat([0.3 * accuracy, 0.05 * accuracy, 0.5, 0.02], [3, 3, 1, 3]) ** 2
    e, covariance = corrected(covariance, rows[seen], variances[seen], innovation[seen])
    return x + np.r_[e[:6], e[9:]], Rotation.from_rotvec(e[6:9]) * q, covariance


def _predicted(x, q, covariance, u, dt):
    half = Rotation.from_rotvec((u[:3] - x[6:9]) * dt / 2)
    middle, lever = (q := q * half).as_matrix(), np.array([[dt * dt / 2], [dt]])
    force, step = middle @ (u[3:6] - x[9:]), np.eye(15)
    step[:3, 3:6], step[6:9, 9:12] = dt * EYE, -dt * middle
    step[:6, 6:9], step[:6, 12:] = np.kron(lever, -skew(force)), np.kron(lever, -middle)
    driven = (step - np.eye(15))[:, 9:] * np.repeat([0.005, 0.1], 3)
    walks = np.repeat([0, 2e-5, 2e-4], [9, 3, 3]) ** 2 * dt
    covariance = step @ covariance @ step.T + driven @ driven.T + np.diag(walks)
    change = np.r_[dt * x[3:6], np.zeros(3)] + (lever * (force + GRAVITY)).ravel()
    return x + np.r_[change, np.zeros(6)], q * half, covariance

"""Attitude and navigation specs, and textbook error-state filters of them in NumPy."""

import numpy as np
from scipy.spatial.transform import Rotation

from rtobs.model.model import Model

GRAVITY, FIELD, EYE = np.array([0, 0, -9.81]), np.array([0, 0.4, -0.9]), np.eye(3)


def navigation(delay=0.0, **estimator):
    fix = {"period": 0.1, "delay": delay, "gate": False}
    spec = {
        "name": "navigation",
        "dt": 0.01,
        "parameters": {"gravity": GRAVITY.tolist(), "field": FIELD.tolist()},
        "inputs": {
            "gyro": {"size": 3, "noise_std": 0.005},
            "accel": {"size": 3, "noise_std": [0.1, 0.1, 0.2]},
            "accuracy": {"range": [1, 10]},
        },
        "states": {
            "position": {"size": 3, "rate": "velocity", "initial_std": 1},
            "velocity": {"size": 3, "rate": "rotate(q, accel) + gravity", "initial_std": 0.3},
            "q": {"rotation": True, "rate": "gyro - bias", "initial_std": 0.06},
            "bias": {"size": 3, "rate": "0", "noise_std": 2e-5, "initial_std": 0.01},
        },
        "sensors": {
            "fix": {"measures": "position", "noise_std": "0.3 * accuracy", **fix},
            "mag": {"measures": "unrotate(q, field)", "noise_std": 0.02, "gate": False},
        },
        "estimator": {"kind": "ekf", "precision": "float64", **estimator},
        "simulation": {
            "duration": 6,
            "inputs": {
                "gyro": "[sin(t), 2 * cos(2 * t), 1.5] + bias",
                "accel": "unrotate(q, 3 * [sin(2 * t), cos(t), sin(t)] - gravity)",
                "accuracy": "5.5 + 4.5 * sin(3 * t)",
            },
        },
    }
    return Model.from_dict(spec)


def attitude(**estimator):
    aligned = "align(accel, [0, 0, 1], mag, [0, 1, 0])"
    resting = "lasting(norm(lowpass(gyro, 0.05)) < 0.05, 0.2)"
    spec = {
        "name": "attitude",
        "dt": 0.01,
        "inputs_act": "before",
        "inputs": {
            "gyro": {"size": 3, "noise_std": "0.005 + 0.01 * norm(gyro)"},
            "accel": {"size": 3, "noise_std": 0.1},
            "mag": {"size": 3, "noise_std": 0.005},
        },
        "define": {"field": "rotate(q, mag)"},
        "states": {
            "q": {"rotation": True, "rate": "gyro - bias", "initial": aligned, "initial_std": 0.04},
            "bias": {"size": 3, "rate": "0", "noise_std": 1e-4, "initial_std": 0.01},
            "velocity": {"size": 2, "rate": "rotate(q, accel)[0:2]", "initial_std": 0.1},
        },
        "sensors": {
            "slow": {"measures": "velocity", "value": "0", "noise_std": 1, "period": 0.02},
            "north": {"measures": "atan2(field[0], field[1])", "value": "0", "noise_std": 0.1},
            "rest": {"measures": "bias", "value": "gyro", "noise_std": 0.01, "when": resting},
        },
        "outputs": {"angles": "euler(q)", "strength": "norm(mag) / first(norm(mag))"},
        "estimator": {"kind": "ekf", "precision": "float64", **estimator},
        "simulation": {
            "duration": 6,
            "inputs": {
                "gyro": "(t > 2) * [sin(t), 2 * cos(2 * t), 1.5] + bias",
                "accel": "unrotate(q, [0, 0, 9.81])",
                "mag": f"unrotate(q, {FIELD.tolist()})",
            },
            "states": {"q": {"initial": [0.5, -0.5, 0.5, 0.5]}},
        },
    }
    for sensor in spec["sensors"].values():
        sensor["gate"] = False
    return Model.from_dict(spec)


def skew(v):
    return np.cross(EYE, v)


def corrected(covariance, rows, variances, innovation):
    weight = np.linalg.inv(rows @ covariance @ rows.T + np.diag(variances))
    gain = covariance @ rows.T @ weight
    return gain @ innovation, covariance - gain @ rows @ covariance


def navigate(u, y, accuracy, dt=0.01):
    """The estimate and its standard deviations on each row."""
    p, v, bias = np.zeros((3, 3))
    q, results = Rotation.identity(), []
    covariance = np.diag(np.repeat([1, 0.3, 0.06, 0.01], 3) ** 2)
    for inputs, samples, stated in zip(u, y, accuracy, strict=True):
        rows, seen = np.zeros((6, 12)), np.isfinite(samples)
        rows[:3, :3], rows[3:, 6:9] = EYE, q.as_matrix().T @ skew(FIELD)
        innovation = samples - np.r_[p, q.inv().apply(FIELD)]
        variances = np.repeat([0.3 * stated, 0.02], 3) ** 2
        e, covariance = corrected(covariance, rows[seen], variances[seen], innovation[seen])
        p, v, q, bias = p + e[:3], v + e[3:6], Rotation.from_rotvec(e[6:9]) * q, bias + e[9:]
        results.append(np.r_[p, v, q.as_quat(scalar_first=True), bias, np.diag(covariance) ** 0.5])
        half = Rotation.from_rotvec((inputs[:3] - bias) * dt / 2)
        middle = (q * half).as_matrix()
        force, lever = middle @ inputs[3:6], np.array([[dt * dt / 2], [dt]])
        step, driven = np.eye(12), np.zeros((12, 6))
        step[:3, 3:6], step[6:9, 9:] = dt * EYE, -dt * middle
        step[:6, 6:9] = np.kron(lever, -skew(force))
        driven[6:9, :3], driven[:6, 3:] = (
            0.005 * dt * middle,
            np.kron(lever, middle * [0.1, 0.1, 0.2]),
        )
        covariance = step @ covariance @ step.T + driven @ driven.T
        covariance[9:, 9:] += 2e-5**2 * dt * EYE
        p, v = p + dt * v + dt * dt / 2 * (force + GRAVITY), v + dt * (force + GRAVITY)
        q = q * half * half
    return np.hsplit(np.array(results), [13])


def orient(u, dt=0.01):
    """The attitude and the gyro's bias on each row."""
    world = [[0, 0, 1], [0, 1, 0]]
    q = Rotation.align_vectors(world, u[0, 3:].reshape(2, 3), weights=[np.inf, 1])[0]
    bias, v, smooth, still = np.zeros(3), np.zeros(2), u[0, :3], 0
    covariance, results = np.diag(np.repeat([0.04, 0.01, 0.1], [3, 3, 2]) ** 2), []
    for k, (gyro, accel, mag) in enumerate(u.reshape(-1, 3, 3)):
        if k:
            half = Rotation.from_rotvec((gyro - bias) * dt / 2)
            middle, step = (q * half).as_matrix(), np.eye(8)
            step[:3, 3:6], step[6:, :3] = -dt * middle, -dt * skew(middle @ accel)[:2]
            turning = 0.005 + 0.01 * np.linalg.norm(gyro)
            noise = np.repeat([turning * dt, 1e-4 * dt**0.5, 0.1 * dt], [3, 3, 2])
            covariance = step @ covariance @ step.T + np.diag(noise**2)
            q, v = q * half * half, v + dt * (middle @ accel)[:2]
        smooth = smooth + (1 - np.exp(-dt / 0.05)) * (gyro - smooth)
        still = (still + 1) * (np.linalg.norm(smooth) < 0.05)
        field, rows = q.apply(mag), np.zeros((6, 8))
        rows[:2, 6:], rows[3:, 3:6] = np.eye(2), EYE
        rows[2, :3] = np.array([field[1], -field[0], 0]) @ -skew(field) / (field[:2] @ field[:2])
        innovation = np.r_[-v, -np.arctan2(*field[:2]), gyro - bias]
        seen = np.repeat([k % 2 == 0, True, still >= 20], [2, 1, 3])
        variances = np.repeat([1, 0.1, 0.01], [2, 1, 3]) ** 2
        e, covariance = corrected(covariance, rows[seen], variances[seen], innovation[seen])
        q, bias, v = Rotation.from_rotvec(e[:3]) * q, bias + e[3:6], v + e[6:]
        results.append(np.r_[q.as_quat(scalar_first=True), bias, v])
    return np.array(results)

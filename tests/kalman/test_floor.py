"""A nonlinear plant's covariance may be plain if a floor keeps its states apart."""

from dataclasses import replace

import numpy as np

import rtobs
from rtobs.designs.designer import build
from rtobs.frame.status import Status
from support.kalman import log_of

DT, ROWS, OUTAGE = 0.05, 300, 20_000
BEACONS = np.array([[40.0, 30.0], [-20.0, 50.0], [10.0, -60.0]])
STEP_STD, SENSOR_STD = np.array([0.002, 0.002, 0.01, 0.001]), np.array([0.1, 0.1, 0.1, 0.05])


def robot(kind="ekf", start=0.3, varying_dt=False, **estimator):
    """It drives at 1 m/s, with a gyro that has a bias, three beacons and a compass."""
    steps = {
        "x": "x + dt * cos(heading)",
        "y": "y + dt * sin(heading)",
        "heading": "heading + dt * (gyro - bias)",
        "bias": "bias",
    }
    states = {
        name: {"next": step, "noise_std": noise, "initial": 0, "initial_std": std}
        for (name, step), noise, std in zip(
            steps.items(), STEP_STD, (start, start, 0.1, 0.01), strict=True
        )
    }
    measures = [*(f"norm([x - {a}, y - {b}])" for a, b in BEACONS), "heading"]
    sensors = {
        f"s{j}": {"measures": text, "noise_std": std, "gate": False}
        for j, (text, std) in enumerate(zip(measures, SENSOR_STD, strict=True))
    }
    spec = {"name": "robot", "dt": DT, "inputs": {"gyro": {"range": [-1, 1]}}, "states": states}
    if varying_dt:
        spec["varying_dt"] = True
        for name, state in states.items():
            state["rate"] = f"({state.pop('next')} - {name}) / dt"
    chosen = {"kind": kind, "jacobian": "exact", **estimator}
    return build(rtobs.Model.from_dict(spec | {"sensors": sensors, "estimator": chosen}))


def drive(rows, heading):
    """Straight on, with no noise in the motion."""
    path = DT * np.arange(rows)[:, None] * [np.cos(heading), np.sin(heading)]
    ranges = np.linalg.norm(path[:, None] - BEACONS, axis=-1)
    noise = SENSOR_STD * np.random.default_rng(0).standard_normal((rows, 4))
    return np.c_[ranges, np.full(rows, heading)] + noise


def textbook(y):
    x, p, rows = np.zeros(4), np.diag(np.array([0.3, 0.3, 0.1, 0.01]) ** 2), []
    for sample in y:
        ranges = np.linalg.norm(x[:2] - BEACONS, axis=1)
        c = np.r_[np.c_[(x[:2] - BEACONS) / ranges[:, None], np.zeros((3, 2))], [[0, 0, 1, 0]]]
        if np.isfinite(sample).all():
            gain = np.linalg.solve(c @ p @ c.T + np.diag(SENSOR_STD**2), c @ p).T
            x, p = x + gain @ (sample - [*ranges, x[2]]), p - gain @ c @ p
        rows.append((x, np.sqrt(np.diag(p))))
        a, along = np.eye(4), DT * np.array([np.cos(x[2]), np.sin(x[2])])
        a[:2, 2], a[2, 3] = [-along[1], along[0]], -DT
        x, p = x + np.r_[along, -DT * x[3], 0], a @ p @ a.T + np.diag(STEP_STD**2)
    return np.swapaxes(rows, 0, 1)


def run(design, y):
    return rtobs.Runtime(design).run(log_of(np.zeros((len(y), 1)), y, 4), details=True)


def test_the_floor_leaves_the_exact_filter_while_it_tracks_and_through_a_short_outage():
    design, y = robot(), drive(ROWS, 0.1)
    assert design.estimator.short_cuts.covariance == "floored"
    y[100:200] = np.nan
    found, (x, std) = run(design, y), textbook(y)
    np.testing.assert_allclose(found.std, std, rtol=0.002)
    assert (abs(found.x - x) < 0.01 * std).all()


def test_the_floor_leaves_the_mhe_as_it_is():
    design, y = robot("mhe"), drive(ROWS, 0.1)
    assert design.estimator.short_cuts.covariance == "floored"
    y[100:200] = np.nan
    found, expected = run(design, y), run(robot("mhe", covariance="factored"), y)
    assert (abs(found.x - expected.x) < 0.01 * expected.std).all()


def test_the_covariance_outlasts_an_outage_that_breaks_the_plain_form():
    floored, factored = robot(), robot(covariance="factored")
    short_cuts = floored.estimator.short_cuts.changed(covariance="plain")
    plain = floored.changed(estimator=floored.estimator.changed(short_cuts=short_cuts))
    is_broken = []
    for heading in np.linspace(0.1, 0.3, 6):
        y = drive(OUTAGE + 2 * ROWS, heading)
        y[ROWS:-ROWS] = np.nan
        found, expected = run(floored, y), run(factored, y)
        assert (found.std > 0).all() and not (found.status & Status.RESET).any()
        np.testing.assert_allclose(found.std[:-ROWS], expected.std[:-ROWS], rtol=0.02)
        is_broken.append((run(plain, y).status & Status.RESET).any())
    assert any(is_broken)


def test_uneven_steps_and_a_gap_are_as_they_are_with_the_factors():
    design = robot(varying_dt=True)
    assert design.estimator.short_cuts.covariance == "floored"
    rows = np.cumsum(np.random.default_rng(0).integers(1, 4, ROWS))
    rows[ROWS // 2 :] += 200
    y = drive(rows[-1] + 1, 0.1)[rows - rows[0]]
    log = replace(log_of(np.zeros((ROWS, 1)), y, 4), t=DT * rows)
    found, expected = (
        rtobs.Runtime(each).run(log, details=True)
        for each in (design, robot(varying_dt=True, covariance="factored"))
    )
    np.testing.assert_allclose(found.std, expected.std, rtol=0.002)
    assert (abs(found.x - expected.x) < 0.01 * expected.std).all()


def test_a_vague_start_keeps_the_factors():
    assert robot(start=1e3).estimator.short_cuts.covariance == "factored"

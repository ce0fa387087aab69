"""Estimates in hindsight, against the textbook smoother and against simulated truth."""

import tracemalloc
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.spatial.transform import Rotation

import rtobs
from rtobs.cli.app import main
from rtobs.designs import smoother
from rtobs.designs.design import Design
from rtobs.designs.designer import build
from rtobs.estimators.kalman.kinds import Ekf
from rtobs.frame.status import Status
from support.inertial import attitude
from support.kalman import LinearPlant, cart, log_of


def designed(spec, **estimator):
    return build(rtobs.Model.from_dict(spec | {"estimator": {"kind": "ekf", **estimator}}))


def smoothed(design, log, initial=None):
    return rtobs.estimate(design, log, initial, details=True, smooth=True)


def assert_textbook(result, plant, log):
    x, std = plant.hindsight(log)
    np.testing.assert_allclose(result.x, x, rtol=0, atol=1e-9)
    np.testing.assert_allclose(result.std, std, rtol=1e-8)


@pytest.fixture(scope="module")
def cart_design():
    return designed(cart()[1])


@pytest.mark.parametrize(
    ("n", "delays", "kind"), [(3, [0, 0], "mhe"), (4, [3, 0, 1], "ekf"), (10, [0, 0], "ekf")]
)
def test_it_is_the_textbook_smoother_in_any_pieces(n, delays, kind, monkeypatch):
    monkeypatch.setattr(smoother, "PIECE_CELLS", 1)
    plant = LinearPlant.random(n, n, len(delays), delays)
    design, log = designed(plant.spec(), kind=kind), plant.simulate(0, 61)
    running = smoother.Smoother(design)
    for rows in (61, 4):
        running.reset()
        assert_textbook(running.run(log[:rows], details=True), plant, log[:rows])


def test_a_gated_sample_counts_as_missing(cart_design):
    plant = cart()[0]
    log = plant.simulate(0, 200, missing=0.0)
    wild, without = log.y.copy(), log.y.copy()
    wild[100], without[100] = 1e4, np.nan
    result = smoothed(cart_design, replace(log, y=wild))
    assert result.status[100] == Status.LEFT_OUT
    assert_textbook(result, plant, replace(log, y=without))


def test_a_vague_start_costs_no_accuracy():
    """With no process noise the answer is a straight line, fitted by least squares."""
    vague = {"initial_std": 10.0, "noise_std": 0.0}
    spec = cart(sensor_std=1e-3, p=vague, v=vague)[1]
    t = 0.1 * np.arange(50)
    y = 3 + 2 * t + 1e-3 * np.random.default_rng(0).normal(size=50)
    result = smoothed(designed(spec), log_of(np.zeros((50, 1)), y[:, None], 2))
    line, spread = np.polyfit(t, y, 1, cov="unscaled")
    np.testing.assert_allclose(result.x[:, 0], np.polyval(line, t), atol=1e-8)
    np.testing.assert_allclose(result.std[0], 1e-3 * np.diag(spread)[::-1] ** 0.5, rtol=1e-2)


@pytest.mark.parametrize("start", [{}, {"initial": "y"}])
def test_rows_before_the_first_sample_are_near_it(start):
    spec = cart()[1]
    spec["states"]["p"] = {"rate": "v", **start}
    y = np.where(np.arange(60) < 5, np.nan, 5000.0)[:, None]
    result = smoothed(designed(spec), log_of(np.zeros((60, 1)), y, 2))
    np.testing.assert_allclose(result.x, np.tile([5000.0, 0.0], (60, 1)), atol=1e-6)


def test_nothing_reaches_back_across_an_overflow():
    plant, spec = cart()
    spec["states"]["v"]["rate"] = "u * abs(u)"
    log = plant.simulate(0, 80, missing=0.0)
    log.u[40] = 1e140
    design = designed(spec, precision="float64")
    result = smoothed(design, log)
    assert result.status[40] & Status.RESET
    np.testing.assert_allclose(result.x[41:], smoothed(design, log[41:]).x, atol=1e-9)
    np.testing.assert_allclose(result.x[:40], smoothed(design, log[:40]).x, atol=1e-9)


def test_a_rotation_gains_and_what_is_learned_late_reaches_the_start():
    running = smoother.Smoother(Design(spec=attitude().spec, estimator=Ekf()))
    log, space = rtobs.simulate(running.model), running.model.state_space
    ahead = rtobs.Runtime.run(running, log, details=True)
    running.reset()
    both = running.run(log, details=True)
    before, after = (space.difference(run.x, log.truth) for run in (ahead, both))
    assert np.linalg.norm(after[:, :3]) < 0.9 * np.linalg.norm(before[:, :3])
    assert 0.2 < np.mean((after / both.std) ** 2) < 3
    # The bias hardly wanders, so the first row knows it as well as the last.
    np.testing.assert_allclose(both.x[0, 4:7], ahead.x[-1, 4:7], atol=3e-4)
    np.testing.assert_allclose(both.std[0, 3:6], ahead.std[-1, 3:6], rtol=0.05)
    angles = Rotation.from_quat(both.x[:, :4], scalar_first=True).as_euler("xyz")
    np.testing.assert_allclose(both.outputs, np.c_[angles, ahead.outputs[:, 3]], atol=1e-7)


def test_memory_holds_the_results_and_one_piece(cart_design, monkeypatch):
    monkeypatch.setattr(smoother, "PIECE_CELLS", 2**14)
    running, rows = smoother.Smoother(cart_design), 100_000
    log = log_of(np.zeros((rows, 1)), np.sin(np.arange(rows) / 50.0)[:, None], 2)
    running.run(log[:10])
    tracemalloc.start()
    running.run(log)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * rows  # The time, two states and the status take 28 bytes.


def test_the_command_smooths_and_other_kinds_refuse(cart_design, tmp_path, capsys):
    def estimate(*options):
        with pytest.raises(SystemExit) as finished:
            main(["estimate", *map(str, paths[:2]), *options, "-o", str(paths[2])])
        return finished.value.code

    plant, spec = cart()
    log, paths = plant.simulate(0, 50), [tmp_path / n for n in ("d.json", "log.csv", "out.csv")]
    pl.DataFrame({"t": log.t / 10, "u": log.u[:, 0], "y": log.y[:, 0]}).write_csv(paths[1])
    cart_design.save(paths[0])
    assert estimate("--smooth", "--std") == 0
    written = pl.read_csv(paths[2]).select("p", "v", "p_std", "v_std").to_numpy()
    np.testing.assert_allclose(written, np.hstack(plant.hindsight(log)), atol=1e-9)
    assert estimate("--std") == 0
    np.testing.assert_allclose(pl.read_csv(paths[2])["v_std"], plant.filtered(log)[1][:, 1], 1e-4)
    designed(spec, kind="luenberger").save(paths[0])
    for option in ("--smooth", "--std"):
        assert estimate(option) == 2 and '"ekf" or "mhe"' in capsys.readouterr().err

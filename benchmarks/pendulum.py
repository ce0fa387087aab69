"""The neural observer against the best linear one, on a pendulum under changing loads.

Training and scoring use different seeds. The linear observer is independent of rtobs, and all
three of its gains are tuned on the very runs that are scored, which favours it.
"""

import json
import time
from functools import cache

import numpy as np
from common import header, row
from scipy import optimize, signal

import rtobs
from rtobs.designs.designer import build
from rtobs.estimators.observer.designer import BEST_LINEAR, SAME_ORDER
from rtobs.hil.calls import Calls
from rtobs.hil.session import run_on_board
from rtobs.simulation.simulator import Simulator

DT, ROWS, SETTLED = 0.001, 40_000, 2000
MODEL = {
    "name": "pendulum",
    "dt": DT,
    "inputs": {"torque": {}},
    "states": {
        "angle": {"rate": "speed", "initial_std": 0.1},
        "speed": {"rate": "torque + load", "initial_std": 1},
        "load": {"rate": "0", "noise_std": 1.2, "initial_std": 2},
    },
    "sensors": {"encoder": {"measures": "angle", "noise_std": 0.001}},
}
LAW = "-25 * clip(angle, -10, 10) - 10 * clip(speed, -10, 10) - clip(load, -10, 10)"
STEPS = {"kind": "steps", "rate": 0.5, "range": [-2, 2]}
WAVES = "0.1 * sin(4 * pi * t) + 0.2 * cos(2 * pi * t) + 0.2 * sin(3 * pi * t - pi / 7)"
SCENARIOS = {
    "Load steps": (STEPS, 0.0, "0.85 / 0.95"),
    "Steps and outliers": (STEPS, 0.01, "0.46 / 0.80"),
    "Sinusoids": (WAVES, 0.0, "0.60 / 0.45"),
}
SHIFTS = {
    "As trained": {},
    "Noise halved": {"noise": 5e-4},
    "Noise tripled": {"noise": 3e-3},
    "No outliers": {"outliers": 0.0},
    "1% outliers": {"outliers": 0.01},
    "5% outliers": {"outliers": 0.05},
    "Load steps": {"push": STEPS},
    "Load steps 3 times as large": {"push": STEPS | {"range": [-6, 6]}},
    "Sinusoids": {"push": WAVES},
    "Sinusoids 30% faster": {"push": WAVES.replace("* t", "* 1.3 * t")},
}


def record(push, outliers, seed, runs, rows=ROWS, noise=0.001):
    """Closed-loop logs; the controller acts on a Kalman observer's estimate."""
    simulation = {
        "signals": {"push": push},
        "states": {
            "angle": {"initial_std": 0.02},
            "speed": {"initial_std": 0},
            "load": {"value": "9.81 * sin(angle) - 0.5 * speed + push"},
        },
        "outliers": {"fraction": outliers, "size": 50},
        "sensors": {"encoder": {"noise_std": repr(noise)}},
    }
    extras = {"simulation": simulation, "controller": {"law": {"torque": LAW}}}
    model = rtobs.Model.from_dict(MODEL | extras | {"estimator": {"kind": "luenberger"}})
    simulator, design, logs = Simulator(model, seed), build(model), []
    for number in range(runs):
        runtime = rtobs.Runtime(design)
        logs.append(simulator.close_loop(runtime.correct, runtime.predict, number, rows))
    return logs


def rmse(logs, estimator):
    errors = np.concatenate([(estimator(log) - log.truth)[SETTLED:, 1:] for log in logs])
    return np.sqrt(np.mean(errors**2, axis=0))


def linear_observer(gain):
    move = np.array([[1, DT, DT**2 / 2], [0, 1, DT], [0, 0, 1]])
    kept = np.eye(3) - np.outer(gain, [1, 0, 0])
    drive = np.column_stack([[DT**2 / 2, DT, 0], move @ gain])
    system = move @ kept, drive, kept, np.column_stack([np.zeros(3), gain])

    def run(log):
        paths = [(signal.ss2tf(*system, input=k), data) for k, data in enumerate((log.u, log.y))]
        parts = [[signal.lfilter(b, a, data[:, 0]) for b in tops] for (tops, a), data in paths]
        return np.sum(parts, axis=0).T

    return run


def best_linear(logs):
    def loss(log_gain):
        with np.errstate(all="ignore"):
            return np.nan_to_num(
                np.log(rmse(logs, linear_observer(np.exp(log_gain)))).sum(), nan=99
            )

    start = np.log(DT * np.array([2 * 25, 2 * 25**2, 25**3]))
    found = optimize.minimize(loss, start, method="Nelder-Mead", options={"xatol": 1e-2})
    return rmse(logs, linear_observer(np.exp(found.x)))


def score(design, logs, baseline=None):
    """Of the design, or of one of its baselines if it has that."""
    chosen = design.changed(estimator=design.baselines.get(baseline, design.estimator))
    return rmse(logs, lambda log: rtobs.estimate(chosen, log).x)


def pair(ratios):
    return f"{ratios[0]:.2f} / {ratios[1]:.2f}"


def accuracy(model):
    titles = "Filter states, neurons", "Design", "Target", "Linear, same order", "design, CPU s"
    header("Scenario", "Three-gain RMSE, speed / load", *titles)
    designs = {}
    for name, (push, outliers, target) in SCENARIOS.items():
        training, scored = record(push, outliers, 1, 5), record(push, outliers, 2, 8)
        started = time.process_time()
        design = designs[name] = rtobs.design(model, training)
        seconds = time.process_time() - started
        linear, network = best_linear(scored), design.estimator.network
        ours, same = (pair(score(design, scored, title) / linear) for title in (None, SAME_ORDER))
        shape = f"{len(network.output) - 3}, {sum(network.widths)}"
        row(name, f"{linear[0]:.4f} / {linear[1]:.3f}", shape, ours, target, same, f"{seconds:.0f}")
    return designs


def shifted(designs):
    """Each design over the three-gain observer that was trained on the same logs."""
    header("Run with", *(f"Trained on: {name.lower()}" for name in designs))
    runs = cache(lambda keys: record(**json.loads(keys), seed=3, runs=4))
    for name, changes in SHIFTS.items():
        cells = []
        for design, (push, outliers, _) in zip(designs.values(), SCENARIOS.values(), strict=True):
            logs = runs(json.dumps({"push": push, "outliers": outliers} | changes))
            cells.append(pair(score(design, logs) / score(design, logs, BEST_LINEAR)))
        row(name, *cells)


def start_up(designs):
    """Short runs from errors of `initial_std`, over the design's own best linear observer."""
    header("Wrong at the start, and rows", *(f"Trained on: {name.lower()}" for name in designs))
    logs = [record(push, outliers, 4, 1)[0] for push, outliers, _ in SCENARIOS.values()]
    for wrong, mask in [("every state", 1), *zip(MODEL["states"], np.eye(3), strict=True)]:
        squares = [started(*given, mask) for given in zip(designs.values(), logs, strict=True)]
        for rows in (200, SETTLED):
            sums = (each[:, :rows].sum(axis=1) for each in squares)
            row(f"{wrong}, {rows:,}", *(pair(np.sqrt(ours / linear)) for ours, linear in sums))


def started(design, log, mask):
    """Row by row, the mean squared errors of speed and load: ours, then the linear observer's."""
    runs = [log[first : first + SETTLED] for first in range(SETTLED, ROWS - SETTLED, 500)]
    stds = mask * design.model.noise.initial_std
    offsets = np.random.default_rng(0).normal(0, stds, (len(runs), 3))
    errors = [], []
    both = design, design.changed(estimator=design.baselines[BEST_LINEAR])
    for found, runtime in zip(errors, map(rtobs.Runtime, both), strict=True):
        for run, offset in zip(runs, offsets, strict=True):
            runtime.reset(run.truth[0] + offset)
            found.append(runtime.run(run).x - run.truth)
    return np.square(errors).mean(axis=1)[..., 1:]


def cost(model):
    design = rtobs.design(model)
    log = rtobs.simulate(model)
    u, y = log.u.copy(), log.y.copy()
    y[1000:1400], y[2000::50], y[2001::50], u[2000::25] = np.nan, np.inf, 1e6, np.nan
    header("Board", "Worst step, instructions", "Flash, bytes", "Same bits as Numba")
    for board in ("cortex-m4f", "host"):
        calls = [Calls.once("init", model.initial), Calls({"step": (u, y)})]
        run = run_on_board(design.program(), calls, board)
        figures = (
            ("", "") if board == "host" else (run.cost("step").instructions.max(), run.flash_bytes)
        )
        row(board, *figures, run.matches)


if __name__ == "__main__":
    pendulum = rtobs.Model.from_dict(MODEL)
    trained = accuracy(pendulum)
    shifted(trained)
    start_up(trained)
    cost(pendulum)

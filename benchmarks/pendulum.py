"""The neural observer against the best linear one, on a pendulum under load steps.

Training and scoring use different seeds. The linear observer is independent of rtobs, and all
three of its gains are tuned on the very runs that are scored, which favours it.
"""

import time

import numpy as np
from scipy import optimize, signal

import rtobs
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
SCENARIOS = {"Load steps": (STEPS, 0.0, "0.85 / 0.95"), "With outliers": (STEPS, 0.01, "0.46 / 0.80")}


def record(push, outliers, seed, runs, rows=ROWS):
    """Closed-loop logs; the controller acts on a Kalman observer's estimate."""
    simulation = {
        "signals": {"push": push},
        "states": {
            "angle": {"initial_std": 0.02},
            "speed": {"initial_std": 0},
            "load": {"value": "9.81 * sin(angle) - 0.5 * speed + push"},
        },
        "outliers": {"fraction": outliers, "size": 50},
    }
    extras = {"simulation": simulation, "controller": {"law": {"torque": LAW}}}
    model = rtobs.Model.from_dict(MODEL | extras | {"estimator": {"kind": "luenberger"}})
    simulator, design, logs = Simulator(model, seed), rtobs.design(model), []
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
            return np.nan_to_num(np.log(rmse(logs, linear_observer(np.exp(log_gain)))).sum(), nan=99)

    start = np.log(DT * np.array([2 * 25, 2 * 25**2, 25**3]))
    found = optimize.minimize(loss, start, method="Nelder-Mead", options={"xatol": 1e-2})
    return rmse(logs, linear_observer(np.exp(found.x)))


def main():
    model = rtobs.Model.from_dict(MODEL)
    print("| Scenario | Linear RMSE, speed / load | Neural over linear | Target | design, CPU s |")
    print("|---|---|---|---|---|")
    for name, (push, outliers, target) in SCENARIOS.items():
        training, scored = record(push, outliers, 1, 5), record(push, outliers, 2, 8)
        started = time.process_time()
        design = rtobs.design(model, training)
        seconds = time.process_time() - started
        linear = best_linear(scored)
        ratio = rmse(scored, lambda log, design=design: rtobs.estimate(design, log).x) / linear
        print(
            f"| {name} | {linear[0]:.4f} / {linear[1]:.3f} | {ratio[0]:.2f} / {ratio[1]:.2f}"
            f" | {target} | {seconds:.1f} |"
        )
    design = rtobs.design(model)
    log = rtobs.simulate(model)
    u, y = log.u.copy(), log.y.copy()
    y[1000:1400], y[2000::50], y[2001::50], u[2000::25] = np.nan, np.inf, 1e6, np.nan
    print("\n| Board | Worst step, instructions | Flash, bytes | Same bits as Numba |\n|---|---|---|---|")
    for board in ("cortex-m4f", "host"):
        calls = [Calls.once("init", model.initial), Calls({"step": (u, y)})]
        run = run_on_board(design.program(), calls, board)
        cost = "| |" if board == "host" else f"| {run.cost('step').instructions.max()} | {run.flash_bytes}"
        print(f"| {board} {cost} | {run.matches} |")


if __name__ == "__main__":
    main()

"""What the EKF and the MHE cost on an emulated Cortex-M4F, and how large models fare on the host.

The worst step is over a simulation with outliers, followed by a runaway, gaps, infinite samples
and absurd ones. Instructions are counted by emulation; cycles are modelled.
"""

import shutil
import time

import casadi
import numpy as np
from common import example

import rtobs
from rtobs.designs.designer import build
from rtobs.hil.calls import Calls
from rtobs.hil.session import run_on_board

NOISE_BOUND, HORIZON = 0.3, 10


def bicycle(noise_bound=None, **estimator):
    """The example, uncertified, with every sensor on every step and the default simulation."""
    spec = example("bicycle") | {"estimator": estimator, "simulation": None}
    for sensor in spec["sensors"].values():
        del sensor["period"]
    for state in spec["states"].values():
        state["noise_bound"] = noise_bound
    return spec


def ring(states, sensors, horizon):
    """Continuous and nonlinear, with every state correlated with every other."""
    x = [f"x{i % states}" for i in range(-1, states + 1)]
    return {
        "name": "ring",
        "dt": 0.05,
        "states": {
            b: {"rate": f"sin({c}) - 0.5 * {b} - 0.3 * tanh({a})", "noise_std": 0.1}
            for a, b, c in zip(x, x[1:], x[2:], strict=False)
        },
        "sensors": {
            f"y{j}": {"measures": f"x{j * states // sensors}", "noise_std": 0.05}
            for j in range(sensors)
        },
        "estimator": {"kind": "mhe", "horizon": horizon},
    }


def on_target(design, compiler):
    log = rtobs.simulate(design.model, rows=400)
    u, y = log.u.copy(), log.y.copy()
    y[300:330], y[340], u[345], y[360:390:10] = np.nan, np.inf, np.nan, 9e17
    y[240:280] += 5 * np.arange(40)[:, None]  # Every noise bound of the window becomes active.
    calls = [Calls.once("init", design.model.initial), Calls({"step": (u, y)})]
    calls += [calls[0], Calls({"correct": (u, y), "predict": (u,)})]
    run = run_on_board(design.program(), calls, "cortex-m4f", compiler=compiler)
    assert run.matches
    return run


def distance_from_optimum(design):
    """The largest gap between an estimate and IPOPT's, under the prior of a NumPy EKF."""
    log, q, r = rtobs.simulate(design.model, rows=400), 0.1**2, 0.0316**2
    found = rtobs.estimate(design, log).x
    x, steer = casadi.SX.sym("x", 3), casadi.SX.sym("steer")
    slip = casadi.atan(0.5 * casadi.tan(steer))
    moved = x + 0.6 * casadi.vertcat(
        casadi.cos(x[2] + slip), casadi.sin(x[2] + slip), 2 * casadi.sin(slip)
    )
    step = casadi.Function("step", [x, steer], [moved, casadi.jacobian(moved, x)])

    states, y = casadi.SX.sym("states", 3, HORIZON + 1), casadi.SX.sym("y", 3, HORIZON + 1)
    u, weight = casadi.SX.sym("u", 1, HORIZON), casadi.SX.sym("weight", 3, 3)
    noise = states[:, 1:] - step.map(HORIZON)(states[:, :-1], u)[0]
    cost = casadi.bilin(weight, states[:, 0] - x)
    cost += casadi.sumsqr(noise) / q + casadi.sumsqr(y - states) / r
    problem = {"x": casadi.vec(states), "f": cost, "g": casadi.vec(noise)}
    problem["p"] = casadi.veccat(x, weight, u, y)
    quiet = {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes"}}
    solver = casadi.nlpsol("window", "ipopt", problem, quiet)

    mean, spread, gaps = design.model.initial, 0.25 * np.eye(3), []
    for k in range(len(log) - HORIZON):
        rows = slice(k, k + HORIZON + 1)
        given = np.r_[mean, np.linalg.inv(spread).ravel(), log.u[rows][:-1, 0], log.y[rows].ravel()]
        best = solver(x0=log.truth[rows].ravel(), p=given, lbg=-NOISE_BOUND, ubg=NOISE_BOUND)
        gaps.append(abs(best["x"].full()[-3:, 0] - found[k + HORIZON]).max())
        gain = spread @ np.linalg.inv(spread + r * np.eye(3))
        mean, a = map(np.array, step(mean + gain @ (log.y[k] - mean), log.u[k]))
        mean, spread = mean[:, 0], a @ (spread - gain @ spread) @ a.T + q * np.eye(3)
    return np.array(gaps)


def main():
    bounded = "Bicycle MHE, `noise_bound = 0.3`, 5 iterations"
    specs = {
        "Bicycle EKF": bicycle(kind="ekf"),
        "Bicycle MHE, horizon 10": bicycle(kind="mhe"),
        bounded: bicycle(NOISE_BOUND, kind="mhe"),
        "Cart-pole MHE, horizon 20": example("cartpole"),
        "The `bicycle` example, certified": example("bicycle"),
    }
    designs = {name: build(rtobs.Model.from_dict(spec)) for name, spec in specs.items()}
    for compiler in (None, *filter(shutil.which, ["arm-none-eabi-gcc"])):
        print(f"\n{compiler or 'Zig'}\n")
        print("| Work | Instructions | In `correct` | Cycles | Flash | RAM with stack |")
        print("|---|---|---|---|---|---|")
        for name, design in designs.items():
            run = on_target(design, compiler)
            step, correct = run.cost("step"), run.cost("correct")
            print(
                f"| {name} | {step.instructions.max():,} | {correct.instructions.max():,}"
                f" | {step.cycles.max():,}"
                f" | {run.flash_bytes:,} | {run.ram_bytes:,} |"
            )
    gaps = distance_from_optimum(designs[bounded])
    print(f"\nWith the noise bound, the largest of {len(gaps)} gaps to IPOPT is {gaps.max():.1e}.")

    print("\n| States, sensors, horizon | Build, CPU s | Step on the host, us | State, kB |")
    print("|---|---|---|---|")
    for size in ((4, 2, 10), (7, 3, 10), (15, 10, 30), (30, 10, 100)):
        started = time.process_time()
        model = rtobs.Model.from_dict(ring(*size))
        estimator, log = rtobs.Runtime(build(model)), rtobs.simulate(model, rows=size[2] + 200)
        estimator.run(log[: size[2]])
        built = time.process_time()
        estimator.run(log[size[2] :])
        micros = (time.process_time() - built) / 200 * 1e6
        kilobytes = estimator.state.nbytes / 1000
        print(f"| {size} | {built - started:.1f} | {micros:,.1f} | {kilobytes:,.1f} |")


if __name__ == "__main__":
    main()

"""rtobs from Python and the shell, beside FilterPy, do-mpc and acados in the same run.

The problem is the bicycle with every sensor on every step. Each figure is the best of five runs,
in CPU time. Each peer is written as its own examples do, and its error is shown to prove that it
does the same job. A peer that is not installed is left out.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import chdir, redirect_stdout
from importlib.util import find_spec
from pathlib import Path

import casadi
import numpy as np
from filter_costs import HORIZON, bicycle

import rtobs
from rtobs.designs.designer import build

Q, R, PRIOR = 0.1**2, 0.0316**2, 0.5**2


def casadi_step(x, steer):
    slip = casadi.atan(0.5 * casadi.tan(steer))
    turn = x[2] + slip
    return x + 0.6 * casadi.vertcat(casadi.cos(turn), casadi.sin(turn), 2 * casadi.sin(slip))


def ours(design):
    runtime = rtobs.Runtime(design)

    def stepwise(log):
        runtime.reset()
        step = runtime.step
        return [step(u, y) for u, y in log.rows]

    def whole(log):
        runtime.reset()
        return runtime.run(log.log).x

    return stepwise, whole


def filterpy_ekf(log):
    from filterpy.kalman import ExtendedKalmanFilter

    class Bicycle(ExtendedKalmanFilter):
        def predict_x(self, u=0):
            slip = math.atan(0.5 * math.tan(u))
            dx, dy = 0.6 * math.cos(self.x[2] + slip), 0.6 * math.sin(self.x[2] + slip)
            self.F[0, 2], self.F[1, 2] = -dy, dx
            self.x += (dx, dy, 1.2 * math.sin(slip))

    ekf, identity, estimates = Bicycle(3, 3), np.eye(3), []
    ekf.x, ekf.P, ekf.Q, ekf.R = log.initial.copy(), PRIOR * identity, Q * identity, R * identity
    for u, y in log.rows:
        ekf.update(y, lambda _: identity, lambda x: x)
        estimates.append(ekf.x_post)
        ekf.predict(u[0])
    return estimates


def do_mpc_mhe():
    with warnings.catch_warnings(action="ignore"):
        import do_mpc

    model = do_mpc.model.Model("discrete")
    x, steer = model.set_variable("_x", "x", (3, 1)), model.set_variable("_tvp", "steer")
    model.set_rhs("x", casadi_step(x, steer), process_noise=True)
    model.set_meas("y", x)
    model.setup()
    mhe = do_mpc.estimator.MHE(model)
    mhe.settings.n_horizon, mhe.settings.t_step, mhe.settings.meas_from_data = HORIZON, 0.2, True
    mhe.settings.supress_ipopt_output()
    mhe.set_default_objective(np.eye(3) / PRIOR, np.eye(3) / R, P_w=np.eye(3) / Q)
    steering = mhe.get_tvp_template()
    mhe.set_tvp_fun(lambda _: steering)
    mhe.setup()

    def run(log):
        mhe.reset_history()
        mhe.x0, past, estimates = log.initial, [0.0] * HORIZON, []
        mhe.set_initial_guess()
        for u, y in log.rows:
            steering.master[:HORIZON] = past
            estimates.append(mhe.make_step(y[:, None]).ravel())
            past = [*past[1:], u[0]]
        return estimates

    return run


def acados_mhe(solver_seconds):
    """SQP_RTI with Gauss-Newton and a fixed arrival weight, and only the calls that it needs."""
    from acados_template import AcadosOcp, AcadosOcpSolver

    ocp, x, w, steer = (
        AcadosOcp(),
        *(casadi.SX.sym(n, k) for n, k in zip("xws", (3, 3, 1), strict=True)),
    )
    ocp.model.name, ocp.model.x, ocp.model.u, ocp.model.p = "peer", x, w, steer
    ocp.model.disc_dyn_expr, ocp.parameter_values = casadi_step(x, steer) + w, np.zeros(1)
    for suffix, weights in (("_0", [R, Q, PRIOR]), ("", [R, Q]), ("_e", [R])):
        size = 3 * len(weights)
        fields = {"cost_type": "LINEAR_LS", "W": np.diag(1 / np.repeat(weights, 3))}
        fields |= {"Vx": np.kron([[1], [0], [1]], np.eye(3))[:size], "yref": np.zeros(size)}
        fields |= {"Vu": np.eye(size, 3, -3)} if size > 3 else {}
        for key, value in fields.items():
            setattr(ocp.cost, key + suffix, value)
    options, ocp.dims.N = ocp.solver_options, HORIZON
    options.tf, options.integrator_type, options.nlp_solver_type = HORIZON, "DISCRETE", "SQP_RTI"
    options.hpipm_mode = "SPEED_ABS"
    with redirect_stdout(sys.stderr):
        solver = AcadosOcpSolver(ocp)

    def run(log):
        references, past, estimates, inside = (
            np.zeros((HORIZON + 1, 9)),
            np.zeros((HORIZON, 1)),
            [],
            0,
        )
        references[:, :3] = references[:, 6:] = log.initial
        for k in range(HORIZON + 1):
            solver.set(k, "x", log.initial)
        for u, y in log.rows:
            references[:-1], references[-1, :3] = references[1:], y
            references[0, 6:] = solver.get(1, "x")
            for k in range(HORIZON):
                solver.set(k, "yref", references[k, : 6 if k else 9])
                solver.set(k, "p", past[k])
            solver.set(HORIZON, "yref", y)
            solver.solve()
            inside += solver.get_stats("time_tot")
            estimates.append(solver.get(HORIZON, "x"))
            past[:-1], past[-1] = past[1:], u
        solver_seconds.append(float(np.sum(inside)) / len(log.rows))
        return estimates

    return run


class Workload:
    def __init__(self, model, rows):
        self.log, self.initial = rtobs.simulate(model, rows=rows), model.initial
        self.rows = list(zip(self.log.u.astype(float), self.log.y.astype(float), strict=True))


def best_seconds(work, clock=time.process_time):
    times = []
    for _ in range(6):  # The first also compiles.
        started = clock()
        result = work()
        times.append(clock() - started)
    return min(times[1:]), result


def main():
    specs = {kind: bicycle(kind=kind) | {"simulation": {}} for kind in ("ekf", "mhe")}
    designs = {kind: build(rtobs.Model.from_dict(spec)) for kind, spec in specs.items()}
    long, short = (Workload(designs["ekf"].model, rows) for rows in (4000, 200))
    solver_seconds, contenders = [], {}
    for kind, design in designs.items():
        stepwise, whole = ours(design)
        contenders[f"{kind.upper()}, rtobs, `step`"] = stepwise, long
        contenders[f"{kind.upper()}, rtobs, a whole log"] = whole, long
    if find_spec("filterpy"):
        contenders["EKF, FilterPy"] = filterpy_ekf, long
    if find_spec("do_mpc"):
        contenders["MHE, do-mpc"] = do_mpc_mhe(), short
    if find_spec("acados_template"):
        contenders["MHE, acados"] = acados_mhe(solver_seconds), long
    print("| Work | us per step | RMSE |\n|---|---|---|")
    for name, (run, log) in sorted(contenders.items()):
        seconds, x = best_seconds(lambda run=run, log=log: run(log))
        error = np.sqrt(np.mean((np.array(x) - log.log.truth)[2 * HORIZON :] ** 2))
        print(f"| {name} | {seconds / len(log.rows) * 1e6:.3g} | {error:.4f} |")
    if solver_seconds:
        print(
            f"| MHE, acados' solver alone, by its own clock | {min(solver_seconds) * 1e6:.3g} | |"
        )

    designs["ekf"].save("ekf.json")
    rtobs.write_log(designs["ekf"].model, short.log, "log.csv")
    print("\n| Command | Seconds, wall clock |\n|---|---|")
    for command in ("--help", "estimate ekf.json log.csv -o x.csv"):
        line = [Path(sys.executable).with_name("rtobs"), *command.split()]
        seconds, _ = best_seconds(
            lambda line=line: subprocess.check_output(line), time.perf_counter
        )
        print(f"| `rtobs {command}` | {seconds:.2f} |")


if __name__ == "__main__":
    os.environ["MAKEFLAGS"] = "--silent"  # For acados' build.
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        main()

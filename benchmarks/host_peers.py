"""rtobs from Python and the shell, beside FilterPy, do-mpc and acados in the same run.

The problems are the bicycle and the chain of masses of scaling.py, with every sensor on every step.
Each figure is the best of five runs, in CPU time. Each peer is written as its own examples do, and
its error is shown to prove that it does the same job. A peer that is not installed is left out.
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
from scaling import chain

import rtobs
from rtobs.designs.designer import build

Q, R, PRIOR = 0.1**2, 0.0316**2, 0.5**2
MASSES, HORIZONS = (4, 7, 14), (5, 100)


def casadi_step(x, steer):
    slip = casadi.atan(0.5 * casadi.tan(steer))
    turn = x[2] + slip
    return x + 0.6 * casadi.vertcat(casadi.cos(turn), casadi.sin(turn), 2 * casadi.sin(slip))


def rk4(rates, x, dt):
    k1 = rates(x)
    k2 = rates(x + dt / 2 * k1)
    k3 = rates(x + dt / 2 * k2)
    return x + dt / 6 * (k1 + 2 * (k2 + k3) + rates(x + dt * k3))


class Chain:
    """rates = linear @ x + pushes @ sin(stretches @ x) + forced * force."""

    def __init__(self, model):
        self.dt, unit = model.spec.dt, np.eye(len(model.states))
        p, v = unit[1::2], unit[2::2]
        self.linear = p.T @ v - v.T @ (9 * p + 2 * v) + np.outer(v[0], unit[0])
        self.stretches, self.pushes, self.forced = p[1:] - p[:-1], (v[:-1] - v[1:]).T, v[0]
        self.seen, self.noise = p, model.noise.process_std**2 * self.dt
        self.errors, self.prior = model.noise.sensor_std**2, model.noise.initial_std**2

    def casadi_step(self, x, force):
        matrices = self.linear, self.pushes, self.stretches, self.forced
        linear, pushes, stretches, forced = (casadi.sparsify(casadi.DM(m)) for m in matrices)
        return rk4(
            lambda x: linear @ x + pushes @ casadi.sin(stretches @ x) + forced * force, x, self.dt
        )

    def filterpy_ekf(self, log):
        """Its Jacobian is taken once a step, which is cheaper than that of RK4."""
        from filterpy.kalman import ExtendedKalmanFilter

        linear, pushes, stretches, forced = self.linear, self.pushes, self.stretches, self.forced
        dt, seen, unit, estimates = self.dt, self.seen, np.eye(len(forced)), []

        class Masses(ExtendedKalmanFilter):
            def predict_x(self, u=0):
                slope = dt * (linear + (pushes * np.cos(stretches @ self.x)) @ stretches)
                self.F, force = unit + slope + 0.5 * (slope @ slope), forced * u
                self.x = rk4(
                    lambda x: linear @ x + pushes @ np.sin(stretches @ x) + force, self.x, dt
                )

        ekf = Masses(len(unit), len(seen))
        ekf.x = log.initial.copy()
        ekf.P, ekf.Q, ekf.R = map(np.diag, (self.prior, self.noise, self.errors))
        for u, y in log.rows:
            ekf.update(y, lambda _: seen, lambda x: x[1::2])
            estimates.append(ekf.x_post)
            ekf.predict(u[0])
        return estimates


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


def acados_mhe(step, seen, noise, errors, prior, horizon, solver_seconds):
    """SQP_RTI with Gauss-Newton and a fixed arrival weight, and only the calls that it needs."""
    from acados_template import AcadosOcp, AcadosOcpSolver

    (ny, nx), spread = seen.shape, np.eye(len(noise))[:, noise > 0]
    ocp, nw = AcadosOcp(), spread.shape[1]
    x, w, given = (casadi.SX.sym(n, k) for n, k in zip("xws", (nx, nw, 1), strict=True))
    ocp.model.name, ocp.model.x, ocp.model.u, ocp.model.p = f"peer_{nx}_{horizon}", x, w, given
    ocp.model.disc_dyn_expr = step(x, given) + casadi.sparsify(casadi.DM(spread)) @ w
    ocp.parameter_values, variances = np.zeros(1), np.r_[errors, noise[noise > 0], prior]
    for suffix, size in (("_0", ny + nw + nx), ("", ny + nw), ("_e", ny)):
        fields = {"cost_type": "LINEAR_LS", "W": np.diag(1 / variances[:size])}
        fields |= {"Vx": np.r_[seen, np.zeros((nw, nx)), np.eye(nx)][:size], "yref": np.zeros(size)}
        fields |= {"Vu": np.eye(size, nw, -ny)} if size > ny else {}
        for key, value in fields.items():
            setattr(ocp.cost, key + suffix, value)
    options, ocp.dims.N = ocp.solver_options, horizon
    options.tf, options.integrator_type, options.nlp_solver_type = horizon, "DISCRETE", "SQP_RTI"
    options.hpipm_mode = "SPEED_ABS"
    with redirect_stdout(sys.stderr):
        solver = AcadosOcpSolver(ocp)

    def run(log):
        references, past = np.zeros((horizon + 1, len(variances))), np.zeros((horizon, 1))
        references[:, :ny], estimates, inside = seen @ log.initial, [], []
        for k in range(horizon + 1):
            solver.set(k, "x", log.initial)
        for u, y in log.rows:
            references[:-1], references[-1, :ny] = references[1:], y
            references[0, -nx:] = solver.get(1, "x")
            for k in range(horizon):
                solver.set(k, "yref", references[k, : ny + nw if k else None])
                solver.set(k, "p", past[k])
            solver.set(horizon, "yref", y)
            solver.solve()
            inside.append(solver.get_stats("time_tot"))
            estimates.append(solver.get(horizon, "x"))
            past[:-1], past[-1] = past[1:], u
        # Its clock is the wall's, so the median leaves out the turns of other processes.
        solver_seconds.append(np.median(inside))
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


def compare(title, design, log, peers, settled=2 * HORIZON, solver_seconds=()):
    """`peers` gives each one's function and workload. Errors count from the row `settled` on."""
    stepwise, whole = ours(design)
    contenders = {"rtobs, `step`": (stepwise, log), "rtobs, a whole log": (whole, log), **peers}
    for name, (run, log) in contenders.items():
        seconds, x = best_seconds(lambda run=run, log=log: run(log))
        error = np.sqrt(np.mean((np.array(x) - log.log.truth)[settled:] ** 2))
        print(f"| {title} | {name} | {seconds / len(log.rows) * 1e6:,.2f} | {error:.4f} |")
    if solver_seconds:
        alone = "acados' solver alone, by its own clock"
        print(f"| {title} | {alone} | {min(solver_seconds) * 1e6:,.2f} | |", flush=True)


def compare_chains():
    for masses in MASSES:
        model = chain(masses, {"kind": "ekf"})
        plant, log, size = Chain(model), Workload(model, 400), f"{len(model.states)} states"
        peers = {"FilterPy": (plant.filterpy_ekf, log)} if find_spec("filterpy") else {}
        compare(f"EKF, {size}", build(model), log, peers, max(HORIZONS))
        problem = plant.casadi_step, plant.seen, plant.noise, plant.errors, plant.prior
        for horizon in HORIZONS:
            design = build(chain(masses, {"kind": "mhe", "horizon": horizon}))
            peers = {}
            inside = []
            if find_spec("acados_template"):
                peers["acados"] = acados_mhe(*problem, horizon, inside), log
            compare(f"MHE, {size}, horizon {horizon}", design, log, peers, max(HORIZONS), inside)


def main():
    specs = {kind: bicycle(kind=kind) | {"simulation": {}} for kind in ("ekf", "mhe")}
    designs = {kind: build(rtobs.Model.from_dict(spec)) for kind, spec in specs.items()}
    long, short = (Workload(designs["ekf"].model, rows) for rows in (4000, 200))
    print("| Work | By | us per step | RMSE |\n|---|---|---|---|")
    peers = {"FilterPy": (filterpy_ekf, long)} if find_spec("filterpy") else {}
    compare("EKF, bicycle", designs["ekf"], long, peers)
    peers, inside = {"do-mpc": (do_mpc_mhe(), short)} if find_spec("do_mpc") else {}, []
    if find_spec("acados_template"):
        variances = np.outer([Q, R, PRIOR], np.ones(3))
        peers["acados"] = acados_mhe(casadi_step, np.eye(3), *variances, HORIZON, inside), long
    compare("MHE, bicycle", designs["mhe"], long, peers, solver_seconds=inside)
    compare_chains()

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

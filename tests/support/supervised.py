"""Plants for the supervisor, a hostile inner estimator, and noise that sits on its bounds."""

from functools import cache

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.expr import INT
from rtobs.codegen.graph import evaluate
from rtobs.codegen.numba_printer import Compiled
from rtobs.estimators.supervisor.plant import SupervisedPlant
from rtobs.estimators.supervisor.supervised import Supervisor
from rtobs.frame.frame import Frame, Steps
from rtobs.model.model import Model

SCRIPT_ROWS = 97


def bicycle(angle=False, **sensors):
    """x every step, and y and heading every third; `sensors` changes their keys."""
    noise = {"noise_std": 0.1, "initial_std": 0.5}
    table = {
        "east": {"measures": "x", "noise_std": 0.0316},
        "north": {"measures": "y", "noise_std": 0.0316, "period": 0.6},
        "compass": {"measures": "heading", "noise_std": 0.0316, "period": 0.6},
    }
    return {
        "name": "bicycle",
        "dt": 0.2,
        "inputs": {"steer": {"range": [-0.5, 0.5]}},
        "define": {"slip": "atan(0.5 * tan(steer))"},
        "states": {
            "x": {"next": "x + dt * 3 * cos(heading + slip)", **noise},
            "y": {"next": "y + dt * 3 * sin(heading + slip)", **noise},
            "heading": {"next": "heading + dt * 6 * sin(slip)", "angle": angle, **noise},
        },
        "sensors": {name: {**keys, **sensors.get(name, {})} for name, keys in table.items()},
    }


def one_state(following, measures="x", state=(), sensor=(), **tables):
    return {
        "name": "single",
        "dt": 0.1,
        "states": {"x": {"next": following, "noise_std": 0.01, **dict(state)}},
        "sensors": {"probe": {"measures": measures, "noise_std": 0.01, **dict(sensor)}},
        **tables,
    }


SPECS = {
    "bicycle": bicycle(),
    "compass": bicycle(angle=True),
    "late": bicycle(north={"delay": 0.4}, compass={"delay": 0.2, "period": 0.4}),
    # Sub-steps, a sensor that is not linear and reads an input, and ranges on everything.
    "spring": {
        "name": "spring",
        "dt": 0.05,
        "substeps": 2,
        "inputs": {"push": {"range": [-1, 1]}},
        "states": {
            "x": {"rate": "v", "noise_std": 0.005, "range": [-1.5, 1.5], "initial_std": 0.2},
            "v": {
                "rate": "push - 4 * x - x**3 - 3 * v - 0.1 * sign(v)",
                "noise_std": 0.02,
                "range": [-3, 3],
                "initial_std": 0.2,
            },
        },
        "sensors": {"gauge": {"measures": "x + 0.1 * x**3 + 0.2 * push", "noise_std": 0.01}},
    },
    "pendulum": {
        "name": "pendulum",
        "dt": 0.02,
        "states": {
            "angle": {"rate": "spin", "angle": True, "initial_std": 0.3},
            "spin": {"rate": "-9 * sin(angle) - spin", "noise_std": 0.5, "range": [-20, 20]},
        },
        "sensors": {"encoder": {"measures": "angle", "noise_std": 0.01, "period": 0.04}},
    },
}


@cache
def certified(name):
    """The model, its supervisor and their claim."""
    model = Model.from_dict(SPECS[name])
    supervisor = Supervisor.design(model)
    return model, supervisor, supervisor.verify(model)


class Scripted(Steps):
    """An inner estimator that says whatever the test has put in `script`."""

    def __init__(self, frame):
        self.script = frame.program.state("script", SCRIPT_ROWS, len(frame.model.states))
        self.row = frame.program.state("row", kind=INT)

    def init(self, x0):
        pass

    def correct(self, u, y):
        return self.script.at(self.row.get()).read()

    def predict(self, u):
        self.row.set(ops.select(self.row.get() < SCRIPT_ROWS - 1, self.row.get() + 1, 0))
        return self.script.at(self.row.get()).read()


def scripted_program(model, supervisor):
    frame = Frame(model, "Scripted")
    return frame.assemble(supervisor.wrap(frame, Scripted(frame)))


@cache
def scripted(name):
    return Compiled(scripted_program(*certified(name)[:2]))


def hostile_script(rng, size):
    wild = [np.nan, np.inf, -np.inf, 3e38, -1e17, 1e9, -1e4, 0.0]
    return np.where(
        rng.random((SCRIPT_ROWS, size)) < 0.5,
        rng.choice(wild, (SCRIPT_ROWS, size)),
        rng.normal(0, 30, (SCRIPT_ROWS, size)),
    )


def run_script(compiled, script, x0, u, y):
    state = compiled.new_state()
    state["script"] = script
    compiled.call("init", state, x0)
    status, (x,) = compiled.run("step", state, len(y), u, y)
    return x.astype(float), status


def extreme_signs(rng, rows, runs, columns):
    """Signs that each run holds for its own typical time, from one step to the whole run."""
    flips = rng.random((rows, runs, columns)) < 10 ** rng.uniform(-2.5, 0, (runs, columns))
    return (-1.0) ** (np.cumsum(flips, axis=0) + rng.integers(2, size=(runs, columns)))


def worst_case_runs(model, rng, rows, runs, noise=1.0):
    """(u, y, truth) for each run, in float64, with every disturbance on its bound."""
    plant, n = SupervisedPlant(model), len(model.states)
    ends = np.array([entry.range for entry in model.spec.inputs.values()]).reshape(-1, 2)
    u = ends.mean(axis=1) + np.ptp(ends, axis=1) / 2 * extreme_signs(rng, rows, runs, len(ends))
    w = noise * plant.noise_bound(None) * extreme_signs(rng, rows, runs, n)
    v = noise * model.noise.sensor_bound * extreme_signs(rng, rows, runs, len(model.sensors))
    truth, clean = np.zeros((rows, runs, n)), np.zeros_like(v)
    x = model.initial + model.noise.initial_std * rng.uniform(-1, 1, (runs, n))
    for k in range(rows):
        values = np.array(evaluate([*plant.change, *model.measures], model.bind(x.T, u[k].T))).T
        truth[k], clean[k], x = x, values[:, n:], x + values[:, :n] + w[k]
    y, step = np.full_like(v, np.nan), np.arange(rows)
    for j, (every, age) in enumerate(zip(model.sensor_every, model.sensor_delay, strict=True)):
        due = step[(step % every == 0) & (step >= age)]
        y[due, :, j] = clean[due - age, :, j] + v[due, :, j]
        if model.sensor_space.wraps[j]:
            y[..., j] = (y[..., j] + np.pi) % (2 * np.pi) - np.pi
    return [(u[:, run], y[:, run], truth[:, run]) for run in range(runs)]

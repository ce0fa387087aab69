"""What a simulation does where the spec is silent."""

import math

import numpy as np
from scipy.linalg import expm, schur, solve_discrete_are

from rtobs.base.floats import Floats
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.graph import numbers
from rtobs.model.model import Model
from rtobs.model.simulation_settings import Jumps, Outliers, Signal, SimulationSettings, TrueState
from rtobs.model.typical import HELD_STEPS, span

DEFAULT_ROWS = 4000
STEPS_BETWEEN_JUMPS = 2000


def default_simulation(model: Model) -> SimulationSettings:
    """The model with its own noise, jumps of as much power in its disturbances, and outliers."""
    dynamics, states = model.dynamics, {}
    for index, (name, state) in enumerate(model.spec.states.items()):
        is_plain = state.noise_std and not (state.rotation or state.noise_factor)
        if is_plain and (dynamics.rates[index] + dynamics.jumps[index]).equals(0):
            interval = STEPS_BETWEEN_JUMPS * (1 if dynamics.discrete[index] else model.dt)
            rate = 1 / (STEPS_BETWEEN_JUMPS * model.dt)
            states[name] = TrueState(
                jumps=Jumps(rate=rate, std=state.noise_std * math.sqrt(interval))
            )
    return SimulationSettings(states=states, outliers=Outliers())


def default_input(model: Model, name: str) -> Signal:
    rate = 1 / (HELD_STEPS * model.dt)
    return Signal(kind="steps", rate=rate, range=span(model.sized_inputs[name]))


def stabilising_feedback(model: Model, free_inputs: list[int]) -> Floats:
    """Gains from x - initial to those inputs that mirror the growing modes and leave the rest."""
    dynamics, n = model.dynamics, len(model.x)
    gain = np.zeros((len(free_inputs), n))
    nominal = {node: values[0] for node, values in dynamics.samples.items()}
    both = [*model.x, *model.u[free_inputs]]
    rates, jumps = (numbers(jacobian(f, both), nominal) for f in (dynamics.rates, dynamics.jumps))
    if not free_inputs or not np.isfinite([rates, jumps]).all():
        return gain
    with np.errstate(all="ignore"):
        held = np.zeros((len(free_inputs), len(both)))
        step = expm(np.vstack([rates * model.dt, held]))[:n] + jumps
    if not np.isfinite(step).all():
        return gain
    growing = 1 + 2 / DEFAULT_ROWS
    form, basis, count = schur(step[:, :n].T, sort=lambda re, im: math.hypot(re, im) > growing)
    if not count:
        return gain
    a, b = form[:count, :count].T, basis[:, :count].T @ step[:, n:]
    try:
        cost = solve_discrete_are(a, b, np.zeros((count, count)), np.eye(len(free_inputs)))
    except np.linalg.LinAlgError:
        return gain  # These inputs cannot reach the mode, so the run ends where it escapes.
    effort = np.eye(len(free_inputs)) + b.T @ cost @ b
    return np.asarray(-np.linalg.solve(effort, b.T @ cost @ a) @ basis[:, :count].T)

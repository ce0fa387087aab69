"""Train a network controller in closed loop with its observer, and certify the pair."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from scipy.linalg import solve_discrete_are

from rtobs.base.errors import CheckFailed, InputError, suggest
from rtobs.base.floats import Floats
from rtobs.base.progress import progress
from rtobs.base.records import located
from rtobs.certificates.loop import find_contraction
from rtobs.certificates.sectors import rests_at_zero
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import as_exprs
from rtobs.codegen.gradient import Differentiable
from rtobs.codegen.precision import FLOAT64
from rtobs.codegen.program import Program
from rtobs.estimators.observer.controller.certificate import (
    NetworkController,
    control_loop,
    is_linear,
    require_fitting,
    step_matrices,
)
from rtobs.estimators.observer.controller.region import input_columns
from rtobs.estimators.observer.controller.region_search import find_region
from rtobs.estimators.observer.guarantee import Guarantee
from rtobs.estimators.observer.training import Runner
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.model.typical import span
from rtobs.networks.importing import network_named
from rtobs.networks.network import Network
from rtobs.proofs.lyapunov import slowest_decay
from rtobs.training.data import Dataset, simulated_logs
from rtobs.training.fitting import NetworkFit
from rtobs.training.loss import log_rms
from rtobs.training.margin import Margin
from rtobs.training.starts import around_gain, constructive

_HIDDEN, _ACTIVATION = [4], "tanh"
_ROWS_TIMES_WEIGHTS, _EVALUATIONS = 4_800_000, 100
_DECAY_SHARE = 0.5


def require_controllable(model: Model) -> None:
    """What can be refused before any long work."""
    settings = model.spec.controller
    if settings and settings.network is not None:
        input_columns(model.adjustable)
    else:
        regulator(model.adjustable)


def design_controller(observer: Guarantee) -> tuple[NetworkController, list[str]]:
    """The controller, and notes on it."""
    model = observer.plant.model
    settings = model.spec.controller
    assert settings
    if settings.network is not None:
        with located("controller.network"):
            network = network_named(settings.network, model.source, settings.activation)
        require_fitting(model, network)
        return certify_given(observer, network.rounded(model.precision)), []
    loop, gain, scale = control_loop(observer), regulator(model), model.state_space.scale
    shape = settings.hidden or _HIDDEN, settings.activation or _ACTIVATION
    weights = around_gain(gain, scale, [range(len(gain))], *shape)
    if not rests_at_zero(weights.template):
        raise InputError(f"controller.activation: {shape[1]!r} is not 0 at 0; use tanh.")
    with progress("Training the controller"):
        rows = _ROWS_TIMES_WEIGHTS // max(len(weights.origin), 100)
        training = _ClosedLoop(observer, weights.template)
        runs = training.runs(simulated_logs(model, rows, 4))
        held_out = training.runs(simulated_logs(model, rows // 4, most=1, training=False))
        decay = _DECAY_SHARE * min(slowest_decay([loop.closed(Network(output=gain)).step]), 1.0)
        fit = NetworkFit(
            weights,
            Margin(lambda net: [loop.closed(net)], loop.push, weights.template, decay, scale),
        )
        rates = loop.change * scale / scale[:, None]
        start = constructive(weights, rates, loop.push / scale[:, None], np.diag(scale))
        mixture = [(1.0, lambda network: training.cost(network, runs))]
        point = fit.descend(fit.start(weights.vector_of(start)), mixture, _EVALUATIONS)
        found = _first_certified(observer, fit.retreats(point, weights.origin))
        ours, theirs = (training.cost(n, held_out)[0] for n in (found.network, weights.template))
    return found, [
        "On held-out runs, the network controller's quadratic cost is"
        f" {math.exp(2 * (ours - theirs)):.2f} times that of the linear-quadratic regulator with"
        " the same observer."
    ]


def certify_given(observer: Guarantee, network: Network) -> NetworkController:
    """Globally if that can be done, and otherwise in a region."""
    if is_linear(observer.plant.model) and (
        contraction := find_contraction(control_loop(observer), network)
    ):
        return NetworkController(network=network, contraction=contraction)
    with progress("Finding the controller's region"):
        if found := find_region(observer, network):
            return NetworkController(network=network, contraction=found[0], region=found[1])
    raise CheckFailed(
        "no certificate for the controller, even in a small region. It must hold the plant at 0,"
        " inside every range, against the observer's largest error and the disturbance. Lower the"
        " noise, or give the network smaller weights or a linear shortcut."
    )


def _first_certified(observer: Guarantee, networks: Iterable[Network]) -> NetworkController:
    for network in (each.rounded(observer.plant.model.precision) for each in networks):
        if contraction := find_contraction(control_loop(observer), network):
            return NetworkController(network=network, contraction=contraction)
    raise CheckFailed("no certificate for the trained controller. Change its tolerances.")


def _tolerances(model: Model) -> Floats:
    """Of the states and then of the inputs."""
    given = (model.spec.controller.tolerances if model.spec.controller else None) or {}
    names = [*model.states, *model.inputs]
    for name in given.keys() - names:
        raise InputError(
            f"controller.tolerances.{name}: is no state or input. {suggest(name, names)}"
        )
    efforts = [np.ptp(span(entry)) / 2 for entry in model.sized_inputs.values()]
    defaults = zip(names, [*model.state_space.scale, *efforts], strict=True)
    return np.array([given.get(name, default) for name, default in defaults])


def regulator(model: Model) -> Floats:
    """The linear-quadratic gain. Refuses a model that the inputs cannot bring to rest."""
    change, push = step_matrices(model)
    states, inputs = np.split(_tolerances(model), [len(change)])
    move, push = (
        (np.eye(len(change)) + change) * states / states[:, None],
        push * inputs / states[:, None],
    )
    try:
        cost = solve_discrete_are(move, push, np.eye(len(states)), np.eye(len(inputs)))
        gain = -np.linalg.solve(np.eye(len(inputs)) + push.T @ cost @ push, push.T @ cost @ move)
        is_stable = abs(np.linalg.eigvals(move + push @ gain)).max() < 1 - 1e-9
    except (np.linalg.LinAlgError, ValueError):
        is_stable = False
    if not is_stable:
        raise InputError(
            "controller.kind: the inputs cannot bring every state to rest. For a model with a"
            ' constant disturbance, use kind = "rejecting" or a [controller.law].'
        )
    return np.asarray(inputs[:, None] * gain / states)


class _ClosedLoop:
    """In a linear model the observer's error does not depend on the inputs. So replaying the errors
    and disturbances of simulated runs is the same as running the observer in the loop.
    """

    def __init__(self, observer: Guarantee, template: Network) -> None:
        self.observer, self.model = observer, observer.plant.model
        self.change, self.push = step_matrices(self.model)
        self.runner, self.tolerances = Runner(observer.plant), _tolerances(self.model)
        program, n = Program("loop", FLOAT64, flat=True), len(self.change)
        weights, state = template.as_parameters(program), program.state("x", n)

        def step(restart: Array, error: Array, disturbance: Array, signals: Array) -> None:
            with program.when(restart[0] > 0):
                state.write(restart.part(1, n).read())
            x = state.read()
            u = template.record(program, as_exprs(x - error.read()), weights)
            signals.write([*x, *u])
            state.write(x + self.change @ x + self.push @ u + disturbance.read())

        inputs = {"restart": 1 + n, "error": n, "disturbance": n}
        program.function("step", step, inputs, {"signals": len(self.tolerances)})
        self._run = Differentiable(program, "step")

    def runs(self, logs: Sequence[Log]) -> list[Floats]:
        data = Dataset(self.model, logs)
        rows = data.batch(runs=data.whole(0))
        x = rows.truth
        errors = -rows.errors(self.runner.estimates(self.observer.network, rows))
        disturbances = np.roll(x, -1, axis=0) - x - x @ self.change.T - rows.u @ self.push.T
        return [np.column_stack([rows.restart[:, 0], x]), errors, disturbances]

    def cost(self, network: Network, runs: Sequence[Floats]) -> tuple[float, list[Floats]]:
        """The logarithm of the root of the quadratic cost, and its derivatives."""
        for i, matrix in enumerate(network.matrices):
            self._run.state[f"weights_{i}"] = matrix
        scaled = (self._run.forward(*runs)[0] / self.tolerances).reshape(-1, 1)
        loss, _ = log_rms([scaled], np.array([[scaled.size]]))
        slopes = scaled.reshape(-1, len(self.tolerances)) / self.tolerances
        return loss, list(self._run.backward([slopes]).values())

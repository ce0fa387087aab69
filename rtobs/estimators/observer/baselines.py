"""Uncertified observers that a report may show beside a design. The spec alone defines them."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

import numpy as np

from rtobs.base.errors import InputError, suggest
from rtobs.base.records import Record, located
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.codegen.graph import substitute
from rtobs.estimators.estimator import Designed, Estimator, Fits, own_keys
from rtobs.estimators.observer.forms import is_constant
from rtobs.estimators.observer.settings import NeuralSettings, Scheduled
from rtobs.frame.frame import Frame, Steps
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.model.structure import require_linear

GIVEN_KINDS = ("scheduled", "unknown-input")
_ITERATIONS = 5000


class ScheduledObserver(Estimator):
    title: ClassVar[str] = "Observer with given gains"
    kind: str = "scheduled"
    formulas: Scheduled

    @classmethod
    def design(cls, model: Model, logs: Sequence[Log], fits: Fits) -> Designed[Estimator]:
        raise InputError("this kind is only for [estimator.beside].")

    def verify(self, model: Model) -> None:
        return None

    def steps(self, frame: Frame) -> Steps:
        return _ScheduledSteps(frame, self.formulas)


def given_baselines(model: Model) -> dict[str, Estimator]:
    if model.spec.estimator.kind != "neural":
        return {}
    baselines: dict[str, Estimator] = {}
    for title, keys in NeuralSettings.parse(own_keys(model), "estimator").beside.items():
        with located(f"estimator.beside.{title}"):
            if keys.get("kind") == "unknown-input":
                Record.parse({key: value for key, value in keys.items() if key != "kind"})
                baselines[title] = ScheduledObserver(formulas=_unknown_input(model))
            elif keys.get("kind") == "scheduled":
                baselines[title] = ScheduledObserver(formulas=Scheduled.parse(keys))
                baselines[title].program(model)
    return baselines


def _unknown_input(model: Model) -> Scheduled:
    """The gain of least variance among those that the constant states cannot disturb: L C G = G."""
    require_linear(model, "kind")
    own, held = ~is_constant(model), model.dynamics.held[0].of_state
    move, push = (np.eye(len(held)) + held)[own][:, own], held[own][:, ~own]
    sense, noise = model.sensing.of_state[:, own], np.diag(model.noise.sensor_std**2)
    seen = sense @ push
    plain = seen * model.state_space.scale[~own] / model.noise.sensor_std[:, None]
    if model.sensing.of_state[:, ~own].any() or np.linalg.matrix_rank(plain) < push.shape[1]:
        raise InputError("an unknown-input observer needs rank(C Bw) = rank(Bw). Add a sensor.")
    process = model.noise.process_covariance()[own][:, own]
    spread = np.diag(model.noise.initial_std[own] ** 2)
    for _ in range(_ITERATIONS):
        prior = move @ spread @ move.T + process
        weight = np.linalg.inv(sense @ prior @ sense.T + noise)
        gain = prior @ sense.T @ weight
        gain += (push - gain @ seen) @ np.linalg.solve(seen.T @ weight @ seen, seen.T @ weight)
        kept = np.eye(len(move)) - gain @ sense
        spread = kept @ prior @ kept.T + gain @ noise @ gain.T
    rows = zip(np.array(model.states)[own].tolist(), (gain / model.dt).tolist(), strict=True)
    return Scheduled(kind="scheduled", gains={name: [*map(repr, row)] for name, row in rows})


class _ScheduledSteps(Steps):
    def __init__(self, frame: Frame, formulas: Scheduled) -> None:
        self.frame, self.model, model = frame, frame.model, frame.model
        for name in (*formulas.gains, *formulas.values):
            if name not in model.states:
                raise InputError(f"{name} is no state. {suggest(name, model.states)}")
        if any(len(row) != len(model.sensors) for row in formulas.gains.values()):
            raise InputError(f"gains: give each state {len(model.sensors)}, one for each sensor.")
        parse, unused = model.scope.expression, ["0"] * len(model.sensors)
        rows = [(name, formulas.gains.get(name, unused)) for name in model.states]
        self.gains = [
            as_exprs([parse(f"gains.{name}", text) for text in row]) for name, row in rows
        ]
        self.values = as_exprs(
            [parse(f"values.{name}", formulas.values.get(name, name)) for name in model.states]
        )
        self.x = frame.program.state("x", len(model.states))

    def init(self, x0: Exprs) -> None:
        self.x.write(x0)

    def place(self, state: int, value: Expr) -> None:
        self.x[state] = value

    def correct(self, u: Exprs, y: Array) -> Exprs:
        model, x = self.model, self.x.read()
        raw = y.read() - substitute(model.measures, model.bind(x, u))
        pairs = zip(raw, model.sensor_space.canonical(raw), strict=True)
        used = [ops.select(self.frame.is_usable(r), nearest, 0.0) for r, nearest in pairs]
        self.frame.innovation.write(used)
        x = x + as_exprs(
            [model.dt * ops.dot(substitute(row, model.bind(x, u)), used) for row in self.gains]
        )
        self.x.write(substitute(self.values, model.bind(x, u)))
        return self.x.read()

    def predict(self, u: Exprs) -> Iterable[Expr]:
        x = self.x.read()
        self.x.write(x + self.model.dynamics.change(self.frame.program, self.model.bind(x, u)))
        return self.x.read()

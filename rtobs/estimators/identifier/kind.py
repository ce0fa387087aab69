"""kind = "identifier": some measured states are an unknown function of others."""

import operator
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import reduce
from itertools import product
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from rtobs.base.errors import InputError, suggest
from rtobs.base.records import Record, located
from rtobs.certificates.claim import Claim
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.codegen.program import Label
from rtobs.estimators.estimator import Designed, Estimator, Fits, Supports, own_keys
from rtobs.frame.frame import Frame, Steps
from rtobs.frame.saving import identity_of
from rtobs.identification.control import INTEGRATOR
from rtobs.identification.law import Law, LawSettings
from rtobs.identification.learner import Learner
from rtobs.logs.log import Log
from rtobs.model.model import Model

_GAINS = {
    "gain": (1000.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003),
    "replay_gain": (1.0, 0.1, 0.03, 0.01, 0.003),
}
_Names = Annotated[list[str], Field(min_length=1)]


class Roles:
    """Which states are the function's arguments, values and slopes, and which sensor is whose."""

    def __init__(
        self,
        model: Model,
        arguments: Sequence[str],
        values: Sequence[str],
        slopes: Mapping[str, tuple[str, str]],
    ) -> None:
        named, states = [*arguments, *values, *slopes], model.spec.states
        for key, names in (("arguments", arguments), ("values", values), ("slopes", slopes)):
            for name in names:
                if name not in states:
                    raise InputError(f"estimator.{key}: no state {name!r}. {suggest(name, states)}")
                if named.count(name) > 1:
                    raise InputError(f"estimator.{key}: {name} is named twice. Keep one.")
                if key != "slopes" and states[name].range is None:
                    raise InputError(f"states.{name}.range: is missing; the identifier needs it.")
        for name, (value, argument) in slopes.items():
            if value not in values or argument not in arguments:
                raise InputError(f"estimator.slopes.{name}: write it as [a value, an argument].")
        index = model.states.index
        self.arguments, self.values = [*map(index, arguments)], [*map(index, values)]
        self.slopes = {
            index(n): (values.index(v), arguments.index(a)) for n, (v, a) in slopes.items()
        }
        self.sensors = _sensor_of_each(model, [n for n in model.states if n not in slopes])
        self.interval = max(model.sensor_every[self.sensors[i]] for i in self.values)


def _sensor_of_each(model: Model, measured: list[str]) -> dict[int, int]:
    found: dict[int, int] = {}
    states = {node: index for index, node in enumerate(model.x) if str(node) in measured}
    for j, (name, measure) in enumerate(zip(model.sensors, model.measures, strict=True)):
        if measure not in states or states[measure] in found or model.sensor_delay[j]:
            raise InputError(
                f"sensors.{name}: an identifier's sensors each measure a state of their own, with"
                " no formula and no delay."
            )
        found[states[measure]] = j
    for node, index in states.items():
        if index not in found:
            raise InputError(f"states.{node}: add a sensor for it, or list it in estimator.slopes.")
    return found


class IdentifierSettings(LawSettings):
    arguments: _Names
    values: _Names
    slopes: dict[str, tuple[str, str]] = {}


class Identifying(Estimator):
    title: ClassVar[str] = "Online identifier"
    Settings: ClassVar[type[Record]] = IdentifierSettings
    supports = Supports(comparison=False)
    kind: str = "identifier"
    law: Law

    @classmethod
    def design(cls, model: Model, logs: Sequence[Log], fits: Fits) -> Designed[Estimator]:
        from rtobs.training.grid import tuning_logs  # Only designing needs SciPy.

        settings, _ = _checked(model)
        with located("states"):
            law = Law.drawn(settings, *_ranges(model, settings))
        integrator = law.changed(hidden=0, replay=0, first_layer=law.first_layer[:0])
        if logs := tuning_logs(model, logs):
            integrator = _with_best_gains(model, integrator, logs, ["replay_gain"])
            law = _with_best_gains(model, law, logs, settings.model_fields_set)
        return Designed(cls(law=law), {INTEGRATOR: cls(law=integrator)})

    def verify(self, model: Model) -> Claim:
        settings, _ = self._fitting(model)
        labels = [Label(name, model.spec.states[name].unit) for name in settings.values]
        return self.law.claim(model.precision, labels)

    def steps(self, frame: Frame) -> Steps:
        (settings, roles), law = self._fitting(frame.model), self.law
        learner = Learner(frame.program, law, roles.interval)
        names = [settings.arguments, settings.values]
        facts = frame.model.name, names, law.arguments, law.values, law.hidden
        learner.record_controls(identity_of(*facts))
        return IdentifierSteps(frame, roles, learner)

    def _fitting(self, model: Model) -> tuple[IdentifierSettings, Roles]:
        settings, roles = _checked(model)
        if _ranges(model, settings) != [self.law.arguments, self.law.values]:
            raise InputError("estimator.law: its ranges are not the spec's. Design it again.")
        return settings, roles


def _checked(model: Model) -> tuple[IdentifierSettings, Roles]:
    settings = IdentifierSettings.parse(own_keys(model), "estimator")
    return settings, Roles(model, settings.arguments, settings.values, settings.slopes)


def _ranges(model: Model, settings: IdentifierSettings) -> list[object]:
    states = model.spec.states
    return [[states[n].range for n in names] for names in (settings.arguments, settings.values)]


def _with_best_gains(model: Model, law: Law, logs: Sequence[Log], fixed: Container[str]) -> Law:
    from rtobs.training.grid import GridSearch, first_of_the_best

    def steps(frame: Frame) -> Steps:
        roles, gains = _checked(model)[1], frame.program.parameter("gains", 2)
        return IdentifierSteps(frame, roles, Learner(frame.program, law, roles.interval, gains))

    search = GridSearch(model, steps, logs)
    grids = [[getattr(law, key)] if key in fixed else grid for key, grid in _GAINS.items()]
    _, best = first_of_the_best(product(*grids), lambda gains: search.loss({"gains": gains}))
    return law.changed(**dict(zip(_GAINS, best, strict=True)))


class IdentifierSteps(Steps):
    """Values and slopes come from the network. Any other state is its latest sample."""

    def __init__(self, frame: Frame, roles: Roles, learner: Learner) -> None:
        self.frame, self.roles, self.learner = frame, roles, learner
        doc = "The latest estimate."
        self.estimate = frame.program.state("x", len(frame.model.states), doc=doc, labels="x")

    def init(self, x0: Exprs) -> None:
        self.estimate.write(x0)
        self.learner.init()

    def place(self, state: int, value: Expr) -> None:
        self.estimate[state] = value

    def correct(self, u: Exprs, y: Array) -> Exprs:
        frame, roles, expected = self.frame, self.roles, self.estimate.read()
        frame.program.note("Take each state's sample, or else keep its last value.")
        x, samples, present = expected.copy(), {}, {}
        for i, j in roles.sensors.items():
            samples[i], present[i] = y[j], frame.is_usable(y[j])
            with frame.program.when(~present[i]):
                frame.flag_unless_missing(samples[i])
            x[i] = ops.select(present[i], samples[i], x[i])
        located = reduce(operator.and_, (present[i] for i in roles.arguments))
        targets = [ops.select(located & present[i], samples[i], np.nan) for i in roles.values]
        point = x[roles.arguments]
        expected[roles.values], x[roles.values] = self.learner.update(point, as_exprs(targets))
        frame.program.note("Publish the innovations.")
        for i, j in roles.sensors.items():
            frame.innovation[j] = ops.select(present[i], samples[i] - expected[i], 0.0)
        # A plain integrator knows no slope, so its slopes keep their initial values.
        if roles.slopes and self.learner.law.hidden:
            slopes, states = self.learner.slopes(point), [*frame.model.spec.states.values()]
            for i, place in roles.slopes.items():
                limits = states[i].range
                x[i] = ops.clip(slopes[place], *limits) if limits else slopes[place]
        frame.program.note("Keep the estimate.")
        self.estimate.write(x)
        return x

    def predict(self, u: Exprs) -> Iterable[Expr]:
        self.learner.rehearse()
        return []

"""An identifier as an estimator: some measured states are an unknown function of others."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

import numpy as np

from rtobs.base.errors import InputError, suggest
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.frame.frame import Frame, Steps
from rtobs.identification.learner import Learner
from rtobs.model.model import Model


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


class IdentifierSteps(Steps):
    """Values and slopes come from the network. Any other state is its latest sample."""

    def __init__(self, frame: Frame, roles: Roles, learner: Learner) -> None:
        self.frame, self.roles, self.learner = frame, roles, learner
        doc = "The latest estimate."
        self.estimate = frame.program.state("x", len(frame.model.states), doc=doc, labels="x")

    def init(self, x0: Exprs) -> None:
        self.estimate.write(x0)
        self.learner.init()

    def correct(self, u: Exprs, y: Array) -> Exprs:
        frame, roles, expected = self.frame, self.roles, self.estimate.read()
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
        for i, j in roles.sensors.items():
            frame.innovation[j] = ops.select(present[i], samples[i] - expected[i], 0.0)
        # A plain integrator knows no slope, so its slopes keep their initial values.
        if roles.slopes and self.learner.law.hidden:
            slopes, states = self.learner.slopes(point), [*frame.model.spec.states.values()]
            for i, place in roles.slopes.items():
                limits = states[i].range
                x[i] = ops.clip(slopes[place], *limits) if limits else slopes[place]
        self.estimate.write(x)
        return x

    def predict(self, u: Exprs) -> Iterable[Expr]:
        self.learner.rehearse()
        return []

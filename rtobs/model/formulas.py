"""A spec's formulas beside its equations: samples, conditions, noise, starts and outputs."""

from collections.abc import Iterable, Mapping

import numpy as np

from rtobs.base.errors import InputError, suggest
from rtobs.codegen.expr import Expr, Exprs, as_exprs, constant, symbol
from rtobs.model.entries import entry_names, whole_name
from rtobs.model.language import condition
from rtobs.model.scope import Scope
from rtobs.model.spec import MOST_OUTPUTS, Input, Sensor, Spec, State, error_states


class Formulas:
    """Each is over the model's symbols, and is listed by the index of its sensor or state.

    `starts` may also name `samples`, the symbols of y. A noise's standard deviation is its
    `noise_std` times its factor, which is the constant 1 unless it was written as a formula.
    """

    def __init__(self, spec: Spec, scope: Scope) -> None:
        self.values = _formulas(scope, "sensors", spec.sensors, "value")
        whens = _formulas(scope, "sensors", spec.sensors, "when")
        self.conditions = {j: condition(when) for j, when in whens.items()}
        self.sensor_factors = noise_factors(scope, "sensors", spec.sensors)
        self.input_factors = noise_factors(scope, "inputs", spec.inputs)
        self.process_factors = noise_factors(scope, "states", error_states(spec.states))
        inputs = enumerate(sensor.delay_input for sensor in spec.sensors.values())
        self.delays = {j: symbol(name) for j, name in inputs if name}
        """The inputs that give samples' ages."""
        self.samples = as_exprs([symbol(f"sample {name}") for name in spec.logged_sensors])
        self.starts = self._starts(spec, scope)
        self.outputs: dict[str, Expr] = {}
        for name, text in spec.outputs.items():
            term = np.asarray(scope.term(f"outputs.{name}", text))
            self.outputs |= dict(zip(entry_names(name, term.shape), term.flat, strict=True))
        if len(self.outputs) > MOST_OUTPUTS:
            raise InputError(f"outputs: the limit is {MOST_OUTPUTS} entries.")
        self._check(spec, scope)

    @property
    def of_samples(self) -> list[Expr]:
        """Those that are needed when a step's samples arrive."""
        listed = self.values, self.conditions, self.starts, self.delays
        return [*self.sensor_factors, *(f for formulas in listed for f in formulas.values())]

    @property
    def of_steps(self) -> list[Expr]:
        return [*self.process_factors, *self.input_factors]

    def _starts(self, spec: Spec, scope: Scope) -> dict[int, Expr]:
        if not any(state.initial_formula for state in spec.states.values()):
            return {}
        pairs = zip(spec.logged_sensors, self.samples, strict=True)
        samples = {name: y for name, y in pairs if whole_name(name) not in scope.values}
        wider = Scope(spec, {**scope.values, **samples}, None, scope.delays, scope.memories)
        return _formulas(wider, "states", spec.states, "initial_formula", "initial")

    def _check(self, spec: Spec, scope: Scope) -> None:
        states = set(map(symbol, spec.states))
        for names, key, formulas, remedy in (
            ([*spec.sensors], "sensors.{}.value", self.values, "Move it to `measures`."),
            ([*spec.states], "states.{}.initial", self.starts, "Use inputs and sensors."),
        ):
            for i, formula in formulas.items():
                if named := states & scope.memories.sources([formula]):
                    place, state = key.format(whole_name(names[i])), min(map(str, named))
                    raise InputError(f"{place}: it cannot name the state {state}. {remedy}")
        for name, sensor in spec.sensors.items():
            if sensor.delay_input:
                check_delay_input(spec, name, sensor.delay_input)
        if scope.delays.among([*self.of_samples, *self.of_steps, *self.outputs.values()]):
            raise InputError("delayed: only a state's `rate` or `next` can name a delayed state.")


def check_delay_input(spec: Spec, sensor: str, name: str) -> float:
    """Return the longest delay that the input can state."""
    key = f"sensors.{whole_name(sensor)}.delay"
    if name not in spec.inputs:
        raise InputError(f"{key}: give seconds, or an input's name. {suggest(name, spec.inputs)}")
    limits = spec.inputs[name].range
    if not limits or limits[0] < 0 or limits[1] < spec.dt:
        raise InputError(f"{key}: give {name} a range in seconds, from 0 or more to dt or more.")
    return limits[1]


def noise_factors(scope: Scope, table: str, lines: Mapping[str, Input | State | Sensor]) -> Exprs:
    factors = _formulas(scope, table, lines, "noise_factor", "noise_std")
    return as_exprs([factors.get(i, constant(1)) for i in range(len(lines))])


def _formulas(
    scope: Scope, table: str, lines: Mapping[str, object], key: str, written: str = ""
) -> dict[int, Expr]:
    texts: Iterable[str | None] = (getattr(line, key) for line in lines.values())
    return {
        i: scope.expression(f"{table}.{name}.{written or key}", text, _per_axis(line, key))
        for i, ((name, line), text) in enumerate(zip(lines.items(), texts, strict=True))
        if text is not None
    }


def _per_axis(line: object, key: str) -> bool:
    return isinstance(line, State) and line.rotation and key == "noise_factor"

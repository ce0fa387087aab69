"""`Model`: a checked spec, with its equations as expressions."""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from rtobs.base.errors import InputError, counted
from rtobs.base.floats import Floats
from rtobs.base.records import located, read_toml
from rtobs.codegen.expr import Expr, Exprs, as_exprs, symbol
from rtobs.codegen.precision import PRECISIONS
from rtobs.model.coefficients import gathered
from rtobs.model.dynamics import Dynamics
from rtobs.model.entries import whole_name
from rtobs.model.formulas import Formulas
from rtobs.model.limits import require_manageable, require_within_limits
from rtobs.model.linear import LinearForm
from rtobs.model.memories import Memories
from rtobs.model.noise import Noise
from rtobs.model.periods import Periods
from rtobs.model.scales import error_scales
from rtobs.model.scope import Scope
from rtobs.model.settable import Settable
from rtobs.model.space import Space
from rtobs.model.spec import Input, Spec, State, error_states, rotations_in
from rtobs.model.terms import loaded_terms
from rtobs.model.typical import SAMPLE_POINTS, sized_inputs, typical_values
from rtobs.model.unfolding import unfolded_spec

Item = TypeVar("Item")


class Model:
    """x[k+1] = f(x[k], u[k]) + noise and y[k] = h(x[k], u[k]) + noise, one step every `dt`.

    `dynamics` is f and `measures` is h, over the symbols `x` and `u`. The parameters named in
    `free` stay symbols too, `p`, so that they can be fitted or set. `delayed` explains the
    symbols that stand for delayed states in f. `written_measures` is h with its `%` and `wrap`,
    which `sensor_space` otherwise stands for.

    `sensors` names the entries of y. Those with a `value` follow them in `measures`, and in all
    else that has an entry for each sensor. `memories` explains the symbols of `lowpass` and its
    kin, whose values may follow the inputs in `bind`. `sized_inputs` are the spec's, with the
    sizes that the equations suggest.
    """

    def __init__(
        self,
        spec: Spec,
        source: Path | None = None,
        free: Sequence[str] = (),
        is_adjustable: bool = False,
    ) -> None:
        self.settable, self.is_adjustable = Settable(spec), is_adjustable
        free = self.settable.names if is_adjustable else free
        if any(term.file and not term.weights for term in spec.networks.values()):
            spec = spec.changed(networks=loaded_terms(spec.networks, source))
        self.spec, self.source, self.name, self.dt = spec, source, spec.name, spec.dt
        self.precision = PRECISIONS[spec.estimator.precision]
        self.states, self.inputs, self.sensors = [*spec.states], [*spec.inputs], spec.logged_sensors
        self.signals = [*self.inputs, *self.sensors, *self.states]
        """The columns that a log may have."""
        self.x, self.u, self.p = (symbols(names) for names in (self.states, self.inputs, free))
        self.initial = np.array([state.nominal for state in spec.states.values()])
        nominal = as_exprs([spec.parameters[name].value for name in free])
        self.parameter_values = self.p if is_adjustable else nominal
        with located(source):
            values = {str(node): node for node in (*self.x, *self.u, *self.p)}
            self.scope = Scope(spec, values, memories=Memories(spec.dt, spec.varying_dt))
            self.formulas = Formulas(spec, self.scope)
            self.written_measures = as_exprs(
                [
                    self.scope.expression(f"sensors.{n}.measures", s.measures)
                    for n, s in spec.sensors.items()
                ]
            )
            self.dynamics = self._dynamics(spec.inputs, free)
            self.sized_inputs = sized_inputs(spec, self.dynamics)
            if self.sized_inputs != spec.inputs:
                self.dynamics = self._dynamics(self.sized_inputs, free)
            self.periods = periods = Periods(spec, self.dynamics, self.written_measures, self.p)
            self.dynamics = self.dynamics.rewritten(periods.equations)
            self.measures = periods.measures
            if is_adjustable:
                self._gather_parameters()
            self.delayed = self.scope.delays.among(self.dynamics.equations)
            self.outputs = [*self.formulas.outputs]
            self.memories = self.scope.memories.among(self._every_formula())
            self._check_memories()
            require_within_limits(self, self._every_formula())
            self._check_delays()
        self.noise = Noise(spec, self.dynamics, [*self.parameter_values], self.formulas)
        scale = error_scales(self.dynamics, self.noise, self.initial)
        self.state_space = Space(
            periods.states, scale, periods.state_centres, self.dynamics.rotations
        )
        self.initial = self.state_space.normalised(self.initial)
        self.sensor_space = Space(periods.sensors, self.noise.sensor_std)

    @classmethod
    def load(cls, path: str | Path) -> "Model":
        """Read a TOML spec. Its name defaults to the file's."""
        path = Path(path)
        with located(path):
            tables = read_toml(path)
            if "ideal" in tables:
                raise InputError("has an [ideal] table, so it is for `rtobs keep-close`. Run that.")
            return cls(unfolded_spec({"name": path.stem[:64], **tables}), path)

    @classmethod
    def from_dict(cls, spec: Mapping[str, Any]) -> "Model":
        """From the tables and keys of a spec, as nested dictionaries."""
        return cls(unfolded_spec(spec))

    def changed(self, **keys: Any) -> "Model":
        """The model of its spec with these keys or tables replaced."""
        return Model(self.spec.changed(**keys), self.source)

    def bind(
        self,
        x: Iterable[Item] | None = None,
        u: Iterable[Item] | None = None,
        p: Iterable[Item] | None = None,
    ) -> dict[Expr, Item]:
        """What stands for each state, input and free parameter. Those left out stay symbols."""
        u = None if u is None else list(u)
        inputs = [*self.u, *self.memories] if u and len(u) > len(self.u) else self.u
        pairs = (self.x, x), (inputs, u), (self.p, p)
        return {
            node: value
            for nodes, values in pairs
            if values is not None
            for node, value in zip(nodes, values, strict=True)
        }

    @cached_property
    def adjustable(self) -> "Model":
        """As it is generated: with the settable parameters as `p`, and not as their values."""
        if self.is_adjustable or not self.settable.names:
            return self
        return Model(self.spec, self.source, is_adjustable=True)

    @property
    def inputs_act_before(self) -> bool:
        return self.spec.inputs_act == "before"

    @cached_property
    def estimate_remembers(self) -> bool:
        """Whether anything but an output uses a function with a memory."""
        formulas = *self.formulas.of_samples, *self.formulas.of_steps
        return bool(
            self.scope.memories.among([*self.dynamics.equations, *self.measures, *formulas])
        )

    @cached_property
    def errors(self) -> list[str]:
        """The entries of an error or a `std`. A rotation's are about the world's x, y and z."""
        return [
            f"{whole_name(name)}[{'wxyz'[int(name[-2])]}]" if state.rotation else name
            for name, state in error_states(self.spec.states).items()
        ]

    @cached_property
    def scored(self) -> list[str]:
        """The columns of `state_space.distances`: the states, with one for a whole rotation."""
        states = self.spec.states.items()
        return [*dict.fromkeys(whole_name(n) if state.rotation else n for n, state in states)]

    @cached_property
    def sensing(self) -> LinearForm:
        return LinearForm.of(self.measures, self.x)

    @cached_property
    def sensed_inputs(self) -> list[int]:
        """The inputs that sensor equations name, which are all that `correct` reads."""
        early = [*self.measures, *self.formulas.of_samples]
        early += self.scope.memories.among(self.formulas.outputs.values())
        early += self.memories if self.inputs_act_before else []
        named = self.scope.memories.sources(early)
        return [index for index, node in enumerate(self.u) if node in named]

    @cached_property
    def driving_inputs(self) -> list[int]:
        """The inputs that state equations name, if only in the length of a delay."""
        lengths = (delayed.steps for delayed in self.delayed.values())
        needed = [*self.dynamics.equations, *lengths, *self.formulas.of_steps, *self.memories]
        named = self.scope.memories.sources(needed)
        return [index for index, node in enumerate(self.u) if node in named]

    @cached_property
    def sensor_every(self) -> list[int]:
        """Steps between samples: a sensor reports on the steps that are multiples of its period."""
        return [
            len(self.taking_turns) + 1
            if sensor.takes_turns
            else self._in_steps(sensor.period or self.dt).numerator or 1
            for sensor in self.spec.sensors.values()
        ]

    @cached_property
    def taking_turns(self) -> list[int]:
        return [j for j, sensor in enumerate(self.spec.sensors.values()) if sensor.takes_turns]

    @cached_property
    def sensor_delay(self) -> list[int]:
        """The greatest age of each sample on arrival, to the nearest step.

        With `varying_dt`, it leaves room for steps of half the length.
        """
        steps = [sensor.delay / self.dt for sensor in self.spec.sensors.values()]
        return [round(2 * n + 4 if n and self.spec.varying_dt else n) for n in steps]

    def unit(self, name: str) -> str:
        """Of an input, a sensor or a state. An angle is in radians unless the spec says."""
        spec = self.spec
        periods = [*self.state_space.periods, *self.sensor_space.periods]
        period = dict(zip([*self.states, *spec.sensors], periods, strict=True)).get(name)
        stated = (spec.inputs.get(name) or spec.sensors.get(name) or spec.states[name]).unit
        return stated or "rad" * bool(period == math.tau)

    def error_unit(self, name: str) -> str:
        """Of an entry of `errors`, `scored`, `sensors` or `outputs`."""
        line = self.spec.states.get(name) or self.spec.sensors.get(name)
        return line.unit if line else "rad" * (name not in self.outputs)

    def timing_notes(self) -> list[str]:
        """Where a period or a delay is no multiple of the step."""
        notes: list[str] = []
        if self.spec.varying_dt:
            return notes
        rows = zip(self.spec.sensors.items(), self.sensor_every, self.sensor_delay, strict=True)
        for (name, sensor), every, delay in rows:
            if sensor.period and self._in_steps(sensor.period).denominator != 1:
                notes.append(
                    f"The period of {name}, {sensor.period:g} s, is not a multiple of dt. It is"
                    f" expected every {counted(every, 'step')}, where the two coincide. Samples in"
                    " between are still used."
                )
            if self._in_steps(sensor.delay).denominator != 1 and not sensor.delay_input:
                notes.append(f"The delay of {name} is rounded to {counted(delay, 'step')}.")
        return notes

    def _in_steps(self, seconds: float) -> Fraction:
        return Fraction(min(seconds / self.dt, 1e9)).limit_denominator(1000)

    def _dynamics(self, inputs: Mapping[str, Input], free: Sequence[str]) -> Dynamics:
        spec = self.spec
        values = [np.full(SAMPLE_POINTS, spec.parameters[name].value) for name in free]
        values = [*self.settable.samples(SAMPLE_POINTS).T] if self.is_adjustable else values
        samples = typical_values({**spec.states, **inputs}) | dict(zip(self.p, values, strict=True))
        return dynamics_of(spec, spec.states, self.scope, samples, model=self)

    def _gather_parameters(self) -> None:
        elsewhere = copy(self.dynamics)
        elsewhere.samples = {node: values[2:] for node, values in elsewhere.samples.items()}
        own, other = self.periods, Periods(self.spec, elsewhere, self.written_measures, self.p)
        for name, period, moved in zip(self.spec.sensors, own.sensors, other.sensors, strict=True):
            if period != moved:
                raise InputError(
                    f"sensors.{name}: where it wraps depends on a settable parameter. Fix that"
                    " parameter, or scale the reading before the estimator sees it."
                )
        self.dynamics = self.dynamics.rewritten(gathered(self.dynamics.equations, self.p))
        self.measures = gathered(self.measures, self.p)
        self.written_measures = gathered(self.written_measures, self.p)
        outputs = self.formulas.outputs
        outputs |= zip(outputs, gathered(as_exprs([*outputs.values()]), self.p), strict=True)

    def _every_formula(self) -> list[Expr]:
        formulas = self.formulas
        others = *formulas.of_samples, *formulas.of_steps, *formulas.outputs.values()
        return [*self.dynamics.equations, *self.measures, *others]

    def _check_memories(self) -> None:
        if named := self.scope.memories.sources(self.memories) - {*self.u, *self.p, *self.memories}:
            raise InputError(
                f"lowpass, lasting and first take only inputs, not {min(map(str, named))}."
                " Make what is to be remembered a state."
            )

    def _check_delays(self) -> None:
        for name, measure in zip(self.spec.sensors, self.measures, strict=True):
            if self.scope.delays.among([measure]):
                raise InputError(
                    f"sensors.{name}.measures: it names a delayed state. Use the key `delay`."
                )
        choice = self.spec.estimator
        if self.delayed and "kind" not in choice.model_fields_set:
            self.spec = self.spec.changed(estimator=choice.changed(kind="adaptive"))


def symbols(names: Iterable[str]) -> Exprs:
    return as_exprs([symbol(name) for name in names])


def dynamics_of(
    spec: Spec,
    states: Mapping[str, State],
    scope: Scope,
    samples: Mapping[Expr, Floats],
    table: str = "states",
    model: Model | None = None,
) -> Dynamics:
    """Without an estimator's `model` they are a true plant's, and take none of its short cuts."""
    equations = [
        scope.expression(f"{table}.{name}.{key}", text, state.rotation)
        for name, state in states.items()
        for key, text in (("rate", state.rate), ("next", state.next))
        if text is not None
    ]
    discrete = np.array([state.rate is None for state in states.values()])
    require_manageable(table, as_exprs(equations), symbols(states))
    past = {node: samples[delayed.state] for node, delayed in scope.delays.found.items()}
    signals: dict[str, State | Input] = {**spec.inputs, **states}
    ranges = {symbol(name): signal.range for name, signal in signals.items()}
    if model and model.is_adjustable:
        ranges |= {node: spec.parameters[str(node)].range for node in model.p}
    is_coarse = model is None and spec.is_exponential
    x, samples = symbols(states), scope.memories.sampled({**samples, **past})
    dynamics = Dynamics(
        x,
        as_exprs(equations),
        discrete,
        spec.dt,
        samples,
        None if is_coarse else spec.substeps,
        ranges,
        rotations_in(states),
        spec.integrator if model else None,
        [*model.p] if model else (),
    )
    if not dynamics.flow.is_linear:
        require_manageable(table, dynamics.rates, dynamics.x, stages=4)
    return dynamics
